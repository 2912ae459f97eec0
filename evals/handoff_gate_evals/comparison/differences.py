"""The tasks on which two arms came to different verdicts."""

from typing import NamedTuple

import pandas as pd

from handoff_gate_evals.comparison.comparison import Comparison
from handoff_gate_evals.comparison.episodes import Json
from handoff_gate_evals.comparison.fairness import PAIR


class Matchup(NamedTuple):
    """Two sides that a report compares. The first is the baseline, the plainer arm or the earlier run."""

    names: tuple[str, str]
    gaps: dict[str, float]
    """For each task that differs, the second side's pass rate minus the first's. The largest come first."""
    judged: int
    """The tasks that have a pair with both verdicts."""
    unjudged: int
    """The tasks that do not differ, and where a pair lacks an episode or a verdict."""


def earlier(arm: str) -> str:
    """The name of an arm of the first run, beside those of the last."""
    return f"{arm} (before)"


def matchups(run: Comparison, first: Comparison, changes: Json | None) -> list[Matchup]:
    """The pairs of arms to compare task by task.

    An arm is set against itself in the first run, against itself without fixes, and against the baseline.
    """
    sides = {
        (earlier(each["before"]), each["after"]): first.by_arm[each["before"]]
        for each in (changes["changes"] if changes else ())
    }
    for each in (*run.fix_effects, *run.contrasts):
        if (each["arm"], each["baseline"]) not in sides:
            theirs = run.baseline_for if each["baseline"] == run.baseline else {}
            sides[each["baseline"], each["arm"]] = theirs.get(each["arm"], run.by_arm[each["baseline"]])
    return [_between(names, episodes, run.by_arm[names[1]]) for names, episodes in sides.items()]


def _between(names: tuple[str, str], one: pd.DataFrame, other: pd.DataFrame) -> Matchup:
    """A pair that lacks a verdict is no difference, so it is counted apart."""
    pairs = one[[*PAIR, "success"]].merge(other[[*PAIR, "success"]], on=PAIR, how="outer")
    margins = pairs["success_y"] - pairs["success_x"]
    by_task = margins.groupby(pairs["task"]).mean().reindex(one["task"].unique()).dropna()
    gaps = sorted(by_task[by_task != 0].items(), key=lambda each: (-abs(each[1]), each[1]))
    unjudged = len(set(pairs.loc[margins.isna(), "task"]).difference(dict(gaps)))
    return Matchup(names, {str(task): gap for task, gap in gaps}, len(by_task), unjudged)
