"""Takes the secrets out of a case, and keeps its different writes different."""

import re
from collections.abc import Callable
from typing import Any

from handoff_gate_evals.secrets.finding import in_content
from handoff_gate_evals.secrets.hiding import HIDDEN, SHORTEST_SECRET
from handoff_gate_evals.secrets.names import is_secret
from handoff_gate_harness.secrets import Secrets
from handoff_gate_rules.values import leaves

MASK = re.compile(r"\(hidden(-\d+)?\)")
_NAMES = re.compile(r"\.(id|name|node|nodes\.\d+)$")
_CONTENT = re.compile(r"\.(args|answer|input)\b")
"""A path with this lies within the user's own data."""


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

    names = {text for path, text in leaves(case) if _NAMES.search(path) and not _CONTENT.search(path)}
    scrubbed = Secrets(found=in_content(case)).scrub(case, keep=names, mask=mask)
    return _without_secret_numbers(scrubbed, "", number_of)


def _without_secret_numbers(value: Any, name: str, number_of: Callable[[str], int]) -> Any:
    """A passcode may be a number. Its mask is one of the same length, so that the tool's schema takes it."""
    if isinstance(value, dict):
        return {key: _without_secret_numbers(item, str(key), number_of) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secret_numbers(item, name, number_of) for item in value]
    is_long_number = type(value) is int and len(str(value)) >= SHORTEST_SECRET
    if is_long_number and is_secret(name, value):
        return 10 ** (len(str(value)) - 1) + number_of(str(value))
    return value
