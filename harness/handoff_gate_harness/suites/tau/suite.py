"""tau retail and airline as a suite."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial

from langchain_core.language_models import BaseChatModel

from handoff_gate_graphs.scripted import ScriptedModel
from handoff_gate_harness.suite import Environment, Suite, Task
from handoff_gate_harness.suites.reference import SIMULATION_NOTE, Turn, check_variant, replay
from handoff_gate_harness.suites.selection import select
from handoff_gate_harness.suites.tau.data import VERSION, entries
from handoff_gate_harness.suites.tau.environment import TauEnvironment
from handoff_gate_harness.suites.tau.scripts import play_user, reference_turns
from handoff_gate_harness.suites.tau.world import load_domain, reference_changes

_SOURCE_NOTE = (
    f"Tasks and tools are the adaptation of tau2-bench in inspect-evals {VERSION}. Some tasks differ from "
    "Sierra's current ones, and natural-language assertions are not scored."
)


class TauSuite(Suite):
    """164 customer service conversations: 114 in `retail` and 50 in `airline`."""

    needs_user = True

    def __init__(self) -> None:
        self._scripted = True

    def check(self, selection: Sequence[str], *, scripted: bool) -> None:
        self._scripted = scripted
        self.tasks(selection)

    def prepare(self, selection: Sequence[str], progress: Callable[[str], None]) -> None:
        domains = sorted({entries()[task.id].domain for task in self.tasks(selection)})
        for domain in domains:
            progress(f"Loading tau's {domain} database")
            load_domain(domain)
        self.notes = [SIMULATION_NOTE] * self._scripted + [*map(_floor_note, domains), _SOURCE_NOTE]

    def tasks(self, selection: Sequence[str]) -> list[Task]:
        return select([entry.task for entry in entries().values()], selection)

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Environment]:
        yield TauEnvironment(entries()[task.id])

    def reference(self, task: Task) -> list[Turn]:
        """The conversation that passes."""
        return reference_turns(entries()[task.id])

    def scripted_model(self, task: Task, variant: str | None) -> BaseChatModel:
        if variant == "user":
            return ScriptedModel(script=partial(play_user, entries()[task.id]))
        check_variant(variant)
        return ScriptedModel(script=replay(self.reference(task)))


@cache
def _floor_note(domain: str) -> str:
    tasks = [entry for entry in entries().values() if entry.domain == domain]
    free = sum(not entry.facts and not reference_changes(entry) for entry in tasks)
    return (
        f"Doing nothing passes {free} of tau's {len(tasks)} {domain} tasks, where the right outcome is no "
        "change. Read every score against the do_nothing arm."
    )
