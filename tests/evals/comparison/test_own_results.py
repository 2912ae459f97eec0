"""Results that other tools wrote, the summary for a pull request, and the check on cost."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from handoff_gate_evals import InputError, report
from handoff_gate_evals.comparison import logs
from handoff_gate_harness import run
from handoff_gate_harness.cli.app import app as cli
from tests.support.episodes import write_scorecard

DOC = (Path(__file__).parents[3] / "docs/how-to/results.md").read_text()
ROWS = [["a", "old", True, 100], ["a", "new", False, 150], ["b", "old", True, 200], ["b", "new", True, 250]]


def figures(result):
    return {name: (arm["strict_passes"], arm["mean_tokens"]) for name, arm in result.summary["arms"].items()}


def test_the_docs_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [block.partition("\n")[2] for block in DOC.split("```")[1::2]]
    Path("main.csv").write_text(blocks[0])
    Path("branch.csv").write_text(blocks[1])
    done = CliRunner().invoke(cli, blocks[2].partition("#")[0].split()[2:])

    assert done.exit_code == 1
    assert Path("summary.md").read_text().startswith("### No winner.")


@pytest.mark.parametrize(
    "header",
    ["task_id,variant,passed,total_tokens", "ID,System,Is correct,tokens used", "task,arm,resolved,tokens"],
)
def test_usual_column_names(tmp_path, header):
    assert figures(report(write_scorecard(tmp_path / "r.csv", header, ROWS))) == {
        "old": (2, 150),
        "new": (1, 200),
    }


def test_a_usual_name_yields_to_ours_and_must_fit_its_cells(tmp_path):
    rows = [[n, *row, 7 + n, 40 + n] for n, row in enumerate(ROWS)]
    result = report(write_scorecard(tmp_path / "r.csv", "id,task,arm,ok,tokens,passed,seed", rows))

    assert figures(result) == {"old": (2, 150), "new": (1, 200)}
    assert result.summary["comparisons"][0]["pairs"] == 2
    assert result.summary["notes"] == [
        "Columns not read: id, passed and seed.",
        "Read ok as success; --column changes that.",
    ]


def test_column_maps_the_rest(tmp_path):
    path = write_scorecard(tmp_path / "r.csv", "ticket,model,accepted,spent", ROWS)
    options = [
        "--column=task=ticket",
        "--column=arm=model",
        "--column=accepted=success",
        "--column=tokens=Spent",
    ]
    arms = json.loads(CliRunner().invoke(cli, ["report", str(path), "--json", *options]).stdout)["arms"]
    assert (arms["old"]["strict_passes"], arms["new"]["mean_tokens"]) == (2, 200)

    mapped = {"task": "ticket", "arm": "model", "success": "accepted"}
    for wrong, said in (
        ({"cost": "price"}, "no file has a column 'price'"),
        ({"joy": "spent"}, "'joy' is no column"),
    ):
        with pytest.raises(InputError, match=said):
            report(path, columns=mapped | wrong)


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Nightly results"],
        [],
        ["Task", "Variant", "Passed", "Tokens"],
        *ROWS,
        ["Total", None, 3, 700],
    ):
        book.active.append(row)
    book.save(tmp_path / "r.xlsx")

    assert figures(report(tmp_path / "r.xlsx")) == {"old": (2, 150), "new": (1, 200)}


@pytest.mark.parametrize("names", [("old.csv", "new.csv"), ("old/out/dev.csv", "new/out/dev.csv")])
def test_a_file_with_no_arm_column_is_one_arm(tmp_path, names):
    paths = [tmp_path / name for name in names]
    for path, arm in zip(paths, ("old", "new"), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_scorecard(path, "task,success,tokens", [[row[0], *row[2:]] for row in ROWS if row[1] == arm])

    assert figures(report(*paths)) == {"old": (2, 150), "new": (1, 200)}
    assert report(paths[0]).verdict[0].startswith("Nothing to compare.")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ({"results": {"a": 1}, "meta": 2}, "is JSON with the keys results and meta"),
        ({"task_goal_completion": 50}, "AppWorld's totals and no tasks"),
        ({"individual": [1]}, "not laid out as"),
        ({"eval": {}, "status": "success"}, "without samples"),
        ([1, 2], "not a JSON object"),
        ("done", "no header"),
    ],
)
def test_valid_json_of_another_shape_is_never_called_not_json(tmp_path, content, said):
    (tmp_path / "r.json").write_text(json.dumps(content, indent=4))
    with pytest.raises(InputError, match=said):
        report(tmp_path / "r.json")


@pytest.mark.full
def test_logs_that_the_real_inspect_wrote(tmp_path):
    command, env = (
        [sys.executable, Path(__file__).parents[2] / "support" / "inspect_logs.py", tmp_path],
        os.environ | {"XDG_DATA_HOME": str(tmp_path)},
    )
    written = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.split()
    paths = [
        Path(log).rename(tmp_path / name)
        for log, name in zip(written, ["zeros.eval", "ones.json"], strict=True)
    ]
    result = report(*paths)

    assert figures(result) == {"zeros": (4, 30), "ones": (2, 50)}
    assert [arm["judged"] for arm in result.summary["arms"].values()] == [6, 6]
    assert (
        result.findings.query("kind == 'agent_error'")["message"].str.contains("the sandbox died").tolist()
        == [True] * 4
    )


def eval_log(path, *scores, summarised=True):
    samples = [
        {"id": n, "epoch": 1, "scores": {k: {"value": v} for k, v in each.items()}}
        for n, each in enumerate(scores)
    ]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_journal/start.json", json.dumps({"eval": {"task": "t"}}))
        for sample in samples:
            archive.writestr(f"samples/{sample['id']}.json", json.dumps(sample))
        if summarised:
            archive.writestr("summaries.json", json.dumps(samples))
    return path


@pytest.mark.parametrize("summarised", [True, False])
def test_partial_credit_is_no_pass_and_another_scorer_can_be_chosen(tmp_path, summarised):
    scores = [{"facts": value, "style": {"tone": True}} for value in ("C", "P", 0.99, "N")]
    path = eval_log(tmp_path / "a.eval", *scores, summarised=summarised)
    summary = report(path).summary

    assert (summary["arms"]["a"]["strict_passes"], summary["arms"]["a"]["mean_pass_percentage"]) == (1, 62.25)
    assert "may lack samples" in summary["notes"][0]
    assert figures(report(path, columns={"success": "style.tone"}))["a"][0] == 4


@pytest.mark.full
def test_scores_are_read_as_inspect_reads_them(tmp_path):
    from inspect_ai.scorer import value_to_float

    values = ["C", "P", "I", "N", "Yes", "FALSE", "1", "1.0", " 1e0", "0.5", ".25", "0", True, 1, 0.75]
    episodes = report(
        eval_log(tmp_path / "a.eval", *({"s": each} for each in [*values, float("nan")]))
    ).episodes
    grades = list(map(value_to_float(), values))

    assert episodes["pass_percentage"][:-1].tolist() == [100 * grade for grade in grades]
    assert episodes["success"][:-1].tolist() == [grade == 1 for grade in grades]
    assert episodes["success"].isna().tolist()[-1]


def test_a_log_past_the_limit_or_on_another_scale_is_refused(tmp_path, monkeypatch):
    path = eval_log(tmp_path / "a.eval", {"stars": 4})
    with pytest.raises(InputError, match="is neither true nor false"):
        report(path)

    monkeypatch.setattr(logs, "MAX_BYTES", 50)
    with pytest.raises(InputError, match="which is the limit"):
        report(path)


KEYS = [
    "id",
    "epoch",
    "scores",
    "value",
    "model_usage",
    "total_tokens",
    "error",
    "success",
    "passes",
    "num_tests",
]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.text("C1", max_size=1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(KEYS), ANY_JSON, st.booleans())
@pytest.mark.full
def test_any_log_gives_a_report_or_a_message(tmp_path, key, value, is_inspect):
    episode = {"id": 1, "success": True, "scores": {"s": {"value": "C"}}, key: value}
    log = {"eval": {}, "samples": [episode]} if is_inspect else {"individual": {"a_1": episode}}
    (tmp_path / "log.json").write_text(json.dumps(log))
    try:
        assert report(tmp_path / "log.json").summary["arms"]["log"]["episodes"] == 1
    except InputError as error:
        assert "not JSON" not in str(error)  # noqa: PT017


def spending(path, factor, unit="tokens", arms=("single", "planner")):
    rows = [
        [f"t{n}", arm, 1, round((100 + 10 * n) * (factor if arm == "planner" else 1))]
        for n in range(8)
        for arm in arms
    ]
    return write_scorecard(path, f"task,arm,success,{unit}", rows)


@pytest.mark.parametrize("unit", ["tokens", "cost"])
def test_a_rise_in_cost(tmp_path, unit):
    checks = ["cost_rise", "cost_rise=49%", "cost_rise=50%", "cost_rise=10%:single"]
    before, after = spending(tmp_path / "a.csv", 2, unit), spending(tmp_path / "b.csv", 3, unit)

    assert [each.passed for each in report(before, after).check(checks)] == [False, False, True, True]
    assert [each.passed for each in report(after, before).check(checks)] == [True] * 4
    assert [each.passed for each in report(before).check(checks)] == [False, False, False, None]
    assert report(spending(tmp_path / "c.csv", 2, "seconds")).check("cost_rise")[0].passed is None


@pytest.mark.parametrize("check", ["cost_rise=10", "unfair_pair=10%", "duplicate_worker:plann", "cost"])
def test_a_wrong_check_is_refused_before_the_run(tmp_path, check):
    with pytest.raises(InputError, match="--fail-on"):
        run(out=tmp_path / "run", fail_on=[check])

    assert not (tmp_path / "run").exists()


def test_the_markdown_summary_is_short_and_its_names_stay_text(tmp_path):
    arm = "<img src=x>|[a](http://b.example) @team #1"
    rows = [[f"task_{n}", name, int(name == "single"), 100] for n in range(500) for name in ("single", arm)]
    result = report(write_scorecard(tmp_path / "r.csv", "task,arm,success,tokens", rows))
    result.write_markdown(tmp_path / "r.md", ["significant_loss"])
    text = (tmp_path / "r.md").read_text(encoding="utf-8")

    assert text.startswith("### single beats \\<img")
    assert "on 500 tasks: task_0, task_1" in text
    assert "significant_loss **failed**" in text
    assert [part for part in (" <img", "[a]", "://", "@team", "#1", ">|") if part in text] == []
    assert len(text) < 2000
