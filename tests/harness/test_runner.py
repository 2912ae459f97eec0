"""Resuming, limits and the order of episodes."""

import asyncio
import gc
import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_evals import InputError
from handoff_gate_evals.records.run_folder import read_manifest
from handoff_gate_harness import Task, compare, run
from handoff_gate_harness.episodes.agents import DoNothing
from handoff_gate_harness.runs.plans import comparison_episodes
from handoff_gate_harness.runs.store import open_store
from tests.support.toy import PLANNERS, SIMPLE, acted, cohort_file, results


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*.json")}


def test_the_gate_turns_a_second_worker_into_a_return(tmp_path, out, caplog):
    gc.collect()  # an earlier test's HTTP client logs an error if it is collected inside another loop
    with caplog.at_level(logging.WARNING):
        run(cohort_file(tmp_path, SIMPLE + PLANNERS, 'tasks = ["t1"]'), out=out)
    seen = {r.arm: (r.success, r.spawn_attempts, r.workers, r.gate_returns, r.refusals) for r in acted(out)}
    assert seen == {"simple": (True, 0, 0, 0, 0), "plan": (False, 2, 2, 0, 0), "gated": (True, 2, 1, 1, 0)}
    assert caplog.records == []


def test_a_question_to_a_human_stops_only_the_attended_planner(tmp_path, out):
    run(cohort_file(tmp_path, PLANNERS, count=1), model="scripted:asks", out=out)
    stops = {record.arm: (record.stop_reason, record.success) for record in acted(out)}
    assert stops == {"plan": ("waiting_for_human", False), "gated": ("finished", True)}


@pytest.mark.full
def test_jobs_change_no_result(tmp_path):
    cohort = cohort_file(tmp_path, SIMPLE + PLANNERS, count=4, pause=0.01)
    alone, together = (run(cohort, out=tmp_path / str(jobs), jobs=jobs).folder for jobs in (1, 8))
    assert len(results(alone)) == 16
    assert results(together) == results(alone)


def test_a_second_run_touches_nothing(tmp_path, out):
    cohort = cohort_file(tmp_path, log=tmp_path / "log")
    before = files(run(cohort, out=out).folder)
    assert run(cohort, out=out).unfinished is None
    assert files(out) == before
    assert len((tmp_path / "log").read_text().splitlines()) == 4


@pytest.mark.parametrize("arms", [SIMPLE, PLANNERS])
def test_an_outage_is_not_the_agents_failure(tmp_path, out, arms):
    (outage := tmp_path / "outage").touch()
    cohort = cohort_file(tmp_path, arms, count=1, outage=outage)
    assert "The bank is down" in run(cohort, out=out).unfinished
    assert {(record.success, record.stop_reason) for record in acted(out)} == {(None, "infrastructure_error")}

    outage.unlink()
    assert run(cohort, out=out).unfinished is None
    assert {record.success for record in acted(out)} == {True}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "scripted:asks"}, "model.name was 'scripted' and is now 'scripted:asks'"),
        ({"text": SIMPLE + PLANNERS.replace(', "unattended"', "")}, "arms.gated.fixes was"),
        ({"text": f"{SIMPLE}[budget]\nmodel_calls = 7"}, "budget.model_calls was 100 and is now 7"),
    ],
)
def test_a_changed_run_is_refused_with_what_differs(tmp_path, out, change, message):
    cohort = cohort_file(tmp_path, SIMPLE + PLANNERS, count=1)
    before = files(run(cohort, out=out).folder)
    with pytest.raises(InputError, match=message):
        run(cohort_file(tmp_path, change.get("text", SIMPLE), count=1), out=out, model=change.get("model"))
    assert files(out) == before


def test_a_changed_task_is_refused(tmp_path, out, monkeypatch):
    run(cohort_file(tmp_path), out=out)
    monkeypatch.setenv("TOY_VERSION", "2")
    with pytest.raises(InputError, match="t0 was '1' and is now '2'"):
        run(cohort_file(tmp_path), out=out)


def test_a_folder_in_use_is_refused(tmp_path, out):
    with open_store(out), pytest.raises(InputError, match="Another process"):
        run(cohort_file(tmp_path), out=out)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    with pytest.raises(InputError, match="holds other files"):
        run(cohort_file(tmp_path), out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["toy.toml"]


@pytest.mark.parametrize(("edit", "message"), [("{", "toy|t0"), ({"schema_version": 99}, "upgrade")])
def test_a_record_that_cannot_be_read_is_named_and_kept(tmp_path, out, edit, message):
    run(cohort_file(tmp_path), out=out)
    path = out / "episodes" / "simple+t0+0.json"
    text = edit if isinstance(edit, str) else json.dumps(json.loads(path.read_text()) | edit)
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        run(cohort_file(tmp_path), out=out)
    assert path.read_text() == text


def test_a_run_budget_counts_earlier_spending_and_can_be_raised(tmp_path, out):
    def limited(tokens):
        return run(
            cohort_file(tmp_path, f"{SIMPLE}[budget]\nrun_tokens = {tokens}\n", count=3), out=out, jobs=1
        )

    spending = set()
    for _ in range(2):
        assert "run_tokens = 1 is spent" in limited(1).unfinished
        spending.add((out / "spending.json").read_text())
    assert (len(spending), acted(out)) == (1, [])  # The first call spent it, and its episode was cut off.
    assert limited(10**6).unfinished is None
    assert len(acted(out)) == 3


def test_a_tool_that_hangs_spends_the_time_budget(tmp_path, out):
    run(cohort_file(tmp_path, f"{SIMPLE}[budget]\nseconds = 0.3\n", count=1, pause=600), out=out)
    assert [(record.stop_reason, record.success) for record in acted(out)] == [("budget_time", False)]


def test_repeats_and_ablation_add_episodes(tmp_path, out):
    run(cohort_file(tmp_path, SIMPLE + PLANNERS, 'tasks = ["t1"]'), out=out, repeats=2, ablate=True)
    passed = {(record.arm, record.repeat): record.success for record in acted(out)}
    expected = {"simple": True, "plan": False, "gated": True, "only_gate": True, "only_unattended": False}
    assert passed == {(arm, repeat): success for arm, success in expected.items() for repeat in (0, 1)}
    manifest = read_manifest(out)
    assert (manifest.ablation_of, manifest.planned_episodes) == ("gated", 11)


def test_run_works_where_a_loop_is_already_running(tmp_path, out):
    async def notebook_cell():
        return run(cohort_file(tmp_path), out=out)

    assert asyncio.run(notebook_cell()).unfinished is None
    assert [record.success for record in acted(out)] == [True, True]


@given(arms=st.integers(1, 4), tasks=st.integers(1, 5), repeats=st.integers(1, 3))
def test_any_partial_run_lacks_at_most_one_pair(arms, tasks, repeats):
    agents = {f"arm{n}": DoNothing() for n in range(arms)}
    episodes = comparison_episodes(agents, [Task(str(n)) for n in range(tasks)], repeats)
    keys = [(each.task.id, each.repeat, each.arm) for each in episodes if each.arm in agents]
    assert len(set(keys)) == len(keys) == arms * tasks * repeats
    assert all(len({key[:2] for key in keys[n : n + arms]}) == 1 for n in range(0, len(keys), arms))


def test_task_ids_that_would_share_a_file_on_some_systems_are_refused(tmp_path, out):
    with pytest.raises(InputError, match="'t1' and 'T1' differ only in case"):
        run(cohort_file(tmp_path), out=out, tasks=["t1", "T1"])
    run(cohort_file(tmp_path), out=out, tasks=["t1"])
    with pytest.raises(InputError, match="differ only in case"):
        run(cohort_file(tmp_path), out=out, tasks=["T1"])


def test_compare_takes_ablate_as_run_does(tmp_path):
    arms = {"gated": {"graph": "planner", "fixes": ["gate", "unattended"]}}
    compare(arms, "tests.support.toy:Payments", tasks=["t1"], ablate=True, out=tmp_path)
    assert {tuple(record.fixes) for record in acted(tmp_path)} >= {("gate",), ("unattended",)}
