"""Puts masks in the place of a case's secrets, so that it still plays and different writes stay different."""

import re
from collections.abc import Callable
from typing import Any

from langchain_core.tools import BaseTool
from pydantic import BaseModel, ValidationError, ValidationInfo, field_validator

from handoff_gate_evals.secrets.finding import in_content
from handoff_gate_evals.secrets.hiding import SHORTEST_SECRET
from handoff_gate_evals.secrets.names import HIDDEN, is_secret
from handoff_gate_harness.secrets import Secrets
from handoff_gate_rules.values import leaves

_MASK = re.compile(r"\(hidden(-\d+)?\)")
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
    if _is_secret_number(name, value):
        return 10 ** (len(str(value)) - 1) + number_of(str(value))
    return value


def _is_secret_number(name: str, value: Any) -> bool:
    return type(value) is int and len(str(value)) >= SHORTEST_SECRET and is_secret(name, value)


def _is_masked(name: str, value: Any) -> bool:
    return bool(_MASK.search(value)) if isinstance(value, str) else _is_secret_number(name, value)


def _holds_a_mask(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(_holds_a_mask(str(key), item) for key, item in value.items())
    if isinstance(value, list):
        return any(_holds_a_mask(name, item) for item in value)
    return _is_masked(name, value)


def _is_about_masks_alone(error: Exception, argument: str, given: Any) -> bool:
    if not isinstance(error, ValidationError):  # A validator can raise anything on a text that surprises it.
        return _is_masked(argument, given)
    for fault in error.errors():
        names = [part for part in (argument, *fault["loc"]) if isinstance(part, str)]
        if fault["type"] == "extra_forbidden" or not any(_is_masked(name, fault["input"]) for name in names):
            return False
        if (
            fault["type"] == "string_too_long"
            and len(_MASK.sub("", fault["input"])) > fault["ctx"]["max_length"]
        ):
            return False
    return True


def accepting_masks(tool: BaseTool, args: Any) -> BaseTool:
    """A mask is no UUID and fits no pattern, so the tool's schema must excuse it, and nothing else."""
    schema = tool.args_schema
    if not (isinstance(schema, type) and issubclass(schema, BaseModel) and _holds_a_mask("", args)):
        return tool

    class Lenient(schema):  # type: ignore[misc, valid-type]
        @field_validator("*", mode="wrap")
        @classmethod
        def excuse_masks(cls, given: Any, check: Callable[[Any], Any], info: ValidationInfo) -> Any:
            try:
                return check(given)
            except Exception as error:
                if _is_about_masks_alone(error, info.field_name or "", given):
                    return given
                raise

        def model_dump(self, **options: Any) -> Any:
            """LangChain dumps the arguments, and Pydantic would warn about each mask."""
            return super().model_dump(**options | {"warnings": False})

    return tool.model_copy(update={"args_schema": Lenient})
