"""Which writes ran twice, and which spawn attempts asked again for work that had already succeeded.

The gate's rules decide what the same goal and the same write are. A worker is a duplicate only on evidence:
the goal of a job whose result still held, or nothing but writes that an earlier job had made. Where nothing
shows either way, it is a possible duplicate.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator

from msgspec import Struct

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.actions import call_key
from handoff_gate_evals.analysis.gate_play import (
    AgentTurn,
    Play,
    are_side_by_side,
    brief,
    is_in_sight,
)
from handoff_gate_evals.analysis.parts import Evidence, Generation, Spawn, ToolCall
from handoff_gate_evals.analysis.turns import Turns
from handoff_gate_evals.analysis.twice import surest_original
from handoff_gate_rules.goals import Goal, compare, share_of_words
from handoff_gate_rules.launches import LIKELY_SHARE, Decision, Hold, Launch, Refuse, Return, Twin

_LOOK_BACK = 20
"""How many of a worker's finished jobs an unclear goal is compared with. It keeps the work linear."""
_BROWSES = re.compile(
    r"browser|click|scroll|navigate|screenshot|(input|type)_text|page_(up|down)|(visit|go_?to)", re.I
)
"""What such a call does depends on the page, so equal arguments say nothing."""


def mark_repeats(
    spawns: list[Spawn], resumed: list[Spawn], calls: list[ToolCall], turns: Turns, is_langgraph: bool
) -> bool:
    """Sets what each spawn and call repeats, and what a gate would do with it.

    It changes them in place, since the judgement of each spawn builds on those before it.

    `resumed` are the successes from before a pause, which an earlier trace holds. The result is False when
    the trace hides what would decide.
    """
    by_agent: dict[Hashable, AgentTurn] = defaultdict(AgentTurn)
    for spawn in (*resumed, *spawns):
        by_agent[spawn.caller, turns.of(spawn.call)].spawns.append(spawn)
    callers = {spawn.caller for spawn in spawns}
    for call in calls:
        is_own_action = call.worker in callers and call.kind != "read" and call.fate != "unsent"
        if is_own_action and (turn := by_agent.get((call.worker, turns.of(call)))):
            turn.own_calls.append(call)

    sees_results = any(spawn.succeeded for spawn in spawns)
    certain = True
    for turn in by_agent.values():
        if len(turn.spawns) + len(turn.own_calls) > 1:
            _mark_turn(turn, is_langgraph)
    for spawn in spawns:
        if earlier := spawn.may_repeat:
            certain &= spawn.sees_goal and (bool(earlier.succeeded) or sees_results)
            spawn.may_repeat = earlier if spawn.sees_goal or _acts(spawn) else None
    return certain


def _mark_turn(turn: AgentTurn, is_langgraph: bool) -> None:
    play = Play(turn)
    in_doubt: dict[ToolCall, list[ToolCall]] = defaultdict(list)
    for call, earlier in play.stops.items():
        if not call.original:
            others = [each for each in in_doubt[earlier][-_LOOK_BACK:] if each.worker is not call.worker]
            call.original, call.doubt = surest_original(call, [earlier, *others])
            if call.doubt:  # Either may have been declined, so a third is compared with both.
                in_doubt[earlier].append(call)
    finished = _Finished(play)
    for spawn in turn.spawns:
        for call, first in finished.unknown_calls_repeated_by(spawn):
            call.original = call.original or first
        if likeness := finished.compare(spawn):
            if likeness.evidence:
                spawn.repeats, spawn.evidence = likeness.earlier, likeness.evidence
            else:
                spawn.may_repeat = likeness.earlier
        finished.add(spawn)

    workers = [spawn for spawn in turn.spawns if spawn.outcome == "worker"]
    # Until a gate blocks a worker, the turn goes behind it just as it did without it.
    goes_alike = is_langgraph and all(isinstance(play.decisions[spawn], Launch) for spawn in workers[:-1])
    if not (goes_alike and all(is_in_sight(spawn) and not spawn.is_graph_node for spawn in workers)):
        play = Play(turn, is_gated=True, sees_tools=is_langgraph)
    for call in play.stops:
        call.gate_would_stop = True
    for spawn in workers:
        decision = play.decisions[spawn]
        if not (spawn.is_gated or isinstance(decision, Launch)) and spawn.sees_goal:
            spawn.gate_would = "hold" if isinstance(decision, Hold | Refuse) else "return"
            for call in spawn.calls:
                call.gate_would_stop = True


class _Likeness(Struct, frozen=True):
    """The earlier spawn whose job a spawn repeats. With no evidence, it only may repeat it."""

    earlier: Spawn
    evidence: Evidence | None = None


class _Finished:
    """The workers that one agent has had so far in a turn, but for those that failed."""

    def __init__(self, play: Play) -> None:
        self._play = play
        self._by_goal: dict[str, Spawn] = {}
        self._by_worker: dict[str, list[Spawn]] = defaultdict(list)
        self._authors: dict[ToolCall, Spawn] = {}
        """The worker that made each call."""
        self._unknown_calls: dict[bytes, ToolCall] = {}
        self._latest: Spawn | None = None

    def add(self, spawn: Spawn) -> None:
        for call in spawn.calls:
            if call.kind == "unknown" and call.fate == "done" and call.key:
                self._unknown_calls.setdefault(call.key, call)
        if spawn.succeeded is False:
            return
        earlier = self._by_goal.get(goal := self._goal(spawn))
        if not (earlier and earlier.succeeded):
            self._by_goal[goal] = spawn
        if spawn.succeeded:
            self._authors.update(dict.fromkeys(spawn.calls, spawn))
        self._by_worker[spawn.worker].append(spawn)
        self._latest = spawn

    def unknown_calls_repeated_by(self, spawn: Spawn) -> Iterator[tuple[ToolCall, ToolCall]]:
        """Pairs each of its calls to a tool of unknown kind with an earlier worker's equal call."""
        for call in spawn.calls:
            first = self._unknown_calls.get(call.key) if call.kind == "unknown" and call.key else None
            if first and not (call.is_question or _BROWSES.search(call.name)):
                yield call, first

    def compare(self, spawn: Spawn) -> _Likeness | None:
        """Returns the finished job that the spawn repeats or may repeat, if there is one."""
        if not self._latest:
            return None
        decision, own_jobs = self._play.decisions[spawn], self._by_worker[spawn.worker]
        same = self._by_goal.get(goal) if (goal := self._goal(spawn)) else None
        if spawn.outcome == "gate_return":  # The gate returns only a success, so it vouches for the result.
            return _Likeness(same or (own_jobs[-1] if own_jobs else self._latest), "gate_return")
        if same and same.succeeded and _still_holds(same, decision):
            return _Likeness(same, "same_goal")

        if author := self._author_of_its_writes(spawn):
            return _Likeness(author, "same_write")
        was_released = isinstance(decision, Launch) and decision.answers is not None
        earlier = self._play.reruns.get(spawn)
        if earlier and not was_released and _did_nothing_new(spawn, earlier):
            return _Likeness(earlier, "nothing_new")

        if same and isinstance(decision, Launch) and decision.rerun and not was_released:
            return None  # It only reads, and its earlier result had gone stale.
        authors = [self._authors[c.original] for c in spawn.calls if c.original in self._authors]
        doubts = [each for each in authors if each.writes and spawn.writes]
        if suspect := doubts[0] if doubts else same:
            return _Likeness(suspect)
        if spawn.is_peer or spawn.gate_says("job"):
            return None
        recent = reversed(own_jobs[-_LOOK_BACK:])
        return next((_Likeness(job) for job in recent if not self._is_other_job(spawn, job)), None)

    def _goal(self, spawn: Spawn) -> str:
        """Equal for the same job. It is empty where there is no goal, or the trace hides it."""
        attempt = self._play.attempts[spawn]
        return attempt.job or (attempt.fingerprint if attempt.words and attempt.words.spelling else "")

    def _author_of_its_writes(self, spawn: Spawn) -> Spawn | None:
        """The earlier worker whose job this is, if the spawn made or tried its writes and made no other."""
        writes = spawn.writes
        repeated = [call for call in writes if call.original in self._authors]
        if not repeated or any(call.fate == "done" and not call.original for call in writes):
            return None
        author = self._authors[repeated[0].original or repeated[0]]
        if spawn in self._play.reruns:
            return author
        ours, theirs = self._play.attempts[spawn], self._play.attempts[author]
        # Any worker may make a write with no arguments, or one that two plainly different jobs both need.
        are_different = self._play.history.likeness(ours, theirs) == "different"
        if are_different or not any(call.args for call in repeated):
            return None
        is_identical = all(call.original and call.key == call.original.key for call in repeated)
        if not (spawn.goal and ours.words and theirs.words):
            return author if is_identical and author.worker == spawn.worker else None
        if not is_identical and _asks_for_both(self._play.history.request, ours.words, theirs.words):
            return None
        is_alike = author.worker == spawn.worker or share_of_words(ours.words, theirs.words) >= LIKELY_SHARE
        return author if is_alike else None

    def _is_other_job(self, spawn: Spawn, earlier: Spawn) -> bool:
        """Whether it fans out beside the other, or the two acted differently, or its goal is another."""
        acts, earlier_acts = _acts(spawn), _acts(earlier)
        if are_side_by_side(spawn, earlier) or (acts and earlier_acts and not acts <= earlier_acts):
            return True
        history, attempts = self._play.history, self._play.attempts
        if spawn.goal and earlier.goal:
            return history.likeness(attempts[spawn], attempts[earlier]) == "different"
        ours, theirs = (Goal({"goal": brief(each)}) for each in (spawn, earlier))
        return compare(ours, theirs, history.request) == "different"


def _still_holds(job: Spawn, decision: Decision) -> bool:
    """Whether the job's result would have served. That of a worker with no tools cannot have gone stale."""
    only_wrote_text = job.generations and not job.calls and job.ending != "pending"
    return isinstance(decision, Return | Twin) or (isinstance(decision, Hold) and bool(only_wrote_text))


def _asks_for_both(request: Goal, one: Goal, other: Goal) -> bool:
    """Whether each goal has words of the user's that the other lacks. The gate's guess is then no proof."""
    ours, theirs = (goal.content_words & request.content_words for goal in (one, other))
    return bool(ours - theirs and theirs - ours)


def _acts(spawn: Spawn) -> set[bytes]:
    return {call.key for call in spawn.calls if call.key and call.fate == "done"}


def _every_call(spawn: Spawn) -> set[bytes | None]:
    """Every call that a worker asked for, reads included. With no goal, only these tell two jobs apart."""
    return {call_key(call) for call in spawn.calls if not call.is_handoff}


def _did_nothing_new(spawn: Spawn, earlier: Spawn) -> bool:
    """Whether the earlier worker made every call that this one did. False if the trace hides them."""
    if any(each.is_blind for each in spawn.generations):
        return False
    return None not in (done := _every_call(spawn)) and done <= _every_call(earlier)


def find_wasted_turns(spawns: list[Spawn]) -> Iterator[Generation]:
    """The planner's model calls whose every spawn attempt asked for work that was already done."""
    is_wasted: dict[Generation, bool] = {}
    for spawn in spawns:
        if asker := spawn.call.generation:
            # A cap refuses a call before it can leave evidence, and the turn has achieved nothing even so.
            job = spawn.repeats or (spawn.may_repeat if spawn.reason == "worker_cap" else None)
            was_done = job is not None and job.call.generation is not asker
            is_wasted[asker] = was_done and is_wasted.get(asker, True)
    return (generation for generation, wasted in is_wasted.items() if wasted)


def handed_down(spawns: list[Spawn]) -> list[Spawn]:
    """The workers that were given their caller's own goal, unchanged."""
    return [
        spawn
        for spawn in spawns
        if spawn.outcome == "worker"
        and spawn.caller
        and spawn.sees_goal
        and _spelling(spawn) == _spelling(spawn.caller) != ""
    ]


def _spelling(spawn: Spawn) -> str:
    return Goal({"goal": messages.main_text(spawn.goal)}).spelling
