"""Which writes ran twice, and which spawn attempts asked again for work that had already succeeded.

A worker is a duplicate only on evidence: the goal of a job that had succeeded, or nothing but writes that the
same kind of worker had made. Where nothing shows either way, it is a possible duplicate.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.calls import agent_after
from handoff_gate_evals.analysis.copies import at_one_time
from handoff_gate_evals.analysis.parts import Evidence, Generation, Spawn, ToolCall
from handoff_gate_evals.analysis.rules import (
    differs_only_in_details,
    is_named_like_a_read,
    spelling,
    swaps_a_detail,
)
from handoff_gate_evals.analysis.tree import Node, is_agent, is_handoff_span, is_pause
from handoff_gate_evals.traces.json_text import as_text

_LOOK_BACK = 20
"""How many of a worker's finished jobs an unclear goal is compared with. It keeps the work linear."""
_CREDENTIALS = frozenset({"access_token", "auth_token", "session_token", "csrf_token", "authorization"})
"""Each worker logs in for itself, so these differ between two runs of one write."""


class Turns:
    """Tells which run of the app, and which user turn in it, a call belongs to. A job lasts for one turn."""

    def __init__(self, nodes: list[Node], generations: list[Generation], calls: list[ToolCall]) -> None:
        self._numbers: dict[Generation | None, int] = {}
        latest: dict[Spawn | None, Generation] = {}
        for generation in generations:
            before = latest.get(generation.worker)
            self._numbers[generation] = (
                self._numbers[before] + _starts_turn(generation, before) if before else 0
            )
            latest[generation.worker] = generation
        self._first_runs: dict[Node | None, Node | None] = {}
        """An agent that takes over after a handoff continues the run of the one before."""
        for call in calls:
            if not call.generation and call.is_handoff and (agent := agent_after(nodes, call.node)):
                self._first_runs[agent] = self._run(call)

    def of(self, call: ToolCall) -> Hashable:
        return self._run(call), self._numbers.get(call.generation, 0)

    def _run(self, call: ToolCall) -> Node | None:
        run, above = None, call.node.parent
        while above:
            # With no request to go by, each run of the outermost agent is a turn.
            if not call.generation and is_agent(above):
                run = above
            seen = above.observation
            if not seen.parent_id or seen.metadata.get("is_langchain_root") in (True, "true"):
                break
            above = above.parent
        return self._first_runs.get(run, run) or above


def _starts_turn(generation: Generation, before: Generation) -> bool:
    """The user speaks after a reply. A reminder that follows a tool's result starts nothing."""
    if not generation.calls and not generation.is_blind:  # It may be a guardrail's, with a prompt of its own.
        return False
    replied = not before.calls and not before.is_blind and before.observation.level != "ERROR"
    latest = list(islice(messages.newest_first(generation.observation.input), 2))
    if not latest:
        return replied
    if messages.role(latest[0]) != "user":
        return False
    if replied or len(latest) < 2:
        return replied
    # Some frameworks hand a tool's result back as a message from the user.
    answers_a_call = any(call.name in as_text(latest[1]) for call in before.calls)
    return messages.role(latest[1]) == "assistant" and not answers_a_call


def mark_writes(
    calls: list[ToolCall],
    spawns: list[Spawn],
    resumed: list[Spawn],
    turns: Turns,
    reads: Collection[str],
    writes: Collection[str],
) -> bool:
    """Sets `ToolCall.repeats` and `Spawn.writes`. False when writes that may be equal lack arguments."""
    launches = {spawn.call for spawn in spawns}
    are_tools_traced = any(call.span for call in calls if call not in launches)
    seen: dict[Hashable, ToolCall] = {
        (turns.of(each.call), key): call for each in resumed for key, call in each.writes.items()
    }
    unseen: list[str] = []
    for call in calls:
        if call in launches or not is_write(call, reads, writes):
            continue
        has_run = not is_pause(call.span) if call.span else not are_tools_traced and call.result is not None
        if not has_run:
            continue
        if not (key := call_key(call)):
            unseen.append(call.name)
            continue
        outermost, worker, failed = call, call.worker, call.failed
        while worker:
            (worker.failed_writes if failed else worker.writes).setdefault(key, call)
            outermost, worker = worker.call, worker.caller
        if not failed and (earlier := seen.setdefault((turns.of(outermost), key), call)) is not call:
            call.repeats = earlier
    return len(unseen) == len(set(unseen))


def is_write(call: ToolCall, reads: Collection[str] = (), writes: Collection[str] = ()) -> bool:
    if call.name in writes or call.name in reads:
        return call.name in writes
    metadata = call.node.observation.metadata if call.span else {}
    if (mark := metadata.get("read_only", metadata.get("readOnlyHint"))) in (True, "true", "True"):
        return False
    if (
        call.is_question
        or is_handoff_span(call.node.observation)
        or messages.hands_off(call.name, call.result)
    ):
        return False
    return mark is not None or not is_named_like_a_read(call.name)


def call_key(call: ToolCall) -> bytes | None:
    """Equal for two calls of one tool with the same arguments. None where the trace hides them."""
    args = call.args
    if args is None or _is_masked(args):
        return None
    if isinstance(args, dict) and not _CREDENTIALS.isdisjoint(args):
        args = {name: value for name, value in args.items() if name not in _CREDENTIALS}
    try:
        return msgspec.json.encode([call.name, args], order="deterministic")
    except (RecursionError, ValueError):  # They are nested too deeply to compare.
        return None


def _is_masked(value: object) -> bool:
    """Two values that were both hidden from the trace are not known to be equal."""
    if isinstance(value, dict):
        for item in value.values():
            if isinstance(item, str) and item and _is_mask(item):
                return True
    return isinstance(value, str) and _is_mask(value)


def _is_mask(text: str) -> bool:
    return not text.strip("*") or text.strip("<>[]_").lower() in ("redacted", "masked")


@dataclass(slots=True)
class _Finished:
    """The workers that one caller has had in one turn, but for those that failed."""

    by_goal: dict[tuple[str, str], Spawn] = field(default_factory=dict)
    by_write: dict[bytes, Spawn] = field(default_factory=dict)
    by_worker: dict[str, list[Spawn]] = field(default_factory=lambda: defaultdict(list))
    latest: Spawn | None = None

    def add(self, spawn: Spawn, worker: str, goal: str) -> None:
        if not (earlier := self.by_goal.get((worker, goal))) or not earlier.succeeded:
            self.by_goal[worker, goal] = spawn
        if spawn.succeeded:
            self.by_write.update({key: spawn for key in spawn.writes if key not in self.by_write})
        self.by_worker[worker].append(spawn)
        self.latest = spawn


def mark_repeats(spawns: list[Spawn], resumed: list[Spawn], turns: Turns) -> bool:
    """Sets what each spawn repeats, and `Generation.wasted`. False when the trace hides what would decide.

    `resumed` are the successes from before a pause, which an earlier trace holds.
    """
    scopes: dict[Hashable, _Finished] = defaultdict(_Finished)
    sees_results = any(spawn.succeeded for spawn in spawns)
    certain = True
    for spawn in [*resumed, *spawns] if len(resumed) + len(spawns) > 1 else ():
        finished, worker = scopes[spawn.caller, turns.of(spawn.call)], spawn.worker
        # The key of a gate's `job=` comes before the words.
        goal = spawn.goal_key = spawn.gate_says("job") or (spelling(spawn.goal) if _sees_goal(spawn) else "")
        if finished.latest:
            _compare(spawn, worker, goal, finished)
        if earlier := spawn.may_repeat:
            certain &= _sees_goal(spawn) and (bool(earlier.succeeded) or sees_results)
            spawn.may_repeat = earlier if _sees_goal(spawn) or spawn.writes else None
        if spawn.succeeded is not False:
            finished.add(spawn, worker, goal)

    asked: dict[Generation, list[Spawn]] = defaultdict(list)
    for spawn in spawns:
        if spawn.call.generation:
            asked[spawn.call.generation].append(spawn)
    for generation, attempts in asked.items():
        # A cap refuses a call before it can leave evidence, and the turn has achieved nothing all the same.
        done = [s.repeats or (s.may_repeat if s.reason == "worker_cap" else None) for s in attempts]
        generation.wasted = all(job and job.call.generation is not generation for job in done)
    return certain


def _sees_goal(spawn: Spawn) -> bool:
    return spawn.call.is_handoff or (spawn.call.args is not None and not _is_masked(spawn.call.args))


def _compare(spawn: Spawn, worker: str, goal: str, finished: _Finished) -> None:
    same, own_jobs = finished.by_goal.get((worker, goal)), finished.by_worker[worker]
    if spawn.outcome == "gate_return":  # The gate returns only a success, so it vouches for the result.
        return _set_repeat(spawn, same or (own_jobs[-1] if own_jobs else finished.latest), "gate_return")
    # The planner told a gate that there is more to do, and the gate let the call through.
    declared = isinstance(spawn.call.args, dict) and spawn.call.args.get("follow_up")
    was_released = bool(declared) and spawn.is_gated and spawn.outcome == "worker"
    if same and same.succeeded and goal and not was_released:
        spawn.gate_would_stop = True
        return _set_repeat(spawn, same, "same_goal")

    shared = [key for key in (*spawn.writes, *spawn.failed_writes) if key in finished.by_write]
    author = finished.by_write[shared[0]] if shared else None
    wrote_nothing_new = all(key in finished.by_write for key in spawn.writes)
    is_rerun = bool(own_jobs) and not goal and _is_rerun(spawn, own_jobs[-1], finished)
    if (
        author
        and wrote_nothing_new
        and author.worker == worker
        and (is_rerun or _shows_one_job(spawn, author))
    ):
        spawn.gate_would_stop = not was_released and (is_rerun or _would_be_held(spawn, own_jobs))
        return _set_repeat(spawn, author, "same_write")
    if is_rerun and not spawn.writes and not was_released and _did_nothing_new(spawn, own_jobs[-1]):
        spawn.gate_would_stop = True
        return _set_repeat(spawn, own_jobs[-1], "nothing_new")

    if author:
        spawn.may_repeat = author
    elif same and goal:
        spawn.may_repeat = same
    elif not spawn.is_peer and not spawn.gate_says("job"):
        unclear = (each for each in reversed(own_jobs[-_LOOK_BACK:]) if not _is_other_job(spawn, each))
        spawn.may_repeat = next(unclear, None)
    return None


def _shows_one_job(spawn: Spawn, author: Spawn) -> bool:
    """Any worker may make a write with no arguments, or one that two plainly different jobs both made."""
    has_arguments = any(call.args for call in (spawn.writes | spawn.failed_writes).values())
    return has_arguments and not differs_only_in_details(spawn.goal, author.goal)


def actions(spawn: Spawn) -> set[bytes | None]:
    """Every call that a worker asked for, reads included. With no goal, only these tell two jobs apart."""
    return {call_key(call) for call in spawn.calls if not call.is_handoff}


def _did_nothing_new(spawn: Spawn, earlier: Spawn) -> bool:
    """False also where the trace hides what the worker asked for."""
    if any(each.is_blind for each in spawn.generations):
        return False
    return None not in (done := actions(spawn)) and done <= actions(earlier)


def _set_repeat(spawn: Spawn, earlier: Spawn | None, evidence: Evidence) -> None:
    spawn.repeats, spawn.evidence = earlier, evidence


def _is_rerun(spawn: Spawn, earlier: Spawn, finished: _Finished) -> bool:
    """A spawn with no goal is the same job if no other result and no new input has come since."""
    if finished.latest is not earlier or not earlier.succeeded or not _sees_goal(spawn):
        return False
    return not (spawn.is_graph_node and _are_side_by_side(spawn, earlier)) and _brief(spawn) in (
        "",
        _brief(earlier),
    )


def _would_be_held(spawn: Spawn, own_jobs: list[Spawn]) -> bool:
    """A gate holds a goal that may be a rewording of an earlier message's. A node has nobody to ask."""
    return not spawn.is_graph_node and any(
        not _are_side_by_side(spawn, each) and not swaps_a_detail(spawn.goal, each.goal)
        for each in own_jobs[-_LOOK_BACK:]
    )


def _is_other_job(spawn: Spawn, earlier: Spawn) -> bool:
    """Whether both wrote and their writes differ, or it fans out beside the other, or swaps a detail."""
    if (spawn.writes and earlier.writes) or _are_side_by_side(spawn, earlier):
        return True
    return swaps_a_detail(spawn.goal or _brief(spawn), earlier.goal or _brief(earlier))


def _are_side_by_side(one: Spawn, other: Spawn) -> bool:
    """Whether one message, or one step of a graph, launched both."""
    if one.is_graph_node and other.is_graph_node:
        return _step(one.node) == _step(other.node)
    if not (asker := one.call.generation) or asker is not other.call.generation:
        return False
    # Summed model calls do not show which of them asked, so only the time tells.
    return not asker.is_summed or at_one_time(one.node.observation, other.node.observation)


def _step(node: Node) -> object:
    return node.observation.metadata.get("langgraph_step")


def _brief(spawn: Spawn) -> str:
    """The last thing that the user, or the router in the user's place, said to the worker."""
    return messages.latest_request(spawn.generations[0].observation.input) if spawn.generations else ""


def handed_down(spawns: list[Spawn]) -> list[Spawn]:
    """The workers that were given their caller's own goal, unchanged."""
    return [
        spawn
        for spawn in spawns
        if spawn.outcome == "worker"
        and spawn.caller
        and _sees_goal(spawn)
        and spelling(messages.main_text(spawn.goal)) == spelling(messages.main_text(spawn.caller.goal)) != ""
    ]
