"""The mixed-effects regression `quality ~ condition + (1 | agent:suite)`."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from handoff_gate_evals.delegation.tallies import BLIND


def regress(episodes: pd.DataFrame) -> dict[str, Any]:
    """Each condition's coefficient against blind, by REML with Wald tests, or the reason for having none."""
    conditions = [name for name in episodes["condition"].unique() if name != BLIND]
    groups = episodes.groupby(["agent", "suite"]).ngroup()
    if not conditions or not (episodes["condition"] == BLIND).any():
        return _missing("it needs blind and one other condition")
    if groups.nunique() < 2:
        return _missing("it needs two orchestrators or two suites")
    if episodes.groupby([groups, "condition"])["passes"].nunique().max() < 2:
        return _missing("quality does not vary from task to task")
    try:
        from statsmodels.regression.mixed_linear_model import MixedLM
    except ImportError:
        return _missing("it needs the extra `regression`: pip install 'handoff-gate[regression]'")

    design = np.column_stack(
        [np.ones(len(episodes)), *(episodes["condition"] == name for name in conditions)]
    )
    with warnings.catch_warnings():
        # Agents that do equally well put the variance on its boundary, which harms no coefficient.
        warnings.simplefilter("ignore")
        try:
            fit = MixedLM(episodes["passes"].to_numpy(), design, groups.to_numpy()).fit(method="powell")
        except np.linalg.LinAlgError:
            return _missing("the design is singular")
        table = np.column_stack([fit.params, fit.bse, fit.pvalues])[1 : len(conditions) + 1]
    if not (fit.converged and np.isfinite(table).all()):
        return _missing("the fit did not converge")
    coefficients = {
        name: dict(zip(("estimate", "standard_error", "p"), row.tolist(), strict=True))
        for name, row in zip(conditions, table, strict=True)
    }
    return {"coefficients": coefficients, "reason": None}


def _missing(reason: str) -> dict[str, Any]:
    return {"coefficients": None, "reason": reason}
