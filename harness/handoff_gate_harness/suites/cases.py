"""The short way to write a suite: a list of instructions, each with a judge."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.tools import BaseTool

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import AGENT_ERROR
from handoff_gate_harness.event_loop import call_in_thread
from handoff_gate_harness.suites.expected_calls import read_calls, unmet_calls
from handoff_gate_harness.suites.grades import verdict_from
from handoff_gate_harness.suites.protocol import (
    CallMade,
    CannotTell,
    Environment,
    FixedTurns,
    Suite,
    Task,
    Verdict,
    asked_for,
)
from handoff_gate_harness.user_code.fingerprints import digest, fingerprint_once, stable_json
from handoff_gate_harness.user_code.references import reaches_outside, shares_data

_CRASHES = {
    *(AGENT_ERROR, "context_overflow"),
    *("cut_off_tool_call", "invalid_tool_call", "malformed_tool_call"),
}


@dataclass(frozen=True)
class Case:
    """A task that is judged by the agent's last reply, by the calls that it made, or by both.

    Episodes share its `tools`, so tools that keep state need a `reset`, a `Suite` or an MCP server.

    Example:
        ```python
        CASES = [
            Case("bolts", "How many bolts are in stock?", judge=lambda answer: "240" in answer),
            Case("refund", "Refund order A1.", expected_calls=[{"name": "refund", "args": {"order": "A1"}}]),
        ]
        ```
    """

    id: str
    """A name that no other case has."""
    instruction: str | Sequence[str]
    """What the user says. A list is several turns of one conversation."""
    judge: Callable[..., object] | None = None
    """Decides whether the episode passed, and may be async.

    It is given the agent's last reply. It is also given `tool_calls` or `state` if it has those parameters.
    """
    tools: Sequence[BaseTool] = ()
    """The tools that a built-in agent, or a function that makes your graph, is given."""
    input: Mapping[str, Any] = field(default_factory=dict)
    """The task as fields. Those that the graph's state lacks join its config."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The graph's `configurable` values and runtime context for this case."""
    expected_calls: Sequence[Any] = ()
    """Calls that the agent must make. Each is a tool's name, or a dict of `name`, `args` and `times`."""
    forbidden_calls: Sequence[Any] = ()
    """Calls that the agent must not make. Each is a tool's name, or a dict of `name` and `args`."""

    def __post_init__(self) -> None:
        for column in ("expected_calls", "forbidden_calls"):
            calls = read_calls(getattr(self, column), f"Case {self.id}: {column}", column)
            object.__setattr__(self, column, calls)
        if not (self.judge or self.expected_calls or self.forbidden_calls):
            raise InputError(f"Case {self.id} has no judge; give it one, or expected_calls.")
        if not self.turns:
            raise InputError(f"Case {self.id} has no instruction; give it one.")
        for call in (call for call in self.expected_calls if call.times):
            if any(
                each.matches(CallMade(call.name, call.args, None, False)) for each in self.forbidden_calls
            ):
                raise InputError(f"Case {self.id} both expects and forbids {call.name}; remove one.")

    @property
    def turns(self) -> Sequence[str]:
        """The user's messages, in order."""
        return [self.instruction] if isinstance(self.instruction, str) else self.instruction


class CaseSuite(Suite):
    """A list of cases. Different ones run side by side, unless the cohort has a `reset`."""

    isolated = True

    def __init__(self, cases: Sequence[Case]) -> None:
        self.cases = {str(case.id): case for case in cases}
        if len(self.cases) < len(cases):
            [(repeated, _)] = Counter(str(case.id) for case in cases).most_common(1)
            raise InputError(f"Two cases have the id '{repeated}'; give each its own.")
        # This is done now because judges and tools may change the values that they hold once they run.
        self._fingerprints = {name: self._fingerprint(case) for name, case in self.cases.items()}

    def fingerprints(self, task_id: str) -> dict[str, str]:
        return self._fingerprints.get(task_id, {})

    def _fingerprint(self, case: Case) -> dict[str, str]:
        calls = json.dumps([case.expected_calls, case.forbidden_calls], sort_keys=True, default=repr)
        return self._fingerprint_of_judge(case) | {"the listed calls": digest([calls], 12)}

    def _fingerprint_of_judge(self, case: Case) -> dict[str, str]:
        return {
            "the judge": fingerprint_once(case.judge),
            "a tool": "".join(map(fingerprint_once, case.tools)),
        }

    def judges_from_storage(self, task: Task, agent_code: Sequence[object] = ()) -> bool:
        """False if the judge reads the final state, or data that it shares with a tool, such as a list."""
        case = self.cases[task.id]
        if case.judge is None:
            return True
        return not (asked_for(case.judge, ["state"]) or shares_data(case.judge, [*case.tools, *agent_code]))

    def judge_sees_shared_world(self, task: Task) -> bool:
        judge = self.cases[task.id].judge
        return judge is not None and reaches_outside(judge)

    def case_of(self, task: Task) -> object:
        return self.cases[task.id]

    def tasks(self, selection: Sequence[str]) -> list[Task]:
        if unknown := [name for name in selection if name not in self.cases]:
            raise InputError(f"Unknown task '{unknown[0]}'; choose from {', '.join(list(self.cases)[:10])}.")
        return [Task(name, version=_version(self.cases[name])) for name in selection or self.cases]

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Environment]:
        yield _CaseEnvironment(self._case_to_play(task))

    def _case_to_play(self, task: Task) -> Case:
        return self.cases[task.id]


def _version(case: Case) -> str:
    given = (stable_json(each) for each in (case.input, case.config) if each)
    return digest(["\0".join(case.turns) + "".join(given)], 12)


class _CaseEnvironment(FixedTurns):
    def __init__(self, case: Case) -> None:
        super().__init__(case.turns)
        self.tools, self.graph_input, self.graph_config = case.tools, case.input, case.config
        self._case = case
        self._judge_needs = asked_for(case.judge, ("tool_calls", "state", "model")) if case.judge else []

    def rules_out_a_pass(self, stop_reason: str | None) -> bool:
        """A case such as "do not refund" is not met by crashing, nor a conversation by half of it.

        Nor does an episode that was cut off show that a call is made only once, or never.
        """
        case = self._case
        needs_its_end = len(case.turns) > 1 or bool(case.expected_calls or case.forbidden_calls)
        broke_off = needs_its_end and stop_reason != "finished"
        return broke_off or stop_reason in _CRASHES or super().rules_out_a_pass(stop_reason)

    def judge_needs(self) -> Collection[str]:
        lists_calls = self._case.expected_calls or self._case.forbidden_calls
        return {*self._judge_needs, "tool_calls"} if lists_calls else self._judge_needs

    async def judge(self, answer: str | None, **needed: Any) -> Verdict:
        case = self._case
        unmet = unmet_calls(case.expected_calls, case.forbidden_calls, needed.get("tool_calls", ()))
        try:
            verdict = await self._judge_answer(answer or "", needed)
        except CannotTell:
            if not unmet:
                raise
            verdict = Verdict(False)
        if not unmet:
            return verdict
        return replace(verdict, success=False, failed_tests=[*unmet, *verdict.failed_tests])

    async def _judge_answer(self, answer: str, needed: Mapping[str, Any]) -> Verdict:
        if self._case.judge is None:
            return Verdict(True)
        asked = {name: needed[name] for name in self._judge_needs}
        return verdict_from(await call_in_thread(self._case.judge, answer, **asked))
