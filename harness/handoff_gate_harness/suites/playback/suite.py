"""The suite of a file that `review --cases` wrote."""

import os
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NoReturn

import orjson
from langchain_core.language_models import BaseChatModel

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_cohorts.settings import Budget
from handoff_gate_evals.display.formats import listed, one_line
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.recording import COLUMN, Recording, read_recording
from handoff_gate_graphs.scripted import ScriptedModel
from handoff_gate_harness import compat
from handoff_gate_harness.suites.case_rows import CaseRow
from handoff_gate_harness.suites.playback.script import Script
from handoff_gate_harness.suites.playback.stand_ins import playing, recorded_reply
from handoff_gate_harness.suites.playback.verdicts import (
    faults_in_live_run,
    faults_in_playback,
    jobs_left_out,
)
from handoff_gate_harness.suites.protocol import Environment, FixedTurns, Suite, Task, Verdict

PLAYED_BACK = (
    "The models' replies and the tools' results are played back from traces, with their tokens, and nothing "
    "is paid. Code outside LangChain's tools does run, such as nodes and middleware, and so does the code of "
    "a tool that launches a worker or hands off."
)
_KEYS = ("OPENAI", "AZURE_OPENAI", "ANTHROPIC", "GOOGLE", "GROQ", "MISTRAL", "DEEPSEEK", "XAI", "OPENROUTER")
"""The providers whose clients cannot be made without a key in the environment."""


@dataclass(frozen=True)
class RecordedCase:
    row: CaseRow
    turns: Sequence[str]
    fields: Mapping[str, Any]
    """The rest of the graph's input."""
    recording: Recording


class RecordedSuite(Suite):
    """Plays each case's recording to a user's graph. With the option `live`, models and tools are real."""

    judge_name = "whether each write of the trace is made once, and no duplicate worker runs"
    is_test = True

    def __init__(
        self, cases: Sequence[tuple[CaseRow, str | list[str], dict[str, Any]]], cohort: Cohort
    ) -> None:
        """Each case is a row, with the user's turns and the other fields of its input."""
        options = dict(cohort.suite_options)
        if not isinstance(is_live := options.pop("live", False), bool) or options:
            raise InputError(f"{cohort.suite} takes only the option live = true; correct [suite_options].")
        if cohort.judge:
            raise InputError(f"The cases in {cohort.suite} have their own judge; remove `judge`.")
        self._cases = {row.id: _case(row, turns, fields) for row, turns, fields in cases}
        self._note: Callable[[str], None] = lambda _: None
        self.notes = [f"Judged by {self.judge_name}."]
        calls = (sum(len(each.replies) for each in c.recording.agent.team()) for c in self._cases.values())
        self.usual_budget = {"model_calls": max(Budget().model_calls, 2 * max(calls))}
        if not is_live:
            self.isolated, self.model_steps = True, [recorded_reply]
            self.playback_note = _what_runs(case.recording for case in self._cases.values())
            self.notes = [PLAYED_BACK, *self.notes]
            # An app makes its model as it is imported. No request will be sent with this key.
            for name in filter(None, [*(f"{each}_API_KEY" for each in _KEYS), cohort.model.api_key_env]):
                if not os.environ.get(name):
                    compat.set_variable(name, "no-key")

    def prepare(self, selection: Sequence[str], progress: Callable[[str], None]) -> None:
        self._note = progress

    def tasks(self, selection: Sequence[str]) -> list[Task]:
        if unknown := [name for name in selection if name not in self._cases]:
            raise InputError(f"Unknown task '{unknown[0]}'; choose from {listed(list(self._cases), 10)}.")
        return [Task(name, version=_version(self._cases[name].row)) for name in selection or self._cases]

    def case_of(self, task: Task) -> object:
        return self._cases[task.id].row.cells

    def judge_sees_shared_world(self, task: Task) -> bool:
        return False

    def scripted_model(self, task: Task, variant: str | None) -> BaseChatModel:
        """A placeholder for a graph that is given its model. The recording answers in its place."""
        if not self.playback_note:
            return super().scripted_model(task, variant)
        return ScriptedModel(script=_never_asked)

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Environment]:
        case = self._cases[task.id]
        script = Script(case.recording) if self.playback_note else None
        with playing(script) if script else nullcontext():
            yield _RecordedEnvironment(case, script, self._note)


def _what_runs(recordings: Iterable[Recording]) -> str:
    """The dry run's warning, with the names of the tools whose code is really run."""
    names = sorted({call.name for each in recordings for call in each.agent.all_calls() if call.runs})
    if not names:
        return PLAYED_BACK
    return (
        f"{PLAYED_BACK}\nThese tools really run: {one_line(listed(names, 50), 2000)}. A LangChain tool that "
        "they invoke is answered from the recording, but any write in their own code is really made."
    )


def _never_asked(scene: object) -> NoReturn:
    raise InputError("A model was called outside an episode, where playback has no reply for it.")


def _case(row: CaseRow, turns: str | list[str], fields: dict[str, Any]) -> RecordedCase:
    if row.cells.get(COLUMN) is None:  # It would call real models and tools in a run that promises not to.
        raise InputError(f"{row.where} has no {COLUMN}, as the other cases have; move it to another file.")
    if row.expected is not None or row.expected_calls or row.forbidden_calls:
        raise InputError(f"{row.where} is judged by its {COLUMN}; remove what else it expects.")
    recording = read_recording(row.cells[COLUMN], row.where)
    return RecordedCase(row, [turns] if isinstance(turns, str) else turns, fields, recording)


def _version(row: CaseRow) -> str:
    return sha256(
        orjson.dumps(
            [row.input, row.fields, row.config, row.cells[COLUMN]], default=str, option=orjson.OPT_SORT_KEYS
        )
    ).hexdigest()[:12]


class _RecordedEnvironment(FixedTurns):
    def __init__(self, case: RecordedCase, script: Script | None, note: Callable[[str], None]) -> None:
        super().__init__(case.turns)
        self.graph_input, self.graph_config = case.fields, case.row.config
        self._case, self._script, self._note = case, script, note

    def rules_out_a_pass(self, stop_reason: str | None) -> bool:
        return stop_reason != "finished"

    def judge_needs(self) -> Collection[str]:
        return () if self._script else ("trace",)

    async def judge(self, answer: str | None, **needed: Any) -> Verdict:
        recording, script = self._case.recording, self._script
        if not script:
            faults = list(faults_in_live_run(recording, needed["trace"]))
            return Verdict(not faults, failed_tests=faults)
        faults = list(faults_in_playback(recording, script))
        gaps = [f"{each} that was never recorded" for each in dict.fromkeys(script.unrecorded)]
        left_out = jobs_left_out(recording, script)
        if gaps:
            self._note(f"note: In case {self._case.row.id}, {listed(gaps)}. That agent was ended.")
        if left_out and not faults:
            self._note(f"note: In case {self._case.row.id}, no worker ran for: {listed(left_out)}.")
        details = {name: found for name, found in (("unrecorded", gaps), ("left_out", left_out)) if found}
        return Verdict(not faults, failed_tests=faults and [*faults, *gaps], details=details)
