"""The four checks of a fair pair. Each is made on a side, and a pair holds when both sides do."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from handoff_gate_evals.comparison.episodes import Reasons, joined, rows_where
from handoff_gate_evals.comparison.failures import messages

CHECKS = ("tool_access", "unattended", "judged", "telemetry")
PAIR = ["task", "repeat"]
_SETTINGS = ("model", "task_version", "budget")
_MEASURES = (
    *("success", "tokens", "cost", "iterations", "workers", "duplicate_workers", "wasted_turns"),
    *("spawns_without_tools", "attended_episodes", "fair_episodes"),
)
_Side = Mapping[str, NDArray[Any]]


def checked(episodes: pd.DataFrame) -> pd.DataFrame:
    """With each check as 1, 0 or NaN, and `<check>_reason` where it is 0."""
    columns: dict[str, Any] = {}
    for check, holds, reasons in _checks(episodes):
        failed = joined(reasons)
        columns[check] = np.where(holds, 1, np.nan)
        columns[check][list(failed)] = 0
        columns[f"{check}_reason"] = _column(failed, len(episodes))
    columns["fair"] = columns["fair_episodes"] = _both(columns["tool_access"], columns["unattended"])
    columns["attended_episodes"] = 1 - columns["unattended"]
    return episodes.join(pd.DataFrame(columns))


def _checks(e: pd.DataFrame) -> Iterator[tuple[str, "pd.Series[bool]", list[Reasons]]]:
    """For each check, where it is known to hold, and why it fails where it does."""
    mode, workers = e["mode"], e["workers"]
    arm_spawns = e["arm"].isin(e["arm"][(e["spawn_attempts"] > 0) | (workers > 0)])
    plans = (mode == "planner") | (mode.isna() & arm_spawns)
    launched = (workers > 0) & (e["spawns_without_tools"] == 0)
    works_alone = ~plans & (mode.notna() | (workers == 0))
    refused = messages(e, "create_agent_tools_unavailable")
    faults = {
        "launched no worker": plans & (workers == 0),
        "could not reach the whole tool pack": e["reaches_pack"] == 0,
        "a single agent launched a worker": (mode == "single") & (workers > 0),
    }
    others = {row: reason for reason, fails in faults.items() for row in rows_where(fails)}
    yield "tool_access", (e["reaches_pack"] == 1) & (works_alone | launched), [others | refused]
    yield "unattended", e["questions"] == 0, [messages(e, "clarifying_question")]
    yield "judged", e["success"].notna(), [messages(e, "budget_no_eval"), messages(e, "ran_without_judge")]
    has_usage = (e["generations_without_usage"] == 0) & e["tokens"].notna()
    yield "telemetry", has_usage, [messages(e, "telemetry_hole")]


def pair_up(arm: pd.DataFrame, baseline: pd.DataFrame) -> pd.DataFrame:
    """One row for each task and repeat that both have. The baseline's figures end in `_baseline`."""
    keys = [frame[PAIR].assign(row=range(len(frame))) for frame in (arm, baseline)]
    rows = keys[0].merge(keys[1], on=PAIR)
    ours, theirs = _side(arm, rows["row_x"]), _side(baseline, rows["row_y"])
    pairs: dict[str, Any] = {name: rows[name] for name in PAIR}
    # Sorted, so that a seeded resample does not depend on the order of the rows.
    pairs["task_number"] = pd.factorize(rows["task"], sort=True)[0]
    pairs |= {"baseline": theirs["arm"], "arm": ours["arm"]}
    pairs |= {check: _both(ours[check], theirs[check]) for check in ("fair", *CHECKS)}
    for check in CHECKS:
        pairs[f"{check}_reason"] = _column(joined([_blamed(theirs, check), _blamed(ours, check)]), len(rows))
    pairs["mismatch"] = _column(joined(_mismatches(ours, theirs)), len(rows))
    for name in _MEASURES:
        pairs |= {name: ours[name], f"{name}_baseline": theirs[name]}
    return pd.DataFrame(pairs)


def _side(episodes: pd.DataFrame, rows: "pd.Series[int]") -> _Side:
    names = ("arm", *_MEASURES, *_SETTINGS, "worker_model", "fair", *CHECKS, *(f"{c}_reason" for c in CHECKS))
    return {name: episodes[name].to_numpy()[rows.to_numpy(int)] for name in names}


def _both(one: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
    return np.where((one == 0) | (other == 0), 0, one * other)


def _column(reasons: Reasons, rows: int) -> "pd.Series[Any]":
    column = np.full(rows, None, object)
    column[list(reasons)] = list(reasons.values())
    return pd.Series(column, dtype=object)


def _blamed(side: _Side, check: str) -> Reasons:
    return {
        row: f"{side['arm'][row]}: {side[f'{check}_reason'][row]}" for row in rows_where(side[check] == 0)
    }


def _mismatches(ours: _Side, theirs: _Side) -> Iterator[Reasons]:
    compared = {name.replace("_", " "): (ours[name], theirs[name]) for name in _SETTINGS}
    # With no worker, the root does the work. Roots that differ have been reported already.
    works = [np.where(pd.isna(s["worker_model"]), s["model"], s["worker_model"]) for s in (ours, theirs)]
    compared["worker model"] = np.where(ours["model"] == theirs["model"], works[0], works[1]), works[1]
    for name, (one, other) in compared.items():
        differ = rows_where(pd.notna(one) & pd.notna(other) & (one != other))
        yield {row: f"{name} {one[row]} against {other[row]}" for row in differ}
