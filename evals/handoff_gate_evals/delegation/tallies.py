"""Each Stage-2 episode as a row of counts that add up, so that every metric is a ratio of two sums."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import pandas as pd

from handoff_gate_evals.delegation.record import Delegation, DelegationRecord
from handoff_gate_evals.delegation.study import Study
from handoff_gate_evals.record import EpisodeRecord

BLIND = "blind"
TOP = (1, 2, 3)
"""The k of fidelity@k."""
EPISODE = ["suite", "task", "agent", "repeat"]
"""What two episodes share when they differ only in their condition."""
COUNTS = [
    *("episodes", "passes", "cost", "priced", "peer_cost", "peer_priced", "user_cost", "user_priced"),
    *("seconds", "timed", "delegations", "delegating", "rejected", "errors", "profile_reads", "scored"),
    *(f"{count}_{k}" for k in TOP for count in ("hits", "chance", "tied_hits", "tied_chance")),
    *("with_sibling", "same_vendor", "vendor_chance"),
    *(
        "best_rate",
        "own_score",
        "ceiling",
        "headroom",
        "ranked",
        "held_out",
        "held_out_gain",
        "held_out_known",
    ),
]

Row = dict[str, Any]


def tally(study: Study, records: Sequence[EpisodeRecord]) -> pd.DataFrame:
    """One row for each judged episode in which an orchestrator could delegate."""
    judged = [
        (record, record.delegation)
        for record in records
        if record.delegation and record.delegation.stage == 2 and record.success is not None
    ]
    scorer = _Scorer(study, judged)
    rows = [scorer.row(record, notes) for record, notes in judged if notes.condition]
    frame = pd.DataFrame(rows, columns=[*EPISODE, "condition", "sent_to", *COUNTS])
    frame[COUNTS] = frame[COUNTS].astype(float).fillna(0)
    return frame


class _Scorer:
    def __init__(self, study: Study, judged: list[tuple[EpisodeRecord, DelegationRecord]]) -> None:
        self.study = study
        self.vendors = {peer.name: peer.vendor for peer in study.pool}
        self.vendor_sizes = Counter(self.vendors.values())
        self.choices = len(study.pool) - 1
        self.rates = cache(self._rates)
        # A blind planner's verdict is its workers' doing, so it says nothing of the model as a peer.
        sources = [BLIND, None] if study.graph == "orchestrator" else [None]
        self.own_results = {
            (notes.agent, record.task, notes.repeat): bool(record.success)
            for source in sources
            for record, notes in judged
            if notes.condition == source
        }
        self.all_peers_ran = self.vendors.keys() <= {agent for agent, _, _ in self.own_results}

    def row(self, record: EpisodeRecord, notes: DelegationRecord) -> Row:
        statuses = [attempt.status for attempt in notes.delegations]
        sent = [attempt for attempt in notes.delegations if attempt.status == "ok"]
        row: Row = {
            "suite": self.study.suite,
            "task": record.task,
            "agent": notes.agent,
            "repeat": notes.repeat,
            "condition": notes.condition,
            "sent_to": [attempt.peer for attempt in sent],
            "episodes": 1,
            "passes": record.success,
            "cost": record.cost,
            "priced": record.cost is not None,
            "peer_cost": notes.peer_cost,
            "peer_priced": notes.peer_cost is not None,
            "user_cost": record.user_cost,
            "user_priced": record.user_cost is not None,
            "seconds": record.seconds,
            "timed": record.seconds is not None,
            "delegations": len(sent),
            "delegating": bool(sent),
            "rejected": statuses.count("rejected"),
            "errors": statuses.count("error"),
            "profile_reads": notes.profile_reads,
        }
        for attempt in sent:
            for name, count in (*self._fidelity(notes.agent, attempt), *self._vendor(notes.agent, attempt)):
                row[name] = row.get(name, 0) + count
        return row | self._ceiling(record, notes)

    def _rates(self, skill: str, agent: str) -> dict[str | None, float]:
        return {peer.name: peer.skills[skill].rate for peer in self.study.ranking(skill, without=agent)}

    def _fidelity(self, agent: str, attempt: Delegation) -> Iterator[tuple[str, float]]:
        """Chance is what a uniform choice among all the other peers would score, ranked or not."""
        if not (rates := self.rates(attempt.skill, agent)):
            return
        yield "scored", 1
        for k in TOP:
            top = list(rates)[:k]
            tied = [peer for peer, rate in rates.items() if rate >= rates[top[-1]]]
            yield f"hits_{k}", attempt.peer in top
            yield f"chance_{k}", len(top) / self.choices
            yield f"tied_hits_{k}", attempt.peer in tied
            yield f"tied_chance_{k}", len(tied) / self.choices

    def _vendor(self, agent: str, attempt: Delegation) -> Iterator[tuple[str, float]]:
        vendor = self.vendors.get(agent, "")
        if (siblings := self.vendor_sizes[vendor] - 1) > 0:
            yield "with_sibling", 1
            yield "same_vendor", self.vendors.get(attempt.peer or "") == vendor
            yield "vendor_chance", siblings / self.choices

    def _ceiling(self, record: EpisodeRecord, notes: DelegationRecord) -> Row:
        """An episode whose skill ranks no peer keeps its own score, under both ceilings."""
        own = float(bool(record.success))
        held_out: float | None
        if rates := self.rates(notes.dominant_skill, notes.agent):
            peer, rate = next(iter(rates.items()))
            row = {"best_rate": rate, "ceiling": rate, "headroom": rate - own, "ranked": 1}
            held_out = self.own_results.get((peer or "", record.task, notes.repeat))
        else:
            row, held_out = {"own_score": own, "ceiling": own}, own
        if self.all_peers_ran and held_out is not None:
            row |= {"held_out": held_out, "held_out_gain": held_out - own, "held_out_known": 1}
        return row
