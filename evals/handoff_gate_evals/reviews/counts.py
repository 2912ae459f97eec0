"""The figures of a review, for one trace or for many."""

from collections import Counter
from collections.abc import Collection
from operator import attrgetter
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict, fields

from handoff_gate_evals.analysis import Analysis, Generation, Spawn
from handoff_gate_evals.analysis.counting import tally_spawns
from handoff_gate_evals.reviews.advice import gate_is_safe

_SPAWN_COUNTS = (
    "spawn_attempts",
    "workers",
    "gate_returns",
    "refusals",
    "duplicate_workers",
    "possible_duplicates",
    "repeated_writes",
    "zero_tool_workers",
    "wasted_turns",
)


class Counts(Struct, kw_only=True, gc=False):
    """What the traces show. A figure named in `partial` may truly be higher, and is reported as unknown."""

    traces: int = 0
    observations: int = 0
    generations: int = 0
    tokens: int = 0
    """Over the generations that have usage."""
    generations_without_usage: int = 0
    estimated_tokens: int = 0
    tokens_outside_generations: int = 0
    double_counted: int = 0
    orphaned_spans: int = 0
    cost: float = 0
    spawn_attempts: int = 0
    workers: int = 0
    gate_returns: int = 0
    refusals: int = 0
    duplicate_workers: int = 0
    possible_duplicates: int = 0
    repeated_writes: int = 0
    zero_tool_workers: int = 0
    wasted_turns: int = 0
    duplicate_worker_tokens: int = 0
    wasted_turn_tokens: int = 0
    wasted_cost: float = 0
    saved_workers: int = 0
    """The duplicates that the suggested gate would have stopped. Their tokens and cost follow."""
    saved_tokens: int = 0
    saved_cost: float = 0
    saved_writes: int = 0
    """The repeated writes that it would have kept from being sent."""
    held_workers: int = 0
    """The workers that it would have held for the planner's answer, though nothing shows that they repeat."""
    stopped_writes: int = 0
    """The writes that the app's own gate did stop."""
    traces_missing_tokens: int = 0
    tokens_by_role: dict[str, int] = field(default_factory=dict)
    partial: tuple[str, ...] = ()

    @property
    def wasted_tokens(self) -> int:
        return self.duplicate_worker_tokens + self.wasted_turn_tokens

    def known(self, name: str) -> Any:
        """The figure, or None when the traces cannot tell."""
        return None if name in self._unknown() else getattr(self, name)

    def as_dict(self) -> dict[str, Any]:
        figures = asdict(self)
        del figures["partial"]
        for name in self._unknown():
            figures[name] = None
        return figures

    def at_least(self) -> dict[str, float]:
        names = {*self.partial, *["tokens"] * bool(self.traces_missing_tokens)}
        return {name: getattr(self, name) for name in _NUMBERS if name in names}

    def _unknown(self) -> tuple[str, ...]:
        has_usage = self.generations > self.generations_without_usage
        is_empty = not self.generations and (self.double_counted or not self.observations)
        if has_usage or is_empty:
            return self.partial
        is_blank = not self.generations and not self.spawn_attempts
        return (*self.partial, "tokens", "tokens_by_role", "cost", *_SPAWN_COUNTS * is_blank)


_NUMBERS = [each.name for each in fields(Counts) if each.type in (int, float)]


def sum_counts(parts: list[Counts]) -> Counts:
    by_role: Counter[str] = Counter()
    for part in parts:
        for role, tokens in part.tokens_by_role.items():
            by_role[role] += tokens
    sums: dict[str, Any] = {name: round(sum(map(attrgetter(name), parts)), 9) for name in _NUMBERS}
    partial = tuple(sorted({name for part in parts for name in part.partial}))
    return Counts(**sums, tokens_by_role=dict(sorted(by_role.items())), partial=partial)


def counts_of(analysis: Analysis) -> Counts:
    generations, tally = analysis.generations, tally_spawns(analysis)
    counts = Counts(
        traces=1,
        observations=len(analysis.tree.nodes),
        generations=len(generations),
        double_counted=analysis.double_counted,
        orphaned_spans=len(analysis.tree.orphans),
        tokens_outside_generations=analysis.tokens_outside_generations,
    )
    is_whole = {}
    for name in _SPAWN_COUNTS:
        seen, is_whole[name] = tally[name]
        setattr(counts, name, seen)
    by_role = counts.tokens_by_role
    for each in generations:
        if each.tokens is None:
            counts.generations_without_usage += 1
            continue
        by_role[each.role] = by_role.get(each.role, 0) + each.tokens.total
        if each.observation.usage_estimated:
            counts.estimated_tokens += each.tokens.total
    counts.tokens = sum(by_role.values())

    counts.cost, is_priced = _cost(generations)
    has_gaps = analysis.lost or analysis.untraced_workers or (analysis.calls and not generations)
    counts.traces_missing_tokens = int(bool(counts.generations_without_usage or has_gaps))
    sees_duplicates, sees_turns = is_whole["duplicate_workers"], is_whole["wasted_turns"]
    is_whole |= {
        "generations": not analysis.summed,
        "cost": is_priced and not has_gaps,
        "saved_workers": sees_duplicates,
        "saved_tokens": sees_duplicates,
        "saved_cost": sees_duplicates,
        "saved_writes": is_whole["repeated_writes"],
        "held_workers": sees_duplicates,
        "duplicate_worker_tokens": sees_duplicates,
        "wasted_turn_tokens": sees_turns,
        "wasted_cost": sees_duplicates and sees_turns,
        # Without its parent, a worker's model call may pass for the planner's.
        "tokens_by_role": (is_whole["workers"] or not analysis.tree.orphans)
        and not (analysis.summed and analysis.spawns),
    }
    stopped = _count_gate(counts, analysis) if analysis.spawns else []
    if counts.duplicate_workers or counts.wasted_turns:
        for name, is_measured in _count_waste(counts, analysis, stopped).items():
            is_whole[name] &= is_measured
    counts.partial = tuple([name for name, whole in is_whole.items() if not whole])
    return counts


def _count_gate(counts: Counts, analysis: Analysis) -> list[Spawn]:
    """Fills in what the gate did or would do, and gives the duplicates that it would have saved."""
    counts.stopped_writes = sum([call.fate == "stopped" for call in analysis.calls])
    blocked = [spawn for spawn in analysis.spawns if spawn.gate_would != "launch"]
    counts.held_workers = sum([spawn.gate_would == "hold" and not spawn.repeats for spawn in blocked])
    if not gate_is_safe(analysis):
        return []  # No gate is suggested.
    counts.saved_writes = sum([call.gate_would_stop for call in analysis.calls if call.repeats])
    return [spawn for spawn in blocked if spawn.repeats]


def _count_waste(counts: Counts, analysis: Analysis, stopped: list[Spawn]) -> dict[str, bool]:
    """Fills in the waste and the savings. For each figure, whether every model call in it was measured."""
    duplicates = [spawn for spawn in analysis.spawns if spawn.is_duplicate]
    repeated = {each: None for spawn in duplicates for each in spawn.generations}
    turns = [each for each in analysis.generations if each.wasted and each not in repeated]
    saved = list({each: None for spawn in stopped for each in spawn.generations})
    counts.duplicate_worker_tokens, has_worker_tokens = _tokens(repeated)
    counts.wasted_turn_tokens, has_turn_tokens = _tokens(turns)
    counts.wasted_cost, is_waste_priced = _cost([*repeated, *turns])
    counts.saved_workers = len(stopped)
    counts.saved_tokens, has_saved_tokens = _tokens(saved)
    counts.saved_cost, is_saving_priced = _cost(saved)
    are_traced = all(spawn.generations for spawn in duplicates)
    return {
        "saved_tokens": are_traced and has_saved_tokens,
        "saved_cost": are_traced and is_saving_priced,
        "duplicate_worker_tokens": are_traced and has_worker_tokens,
        "wasted_turn_tokens": has_turn_tokens,
        "wasted_cost": are_traced and is_waste_priced,
    }


def _tokens(generations: Collection[Generation]) -> tuple[int, bool]:
    """The tokens, and whether every model call has usage."""
    known = [each.tokens.total for each in generations if each.tokens]
    return sum(known), len(known) == len(generations)


def _cost(generations: list[Generation]) -> tuple[float, bool]:
    """The dollars, and whether every model call that used tokens has a price."""
    costs = [each.observation.cost for each in generations if not each.tokens or each.tokens.total]
    return round(sum(filter(None, costs)), 9), None not in costs
