"""Every delegation metric and interval, on a study of the size of DecisionBench's: 23,375 records."""

import time
from importlib import import_module

import numpy as np
from scipy.stats import bootstrap

from handoff_gate_evals.bootstrap import RESAMPLES
from handoff_gate_evals.delegation.results import results
from tests.support.delegation import CONDITIONS, ELEVEN, at_random, simulate

SUITES = {"gaia": 133, "tau": 132, "bfcl": 160}
LIMIT_SECONDS = 10


def intervals(value):
    if isinstance(value, dict):
        return sum(map(intervals, value.values()))
    if isinstance(value, list):
        return 1 if list(map(type, value)) == [float, float] else sum(map(intervals, value))
    return 0


def main():
    runs = [
        simulate(
            ELEVEN, lambda *_: 0.5, at_random, tasks=tasks, conditions=CONDITIONS, suite=suite, seed=tasks
        )
        for suite, tasks in SUITES.items()
    ]
    records = [record for _, own in runs for record in own]
    import_module("statsmodels.regression.mixed_linear_model")  # imports are not timed
    started = time.perf_counter()
    figures = results(runs)
    seconds = time.perf_counter() - started
    assert figures["delegation_study"]["regression"]["coefficients"]
    print(
        f"delegation: all metrics, {intervals(figures)} intervals and the regression for {len(records):,} "
        f"records in {seconds:.2f} s (limit {LIMIT_SECONDS} s)"
    )

    by_task = [
        np.reshape([r.success for r in own if r.arm == "blind"], (-1, len(ELEVEN))).mean(axis=1)
        for _, own in runs
    ]
    peer = bootstrap(
        by_task,
        lambda *suites, axis: np.concatenate(suites, axis=axis).mean(axis=axis),
        n_resamples=RESAMPLES,
        method="percentile",
        rng=0,
    ).confidence_interval
    ours = figures["delegation"]["blind"]["intervals"]["quality"]
    print(f"delegation: blind quality {ours[0]:.3f} to {ours[1]:.3f}; scipy: {peer[0]:.3f} to {peer[1]:.3f}")
    if seconds >= LIMIT_SECONDS or not np.allclose(ours, peer, atol=0.003):
        raise SystemExit("delegation: too slow, or the interval disagrees with scipy's")


if __name__ == "__main__":
    main()
