"""The four checks of a fair pair. Each is made on a side, and a pair holds when both sides do."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from handoff_gate_evals.comparison.failures import messages

CHECKS = ("tool_access", "unattended", "judged", "telemetry")
_SETTINGS = ("model", "task_version", "budget")
MEASURES = ("success", "tokens", "cost", "iterations", "workers", "duplicate_workers", "wasted_turns")
PAIR = ["task", "repeat"]
Column = Any  # a Series; pandas' own types are too narrow for arithmetic on columns


def checked(episodes: pd.DataFrame) -> pd.DataFrame:
    """With each check as 1, 0 or NaN, and `<check>_reason` where it is 0."""
    e = episodes
    spawns = (e[["spawn_attempts", "workers"]] > 0).any(axis=1).groupby(e["arm"]).transform("any")
    plans = (e["mode"] == "planner") | (e["mode"].isna() & spawns)
    works_alone = e["mode"].isin(["single", "orchestrator"]) | (~plans & (e["workers"] == 0))
    launched = plans & (e["workers"] > 0) & (e["spawns_without_tools"] == 0)

    def where(failed: Column, reason: str) -> Column:
        return pd.Series(reason, e.index[failed], dtype=object)

    holds_and_reasons: dict[str, tuple[Column, list[Column]]] = {
        "tool_access": (
            (e["reaches_pack"] == 1) & (works_alone | launched),
            [
                messages(e, "create_agent_tools_unavailable"),
                where(plans & (e["workers"] == 0), "launched no worker"),
                where(e["reaches_pack"] == 0, "could not reach the whole tool pack"),
                where((e["mode"] == "single") & (e["workers"] > 0), "a single agent launched a worker"),
            ],
        ),
        "unattended": (e["questions"] == 0, [messages(e, "clarifying_question")]),
        "judged": (e["success"].notna(), [messages(e, "budget_no_eval"), messages(e, "ran_without_judge")]),
        "telemetry": (
            (e["generations_without_usage"] == 0) & e["tokens"].notna(),
            [messages(e, "telemetry_hole")],
        ),
    }
    columns: dict[str, Column] = {}
    for check, (holds, reasons) in holds_and_reasons.items():
        every: Column = pd.concat(reasons)
        reason = columns[f"{check}_reason"] = every[~every.index.duplicated()].reindex(e.index)
        columns[check] = pd.Series(np.where(reason.notna(), 0, np.where(holds, 1, np.nan)), e.index)
    return e.assign(**columns, fair=_both(columns["tool_access"], columns["unattended"]))


def pair_up(ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.DataFrame:
    """One row for each task and repeat that both have. Their figures end in `_baseline`."""
    sides = ["arm", *MEASURES, *_SETTINGS, "worker_model", "fair", *CHECKS, *(f"{c}_reason" for c in CHECKS)]
    both = ours[[*PAIR, *sides]].merge(theirs[[*PAIR, *sides]], on=PAIR, suffixes=("", "_baseline"))
    pairs = both[PAIR].assign(baseline=both["arm_baseline"], arm=both["arm"])
    for check in ("fair", *CHECKS):
        pairs[check] = _both(both[check], both[f"{check}_baseline"])
    for check in CHECKS:
        pairs[f"{check}_reason"] = joined(
            (both[f"arm{side}"].astype(object) + ": " + both[f"{check}_reason{side}"].dropna())
            for side in ("_baseline", "")
        )
    pairs["mismatch"] = joined(_mismatches(both))
    measures = [f"{name}{side}" for name in MEASURES for side in ("", "_baseline")]
    faults = {
        f"{check}_fault{side}": 1 - both[f"{check}{side}"]
        for check in CHECKS[:2]
        for side in ("", "_baseline")
    }
    return pairs.assign(**{name: both[name] for name in measures}, **faults)


def joined(reasons: Iterable[Column]) -> Column:
    """Each row's reasons as one text. Rows with none are left out."""
    texts: dict[Any, str] = {}
    for column in reasons:
        for index, reason in column.dropna().items():
            texts[index] = f"{texts[index]}; {reason}" if index in texts else reason
    return pd.Series(list(texts.values()), pd.Index(list(texts), dtype=int), dtype=object)


def _both(one: Column, other: Column) -> Column:
    return (one * other).mask((one == 0) | (other == 0), 0)


def _mismatches(both: pd.DataFrame) -> Iterable[Column]:
    compared = {name: (both[name], both[f"{name}_baseline"]) for name in _SETTINGS}
    same_root = both["model"] == both["model_baseline"]
    ours, theirs = (
        both[f"worker_model{side}"].where(both[f"worker_model{side}"].notna(), both[f"model{side}"])
        for side in ("", "_baseline")
    )
    compared["worker_model"] = ours.where(same_root), theirs
    for name, (ours, theirs) in compared.items():
        differ = ours.notna() & theirs.notna() & (ours != theirs)
        texts = [
            f"{name.replace('_', ' ')} {a} against {b}"
            for a, b in zip(ours[differ], theirs[differ], strict=True)
        ]
        yield pd.Series(texts, both.index[differ], dtype=object)
