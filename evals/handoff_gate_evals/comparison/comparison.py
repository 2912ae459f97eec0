"""All that is worked out from one source: its arms, pairs, comparisons and findings."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from handoff_gate_evals.comparison.ablation import ablation
from handoff_gate_evals.comparison.arms import arm_summary
from handoff_gate_evals.comparison.contrast import contrast, settle
from handoff_gate_evals.comparison.episodes import Json, joined, reasons_in
from handoff_gate_evals.comparison.failures import (
    FINDING_COLUMNS,
    always_crashes,
    episode_findings,
    with_failure_classes,
)
from handoff_gate_evals.comparison.fairness import PAIR, pair_up, with_fairness_checks
from handoff_gate_evals.comparison.fix_effects import counts, decide_counts, fix_pairs
from handoff_gate_evals.comparison.sources import Source
from handoff_gate_evals.records.episode import FLOOR_ARM

_MOST_LISTED_PER_EPISODE = 10


@dataclass(frozen=True, kw_only=True)
class Comparison:
    source: Source
    baseline: str | None
    baseline_is_guess: bool
    """Nothing but the order of a scorecard's rows made it the baseline."""
    episodes: pd.DataFrame
    by_arm: dict[str, pd.DataFrame]
    baseline_for: dict[str, pd.DataFrame]
    """For each other arm, the episodes of the baseline that it is set against."""
    pairs: pd.DataFrame
    findings: pd.DataFrame
    arms: dict[str, Json]
    contrasts: list[Json]
    fix_effects: list[Json]
    """For each arm that is another with fixes added, the counts before and after, and their comparison."""
    ablation: Json | None

    @cached_property
    def has_repeats(self) -> bool:
        return bool(self.episodes.duplicated(["task", "arm"]).any())

    @property
    def shown_arms(self) -> list[str]:
        """The cohort's own arms and the floor. An ablation's have tables of their own."""
        return [arm for arm in (*self.source.arms, FLOOR_ARM) if arm in self.arms]


def compare(source: Source, wanted_baseline: str | None) -> Comparison:
    named = source.named_baseline(wanted_baseline)
    baseline = named or next(iter(source.arms), None)
    episodes = with_fairness_checks(with_failure_classes(source.episodes))
    groups = {str(arm): group for arm, group in episodes.groupby("arm", sort=False)}
    added = sorted(groups.keys() - {*source.arms, FLOOR_ARM})
    by_arm = {arm: groups[arm] for arm in (*source.arms, *added, FLOOR_ARM) if arm in groups}

    tables, contrasts, findings = [], [], [episode_findings(episodes)]
    baseline_for = _baseline_for_each(by_arm, source.arms, baseline) if baseline else {}
    for arm, theirs in baseline_for.items():
        assert baseline
        pairs, figures, missing = set_against({arm: by_arm[arm], baseline: theirs}, arm, baseline)
        tables.append(pairs)
        contrasts.append(figures)
        findings += [*_pair_findings(pairs), *missing, *_unlisted(by_arm[baseline], theirs, arm, baseline)]
    settle(contrasts)
    effects = _fix_effects(source, by_arm, contrasts)
    tested = {frozenset((each["arm"], each["baseline"])): each["winner"] for each in (*contrasts, *effects)}
    found = pd.concat(
        [part.reindex(columns=FINDING_COLUMNS).astype(object) for part in findings], ignore_index=True
    )
    return Comparison(
        source=source,
        baseline=baseline,
        baseline_is_guess=source.is_scorecard and not named,
        episodes=episodes,
        by_arm=by_arm,
        baseline_for=baseline_for,
        pairs=pd.concat(tables or [pair_up(episodes[:0], episodes[:0])], ignore_index=True),
        findings=found.drop_duplicates(["kind", "arm", *PAIR], ignore_index=True),
        arms={arm: arm_summary(group) for arm, group in by_arm.items()},
        contrasts=contrasts,
        fix_effects=effects,
        ablation=ablation(by_arm, source.arms, source.ablation_of, tested) if source.ablation_of else None,
    )


def _baseline_for_each(
    by_arm: dict[str, pd.DataFrame], arms: list[str], baseline: str
) -> dict[str, pd.DataFrame]:
    """The whole baseline, unless naming what each arm lacks of it would outgrow the data many times over."""
    whole, others = by_arm[baseline], [arm for arm in arms if arm != baseline]
    if len(others) * len(whole) <= _MOST_LISTED_PER_EPISODE * sum(map(len, by_arm.values())):
        return dict.fromkeys(others, whole)
    rows = {key: row for row, key in enumerate(_keys(whole))}
    return {arm: whole.take(sorted(rows[key] for key in _keys(by_arm[arm]) if key in rows)) for arm in others}


def _keys(episodes: pd.DataFrame) -> Iterator[tuple[str, int]]:
    return zip(episodes["task"].tolist(), episodes["repeat"].tolist(), strict=True)


def _unlisted(whole: pd.DataFrame, paired: pd.DataFrame, arm: str, baseline: str) -> Iterator[pd.DataFrame]:
    """One finding for all the episodes of the baseline that an arm was not set against."""
    if lacking := len(whole) - len(paired):
        first = whole[: len(paired) + 1].drop(paired.index, errors="ignore")[:1]
        message = f"no episode to pair with {lacking:,} of those of {baseline}, of which this is the first"
        yield first[PAIR].assign(kind="missing_episode", arm=arm, message=message)


def _fix_effects(source: Source, by_arm: dict[str, pd.DataFrame], contrasts: list[Json]) -> list[Json]:
    """Two arms are tested once: where one of them is the baseline, that comparison's claims stand."""
    tested = {frozenset((each["arm"], each["baseline"])): each for each in contrasts}
    effects, untested = [], []
    for before, after, added in fix_pairs(source, by_arm):
        known = tested.get(frozenset((before, after)))
        if known:
            pairs, figures = pair_up(by_arm[after], by_arm[before]), known
        else:
            pairs, figures, _ = set_against(by_arm, after, before)
        effects.append(change_of(before, after, added, pairs) | figures)
        if not known:
            untested.append(effects[-1])
    settle(untested)
    decide_counts(effects)
    return effects


def change_of(before: str, after: str, added: list[str], pairs: pd.DataFrame) -> Json:
    """What a change holds besides its comparison."""
    tasks = pairs["task"].nunique()
    return {"before": before, "after": after, "fixes_added": added, "tasks": tasks, "counts": counts(pairs)}


def set_against(
    by_arm: dict[str, pd.DataFrame], arm: str, baseline: str
) -> tuple[pd.DataFrame, Json, list[pd.DataFrame]]:
    """The pairs, their contrast, and findings for the episodes that have no partner."""
    pairs = pair_up(by_arm[arm], by_arm[baseline])
    crashed = [name for name in (baseline, arm) if always_crashes(by_arm[name])]
    figures = contrast(pairs, arm, baseline, crashed)
    all_paired = len(pairs) == len(by_arm[arm]) == len(by_arm[baseline])
    missing = [] if all_paired else list(_missing(by_arm, arm, baseline))
    for each in missing:
        reasons = each[PAIR].assign(reason=each["arm"] + ": no episode").to_dict("records")
        figures["excluded"] += reasons
        figures["unjudged"] += reasons
    return pairs, figures, missing


def _pair_findings(pairs: pd.DataFrame) -> Iterator[pd.DataFrame]:
    kinds = {
        "unfair_pair": ["tool_access_reason", "budget_reason", "unattended_reason"],
        "mismatched_pair": ["mismatch"],
    }
    for kind, columns in kinds.items():
        if reasons := joined(reasons_in(pairs[name]) for name in columns):
            yield pairs.loc[list(reasons), ["arm", *PAIR]].assign(kind=kind, message=list(reasons.values()))


def _missing(by_arm: dict[str, pd.DataFrame], *arms: str) -> Iterator[pd.DataFrame]:
    keys = by_arm[arms[0]][PAIR].merge(by_arm[arms[1]][PAIR], how="outer", indicator="side")
    for (lacks, has), side in ((arms, "right_only"), (arms[::-1], "left_only")):
        if len(unpaired := keys.loc[keys["side"] == side, PAIR]):
            yield unpaired.assign(kind="missing_episode", arm=lacks, message=f"no episode to pair with {has}")
