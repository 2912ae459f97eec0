"""Takes the secrets out of a case, and keeps its different writes different."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from handoff_gate_evals.secrets import is_secret, looks_random
from handoff_gate_harness.secrets import HIDDEN, SHORTEST_SECRET, Secrets
from handoff_gate_rules.values import leaves

_LONG_WORD = re.compile(r"(Bearer )?([\w.~+/=-]{15,}\w)")
_WORD_OF_AN_ADDRESS = re.compile(r"(?<!\d)\d+:AA[\w-]{33}|[\w.-]{15,}\w")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.+?(?:-----END [A-Z ]*-----|\Z)", re.DOTALL)
_NAMES = re.compile(r"\.(id|name|node|nodes\.\d+)$")
_CONTENT = re.compile(r"\.(?:args|answer|input)\b(.*)")
"""The part of a path that lies within the user's own data."""


def with_secrets_hidden(case: dict[str, Any]) -> Any:
    """A value is a secret by the environment, by its own name or form, or by the text around it.

    Each secret gets a mask of its own. With one mask for all, a gate would take the charges of two cards for
    one charge that is made twice.
    """
    numbers: dict[str, int] = {}

    def number_of(secret: str) -> int:
        return numbers.setdefault(secret, len(numbers) + 1)

    def mask(found: re.Match[str]) -> str:
        number = number_of(found[0])
        return HIDDEN if number == 1 else f"(hidden-{number})"

    values = leaves(case)
    names = {text for path, text in values if _NAMES.search(path) and not _CONTENT.search(path)}
    found = [secret for path, text in values for secret in _secrets_in(path, text)]
    scrubbed = Secrets({"case": case, "api_key": found}).scrub(case, keep=names, mask=mask)
    return _without_secret_numbers(scrubbed, "", number_of)


def _secrets_in(path: str, text: str) -> Iterator[str]:
    """Yields the keys that are pasted into a text, or the text if its table has a secret's name."""
    yield from _PRIVATE_KEY.findall(text)
    yield from (
        word for scheme, word in _LONG_WORD.findall(text) if is_secret("token" if scheme else "", word)
    )
    yield from (word for word in _WORD_OF_AN_ADDRESS.findall(text) if is_secret("", word))
    if (content := _CONTENT.search(path)) and " " not in text and looks_random(text):
        tables = content[1].split(".")[:-1]
        if any(is_secret(table, {}) for table in tables):
            yield text


def _without_secret_numbers(value: Any, name: str, number_of: Callable[[str], int]) -> Any:
    """A passcode may be a number. So is its mask, or the tool's schema would turn the call away."""
    if isinstance(value, dict):
        return {key: _without_secret_numbers(item, str(key), number_of) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secret_numbers(item, name, number_of) for item in value]
    is_long_number = type(value) is int and len(str(value)) >= SHORTEST_SECRET
    return number_of(str(value)) if is_long_number and is_secret(name, value) else value
