"""Keeps keys out of run folders, pages and messages. Providers quote a bad key, and tools can print one.

Secrets are looked for in the environment, the app's `.env` files, the cohort file and users' own models. A
key of a well-known shape is hidden wherever it comes from. A task world's own passwords are data, and stay.
"""

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import SecretStr

from handoff_gate_evals.display.formats import one_line
from handoff_gate_evals.secrets.finding import (
    IDENTIFIERS,
    LOGIN,
    PRIVATE_TABLE,
    VARIABLE,
    in_environment,
    in_settings,
    in_text,
    looks_generated,
    with_flags,
)
from handoff_gate_evals.secrets.hiding import pattern_of, spellings_of
from handoff_gate_evals.secrets.known_keys import may_hold_known_key, without_known_keys, without_salt
from handoff_gate_evals.secrets.names import HIDDEN, is_secret
from handoff_gate_harness.env_files import env_file_settings

T = TypeVar("T")
_ever_given: set[str] = set()
"""The secrets of every cohort and model in this process. They all share one terminal."""


class Secrets:
    """The secrets of the environment, those in a cohort's `settings`, and any that the caller has `found`."""

    def __init__(self, settings: Mapping[str, Any] | None = None, *, found: Iterable[str] = ()) -> None:
        self._given = frozenset([*in_settings(settings or {}), *found])
        self.read_environment()

    def read_environment(self) -> None:
        """An app can load its `.env` file at any time, so this is called again after each episode."""
        _ever_given.update(self._given)
        self._pattern, self._stored_forms = _matchers(self._given, _variables())

    def add_keys_of(self, model: object) -> None:
        """Learns the key of a model that a user's code made, wherever that key came from."""
        keys = {each.get_secret_value() for each in vars(model).values() if isinstance(each, SecretStr)}
        if not keys <= self._given:
            self._given |= keys
            self.read_environment()

    def scrub(
        self, value: T, keep: Collection[str] = (), mask: str | Callable[[re.Match[str]], str] = HIDDEN
    ) -> T:
        """Text or JSON-like data with `mask` for each secret. Field names stay, as does text in `keep`."""
        found: Any = value
        if isinstance(value, str):
            found = value if value in keep else without_known_keys(self._pattern.sub(mask, value))
        elif isinstance(value, dict):
            # A tool can also list keys as the names of a table. No field's name looks like one.
            found = {}
            for name, item in value.items():
                safe_name = self.scrub(name, keep, mask) if looks_generated(str(name)) else name
                found[safe_name] = self.scrub(item, keep, mask)
        elif isinstance(value, list | tuple):
            found = [self.scrub(item, keep, mask) for item in value]
        return found  # type: ignore[no-any-return]

    def occur_in(self, stored_json: bytes) -> bool:
        """Whether `scrub` could change the data. It saves walking a large trace that holds no secret."""
        has_own_secret = any(form in stored_json for form in self._stored_forms)
        return has_own_secret or may_hold_known_key(stored_json.decode())

    def describe(self, error: BaseException) -> str:
        """One short line about `error`, safe to store and to print."""
        error = first_cause(error)
        return one_line(f"{type(error).__name__}: {self.scrub(str(error))}", 500).removesuffix(":")


def scrub_any(text: str) -> str:
    """`text` without any secret that this process knows of."""
    return without_known_keys(_matchers(frozenset(_ever_given), _variables())[0].sub(HIDDEN, text))


def excerpt(text: str, limit: int) -> str:
    """One short line of an episode's text. Secrets go first, since one that is cut is not recognised."""
    return one_line(scrub_any(text), limit)


def could_have_been(stored: Any, now: Any) -> bool:
    """Whether a stored setting may be today's with parts hidden, as an earlier release hid more."""
    if not (isinstance(stored, str) and isinstance(now, str)):
        return bool(stored == now)
    return fnmatchcase(now, "*".join(map(glob.escape, stored.split(HIDDEN))))


def first_cause(error: BaseException) -> BaseException:
    """Task groups, such as an MCP session's, wrap whatever passes through them."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def without_keys(value: Any, name: str = "") -> Any:
    """A cohort's settings as they are stored: no secret, header, variable or credentials in an address."""
    if name == "task_versions" or (name in IDENTIFIERS and not isinstance(value, dict)):
        return value
    if isinstance(value, dict):
        is_private = PRIVATE_TABLE.fullmatch(name)
        return {
            key: HIDDEN if is_private and isinstance(item, str) else without_keys(item, key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [without_keys(item, flag) for flag, item in with_flags(value, name)]
    return without_salt(_stored_text(value, name)) if isinstance(value, str) else value


def _stored_text(value: str, name: str) -> str:
    if is_secret(name, value):
        return HIDDEN
    if len(value.split()) > 1:  # Prose keeps its other words, so that a resume can tell when they change.
        return Secrets({"text": VARIABLE.sub("", value)}).scrub(value)
    if "://" in value:
        value = re.sub(r"\?.*", "", LOGIN.sub("", value))
    return HIDDEN if any(in_text(value, name)) else Secrets().scrub(value)


def _variables() -> frozenset[tuple[str, str]]:
    exported = {(name, os.environ.get(name, "")) for name in os.environ}  # Another thread may remove one.
    return env_file_settings() | exported


@lru_cache(maxsize=8)
def _matchers(
    given: frozenset[str], variables: frozenset[tuple[str, str]]
) -> tuple[re.Pattern[str], list[bytes]]:
    """A pattern for every spelling of every secret, and those spellings as they stand in a JSON file."""
    forms = spellings_of([*given, *in_environment(variables)])
    stored = [json.dumps(form, ensure_ascii=False)[1:-1].encode(errors="replace") for form in forms]
    return pattern_of(forms), stored
