"""The errors for misuse and for a failed run, and the checks on options."""

from collections.abc import Iterable
from inspect import iscoroutinefunction


class GateError(ValueError):
    """The gate or a companion is set up in a way that cannot work.

    Example:
        ```python
        HandoffGate("task", follow_ups=-1)  # This raises a GateError that names the option.
        ```
    """


class LedgerError(RuntimeError):
    """The ledger could not be used, so no worker was started.

    Example:
        ```python
        try:
            planner.invoke(request, config)
        except LedgerError:
            planner.invoke(None, config)  # Resume once the database is back.
        ```
    """


class NotStarted(RuntimeError):
    """A gated function was not run. The message is written for the planner, as the answer to its call.

    Example:
        ```python
        try:
            answer = gated_worker(goal)
        except NotStarted as block:
            answer = str(block)
        ```
    """


def names_in(value: object, option: str) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (None,)
    if not all(isinstance(name, str) for name in names):
        raise GateError(f'{option} takes a list of names, as in ["a", "b"], not {value!r}.')
    return tuple(map(str, names))


def require_at_least(least: int, **options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, int) or isinstance(value, bool) or value < least:
            raise GateError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def require_choice(choices: tuple[str, ...], **options: object) -> None:
    for name, value in options.items():
        if value not in choices:
            raise GateError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_functions(**options: object) -> None:
    """Each option is None or a plain function: a coroutine would never be awaited."""
    for name, value in options.items():
        if value is not None and (not callable(value) or iscoroutinefunction(value)):
            raise GateError(f"{name} must be a plain (not async) function, not {value!r}.")
