"""Plays one agent's turn through the gate's own rules, so that the review and the gate cannot disagree.

A turn is played in up to two ways. As it happened, every worker runs and every call is in sight, and the
rules say which goals and writes were repeats. Behind a gate, a blocked worker does not run, and the rules
see only what the real gate can. That play says what a gate would have done.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from heapq import merge
from typing import Literal, cast, get_args

import msgspec

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.copies import at_one_time
from handoff_gate_evals.analysis.parts import Spawn, ToolCall
from handoff_gate_evals.analysis.tree import graph_task
from handoff_gate_evals.traces.json_text import as_text
from handoff_gate_rules.attempts import Attempt, BlockReason, State, Write
from handoff_gate_rules.conduct import Conduct, ToolUse
from handoff_gate_rules.goals import Goal
from handoff_gate_rules.history import History
from handoff_gate_rules.launches import (
    Decision,
    Hold,
    Launch,
    Refuse,
    Return,
    Rules,
    Twin,
    decide,
    decide_message,
)
from handoff_gate_rules.writes import Draft, WriteGuard, draft_of

_MOST_ALIKE = 4
"""How many attempts with one goal and one ending the rules are shown.

A real gate ends a planner that goes on asking for one job. A trace has no such end, and comparing each
attempt with all the others would take quadratic time.
"""
_REMEMBERED = 256
_BLOCK_REASONS = frozenset(get_args(BlockReason))

_Match = Literal["identical", "reworded", "any"]
"""How far a write may differ from an earlier one to be put to the rules: not, in free text, or at all."""


@dataclass(slots=True)
class AgentTurn:
    """What one agent asked for in one user turn."""

    spawns: list[Spawn] = field(default_factory=list)
    own_calls: list[ToolCall] = field(default_factory=list)
    """The calls that it made itself, other than reads."""

    def request(self) -> str:
        asker = next((each.call.generation for each in self.spawns if each.call.generation), None)
        return messages.latest_request(asker.observation.input) if asker else ""

    def messages(self) -> Iterable[list[Spawn] | ToolCall]:
        """Yields the turn's steps in order: groups of spawn attempts made side by side, and own calls."""
        groups: list[list[Spawn]] = []
        for spawn in self.spawns:
            if groups and are_side_by_side(groups[-1][-1], spawn):
                groups[-1].append(spawn)
            else:
                groups.append([spawn])
        return merge(groups, self.own_calls, key=_position) if self.own_calls else groups


def _position(step: list[Spawn] | ToolCall) -> int:
    return (step[0].call if isinstance(step, list) else step).position


class Play:
    """One play of a turn. It changes nothing in the analysis.

    Attributes:
        attempts: Each spawn attempt as the rules know it.
        decisions: What the rules decide on each.
        reruns: For a spawn with no goal, the job of the same worker that had the same input.
        stops: For each write that the rules stop, the earlier one.
    """

    def __init__(self, turn: AgentTurn, *, is_gated: bool = False, sees_tools: bool = True) -> None:
        # A gate on a plain function is not shown the user's request.
        knows_request = not is_gated or (sees_tools and all(s.call.span or not s.roots for s in turn.spawns))
        self.history = History(turn.request() if knows_request else "")
        self.attempts: dict[Spawn, Attempt] = {}
        self.decisions: dict[Spawn, Decision] = {}
        self.reruns: dict[Spawn, Spawn] = {}
        self.stops: dict[ToolCall, ToolCall] = {}
        self._is_gated, self._sees_tools = is_gated, sees_tools
        self._calls: dict[Write, ToolCall] = {}
        self._shown: dict[tuple[str, str], int] = defaultdict(int)
        self._by_prompt: dict[tuple[str, str, str], Spawn] = {}
        self._latest: Spawn | None = None
        # A gate's span names the key that its `job=` gave, and such a gate runs each key once.
        has_keys = any(spawn.event and spawn.gate_says("job") for spawn in turn.spawns)
        self._rules = Rules(tools={s.call.name for s in turn.spawns}, follow_ups=0 if has_keys else None)
        message, asker = 0, None
        for number, step in enumerate(turn.messages()):
            if isinstance(step, list):
                message, asker = number, step[0].call.generation
                self._play_message(message, step)
            elif sees_tools:
                key = f"{message if asker and asker is step.generation else number}/own{number}"
                own = Attempt(key=key, tool=step.name, reason="own_call", has_changed=step.kind != "unknown")
                self.history.add(own)
                self._make_calls(own, [step], "any")

    def _play_message(self, number: int, spawns: list[Spawn]) -> None:
        asked = [self._attempt(f"{number}/{n}", spawn, len(spawns) > 1) for n, spawn in enumerate(spawns)]
        history, rules = self.history, self._rules
        decisions = decide_message(history, asked, rules) if asked[1:] else [decide(history, asked[0], rules)]
        for spawn, attempt, decision in zip(spawns, asked, decisions, strict=True):
            self.attempts[spawn], self.decisions[spawn] = attempt, decision
            attempt.reason = self._reason(spawn, decision)
            self._shown[alike := (attempt.fingerprint, attempt.reason)] += 1
            if self._shown[alike] <= _MOST_ALIKE:
                self.history.add(attempt)
            if attempt.launched:
                self._run(spawn, attempt, decision)
            if attempt.succeeded:
                self._latest = spawn

    def _attempt(self, key: str, spawn: Spawn, has_company: bool) -> Attempt:
        tool, job = spawn.call.name, spawn.gate_says("job") or ""
        if not spawn.sees_goal:  # A goal that is no JSON object is unlike every other.
            return Attempt(key=key, tool=tool, goal=key, fingerprint=key, job=job)
        # The trace does not keep a node's input. Under `Send`, the worker's first prompt stands for it.
        is_sent = spawn.is_graph_node and has_company
        prompt = as_text(spawn.generations[0].observation.input) if is_sent and spawn.generations else ""
        if spawn.is_graph_node and self._is_gated:
            attempt = Attempt.of_payload(
                key, tool, {"input": prompt or key if is_sent else brief(spawn)}, job
            )
        else:
            asked = _asked(tool, msgspec.json.encode(spawn.arguments), job)
            attempt = Attempt(key=key, tool=tool, goal=asked.goal, job=job)
            attempt.fingerprint, attempt.follow_up = asked.fingerprint, asked.follow_up
            attempt.worker, attempt.words = asked.worker, asked.words
        if not spawn.goal:
            twin = self._by_prompt.setdefault((attempt.step, tool, prompt), spawn) if prompt else spawn
            if twin is not spawn and spawn.writes:  # Without writes, they may be samples of one answer.
                self.reruns[spawn] = twin
            elif (latest := self._latest) and _follows(spawn, latest):
                self.reruns[spawn] = latest
            attempt.has_new_input = spawn not in self.reruns
        return attempt

    def _reason(self, spawn: Spawn, decision: Decision) -> State:
        if spawn.outcome == "gate_return":
            return "duplicate"
        if spawn.outcome != "worker":
            return cast(State, spawn.reason) if spawn.reason in _BLOCK_REASONS else "withdrawn"
        if self._is_gated and not spawn.is_gated and not isinstance(decision, Launch):
            return decision.reason if isinstance(decision, Hold | Refuse) else "duplicate"
        return "failed" if spawn.succeeded is False else "succeeded"

    def _run(self, spawn: Spawn, attempt: Attempt, decision: Decision) -> None:
        released = None
        attempt.content, attempt.is_pending = "", spawn.ending == "pending"
        if isinstance(decision, Launch):
            attempt.origin, released = decision.origin, decision.answers
            attempt.answers = released.fingerprint if released else ""
        in_sight = self._sees_tools and (not self._is_gated or is_in_sight(spawn))
        calls = [call for call in spawn.calls if call.fate != "unsent"] if in_sight else []
        uses = self._make_calls(attempt, calls, self._match_for(spawn, decision), released) if calls else []
        conduct = Conduct(uses, model_calls=len(spawn.generations) or len(calls))
        conduct.sum_up(attempt, is_cut_short=spawn.ending == "cut_short")

    def _match_for(self, spawn: Spawn, decision: Decision) -> _Match:
        """The rules guess from goals, so not where there is none or a gate would return the job."""
        if not spawn.sees_goal or not (spawn.goal or spawn in self.reruns or self._is_gated):
            return "identical"
        return "reworded" if isinstance(decision, Return | Twin) else "any"

    def _make_calls(
        self, job: Attempt, calls: list[ToolCall], match: _Match, released: Attempt | None = None
    ) -> list[ToolUse]:
        guard = WriteGuard(self.history, job, released)
        uses, asker = [], calls[0].generation
        for call in calls:
            if call.generation is not asker:
                guard.note_prompt()
                asker = call.generation
            is_guarded = call.kind == "write" and call.key is not None
            if not (is_guarded and self._is_stopped(call, job, guard, match)):
                use = ToolUse(name=call.name, kind=call.kind, is_by_model=asker is not None)
                use.safe_to_repeat = "if_guarded" if is_guarded else "never"
                uses.append(use)
        return uses

    def _is_stopped(self, call: ToolCall, job: Attempt, guard: WriteGuard, match: _Match) -> bool:
        draft = _drafted(call.key or b"", job.words)
        may_repeat = match == "any" or any(
            match == "reworded" or self._calls[write].key == call.key
            for _, write in self.history.equal_writes(draft.write)
        )
        if may_repeat and (stop := guard.check(draft)):
            _, earlier = self.history.writes[stop.earlier]
            self.stops[call] = self._calls[earlier]
            if self.stops[call].fate == "unknown" and call.fate == "done":
                self._calls[earlier] = call  # A third write would surely repeat this one.
            return True
        if call.fate in ("done", "failed", "unknown"):
            write = Write(**vars(draft.write))  # The draft is shared, and the history names what it is given.
            write.status = call.fate
            self.history.add_write(job, write)
            self._calls[write] = call
        return False


@lru_cache(maxsize=_REMEMBERED)
def _asked(tool: str, arguments: bytes, job: str) -> Attempt:
    """Reading a goal is most of the work of a play. A repeat and a second play need not do it again."""
    return Attempt.of_call("", tool, msgspec.json.decode(arguments), job)


@lru_cache(maxsize=_REMEMBERED)
def _drafted(call_key: bytes, goal: Goal | None) -> Draft:
    """The same for a write, of which the rules need only the arguments and the job's goal."""
    tool, arguments = msgspec.json.decode(call_key)
    job = Attempt(key="", tool="")
    job.words = goal
    return draft_of(tool, arguments if isinstance(arguments, dict) else {"input": arguments}, job)


def is_in_sight(spawn: Spawn) -> bool:
    """Whether a gate sees the worker's tool calls. After a handoff, they are outside the gated call."""
    is_in_the_call = not spawn.call.is_handoff and (not spawn.roots or spawn.call.span in spawn.roots)
    return spawn.is_graph_node or (is_in_the_call and not is_outside_langchain(spawn))


def is_outside_langchain(spawn: Spawn) -> bool:
    """Whether a graph's tool launched a worker whose model calls know nothing of that graph."""
    for each in spawn.generations:
        if graph_task(each.observation):
            return False
    return bool(spawn.generations and spawn.call.span and graph_task(spawn.call.span.observation))


def brief(spawn: Spawn) -> str:
    """The last thing that the user, or the router in the user's place, said to the worker."""
    return messages.latest_request(spawn.generations[0].observation.input) if spawn.generations else ""


def are_side_by_side(one: Spawn, other: Spawn) -> bool:
    """Whether one message, or one step of a graph, launched both."""
    if one.is_graph_node and other.is_graph_node:
        first, second = (each.node.observation.metadata.get("langgraph_step") for each in (one, other))
        return bool(first == second)
    if not (asker := one.call.generation) or asker is not other.call.generation:
        return False
    # Summed model calls do not show which of them asked, so only the time tells.
    return not asker.is_summed or at_one_time(one.node.observation, other.node.observation)


def _follows(spawn: Spawn, latest: Spawn) -> bool:
    """A spawn with no goal is the same job if no other result and no new input has come since."""
    if latest.worker != spawn.worker or not latest.succeeded:
        return False
    is_beside = spawn.is_graph_node and are_side_by_side(spawn, latest)
    return not is_beside and brief(spawn) in ("", brief(latest))
