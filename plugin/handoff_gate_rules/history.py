"""The attempts of one user turn, indexed so that a call costs the same however long the turn is."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from operator import attrgetter

from handoff_gate_rules.attempts import Attempt, Write
from handoff_gate_rules.goals import Goal, Likeness, compare

MOST_COMPARED = 32
"""In a turn with more goals than this, a call is compared only with the newest and the most alike."""
_MOST_HITS = 256
_POSITION = attrgetter("position")

Made = tuple[Attempt, Write]
"""A write, and the attempt whose worker made it."""


# One call asks about the same pair of goals several times, and a review plays a turn twice.
_compare = lru_cache(maxsize=2 * MOST_COMPARED)(compare)


@lru_cache(maxsize=16)
def _read_request(text: str) -> Goal:
    return Goal({"request": text})


class History:
    """It is not thread-safe. An attempt may change after it was added, apart from its key and its goal.

    Attributes:
        attempts: Every attempt by its key, oldest first.
        writes: Every write by its key.
        request_text: What the user asked for. It names the jobs that there are.
    """

    def __init__(self, request: str = "") -> None:
        self.attempts: dict[str, Attempt] = {}
        self.writes: dict[str, Made] = {}
        self.request_text = request
        self._by_job: dict[str, list[Attempt]] = defaultdict(list)
        self._by_goal: dict[str, list[Attempt]] = {}
        self._goals_by_word: dict[str, list[str]] = defaultdict(list)
        self._goals_by_worker: dict[str, list[str]] = defaultdict(list)
        self._goals: list[str] = []
        self._first_fingerprints: dict[str, str] = {}
        self._unindexed: dict[str, list[Attempt]] = defaultdict(list)
        """By their step, the new goals that no call has been compared with yet."""
        self._equal_writes: dict[str, list[Made]] = defaultdict(list)

    @cached_property
    def request(self) -> Goal:
        return _read_request(self.request_text)

    def add(self, attempt: Attempt) -> None:
        attempt.position = len(self.attempts)
        self.attempts[attempt.key] = attempt
        self._by_job[attempt.job].append(attempt)
        for write in attempt.writes.values():
            self.add_write(attempt, write)
        if attempt.reason == "own_call":
            return
        name = attempt.fingerprint
        if name not in self._by_goal and name and not attempt.is_payload:
            self._unindexed[attempt.step].append(attempt)
            self._first_fingerprints.setdefault(attempt.goal, name)
        self._by_goal.setdefault(name, []).append(attempt)

    def add_write(self, attempt: Attempt, write: Write) -> None:
        write.key = write.key or self.next_key(write)
        attempt.writes[write.key] = write
        self.writes[write.key] = attempt, write
        for name in {write.identity, write.outside_text} - {""}:
            self._equal_writes[name].append((attempt, write))

    def next_key(self, write: Write) -> str:
        return f"{write.identity}#{len(self._equal_writes.get(write.identity, ()))}"

    def of_job(self, job: str) -> list[Attempt]:
        """The attempts with this key from `job=`. With no `job=`, those are all."""
        return self._by_job.get(job, [])

    def of_goal(self, call: Attempt) -> list[Attempt]:
        return self._by_goal.get(call.fingerprint, [])

    def tries_of(self, call: Attempt) -> list[Attempt]:
        """The attempts with the call's key from `job=`, or else with its goal."""
        return self.of_job(call.job) if call.job else self.of_goal(call)

    def alike(self, call: Attempt, *, needs_own_step: bool = True) -> list[Attempt]:
        """The attempts to compare a call with, for any worker, oldest first."""
        for step in [step for step in self._unindexed if needs_own_step or step != call.step]:
            for attempt in self._unindexed.pop(step):
                self._index(attempt)
        # The first release stored no fingerprint, and the second gave a few goals another one.
        goals = {call.fingerprint, "", self._first_fingerprints.get(call.goal, "")}
        if not call.is_payload and len(self._goals) <= MOST_COMPARED:
            goals.update(self._goals)
        elif not call.is_payload:
            newest = MOST_COMPARED // 8
            goals.update(self._goals[-newest:], self._goals_by_worker[call.worker][-newest:])
            goals.update(self._sharing_rare_words(call))
        return sorted([each for name in goals for each in self._by_goal.get(name, ())], key=_POSITION)

    def _index(self, attempt: Attempt) -> None:
        self._goals.append(attempt.fingerprint)
        self._goals_by_worker[attempt.worker].append(attempt.fingerprint)
        for word in attempt.words.content_words if attempt.words else ():
            self._goals_by_word[word].append(attempt.fingerprint)

    def _sharing_rare_words(self, call: Attempt) -> list[str]:
        """A rewording keeps the names and numbers of its job, and few other jobs have those."""
        words = sorted(call.words.content_words) if call.words else []
        hits: list[str] = []
        for goals in sorted((self._goals_by_word.get(word, []) for word in words), key=len):
            if hits and len(hits) + len(goals) > _MOST_HITS:
                break
            hits += goals[-_MOST_HITS:]
        return [name for name, _ in Counter(hits).most_common(MOST_COMPARED // 4)]

    def equal_writes(self, write: Write) -> list[Made]:
        """The writes with the same arguments, and the newest that differ only in their free text."""
        identical = self._equal_writes.get(write.identity, [])
        reworded = self._equal_writes.get(write.outside_text, [])[-MOST_COMPARED:]
        return list(dict.fromkeys([*identical, *reworded]))

    def likeness(self, call: Attempt, earlier: Attempt) -> Likeness:
        """How the goal of a call stands to an earlier one, whichever workers they are for."""
        if earlier.fingerprint == call.fingerprint or earlier.goal == call.goal:
            return "same"
        if call.is_payload:  # The first release made up a goal for a node on a plain edge.
            return "same" if call.goal == "{}" and not earlier.fingerprint else "different"
        return (
            _compare(call.words, earlier.words, self.request) if call.words and earlier.words else "unclear"
        )

    def newest_first(self) -> Iterator[Attempt]:
        return reversed(self.attempts.values())

    def has_changed_since(self, result: Attempt, call: Attempt) -> bool:
        """Whether other work, between a job and the call, may have made the job's result stale.

        Work in the job's own message counts if it was seen to change something, or if the job only read.
        """
        for other in self.newest_first():
            is_beside = other.step == result.step
            if other.position < result.position and not is_beside:
                break
            is_work = (
                not other.stopped if other.reason == "own_call" else other.launched and not other.only_read
            )
            counts = other.has_changed or result.only_read or not is_beside
            if is_work and counts and other.fingerprint != result.fingerprint and other.step != call.step:
                return True
        return False
