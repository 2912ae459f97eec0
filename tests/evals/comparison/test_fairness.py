import pytest

from handoff_gate_evals import report
from handoff_gate_evals.comparison.fairness import CHECKS
from tests.support.episodes import planner, single, write_run, write_scorecard

# Each side's changes, the check that they touch, and its reason. None: the data cannot tell.
CASES = {
    "outspent": (
        {"stop_reason": "budget_model_calls", "iterations": 5},
        {},
        "budget",
        "simple: stopped at a limit (budget_model_calls) that the other went past",
    ),
    "some_limit": ({"stop_reason": "budget"}, {}, "budget", None),
    "refused": ({}, {"spawns_without_tools": 1}, "tool_access", "plan: 1 spawn refused over tool names"),
    "small_pack": ({"reaches_pack": False}, {}, "tool_access", "simple: could not reach the whole tool pack"),
    "single_spawns": ({"workers": 1}, {}, "tool_access", "simple: a single agent launched a worker"),
    "unseen_pack": ({}, {"reaches_pack": None}, "tool_access", None),
    "both_ask": (
        {"questions": 1},
        {"questions": 1},
        "unattended",
        "simple: asked a human; plan: asked a human",
    ),
    "one_unseen": ({"questions": None}, {"questions": 2}, "unattended", "plan: asked a human"),
    "unseen_calls": ({"questions": None}, {}, "unattended", None),
    "no_verdict": ({}, {"success": None}, "judged", "plan: no verdict"),
    "hole": (
        {"tokens": None, "generations_without_usage": 2},
        {},
        "telemetry",
        "simple: 2 model calls without usage",
    ),
    "only_totals": ({}, {"generations_without_usage": None}, "telemetry", None),
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    records = [single("clean"), planner("clean")]
    for task, (theirs, ours, _, _) in CASES.items():
        records += [single(task, **theirs), planner(task, **ours)]
    return report(write_run(tmp_path_factory.mktemp("run"), records))


@pytest.mark.parametrize("task", CASES)
def test_each_check_is_reported_apart_with_its_reason(result, task):
    _, _, check, reason = CASES[task]
    (pair,) = (pair for pair in result.summary["pairs"] if pair["task"] == task)
    assert {name: pair[name] for name in CHECKS} == dict.fromkeys(CHECKS, True) | {
        check: False if reason else None
    }
    assert pair[f"{check}_reason"] == reason


def test_only_known_failures_leave_a_pair_out_of_the_ratio(result):
    (comparison,) = result.summary["comparisons"]
    expected = {task: reason for task, (_, _, check, reason) in CASES.items() if reason and check != "judged"}
    assert {row["task"]: row["reason"] for row in comparison["excluded"]} == expected
    assert [comparison[key] for key in ("pairs", "fair_pairs", "unfair_pairs", "token_pairs")] == [
        13,
        4,
        6,
        6,
    ]
    assert [row["task"] for row in comparison["unjudged"]] == ["no_verdict"]


def test_an_outage_says_nothing_about_the_agent(tmp_path):
    broken = planner("b", stop_reason="infrastructure_error", error="503", success=None, tokens=7, workers=0)
    summary = report(write_run(tmp_path, [single("a"), planner("a"), single("b"), broken])).summary
    (comparison,) = summary["comparisons"]
    assert (summary["arms"]["plan"]["mean_tokens"], summary["arms"]["plan"]["workers"]) == (1000, 1)
    assert comparison["unfair_pairs"] == comparison["success"]["losses"] == 0
    assert comparison["excluded"] == [{"task": "b", "repeat": 0, "reason": "plan: no verdict (503)"}]


def test_an_episode_with_no_partner_is_listed(tmp_path):
    summary = report(write_run(tmp_path, [single("a"), planner("a"), single("b"), planner("c")])).summary
    reasons = {row["task"]: row["reason"] for row in summary["comparisons"][0]["excluded"]}
    assert reasons == {"b": "plan: no episode", "c": "simple: no episode"}
    assert summary["comparisons"][0]["pairs"] == 1


@pytest.mark.parametrize(
    ("theirs", "ours", "holds"),
    [
        ({"tools_offered": []}, {"tools_offered": ["stock"]}, False),
        (
            {"tools_offered": ["a"], "reaches_pack": False},
            {"tools_offered": ["a"], "reaches_pack": False},
            True,
        ),
        ({"tools_offered": ["a", "b"]}, {"tools_offered": ["a"], "tools_unseen": True}, None),
        ({"tools_offered": ["a", "b"]}, {"tools_offered": ["a"], "tools_unseen": False}, False),
        ({"tools_offered": ["a", "Answer"]}, {"tools_offered": ["a"], "other_tools": ["Answer"]}, True),
    ],
)
def test_users_graphs_are_compared_by_the_tools_that_they_were_offered(tmp_path, theirs, ours, holds):
    records = [single(fixes=None, **theirs), planner(fixes=None, **ours)]
    assert report(write_run(tmp_path, records)).summary["pairs"][0]["tool_access"] is holds


def test_a_planner_that_answers_a_task_itself_is_treated_fairly(tmp_path):
    records = [single("a", fixes=None, tools_offered=["x"]), single("b", fixes=None, tools_offered=["x"])]
    records += [
        planner("a", fixes=None, tools_offered=["x"]),
        planner("b", fixes=None, workers=0, tools_offered=[]),
    ]
    assert report(write_run(tmp_path, records)).summary["comparisons"][0]["fair_pairs"] == 2


def test_what_many_small_arms_lack_of_a_large_baseline_is_counted_and_not_listed(tmp_path):
    rows = [[task, arm, 1] for task in range(42) for arm in ("single", f"arm_{task // 2}")]
    result = report(write_scorecard(tmp_path / "sparse.csv", "task,arm,success", rows))
    missing = [each for each in result.summary["findings"] if each["kind"] == "missing_episode"]

    assert [each["pairs"] for each in result.summary["comparisons"]] == [2] * 21
    assert [(each["arm"], each["task"]) for each in missing[:2]] == [("arm_0", "2"), ("arm_1", "0")]
    assert (len(missing), "with 40 of those of single" in missing[0]["message"]) == (21, True)
    assert result.check("missing_verdict")[0].passed is False
