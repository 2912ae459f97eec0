"""Tells whether a write repeats one that another worker has made in this turn.

A second worker seldom repeats a write byte for byte: it words the note anew, and may find another address
or time. So a write with the same tool counts as a repeat unless something shows that it is another write.
The best evidence is an *echo*, a word of the job's goal that turns up in the write. "Pay Ann" is echoed by
`to="ann@example.com"`. How alike two free texts are proves nothing.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handoff_gate_rules.attempts import Attempt, StoppedWrite, Write
from handoff_gate_rules.goals import Goal, share_of_words
from handoff_gate_rules.history import History, Made
from handoff_gate_rules.values import as_json, canonical, digest, leaves
from handoff_gate_rules.words import word_digests, words_of

LITTLE_IN_COMMON = 0.25
"""Two goals are about other things if neither has this share of its content words from the other."""
_LONGEST_VALUE = 500

_FREE_TEXT_NAME = re.compile(
    r"(^|_|(?<=[a-z])(?=[A-Z]))(?i:body|text|message|msg|content|html|subject|title|summary|description"
    r"|details|notes?|memo|comments?|reason|caption)$"
)
# Each worker logs in and names its requests for itself, so these differ between two runs of one write.
_INCIDENTAL_NAME = re.compile(
    r"(access|auth|session|csrf|api)_?(token|key)$|authorization$|idempotency_?key$|nonce$", re.IGNORECASE
)
_PLACE_IN_LIST, _LAST_PLACES = re.compile(r"\.\d+"), re.compile(r"(\.\d+)+$")
_IDENTITY_ENCODER = json.JSONEncoder(default=str)
_PROSE = re.compile(r"(\S+\s+){4}\S|[^\W\d][.!?]$|[\u3002\uff0c\uff01\uff1f\n]")


@dataclass(frozen=True)
class Draft:
    """A write that has not been sent. Unlike the `Write` that is kept of it, it knows all its words."""

    write: Write
    words: frozenset[str]
    """Digests of its words."""
    values: frozenset[tuple[str, ...]]
    """Its arguments outside free text, each as its path and its words."""
    is_named: bool
    """Whether the app has said which arguments decide, so that the gate need not guess."""


def draft_of(tool: str, arguments: Mapping[str, Any], job: Attempt, key: object = None) -> Draft:
    """Describes a call of a tool that writes. `key` holds the arguments that decide, if the app names any."""
    values, texts = [], []
    for path, value in leaves(dict(arguments)):
        name = _LAST_PLACES.sub("", path).rpartition(".")[2]
        if _FREE_TEXT_NAME.search(name) or _PROSE.search(value[:_LONGEST_VALUE]):
            texts.append(value)
        elif value and not _INCIDENTAL_NAME.search(name):
            is_opaque = len(value) > _LONGEST_VALUE  # It is a file's content, say, and has no words.
            values.append((_PLACE_IN_LIST.sub("", path), digest(value) if is_opaque else value))
    in_values, in_texts = word_digests(value for _, value in values), word_digests(texts)
    spelt = sorted((path, _spelling(value)) for path, value in values)
    of_goal = _goal_digests(job)
    write = Write(
        tool=tool,
        identity=identity_of(tool, arguments if key is None else key),
        outside_text=digest(as_json([tool, spelt])),
        echoes=sorted(in_values & of_goal),
        text_echoes=sorted(in_texts & of_goal - in_values),
    )
    named_values = frozenset((path, *words) for path, words in spelt)
    return Draft(write, in_values | in_texts, named_values, is_named=key is not None)


def identity_of(tool: str, key: object) -> str:
    return f"{tool}:{hashlib.sha256(_IDENTITY_ENCODER.encode(canonical(key)).encode()).hexdigest()[:32]}"


def _spelling(value: str) -> list[str]:
    return [word.plain if word.kind == "number" else word.spelling for word in words_of(value)[0]]


def keeps_what_was_written(call: Attempt, job: Attempt, request: Goal) -> bool:
    """Whether a call's goal still has the words of an earlier goal that the earlier job's writes echoed.

    A word that was echoed only in free text counts if it is the user's, and the call has another such word.
    """
    if not job.writes:
        return True
    dropped = _goal_digests(job) - _goal_digests(call)
    if any(dropped.intersection(write.echoes) for write in job.writes.values()):
        return False
    drops_a_name = any(dropped.intersection(w.text_echoes) & request.digests for w in job.writes.values())
    return not (drops_a_name and request.digests & _goal_digests(call) - _goal_digests(job))


class WriteGuard:
    """Checks the writes of one worker against those of the others.

    Each earlier write accounts for one of this worker's writes, so the rest of a half-done job goes through.

    Args:
        history: The turn so far.
        job: The attempt that launched the worker.
        released: The block that the planner released with this launch, if any.
    """

    def __init__(self, history: History, job: Attempt, released: Attempt | None = None) -> None:
        self._history, self._job, self._released = history, job, released
        self._allowed: list[StoppedWrite] = []
        self._unreleased: set[str] = set()
        if released and released.stopped:
            self._release(released.stopped)
        self._used = {stop.earlier for stop in job.stopped}
        """The earlier writes that have accounted for an equal one of ours."""
        self._guessed: set[str] = set()
        """The earlier writes that have accounted for one of ours on a guess. They still stop an equal one."""
        self._told = list(job.stopped)
        """The stops whose answer the worker has read."""
        self._values: dict[StoppedWrite, frozenset[tuple[str, ...]]] = {}
        self._before_restart: dict[str, bool] = {}
        """This launch's writes from before a restart, each with whether that restart is sure."""

    def _release(self, stops: list[StoppedWrite]) -> None:
        """A release of several stops is meant for those that are in doubt, and not for a certain repeat."""
        self._allowed = [stop for stop in stops if not stop.is_identical] or list(stops)
        self._unreleased = {stop.identity for stop in stops if stop not in self._allowed}
        tries = [each for each in self._history.of_goal(self._job) if each.call_key == self._job.call_key]
        for made in (write for each in tries for write in each.writes.values() if write.status != "failed"):
            names = made.identity, made.outside_text  # A resume or a retry finds some releases used up.
            if used := next((stop for stop in self._allowed if stop.outside_text in names), None):
                self._allowed.remove(used)

    def note_restart(self, *, is_sure: bool) -> None:
        """A new worker takes over within the same launch, so the writes so far are another worker's.

        If that is not sure, they stop only an identical write.
        """
        self._before_restart = dict.fromkeys(self._job.writes, is_sure) | self._before_restart
        self._used, self._guessed = set(), set()

    def note_prompt(self, answered_calls: Iterable[str] = ()) -> None:
        """The worker's model is asked again. It reads of its stops, and has these calls in its history."""
        self._told = list(self._job.stopped)
        if shown := {digest(call_id, 6) for call_id in answered_calls}:
            self._guessed.update(w.key for job, w in self._of_alike_jobs() if w.call in shown)

    def identical(self, draft: Draft) -> Write | None:
        """`WriteOnce`'s rule: uses up an earlier write with the same identity, whichever job made it."""
        for job, write in self._history.equal_writes(draft.write):
            is_used = write.key in self._used and write.status != "unknown"
            is_anothers = job is not self._job or write.key in self._before_restart
            is_free = is_anothers and write.status != "failed" and not is_used
            if is_free and write.identity == draft.write.identity and not job.is_inherited:
                self._used.add(write.key)
                return write
        return None

    def check(self, draft: Draft) -> StoppedWrite | None:
        """Gives the reason to stop a write, and notes it in the job. None lets the write through."""
        new = draft.write
        name = new.identity if draft.is_named else new.outside_text
        if again := next((stop for stop in self._told if stop.identity == new.identity), None):
            return again  # A worker cannot release a write by sending it again.
        repeated = self._repeated(draft)
        if self._allowed and (allowance := self._allowance_for(new, name, repeated)):
            self._allowed.remove(allowance)
            return None
        if told := next((stop for stop in self._told if self._is_variant(draft, name, stop)), None):
            # It may also be another piece of the job, so it counts as lost work until the planner has spoken.
            stop = replace(told, outside_text=name, identity=new.identity, is_identical=False, is_resent=True)
        elif repeated:
            stop = self._stop_for(new, name, *repeated)
        else:
            return None
        self._values[stop] = draft.values
        self._job.stopped.append(stop)
        return stop

    def _allowance_for(self, new: Write, name: str, repeated: Made | None) -> StoppedWrite | None:
        """The released stop that lets this write through. What the last launch did write stays guarded."""
        if new.identity in self._unreleased:
            return None
        equal = next((stop for stop in self._allowed if stop.outside_text == name), None)
        if repeated is None:
            return equal
        job, old = repeated
        if job is self._released:
            return None if old.identity == new.identity else equal
        return equal or next((stop for stop in self._allowed if stop.earlier == old.key), None)

    def _is_variant(self, draft: Draft, name: str, stop: StoppedWrite) -> bool:
        """Whether the draft is a stopped write with other free text, or with a further argument."""
        values = None if draft.is_named or stop.tool != draft.write.tool else self._values.get(stop)
        return stop.outside_text == name or (bool(values) and draft.values.issuperset(values or ()))

    def _stop_for(self, new: Write, name: str, job: Attempt, old: Write) -> StoppedWrite:
        is_equal = name in (old.identity, old.outside_text)
        (self._used if is_equal else self._guessed).add(old.key)
        is_same_goal = self._job.reason == "own_call" or self._history.likeness(self._job, job) == "same"
        return StoppedWrite(
            tool=new.tool,
            outside_text=name,
            identity=new.identity,
            earlier=old.key,
            is_identical=is_same_goal and old.identity == new.identity,
        )

    def _repeated(self, draft: Draft) -> Made | None:
        """The earlier write that the draft repeats. An identical one counts first, and a guess last."""
        new = draft.write
        for job, old in self._candidates(draft) if self._history.writes else ():
            is_open = old.tool == new.tool and old.status != "failed" and old.key not in self._used
            counts = self._before_restart.get(old.key) or old.identity == new.identity
            is_rival = self._is_rival(job) or (counts and old.key in self._before_restart)
            if is_open and is_rival and self._is_repeat(draft, job, old):
                return job, old
        return None

    def _candidates(self, draft: Draft) -> Iterator[Made]:
        identity, equal = draft.write.identity, self._history.equal_writes(draft.write)
        equal.sort(key=lambda made: (made[1].identity != identity, made[0] is not self._released))
        yield from (made for made in equal if made[1].identity == identity) if draft.is_named else equal
        if not (draft.is_named or self._released):  # The planner has said that a released goal is new work.
            yield from (made for made in self._of_alike_jobs() if made[1].key not in self._guessed)

    def _of_alike_jobs(self) -> list[Made]:
        return [(job, write) for job in self._history.alike(self._job) for write in job.writes.values()]

    def _is_rival(self, other: Attempt) -> bool:
        """Where nobody could release a write, nothing is stopped between different jobs."""
        job = self._job
        if other is job or other.reason == job.reason == "own_call":
            return False
        if job.is_payload:
            # A payload that is launched after its success is a new job, as in a loop over a list.
            done = (each.position for each in reversed(self._history.of_goal(job)) if each.succeeded)
            is_a_try = other.fingerprint == job.fingerprint and other.position > next(done, -1)
            return is_a_try and not other.is_inherited
        return other.job == job.job or "own_call" in (other.reason, job.reason)

    def _is_repeat(self, draft: Draft, job: Attempt, old: Write) -> bool:
        new = draft.write
        is_equal = new.outside_text == old.outside_text
        if new.identity == old.identity:
            return True
        if "own_call" in (job.reason, self._job.reason):  # The planner's own call has no goal to go by.
            return is_equal and bool(new.echoes or self._job.reason == "own_call")

        are_different = self._history.likeness(self._job, job) == "different"
        if are_different and not is_equal:
            return False
        old_goal, new_goal = _goal_digests(job), _goal_digests(self._job)
        only_new = {*new.echoes, *new.text_echoes} - old_goal
        only_old = {*old.echoes, *old.text_echoes} - new_goal - draft.words
        # Free text tells two writes apart if each names its own job, as "January" and "February" do. Where
        # the goals do not show that there are two jobs, the user's request must name both.
        requested = self._history.request.digests
        if only_new and only_old and (are_different or (only_new & requested and only_old & requested)):
            return False
        if is_equal or not (old_goal and new_goal):  # With no goal, there is nothing to base a guess on.
            return is_equal
        # A goal may ask for both writes, as in "email Ann and Bob", and its retry may begin with the other.
        is_other_part = set(old.echoes) - draft.words and set(new.echoes) - {*old.echoes, *old.text_echoes}
        if is_other_part and (job.failed or job.cut_off or job is self._job):
            return False
        # A number that only the new goal gives proves nothing: the old one may have said "half an hour".
        marks = self._job.words.marks if self._job.words else []
        only_new -= word_digests(mark.value for mark in marks if mark.kind == "number")
        has_own_value = only_new.intersection(new.echoes) or only_old.intersection(old.echoes)
        return not (has_own_value or _have_little_in_common(self._job, job))


def is_known_to_be_done(stops: Sequence[StoppedWrite], history: History) -> bool:
    """Whether every stopped write was identical to one that has completed, so that no work can be lost."""
    earlier = [history.writes.get(stop.earlier) if stop.is_identical else None for stop in stops]
    return all(made and made[1].status == "done" for made in earlier)


def _have_little_in_common(one: Attempt, other: Attempt) -> bool:
    if not (one.words and other.words):
        return False
    shares = share_of_words(one.words, other.words), share_of_words(other.words, one.words)
    return max(shares) < LITTLE_IN_COMMON


def _goal_digests(job: Attempt) -> frozenset[str]:
    return job.words.digests if job.words else frozenset()
