"""The scorecard of the post that introduced the gate, and one of our own with the same flaws."""

from collections import Counter

import pytest

from handoff_gate_evals import report
from tests.support.episodes import printed, write_scorecard


def test_the_published_scorecard_shows_no_saving_and_no_winner(shared_data):
    result = report(shared_data / "scorecards" / "plan_fit_5_published.csv")
    (comparison,) = result.summary["comparisons"]
    assert (comparison["pairs"], comparison["token_pairs"], comparison["fair_pairs"]) == (5, 4, None)
    assert round(comparison["token_ratio"]["of_means"], 3) == 1.023
    assert round(comparison["token_ratio"]["mean_of_ratios"], 3) == 1.071
    assert comparison["excluded"] == [
        {"task": "afc0fce_2", "repeat": 0, "reason": "plan: zero tokens beside activity"}
    ]
    assert round(comparison["token_ratio_with_excluded"]["mean_of_ratios"], 3) == 0.857
    assert round(comparison["token_ratio_with_excluded"]["of_means"], 3) == 0.900
    assert comparison["winner"] is comparison["cheaper"] is None
    kinds = Counter(finding["kind"] for finding in result.summary["findings"])
    assert kinds == {"telemetry_hole": 1, "impossible_score": 1, "budget_no_eval": 2, "fail_judge": 8}
    simple, plan = result.summary["arms"].values()
    assert [round(arm["mean_tokens_with_holes"]) for arm in (simple, plan)] == [175_138, 157_623]
    assert [round(arm["mean_pass_percentage"], 1) for arm in (simple, plan)] == [41.7, 56.0]
    assert all(figure in printed(result) for figure in ("1.023", "1.071", "0.857", "No winner"))


def test_a_zero_token_row_cannot_make_an_arm_look_cheap(tmp_path):
    rows = [["a", "simple", 0, 100], ["b", "simple", 0, 300], ["c", "simple", 0, 400]]
    rows += [["a", "plan", 0, 200], ["b", "plan", 0, 300], ["c", "plan", "", 0]]
    result = report(write_scorecard(tmp_path / "s.csv", "task,arm,success,tokens", rows))
    (comparison,) = result.summary["comparisons"]
    assert (comparison["token_ratio"]["of_means"], comparison["token_ratio"]["mean_of_ratios"]) == (1.25, 1.5)
    assert comparison["token_ratio_with_excluded"] == pytest.approx(
        {"pairs": 3, "of_means": 0.625, "mean_of_ratios": 1}
    )
    assert result.summary["arms"]["plan"]["mean_tokens"] == 250
    assert (
        "Left out of the ratio: c (plan: zero tokens beside activity). Counting it would give 0.62"
        in result.verdict[1]
    )
