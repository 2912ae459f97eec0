"""Before and after, and the ablation."""

import re
from collections import Counter

import numpy as np
import pytest

from handoff_gate_evals import report
from tests.support.episodes import outcomes, planner, printed, single, write_run
from tests.support.simulations import noisy_ablation

TASKS = [f"t{n}" for n in range(8)]
FIXES = ["gate", "worker_cap", "unattended", "placebo", "poison", "finish"]


def test_two_runs_show_before_and_after(tmp_path):
    def run(name, **changes):
        records = [single(task) for task in TASKS] + [planner(task, **changes) for task in TASKS]
        return write_run(tmp_path / name, records)

    before = run("old", success=False, tokens=3000)
    result = report(before, run("new", arm="gated", tokens=1500, fixes=["gate", "unattended"]))
    (simple, plan) = result.summary["before_after"]["changes"]
    assert (simple["winner"], simple["token_ratio"]["of_means"]) == (None, 1)
    assert (plan["before"], plan["after"], plan["winner"]) == ("plan", "gated", "after")
    assert plan["token_ratio"]["of_means"] == 0.5
    assert list(result.summary["arms"]) == ["simple", "gated"]
    assert "gated got better." in result.verdict[0]
    assert "2 fixes changed at once" in result.verdict[-1]
    lines = [line.split() for line in printed(result).splitlines()]
    assert ["arm", "measure", "old", "new"] in lines
    assert ["token", "ratio", "3.00\xd7", "1.50\xd7"] in lines


def test_one_arm_can_be_compared_with_its_own_past(tmp_path):
    result = report(
        outcomes(tmp_path / "a.csv", plan="1111111"), outcomes(tmp_path / "b.csv", plan="0000000")
    )
    assert result.verdict[0] == "plan got worse."
    assert result.check("significant_loss")[0].passed is False


def before_and_after(folder, before, after):
    """The first screen for one arm's two runs. Each side says how its episodes differ from clean ones."""
    runs = [
        write_run(folder / name, [planner(**{"task": task} | own) for task in TASKS])
        for name, own in (("old", before), ("new", after))
    ]
    return " ".join(printed(report(*runs), details=False).split())


CRASHED = {"success": False, "stop_reason": "agent_error", "error": "KeyError", "tokens": 10}


@pytest.mark.parametrize(
    ("before", "after", "told", "advice"),
    [
        ({}, {"success": False}, "plan got worse.", "Find out why plan got worse."),
        ({}, CRASHED, "which always crashed in the later run.", "Mend plan"),
        (CRASHED, {}, "which always crashed in the earlier run.", "Add a second arm"),
        ({}, {"success": None}, "No pair of plan has a verdict both before and after.", "Get a verdict"),
        ({}, {"repeat": 1}, "the runs share no task and repeat.", "Get a verdict"),
        (
            {},
            {"success": False, "questions": 1},
            "plan passed fewer than before, but that may be chance without the unfair pairs",
            "Remove the causes",
        ),
    ],
)
def test_a_later_run_that_is_worse_or_cannot_be_compared_is_never_called_unchanged(
    tmp_path, before, after, told, advice
):
    screen = before_and_after(tmp_path, before, after)

    assert told in screen
    assert f"Next: {advice}" in screen
    assert "No change in success" not in screen
    assert not re.search("fewer tokens|on 0 tasks", screen)


def test_an_arm_is_followed_through_a_change_of_letter_case(tmp_path):
    before = outcomes(tmp_path / "a.csv", single="1" * 8, plan="1" * 8)
    result = report(before, outcomes(tmp_path / "b.csv", Single="0" * 8, PLAN="0" * 8))
    assert result.verdict[0].startswith("No winner. single got worse. plan got worse.")


def test_arms_and_tasks_that_only_one_run_has_are_named(tmp_path):
    before = outcomes(tmp_path / "a.csv", single="111", old="111", older="111")
    result = report(before, outcomes(tmp_path / "b.csv", single="11", new="11"))
    assert result.summary["notes"] == [
        "Not in both runs, so not tested before against after: old, older and new."
    ]
    (change,) = result.summary["before_after"]["changes"]
    gone = [{"task": "t2", "repeat": 0, "reason": "after: no episode"}]
    assert change["excluded"] == change["unjudged"] == gone
    assert "neither a loss nor a tie: t2." in result.verdict[-1]


def played(task, arm, fixes):
    """A world in which the gate and the cap each stop a duplicate, and one fix does harm."""
    duplicates = int(not {"gate", "worker_cap"} & set(fixes))
    return planner(
        task,
        arm,
        fixes=fixes,
        scripted=True,
        success="poison" not in fixes,
        workers=1 + duplicates,
        duplicate_workers=duplicates,
        questions=int("unattended" not in fixes and task == "t0"),
        wasted_turns=int("finish" not in fixes),
        tokens=1000 * (1 + duplicates) + 10 * ("placebo" not in fixes),
    )


@pytest.fixture(scope="module")
def ablated(tmp_path_factory):
    own = {"plan": [], "full": FIXES}
    added = {f"only_{fix}": ["gate", fix] if fix == "finish" else [fix] for fix in FIXES}
    for fix in FIXES:
        added[f"without_{fix}"] = [f for f in FIXES if f != fix and (fix, f) != ("gate", "finish")]
    records = [played(task, arm, fixes) for arm, fixes in (own | added).items() for task in TASKS]
    folder = tmp_path_factory.mktemp("run")
    return report(write_run(folder, records, ablation_of="full", cohort={"arms": dict.fromkeys(own)}))


def test_each_fix_is_labelled_by_what_it_does_alone_and_when_left_out(ablated):
    labels = {row["fix"]: (row["label"], row["covered_by"]) for row in ablated.summary["ablation"]["fixes"]}
    assert labels == {
        "gate": ("needed", []),
        "worker_cap": ("redundant", ["gate"]),
        "unattended": ("needed", []),
        "placebo": ("no_effect", []),
        "poison": ("harmful", []),
        "finish": ("needed", []),
    }
    said = ablated.verdict[-1]
    assert "Keep the gate: finish needs it. worker_cap helps alone, but adds nothing beside gate." in said
    assert "keep one of them" not in said


def test_a_fix_gets_no_credit_for_the_gate_that_it_brings_along(ablated):
    gate, *_, finish = ablated.summary["ablation"]["fixes"]
    assert (gate["alone"]["baseline"], gate["left_out"]["baseline"]) == ("plan", "without_finish")
    assert gate["alone"]["duplicate_workers"] == {"baseline": 8, "arm": 0, "p": 2 / 2**8}
    assert (finish["alone"]["baseline"], finish["alone"]["better"]) == ("only_gate", ["wasted_turns"])
    assert ["gate", "7", "0", "16→8", "8→0", "80", "0.50\xd7", "8"] in map(
        str.split, printed(ablated).splitlines()
    )


def test_an_ablations_arms_raise_no_bar_and_fail_no_check(ablated):
    assert [each["arm"] for each in ablated.summary["comparisons"]] == ["full"]
    (result,) = ablated.check("duplicate_worker")
    assert "plan on" in result.message
    assert "only_" not in result.message


def test_an_unfinished_ablation_gives_no_label(tmp_path):
    records = [played("t0", "plan", []), played("t0", "full", FIXES)]
    result = report(
        write_run(tmp_path, records, ablation_of="full", cohort={"arms": {"plan": {}, "full": {}}})
    )
    assert {row["label"] for row in result.summary["ablation"]["fixes"]} == {None}
    assert "have not run" in printed(result)


@pytest.mark.parametrize(("tasks", "label"), [(8, "no_effect"), (20, "redundant")])
@pytest.mark.full
def test_with_a_real_model_a_label_takes_enough_tasks_to_stand_out_from_noise(tasks, label):
    rng = np.random.default_rng(0)
    runs = [noisy_ablation(rng, tasks, duplicates=1) for _ in range(5)]
    labels = Counter(tuple(row["label"] for row in found["fixes"]) for found in runs)
    assert labels["no_effect", "no_effect", label, label, "no_effect"] >= 4  # One run in 20 may be a fluke.
    assert {"too few tasks to tell any" in (found["too_few_tasks"] or "") for found in runs} == {tasks == 8}


def test_more_tasks_are_not_advised_while_no_pair_is_fair(tmp_path):
    records = [arm(task, success=False, questions=1) for arm in (single, planner) for task in TASKS]
    step = report(write_run(tmp_path / "run", records)).summary["next_step"]
    assert step["text"] == "Remove the causes of the unfair pairs, and run again."


def test_a_fall_on_too_few_tasks_opens_with_its_counts(tmp_path):
    before = outcomes(tmp_path / "a.csv", plan="111")
    fallen, level = outcomes(tmp_path / "b.csv", plan="000"), outcomes(tmp_path / "c.csv", plan="111")

    assert report(before, fallen).verdict[0].startswith("plan passed 0 of 3, against 3 before. That may be")
    assert report(before, level).verdict[0].startswith("No change in success is shown.")
