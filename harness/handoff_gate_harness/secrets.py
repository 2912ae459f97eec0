"""Keeps keys out of messages and run folders. Providers quote a bad key, and tools can print one."""

import os
import re
from collections.abc import Iterable
from typing import Any

from handoff_gate_cohorts.settings import SECRET_NAME

HIDDEN = "(hidden)"
_ENDINGS = ("KEY", "TOKEN", "SECRET", "PASSWORD", "AUTHORIZATION")
MIN_SECRET_LENGTH = 12
"""Shorter values, such as the `none` that a local server takes for a key, occur in ordinary text."""


class Secrets:
    """The values of the environment variables that are named like keys, or listed in `names`."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        listed = set(names)
        self._values = [
            os.fsencode(value)
            for name, value in os.environ.items()
            if (name in listed or name.upper().endswith(_ENDINGS)) and len(value) >= MIN_SECRET_LENGTH
        ]

    def scrub(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value, HIDDEN.encode())
        return data

    def describe(self, error: BaseException) -> str:
        """One short line about `error`."""
        error = first_cause(error)
        text = self.scrub(str(error).encode(errors="replace")).decode()
        return f"{type(error).__name__}: {' '.join(text.split())}".removesuffix(": ")[:500]


def first_cause(error: BaseException) -> BaseException:
    """Task groups, such as an MCP session's, wrap whatever passes through them."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def without_keys(value: Any, name: str = "") -> Any:
    """A cohort's settings, less whatever is named like a key and the credentials in any address."""
    if isinstance(value, dict):
        private = name == "env" or name.endswith("headers")
        return {key: HIDDEN if private else without_keys(item, key) for key, item in value.items()}
    if isinstance(value, list):
        flags = ["", *(item if str(item).startswith("-") else "" for item in value)]  # as in: --api-key KEY
        return [without_keys(item, flag or name) for flag, item in zip(flags, value, strict=False)]
    if not isinstance(value, str):
        return value
    inline_flag, equals, _ = value.partition("=")  # as in: --token=KEY
    if SECRET_NAME.search(name) or (equals and SECRET_NAME.search(inline_flag)):
        return HIDDEN
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", value) if "://" in value else value
