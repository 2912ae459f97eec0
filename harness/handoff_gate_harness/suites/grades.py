"""Reads what a user's judge returned. It is a pass only if it says so without doubt."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
from pydantic import BaseModel

from handoff_gate_evals.errors import InputError
from handoff_gate_harness.secrets import excerpt
from handoff_gate_harness.suites.protocol import Verdict

PASS_FIELDS = ("pass", "pass_", "passed", "passes", "is_pass", "success", "correct", "is_correct")
_SCORE_FIELDS = ("score", "value", "verdict", "grade", "result")
"""These count only when they hold a bool, since a score of 1 may be the worst of five."""
_REASON_FIELDS = ("reason", "reasoning", "comment", "explanation", "feedback")


def verdict_from(grade: object) -> Verdict:
    """Raises `InputError`, which names the shape, for anything that could mean either."""
    if isinstance(grade, Verdict):
        failed = [grade.failed_tests] if isinstance(grade.failed_tests, str) else grade.failed_tests
        success, scores = _flag(grade.success, grade), _scores(grade.scores)
        return replace(grade, success=success, scores=scores, failed_tests=failed)
    if isinstance(grade, bool | np.bool_):
        return Verdict(bool(grade))
    # `re.search(...)` and `answer and ...` give these where they mean true and false.
    if isinstance(grade, re.Match):
        return Verdict(True)
    if grade is None or (isinstance(grade, str) and not grade):
        return Verdict(False)

    fields = _fields(grade)
    flags = [name for name in PASS_FIELDS if name in fields]
    flags += [name for name in _SCORE_FIELDS if isinstance(fields.get(name), bool | np.bool_)]
    said = {_flag(fields[name], grade) for name in flags}
    if len(said) != 1:
        raise _refusal(grade)
    [success] = said
    reasons = [str(fields[name]) for name in _REASON_FIELDS if fields.get(name)]
    rest = {name: value for name, value in fields.items() if name not in flags}
    scores = _scores(rest) | _scores(rest.get("scores"))
    details = {name: value for name, value in rest.items() if name not in scores}
    return Verdict(success, failed_tests=() if success else reasons[:1], details=details, scores=scores)


def _scores(fields: object) -> dict[str, float]:
    """The fields that are numbers or bools. NaN stands for no score, and could not be stored."""
    named = fields.items() if isinstance(fields, Mapping) else ()
    numbers = {str(name): float(value) for name, value in named if isinstance(value, Real | np.bool_)}
    return {name: value for name, value in numbers.items() if isfinite(value)}


def _fields(grade: Any) -> dict[str, Any]:
    if isinstance(grade, Mapping | BaseModel):
        found = dict(grade)
    elif isinstance(grade, tuple) and hasattr(grade, "_asdict"):
        found = grade._asdict()
    elif is_dataclass(grade):
        found = {name: getattr(grade, name) for name in grade.__dataclass_fields__}
    else:
        found = {}
    return {str(name).lower(): value for name, value in found.items()}


def _flag(value: object, grade: object) -> bool:
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise _refusal(grade)


def _refusal(grade: object) -> InputError:
    return InputError(
        f"A judge returned the {type(grade).__name__} {excerpt(repr(grade), 80)}, which is not clearly "
        "a pass or a fail; return True, False, a Verdict, or a dict or model with a bool named `passed`."
    )
