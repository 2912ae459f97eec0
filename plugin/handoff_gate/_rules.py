"""The gate's rules. `decide` takes what the run has done and one planner message, and changes nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from handoff_gate._goals import Goal, Likeness, compare, rewords, split_worker
from handoff_gate._outcome import json_object
from handoff_gate._record import Entry, State, digest, kind_of

MOST_RERUNS = 5
"""How often `follow_up` can release the very same goal after it has succeeded."""
PATIENCE = 3
"""No run goes on past this many times `max_replays` wasted turns."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    follow_ups: int | None
    """The most jobs after the first. Each key that `job=` gives has its own count."""
    max_failures: int
    relaunches_unknown: bool


class Spawn(NamedTuple):
    """One call, as the rules see it."""

    key: str
    tool: str
    goal: str
    """The arguments as JSON, without `follow_up`."""
    fingerprint: str
    job: str = ""
    follow_up: str = ""
    """A digest of what the planner declared, or "" if it declared nothing."""
    can_be_asked: bool = True
    """False if code made the call, so that no planner could answer a hold."""
    has_new_input: bool = False
    """For a call with no goal, whether anything has come in since this worker's last result."""

    def entry(self, reason: State, **more: Any) -> Entry:
        return Entry(self.key, self.tool, reason, self.fingerprint, self.job, self.goal, **more)


@dataclass(frozen=True)
class Launch:
    rerun: int = 0
    """How often the same goal has succeeded before."""
    is_follow_up: bool = False
    origin: str = ""
    """The fingerprint of the failed attempt that this launch retries in other words."""


PLAIN_LAUNCH = Launch()


@dataclass(frozen=True)
class Return:
    result: Entry
    can_rerun: bool = False


@dataclass(frozen=True)
class Hold:
    """The planner is asked what is new, beside the jobs in `doubts`."""

    reason: Literal["possible_duplicate", "may_have_acted"]
    doubts: Sequence[Entry]
    otherwise: Launch = PLAIN_LAUNCH
    """What to do if `same_job=` clears the doubts."""


@dataclass(frozen=True)
class Refuse:
    reason: Literal["too_many_failures", "too_many_jobs", "outcome_unknown"]
    causes: Sequence[Entry]


@dataclass(frozen=True)
class Twin:
    """An earlier call in the same message is for the same job, and this one gets its result.

    A lock would not do: each waiting twin would ask a human again, and would run again after a crash.
    """

    first: Spawn


@dataclass(frozen=True)
class Wait:
    """Another task or process is running what may be the same job."""


Decision = Launch | Return | Hold | Refuse | Twin | Wait


def decide(past: Sequence[Entry], spawns: Sequence[Spawn], rules: Rules, request: str = "") -> list[Decision]:
    """The decision on each call of one message. Every task of the step works out the same list.

    Args:
        past: The run's attempts before this message, oldest first.
        spawns: The message's calls, in order.
        rules: The gate's options.
        request: What the user asked for.
    """
    decisions: list[Decision] = []
    launched: dict[str, dict[str, Spawn]] = {}
    for spawn in spawns:
        beside = launched.setdefault(spawn.job, {})
        earlier = [entry for entry in past if entry.job == spawn.job]
        identity = "" if rules.follow_ups == 0 else spawn.fingerprint
        if identity in beside:
            decisions.append(Twin(beside[identity]))
            continue
        decision = _decide_one(spawn, earlier, beside.values(), rules, request)
        if isinstance(decision, Launch):
            beside[identity] = spawn
            # Only one call can be a failed job's retry. Two jobs must not share its idempotency key.
            if decision.origin and decision.origin in _jobs_taken(spawn, spawns, decisions, earlier):
                decision = replace(decision, origin="")
        decisions.append(decision)
    return decisions


def _jobs_taken(
    spawn: Spawn, spawns: Sequence[Spawn], decided: list[Decision], past: list[Entry]
) -> set[str]:
    """The jobs that a message's other calls retry: in the same words, or in others and ahead of this call."""
    others = {other.fingerprint for other in spawns} - {spawn.fingerprint}
    taken = {entry.first_wording for entry in _unfinished(past) if entry.fingerprint in others}
    return taken | {decision.origin for decision in decided if isinstance(decision, Launch)}


def _decide_one(
    spawn: Spawn, past: list[Entry], beside: Collection[Spawn], rules: Rules, request: str
) -> Decision:
    is_one_job = rules.follow_ups == 0
    same, related = (past, past) if is_one_job else _alike(spawn, past, request)
    if not (related or beside or spawn.follow_up) and (rules.follow_ups is None or not past):
        return PLAIN_LAUNCH  # Nothing in the run is like it, which is the usual case.
    successes = [entry for entry in same if entry.succeeded]
    is_declared = bool(spawn.follow_up) and any(_asked_for_follow_up(spawn, entry) for entry in past)

    if successes and not (spawn.has_new_input and not is_one_job):
        can_rerun = spawn.can_be_asked and not is_one_job and len(successes) <= MOST_RERUNS
        if not (can_rerun and _answers_its_return(spawn, same)):
            return Return(successes[-1], can_rerun and _has_room(past, beside, rules))
        is_declared = True
    if any(entry.reason == "running" for entry in related):
        return Wait()
    if not _has_room(past, beside, rules):
        return Refuse("too_many_jobs", [entry for entry in past if entry.succeeded])
    if not rules.relaunches_unknown and (block := _after_doubt(spawn, related, same)):
        return block

    failures = [entry for entry in _since_success(same if is_declared else related) if entry.failed]
    if len({entry.step for entry in failures}) >= rules.max_failures:
        return Refuse("too_many_failures", failures)
    retried = _nearest(spawn, _unfinished(related))
    origin = retried.first_wording if retried else spawn.fingerprint
    launch = Launch(len(successes), is_declared, "" if origin == spawn.fingerprint else origin)
    if spawn.can_be_asked and not is_declared and (doubts := _doubts(spawn, related, same, beside)):
        return Hold("possible_duplicate", doubts, launch)
    return launch


def _alike(spawn: Spawn, past: list[Entry], request: str) -> tuple[list[Entry], list[Entry]]:
    """The attempts at the same goal, and all those that are not plainly another job."""
    same, related = [], []
    for entry in past:
        if (grade := _likeness(spawn, entry, request)) != "sibling":
            related.append(entry)
            if grade == "same":
                same.append(entry)
    return same, related


def _likeness(spawn: Spawn, entry: Entry, request: str) -> Likeness:
    if entry.tool != spawn.tool:
        return "sibling"
    if entry.fingerprint == spawn.fingerprint or entry.goal == spawn.goal:
        return "same"
    if not spawn.can_be_asked:  # Version 1 stored no fingerprint, and made up a goal for a plain edge.
        return "same" if spawn.goal == "{}" and not entry.fingerprint else "sibling"
    new, old = parse(spawn.tool, spawn.goal), parse(entry.tool, entry.goal)
    if not new or not old:
        return "unclear"
    return compare(new[1], old[1], _request(request)) if new[0] == old[0] else "sibling"


def _asked_for_follow_up(spawn: Spawn, entry: Entry) -> bool:
    """Models fill optional arguments from habit, so `follow_up` counts only after its worker's first hold."""
    was_asked = entry.held or entry.reason == "too_many_failures"
    return was_asked and entry.tool == spawn.tool and worker_of(entry) in (worker_of(spawn), spawn.tool)


def _answers_its_return(spawn: Spawn, same: list[Entry]) -> bool:
    """Whether the goal was returned since it last succeeded, and the planner now has something new to say."""
    was_returned = any(entry.reason == "duplicate" for entry in _since_success(same))
    return was_returned and spawn.follow_up not in ("", *(entry.habit for entry in same))


def _has_room(past: list[Entry], beside: Collection[Spawn], rules: Rules) -> bool:
    return rules.follow_ups is None or sum(e.succeeded for e in past) + len(beside) <= rules.follow_ups


def _after_doubt(spawn: Spawn, related: list[Entry], same: list[Entry]) -> Decision | None:
    """Blocks the retry of a worker that was cut off, or that failed after it had begun to act."""
    if unknown := [entry for entry in same if entry.reason == "cancelled"]:
        return Refuse("outcome_unknown", unknown)
    doubts = [entry for entry in _unfinished(related) if entry.acted or entry.reason == "cancelled"]
    if not doubts:
        return None
    # The planner must have been shown the newest tool calls before its declaration can count.
    since_it_acted = takewhile(lambda entry: not entry.acted or entry.reason == "cancelled", related[::-1])
    if spawn.follow_up and any(entry.reason == "may_have_acted" for entry in since_it_acted):
        return None
    return Hold("may_have_acted", doubts)


def _doubts(spawn: Spawn, related: list[Entry], same: list[Entry], beside: Collection[Spawn]) -> list[Entry]:
    """The finished jobs, and the calls in the same message, of which this call may be a rewording."""
    if tries := [entry for entry in _since_success(same) if entry.failed]:
        # This goal has been let through before, so only what has finished since then is in doubt.
        later = takewhile(lambda entry: entry.step != tries[-1].step, related[::-1])
        related = list(later)[::-1]
    doubts = [entry for entry in related if entry.succeeded]
    new = parse(spawn.tool, spawn.goal)
    for other in beside:
        if new and (old := parse(other.tool, other.goal)) and new[0] == old[0] and rewords(new[1], old[1]):
            doubts.append(other.entry("running"))
    return doubts


def _unfinished(entries: list[Entry]) -> list[Entry]:
    """The failed and cancelled attempts that no retry has made good. Another job's success does not."""
    unfinished: list[Entry] = []
    for entry in entries:
        if entry.succeeded:
            job = entry.fingerprint, entry.first_wording
            unfinished = [e for e in unfinished if e.fingerprint not in job and e.first_wording not in job]
        elif entry.failed or entry.reason == "cancelled":
            unfinished.append(entry)
    return unfinished


def _nearest(call: Spawn | Entry, entries: list[Entry]) -> Entry | None:
    """The entry with the call's goal, or else the one whose goal has the most words in common with it."""
    return max(
        entries, key=lambda e: (e.fingerprint == call.fingerprint, _shared_words(call, e)), default=None
    )


def _shared_words(call: Spawn | Entry, entry: Entry) -> int:
    new, old = parse(call.tool, call.goal), parse(entry.tool, entry.goal)
    return len(new[1].content_words & old[1].content_words) if new and old else 0


def _since_success(entries: list[Entry]) -> list[Entry]:
    return list(takewhile(lambda entry: not entry.succeeded, entries[::-1]))[::-1]


def wasted_turns(entries: Sequence[Entry], rules: Rules) -> int:
    """The planner's turns in which a call was blocked. The count starts again whenever a worker runs.

    A planner that goes down a list of finished jobs may yet reach a new one. So the turns in which each of
    those jobs is first returned count as one.
    """

    def resets(entry: Entry) -> bool:
        return entry.succeeded or kind_of(entry.reason) in ("launch", "stop")

    blocked = [entry for entry in takewhile(lambda e: not resets(e), reversed(entries)) if entry.blocked]
    if not blocked:
        return 0
    turns = {entry.step for entry in blocked} - {entry.step for entry in entries if resets(entry)}
    first_returns = {
        (entry.job, "" if rules.follow_ups == 0 else entry.fingerprint): entry.step
        for entry in blocked
        if entry.reason == "duplicate"
    }
    return len(turns) - max(len(turns.intersection(first_returns.values())) - 1, 0)


def is_stuck(entries: Sequence[Entry], rules: Rules, max_replays: int) -> bool:
    """Whether to give up on the planner. It may first answer a hold that it has not had before."""
    if (turns := wasted_turns(entries, rules)) < max_replays:
        return False
    last = entries[-1].step
    asked_before = {entry.fingerprint for entry in entries if entry.held and entry.step != last}
    has_new_hold = any(e.held and e.step == last and e.fingerprint not in asked_before for e in entries)
    return turns >= PATIENCE * max_replays or not has_new_hold


def left_undone(entries: Sequence[Entry]) -> list[Entry]:
    """The blocked calls whose job, as far as the gate can tell, never ran. Each goal is given once."""
    undone: dict[str, Entry] = {}
    for entry in entries:
        if entry.succeeded or kind_of(entry.reason) == "launch":
            for released in _released_by(entry, list(undone.values())):
                del undone[released.fingerprint]
        elif entry.blocked and not _has_run(entry, entries):
            undone[entry.fingerprint] = entry
    return list(undone.values())


def _has_run(blocked: Entry, entries: Sequence[Entry]) -> bool:
    """Whether a call was blocked because this very job had succeeded, or had failed too often."""
    if blocked.reason == "duplicate":
        return any(_compared(blocked, entry) == "same" for entry in entries if entry.succeeded)
    if blocked.reason == "too_many_failures":
        return any(_compared(blocked, entry) == "same" for entry in entries if entry.failed)
    return False


def _released_by(ran: Entry, undone: list[Entry]) -> list[Entry]:
    """The blocked calls whose job `ran` is. A follow-up in other words answers one hold, and not them all."""
    if same := [entry for entry in undone if _compared(entry, ran) == "same"]:
        return same
    held = [e for e in undone if e.held and ran.is_follow_up and _compared(e, ran) == "unclear"]
    nearest = _nearest(ran, held)
    return [nearest] if nearest and _shared_words(ran, nearest) else []


def _compared(blocked: Entry, ran: Entry) -> Likeness:
    if ran.fingerprint == blocked.fingerprint or (ran.job and ran.job == blocked.job):
        return "same"
    return _likeness(Spawn(blocked.key, blocked.tool, blocked.goal, blocked.fingerprint), ran, "")


@lru_cache(maxsize=512)
def parse(tool: str, arguments: str) -> tuple[str, Goal] | None:
    """The worker and the goal of a call, or None if its arguments were lost or cut."""
    if (fields := json_object(arguments)) is None:
        return None
    worker, goal = split_worker(tool, fields)
    return worker, Goal(goal)


def worker_of(call: Spawn | Entry) -> str:
    parsed = parse(call.tool, call.goal)
    return parsed[0] if parsed else call.tool


def fingerprint_of(tool: str, arguments: str) -> str:
    parsed = parse(tool, arguments)
    return digest(f"{parsed[0]}\n{parsed[1].spelling}" if parsed else f"{tool}\n{arguments}")


@lru_cache(maxsize=32)
def _request(text: str) -> Goal:
    return Goal({"request": text})
