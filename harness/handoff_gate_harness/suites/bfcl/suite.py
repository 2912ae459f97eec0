"""BFCL multi-turn as a suite."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from langchain_core.language_models import BaseChatModel

from handoff_gate_graphs.scripted import ScriptedModel
from handoff_gate_harness.suite import Environment, Suite, Task
from handoff_gate_harness.suites.bfcl.data import entries
from handoff_gate_harness.suites.bfcl.environment import BfclEnvironment
from handoff_gate_harness.suites.bfcl.wheel import VERSION, installed
from handoff_gate_harness.suites.reference import SIMULATION_NOTE, Turn, check_variant, replay
from handoff_gate_harness.suites.selection import select

_SOURCE_NOTE = (
    f"Tasks, backends and checkers are those of bfcl-eval {VERSION}. The prompt and budgets are not the "
    "leaderboard's, so compare arms with each other."
)


class BfclSuite(Suite):
    """800 conversations: 200 in each of `base`, `miss_func`, `miss_param` and `long_context`."""

    notes: Sequence[str] = (SIMULATION_NOTE, _SOURCE_NOTE)

    def check(self, selection: Sequence[str], *, scripted: bool) -> None:
        self.notes = (SIMULATION_NOTE, _SOURCE_NOTE) if scripted else (_SOURCE_NOTE,)

    def prepare(self, selection: Sequence[str], progress: Callable[[str], None]) -> None:
        installed(progress)

    def tasks(self, selection: Sequence[str]) -> list[Task]:
        return select([entry.task for entry in entries().values()], selection)

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Environment]:
        yield BfclEnvironment(entries()[task.id])

    def reference(self, task: Task) -> list[Turn]:
        """The conversation that passes."""
        return list(entries()[task.id].turns)

    def scripted_model(self, task: Task, variant: str | None) -> BaseChatModel:
        check_variant(variant)
        return ScriptedModel(script=replay(self.reference(task)))
