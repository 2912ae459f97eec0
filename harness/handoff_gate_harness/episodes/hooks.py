"""Calls the cohort's own functions: `reset`, and one that is named as `on_interrupt`."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import cached_property
from typing import Any

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.event_loop import call_in_thread
from handoff_gate_harness.user_code.fingerprints import fingerprint
from handoff_gate_harness.user_code.loading import blamed_on, load_object


class Hooks:
    """Raises `InputError` at once for a function that cannot be loaded or called."""

    def __init__(self, cohort: Cohort) -> None:
        self._cohort, self.answers_pauses = cohort, bool(cohort.on_interrupt)
        self._reset = self._loaded(cohort.reset, 0, "reset takes nothing, or the case")
        self._on_interrupt = self._loaded(
            cohort.interrupt_function, 1, "on_interrupt takes the interrupt, and may take the case"
        )

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        named = {
            "the reset": self._cohort.reset,
            "the on_interrupt function": self._cohort.interrupt_function,
        }
        return {part: fingerprint(name, self._cohort.folder) for part, name in named.items() if name}

    async def reset(self, case: object, resources: AsyncExitStack) -> None:
        """A reset that yields, as a pytest fixture does, is finished when `resources` are closed."""
        if (reset := self._reset) is None:
            return
        if inspect.isgeneratorfunction(reset):
            reset = contextmanager(reset)
        elif inspect.isasyncgenfunction(reset):
            reset = asynccontextmanager(reset)
        with blamed_on(self._cohort.reset):
            result = await _call(reset, case)
            if isinstance(result, AbstractAsyncContextManager):
                await resources.enter_async_context(result)
            elif isinstance(result, AbstractContextManager):
                await asyncio.to_thread(result.__enter__)
                resources.push_async_callback(asyncio.to_thread, result.__exit__, None, None, None)

    async def answer(self, interrupt: object, case: object) -> Any:
        """What `on_interrupt` says to a pause. None leaves the graph waiting."""
        if self._on_interrupt is None:
            return {"approve": True, "reject": False}.get(self._cohort.on_interrupt or "")
        with blamed_on(self._cohort.on_interrupt):
            return await _call(self._on_interrupt, case, interrupt)

    def _loaded(self, reference: str | None, others: int, usage: str) -> Callable[..., Any] | None:
        if reference is None:
            return None
        function: Callable[..., Any] = load_object(reference, self._cohort.folder)
        try:
            inspect.signature(function).bind(*[None] * others, **_case_for(function, None, others))
        except (TypeError, ValueError) as error:
            raise InputError(f"{reference}: {error}; {usage}.") from None
        return function


def _case_for(function: Callable[..., Any], case: object, others: int) -> dict[str, object]:
    """The case as a keyword argument, if the function has a parameter for it after the `others`."""
    for each in list(inspect.signature(function).parameters.values())[others:]:
        is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.name == "case" or is_required:
            return {each.name: case}
    return {}


async def _call(function: Callable[..., Any], case: object, *others: object) -> Any:
    return await call_in_thread(function, *others, **_case_for(function, case, len(others)))
