"""How a worker or a tool ended, by the gate's rules. A trace holds results that are already decoded."""

from typing import Any, Literal

from handoff_gate_rules.results import Ending, ending_of, ending_of_fields, is_failure, status_of_answer


def ending(result: Any) -> Ending:
    if isinstance(result, str):
        return ending_of(result)
    return ending_of_fields(result) if isinstance(result, dict) else "succeeded"


def worker_failed(result: Any) -> bool:
    """Whether a worker's result is empty, or reports a failure."""
    return is_failure(ending(result))


def write_status(result: Any, *, is_error: bool) -> Literal["done", "unknown", "failed"]:
    """Whether a tool that gave this result has written."""
    return status_of_answer(result if isinstance(result, str | dict) else "", is_error=is_error)


def reports_failure(result: Any) -> bool:
    """The same for a tool, which may well have nothing to say."""
    return not (isinstance(result, str) and not result.strip()) and is_failure(ending(result))
