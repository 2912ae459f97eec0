"""Decides whether a call starts a worker. Nothing here changes the history.

| Beside an earlier job of its worker, the call has | Watched job                         | Unseen job |
|---------------------------------------------------|-------------------------------------|------------|
| the same goal                                     | return                              | return     |
| the same goal, after other work changed something | launch if it only read, else return | hold       |
| a likely rewording                                | hold                                | hold       |
| an unclear goal                                   | launch                              | hold       |
| plainly another goal                              | launch                              | launch     |
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.goals import share_of_words
from handoff_gate_rules.history import History
from handoff_gate_rules.writes import keeps_what_was_written

LIKELY_SHARE = 0.6
"""A goal may be a likely rewording if this share of its content words comes from the earlier goal."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The gate's options, as far as they bear on a decision."""

    tools: Collection[str]
    follow_ups: int | None = None
    """The most jobs after the first. Each key that `job=` gives has its own count."""
    max_failures: int = 3
    relaunches_unknown: bool = False

    @property
    def is_once(self) -> bool:
        """Whether all calls with one key are one job, however they are worded."""
        return self.follow_ups == 0


@dataclass(frozen=True)
class Launch:
    rerun: int = 0
    """How often the same job has succeeded before."""
    answers: Attempt | None = None
    """The blocked call, or the launch with stopped writes, that the planner has released."""
    origin: str = ""
    """The fingerprint of the failed attempt that this launch retries in other words."""


@dataclass(frozen=True)
class Return:
    result: Attempt
    can_rerun: bool = False
    is_stale: bool = False
    """Whether other work has changed something since."""


@dataclass(frozen=True)
class Hold:
    """The planner is shown the jobs in `doubts`, most alike last, and is asked what is new."""

    reason: Literal["possible_duplicate", "may_have_acted", "outcome_unknown"]
    doubts: Sequence[Attempt]
    can_release: bool = True
    otherwise: Launch | None = None
    """What to do if `same_job=` finds that the call is none of those jobs."""


@dataclass(frozen=True)
class Refuse:
    reason: Literal["too_many_failures", "too_many_jobs", "invalid_call"]
    causes: Sequence[Attempt] = ()


@dataclass(frozen=True)
class Twin:
    """An earlier call in the same message is for the same job, and this one gets its result.

    A lock would not do: each waiting twin would ask a human again, and would run again after a crash.
    """

    first: Attempt


@dataclass(frozen=True)
class Wait:
    """Another task or process is running what may be the same job."""

    running: Attempt


Decision = Launch | Return | Hold | Refuse | Twin | Wait


def decide(history: History, call: Attempt, rules: Rules) -> Decision:
    """The decision on one call, as things stand now. It sees what an earlier try of the call has done."""
    return _Weighing(history, call, rules, sees_own_step=True).decide()


def decide_message(history: History, calls: Sequence[Attempt], rules: Rules) -> list[Decision]:
    """The decision on each call of one message.

    It ignores what those calls have done so far, so every task of the step works out the same list.
    """
    decisions: list[Decision] = []
    firsts: dict[tuple[str, str], Attempt] = {}
    wordings: dict[tuple[object, ...], Attempt] = {}
    launches = Counter[str]()
    taken = {call.fingerprint for call in calls}
    for call in calls:
        identity = call.job, "" if rules.is_once else call.fingerprint
        if identity in firsts:
            decisions.append(Twin(firsts[identity]))
            continue
        decision = _Weighing(history, call, rules, launched_ahead=launches[call.job], taken=taken).decide()
        names = _near_identical(call)
        beside = [wordings[name] for name in names if name in wordings]
        if beside and isinstance(decision, Launch) and not decision.answers:
            decision = Hold("possible_duplicate", beside[:1])
        if isinstance(decision, Launch | Wait):
            firsts[identity] = call
            wordings |= dict.fromkeys(names, call)
            launches[call.job] += 1
        if isinstance(decision, Launch):  # One call at most answers a block, or retries a failed job.
            taken |= {decision.origin, decision.answers.fingerprint if decision.answers else ""} - {""}
        decisions.append(decision)
    return decisions


def _near_identical(call: Attempt) -> list[tuple[object, ...]]:
    """Names that two goals share if they differ only in a label, or only in the verb of a payment."""
    if call.is_payload or not call.words:
        return []
    return [(call.worker, call.job, name) for name in (call.words.brief, call.words.gist) if name]


class _Weighing:
    """One call, and the earlier attempts that bear on it.

    Attributes:
        same: This turn's attempts at the same job.
        related: Those, and the worker's other attempts that are not plainly another job.
        inherited: The like of `related` from the turn before, if that was cut off.
        block: What the call's `follow_up` answers, if anything.
    """

    def __init__(
        self,
        history: History,
        call: Attempt,
        rules: Rules,
        *,
        sees_own_step: bool = False,
        launched_ahead: int = 0,
        taken: Collection[str] = (),
    ) -> None:
        self.history, self.call, self.rules = history, call, rules
        self.sees_own_step, self.launched_ahead, self.taken = sees_own_step, launched_ahead, taken
        self.same: list[Attempt] = []
        self.related: list[Attempt] = []
        self.inherited: list[Attempt] = []
        for earlier in (
            history.of_job(call.job) if rules.is_once else history.alike(call, needs_own_step=False)
        ):
            if earlier.job == call.job and earlier.tool in rules.tools:
                self._file(earlier)
        self.block = self._answered_block() if call.follow_up else None

    def _file(self, earlier: Attempt) -> None:
        call = self.call
        is_one_job = self.rules.is_once and not earlier.is_inherited
        if earlier.step == call.step:  # The message's other jobs stand beside this one, and not before it.
            is_own = is_one_job or earlier.fingerprint == call.fingerprint or earlier.goal == call.goal
            if not (self.sees_own_step and is_own and not earlier.blocked):
                return
        if not is_one_job and earlier.worker != call.worker and (earlier.words or earlier.tool != call.tool):
            return
        likeness = "same" if is_one_job else self.history.likeness(call, earlier)
        starts_afresh = call.is_payload or self.rules.relaunches_unknown
        if likeness == "different" or (earlier.is_inherited and starts_afresh):
            return
        (self.inherited if earlier.is_inherited else self.related).append(earlier)
        if likeness == "same" and not earlier.is_inherited:
            self.same.append(earlier)

    def decide(self) -> Decision:
        if not (self.related or self.inherited) and self._has_room():
            return Launch()
        successes = [earlier for earlier in self.same if earlier.succeeded]
        setbacks = [
            earlier for earlier in (*self.inherited, *self.related) if earlier.failed or earlier.cut_off
        ]
        has_failed_since = (
            setbacks and not self.rules.is_once and any(e.failed for e in _since_success(self.same))
        )
        # A step that is run again gets the result that it had, even if the job has run again since.
        results = [each for each in successes if each.step == self.call.step] or successes
        if results and not has_failed_since and (block := self._after_success(results[-1])):
            return block
        if running := next((earlier for earlier in self.related if earlier.reason == "running"), None):
            return Wait(running)
        if not (self._has_room() or (successes and self.rules.is_once)):
            return Refuse("too_many_jobs", self._jobs_so_far())
        if setbacks and (stop := self._after_setback()):
            return stop

        launch = Launch(len(successes), self.block, self._origin() if setbacks else "")
        if successes or self.block or self.call.is_payload or not (doubts := self._possible_originals()):
            return launch
        if self.call.follow_up and all(doubt.only_read for doubt in doubts) and self._was_asked():
            return launch  # A wrong launch costs only a worker here, so the planner is not asked every time.
        return Hold("possible_duplicate", self._most_alike_last(doubts), otherwise=launch)

    def _after_success(self, result: Attempt) -> Return | Hold | None:
        """What a call gets whose job has already run. None means that the job may run again."""
        call, is_once = self.call, self.rules.is_once
        is_earlier = result.step != call.step  # Otherwise this very call has had the result already.
        if is_earlier and self.block and (self.block.stopped or not is_once):
            return None
        can_rerun = not (call.is_payload or is_once) and self._has_room()
        if result.is_undelivered:
            return Return(result, can_rerun)
        was_returned = any(
            e.step == call.step and e.reason == "duplicate" for e in self.history.of_goal(call)
        )
        may_age = is_earlier and not (is_once or was_returned)  # A step that runs again gets the same answer.
        is_stale = may_age and (call.follows_other_work or self.history.has_changed_since(result, call))
        has_news = may_age and call.has_new_input
        is_missing = result.output is None and (result.content is None or result.call_key == call.key)
        if result.only_read and (result.is_pending or is_stale or has_news or is_missing):
            return None
        if call.is_payload and has_news:
            return None
        if (result.is_pending and is_earlier) or (
            can_rerun and (has_news or (is_stale and not result.is_watched))
        ):
            return Hold("possible_duplicate", [result], can_release=can_rerun)
        return Return(result, can_rerun, is_stale)

    def _after_setback(self) -> Hold | Refuse | None:
        """What a call gets when a related job has failed or was cut off. None means that it may go on."""
        if not self.rules.relaunches_unknown and (hold := self._after_doubt()):
            return hold
        failures = [e for e in _since_success(self.same if self.block else self.related) if e.failed]
        is_hopeless = len({failure.step for failure in failures}) >= self.rules.max_failures
        if is_hopeless and not self._may_be_mended(failures[-1]):
            return Refuse("too_many_failures", failures)
        return None

    def _may_be_mended(self, failure: Attempt) -> bool:
        """Whether other work was seen to change something since. Tests may pass after the third fix."""
        later = takewhile(lambda each: each.step != failure.step, self.history.newest_first())
        return any(
            each.has_changed and (each.succeeded or each.reason == "own_call") and each.step != self.call.step
            for each in later
        )

    def _after_doubt(self) -> Hold | None:
        """Holds the retry of a worker that was cut off, or that failed after it had begun to act."""
        doubts = [e for e in _unfinished([*self.inherited, *self.related]) if e.acted or e.cut_off]
        if not doubts:
            return None
        unknown = [earlier for earlier in doubts if earlier.cut_off and earlier in self.same]
        if any(earlier.reason == "cancelled" and not earlier.is_watched for earlier in unknown):
            return Hold("outcome_unknown", unknown, can_release=False)
        going_on = [earlier for earlier in doubts if earlier.cut_off and earlier.is_pending]
        if any(earlier.fingerprint == self.call.fingerprint for earlier in going_on):
            return Hold("outcome_unknown", going_on, can_release=False)
        # The planner must have been shown the newest of these before its answer can count.
        block = self.block
        if (
            block
            and block.reason in ("may_have_acted", "outcome_unknown")
            and block.position > doubts[-1].position
        ):
            return None
        reason: Literal["outcome_unknown", "may_have_acted"] = (
            "outcome_unknown" if unknown else "may_have_acted"
        )
        return Hold(reason, unknown or doubts, can_release=not self.call.is_payload)

    def _possible_originals(self) -> list[Attempt]:
        """The finished jobs of which this call may be a rewording."""
        finished = [earlier for earlier in (*self.inherited, *self.related) if earlier.succeeded]
        if tries := [earlier for earlier in self.same if earlier.launched]:
            # This goal has been let through before, so only what has finished since then is in doubt.
            finished = [e for e in finished if e.position > tries[-1].position and e.step != tries[-1].step]
        return [earlier for earlier in finished if not earlier.is_watched or self._likely_repeats(earlier)]

    def _likely_repeats(self, job: Attempt) -> bool:
        if job.only_read and (
            job.is_pending or job.is_inherited or self.history.has_changed_since(job, self.call)
        ):
            return False  # The very same goal would run again too.
        return self._share_from(job) >= LIKELY_SHARE and keeps_what_was_written(
            self.call, job, self.history.request
        )

    def _answered_block(self) -> Attempt | None:
        """Models fill in optional arguments unasked, so `follow_up` counts only in answer to a block."""
        call, waiting = self.call, dict[str, Attempt]()
        for earlier in self.related:
            name = call.fingerprint if earlier in self.same else earlier.fingerprint
            if earlier.step == call.step:
                continue
            if earlier.launched:
                waiting.pop(earlier.answers, None)
                # A twin's answer asks for a `follow_up` too, and it may have come in ahead of its launch.
                if name in waiting and waiting[name].step != earlier.step:
                    del waiting[name]
            if earlier.has_told_of_stops or (
                earlier.blocked and not (self.rules.is_once and earlier.reason == "duplicate")
            ):
                waiting[name] = earlier
        if block := waiting.get(call.fingerprint):
            was_said_before = any(
                e.launched and e.follow_up == call.follow_up for e in self.same if e.step != call.step
            )
            return None if was_said_before and block.follow_up == call.follow_up else block
        # The planner may reword a held call as it answers, as its writes stay guarded. It must then be at
        # least as near to the hold as to any job.
        holds = [block for block in waiting.values() if block.held and block.fingerprint not in self.taken]
        if not holds:
            return None
        hold = self._most_alike_last(holds)[-1]
        jobs = [e for e in self.related if e.succeeded and e.step != call.step]
        share = self._share_from(hold)
        return hold if share > 0 and share >= max(map(self._share_from, jobs), default=0) else None

    def _was_asked(self) -> bool:
        return any(
            earlier.held and earlier.worker == self.call.worker for earlier in self.history.newest_first()
        )

    def _origin(self) -> str:
        """The job that this call retries in other words. Both then have the same idempotency key."""
        unfinished = _unfinished(self.related)
        own = [earlier for earlier in unfinished if earlier.fingerprint == self.call.fingerprint]
        free = [
            e for e in unfinished if e.fingerprint not in self.taken and e.first_wording not in self.taken
        ]
        retried = own or self._most_alike_last(free)
        return (
            retried[-1].first_wording
            if retried and retried[-1].first_wording != self.call.fingerprint
            else ""
        )

    def _jobs_so_far(self) -> list[Attempt]:
        jobs = [e for e in self.history.of_job(self.call.job) if e.succeeded and e.tool in self.rules.tools]
        return [e for e in jobs if not e.is_inherited and (self.sees_own_step or e.step != self.call.step)]

    def _has_room(self) -> bool:
        limit = self.rules.follow_ups
        return limit is None or len(self._jobs_so_far()) + self.launched_ahead <= limit

    def _share_from(self, earlier: Attempt) -> float:
        return share_of_words(self.call.words, earlier.words) if self.call.words and earlier.words else 1.0

    def _most_alike_last(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        return sorted(attempts, key=self._share_from)


def _unfinished(attempts: Sequence[Attempt]) -> list[Attempt]:
    """The failed and cut-off attempts that no retry has made good. Another job's success does not."""
    unfinished: list[Attempt] = []
    for attempt in attempts:
        if attempt.succeeded:
            job = attempt.fingerprint, attempt.first_wording
            unfinished = [e for e in unfinished if e.fingerprint not in job and e.first_wording not in job]
        elif attempt.failed or attempt.cut_off:
            unfinished.append(attempt)
    return unfinished


def _since_success(attempts: list[Attempt]) -> list[Attempt]:
    successes = [place for place, attempt in enumerate(attempts) if attempt.succeeded]
    return attempts[successes[-1] + 1 :] if successes else attempts
