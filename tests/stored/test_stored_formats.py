"""Files as each released format wrote them. Never regenerate one: add the next version beside it."""

import shutil
from pathlib import Path

from handoff_gate_evals import report, review
from handoff_gate_harness import run
from tests.support.toy import results

HERE = Path(__file__).parent


def test_a_version_1_run_reports_and_reviews():
    gated, totals = (
        report(HERE / "run_v1").summary["arms"]["gated"],
        review(HERE / "run_v1").summary["totals"],
    )
    assert (gated["strict_passes"], gated["spawn_attempts"], gated["workers"]) == (1, 2, 1)
    assert (totals["traces"], totals["workers"], totals["gate_returns"]) == (3, 1, 1)


def test_a_version_1_run_resumes_from_its_cohort_file(tmp_path):
    folder = shutil.copytree(HERE / "run_v1", tmp_path / "run")
    (folder / "episodes" / "simple+t1+0.json").unlink()
    assert run(HERE / "cohort_v1.toml", out=folder).unfinished is None
    assert [record["success"] for record in results(folder)] == [False, True, True]
