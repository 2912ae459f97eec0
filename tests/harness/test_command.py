"""`handoff-gate run` as a newcomer meets it."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from handoff_gate_harness.cli.app import main
from tests.support.command import handoff_gate
from tests.support.toy import ROOT, SIMPLE, cohort_file


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    done = handoff_gate("run", "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    [out] = (folder / "runs").iterdir()
    return json.loads(done.stdout), done.stderr, out


@pytest.mark.full
def test_the_real_judge_passes_the_gated_planner_and_not_the_floor(starter):
    passes = {name: (arm["strict_passes"], arm["judged"]) for name, arm in starter[0]["arms"].items()}
    assert passes.pop("plan")[0] < 5
    assert passes == {
        "simple": (5, 5),
        "plan_gated": (5, 5),
        "plan_default": (5, 5),
        "plan_lean": (5, 5),
        "do_nothing": (0, 5),
    }


@pytest.mark.full
def test_the_gate_makes_pairs_fair_and_keeps_one_worker_to_a_task(starter):
    report = starter[0]
    fair = {each["arm"]: each["fair_pairs"] for each in report["comparisons"]}
    gated, lean = report["arms"]["plan_gated"], report["arms"]["plan_lean"]
    assert fair["plan"] < fair["plan_gated"] == 5
    assert gated["spawn_attempts"] > gated["workers"] == 5
    assert lean["mean_tokens"] < gated["mean_tokens"]
    for arm in report["arms"].values():
        assert arm["spawn_attempts"] == arm["workers"] + arm["gate_returns"] + arm["refusals"]


@pytest.mark.full
def test_the_plain_planner_loses_a_task_to_a_second_worker(starter):
    records = [json.loads(path.read_text()) for path in starter[2].glob("episodes/plan+*")]
    assert any(record["duplicate_workers"] and record["success"] is False for record in records)


@pytest.mark.full
def test_the_default_run_fits_one_screen_and_opens_with_its_result(tmp_path):
    done = handoff_gate("run", cwd=tmp_path, env={"COLUMNS": "80"})
    lines = done.stdout.splitlines()
    assert len(lines) + len(done.stderr.splitlines()) <= 45
    assert max(map(len, lines)) <= 80
    assert re.fullmatch(
        r"With the gate.*, plan went from \d duplicate workers to 0, .*3 passes to .*% fewer tokens\.",
        " ".join(lines[:2]),
    )
    assert lines[2].startswith("Scripted model")
    shown = (ROOT / "README.md").read_text().split("```text\n")[-1].split("```")[0]
    assert [line for line in shown.splitlines() if line not in lines] == []
    tutorial = (ROOT / "docs/tutorials/plan-fit-5.md").read_text()
    shown = tutorial.split("$ handoff-gate run starter_5\n")[1].split("```")[0]
    assert [line for line in shown.splitlines() if line not in [*lines, "..."]] == []


@pytest.mark.full
def test_a_run_shows_progress_and_names_its_page(starter):
    _, said, out = starter
    assert "30/30" in said
    assert f"runs/{out.name}/report.html" in said
    assert "scripted" in (out / "report.html").read_text().lower()


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["starter_6"], "Unknown cohort 'starter_6'"),
        (["--arms", "simple,plam"], "no arm 'plam'"),
        (["--model", "nonsense"], "Unknown model 'nonsense'"),
        (["--model", "openai:"], "names no model"),
        (["--model", "openai:gpt-4.1"], "set OPENAI_API_KEY"),
        (["--model", "scripted:nonsense"], "nonsense"),
        (["plan_fit_5"], "--model"),
        (["task.toml"], "recipe_9"),
        (["broken.toml"], "line 1"),
        (["--repeats", "0"], "--repeats is 0"),
        (["--jobs", "-1"], "--jobs is -1"),
        (["--arms", "simple", "--ablate"], "nothing to take apart"),
        (["--out", "task.toml"], "another folder"),
    ],
)
def test_bad_input_exits_2_with_one_line_before_any_set_up(tmp_path, monkeypatch, capsys, args, named):
    (tmp_path / "task.toml").write_text(f'tasks = ["recipe_9"]\n{SIMPLE}')
    (tmp_path / "broken.toml").write_text("tasks = [1 2]\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HANDOFF_GATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", ["handoff-gate", "run", *args])
    with pytest.raises(SystemExit) as exit:
        main()
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert (exit.value.code, printed.out) == (2, "")
    assert named in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.toml", "task.toml"]


def test_episodes_that_could_not_run_exit_1_and_still_report(tmp_path, monkeypatch, capsys):
    cohort = cohort_file(tmp_path, outage=tmp_path)
    monkeypatch.setattr(sys, "argv", ["handoff-gate", "run", str(cohort), f"--out={tmp_path}/run", "--json"])
    with pytest.raises(SystemExit) as exit:
        main()
    printed = capsys.readouterr()
    assert (exit.value.code, json.loads(printed.out)["arms"]["simple"]["judged"]) == (1, 0)
    assert f"--out {tmp_path}/run" in printed.err


def test_a_built_in_cohort_can_be_listed_and_copied():
    assert "plan_fit_5" in handoff_gate("cohorts").stdout
    assert "[arms.plan_gated]" in handoff_gate("cohorts", "starter_5").stdout


def test_the_version_is_the_installed_one():
    assert handoff_gate("--version").stdout == f"handoff-gate {version('handoff-gate')}\n"


def test_help_loads_no_langchain():
    code = "from handoff_gate_harness.cli.app import main; main()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code, "--help"], capture_output=True, text=True
    )
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "review" in done.stdout
    assert "typer" in loaded
    assert not loaded & {"langchain", "langchain_core", "langgraph", "langfuse", "pandas"}
