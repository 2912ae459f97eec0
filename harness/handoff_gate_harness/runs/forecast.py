"""What the episodes that are left will likely cost, going by those that have been played."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from handoff_gate_evals.records.episode import FLOOR_ARM, EpisodeRecord
from handoff_gate_evals.records.run_folder import iter_records
from handoff_gate_harness.episodes.agents import Episode
from handoff_gate_harness.runs.store import Store

ANY_ARM = ""
"""A study's later episodes depend on its earlier ones, so they can only be counted."""


class Forecast:
    """Estimates what the whole run will cost.

    An episode is expected to cost its arm's mean. Until that arm has played, the mean of all arms is used.
    """

    def __init__(self, store: Store, planned: Iterable[Episode] | None, count: int) -> None:
        """The run has `count` episodes in all, and they are `planned` where they are known in advance."""
        self.spent = store.spending().cost
        """Dollars, without the episodes under way."""
        self.unpriced: set[str] = set()
        """The arms that have an episode whose cost is unknown."""
        self._played: Counter[str] = Counter()
        self._dollars: dict[str, float] = defaultdict(float)
        self.finished = self.learn(iter_records(store.folder))
        """The arm, task and repeat of each episode that was finished before this start."""
        if planned is not None:
            self.left = Counter(episode.arm for episode in planned if episode.key not in self.finished)
        else:
            self.left = Counter({ANY_ARM: max(0, count - len(self.finished))})

    @property
    def examples(self) -> int:
        """How many episodes the forecast rests on."""
        return self._played[ANY_ARM]

    def learn(self, records: Iterable[EpisodeRecord]) -> set[tuple[str, str, int]]:
        """Takes the finished episodes as examples, and returns which they are."""
        finished = set()
        for record in (each for each in records if each.is_settled):
            finished.add((record.arm, record.task, record.repeat))
            cost = record.cost if record.paid_cost is None else record.paid_cost
            if cost is None:
                self.unpriced = self.unpriced | {record.arm} - {FLOOR_ARM}
                continue
            for arm in [FLOOR_ARM] if record.arm == FLOOR_ARM else [record.arm, ANY_ARM]:
                self._played[arm] += 1
                self._dollars[arm] += cost + (record.judge_cost or 0) + (record.user_cost or 0)
        return finished

    def add(self, record: EpisodeRecord, paid: float) -> None:
        """An episode has just been played."""
        self.spent += paid
        self.learn([record])
        # The progress bar's thread reads this and `unpriced`, so they are replaced and never changed.
        self.left = self.left - Counter([record.arm if record.arm in self.left else ANY_ARM])

    def rest(self) -> float | None:
        """Dollars for the episodes that are left. None while there is nothing to go by."""
        if not self.examples or any(not self._played[arm] for arm in self.unpriced):
            return None
        total = 0.0
        for arm, count in self.left.items():
            like = arm if self._played[arm] or arm == FLOOR_ARM else ANY_ARM
            total += count * self._dollars[like] / max(self._played[like], 1)
        return total
