"""The planner's switches."""

from collections.abc import Iterable
from typing import Literal, get_args

Fix = Literal[
    "note_tools", "soft_drop", "gate", "worker_cap", "unattended", "finish_after_success", "require_tool_use"
]
FIXES: tuple[Fix, ...] = get_args(Fix)
GATE_OPTIONS: frozenset[Fix] = frozenset({"finish_after_success", "require_tool_use"})


def completed(fixes: Iterable[Fix]) -> tuple[Fix, ...]:
    """The fixes in their standard order, with the gate where one of its options needs it."""
    chosen = set(fixes)
    if chosen & GATE_OPTIONS:
        chosen.add("gate")
    return tuple(fix for fix in FIXES if fix in chosen)
