"""The path of the official tasks, on a root that we generate. No test runs the real download."""

import json

import pytest

from handoff_gate_cohorts import load_cohort
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.run_folder import iter_records
from handoff_gate_harness import run
from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.suites.appworld import AppWorldSuite, install
from tests.support.appworld import official_root
from tests.support.openai_server import OpenAIServer, Reply

PLAN_FIT_5 = load_cohort("plan_fit_5").tasks
TRAIN = ["29caf6f_1", "b0a8eae_3", "afc0fce_2"]
COMPLETE = "supervisor__complete_task"
QUESTION_JUDGE = """
def evaluate(test, models, ground_truth_answer, **unused):
    with test("the answer is right"):
        test.answer(models.end.supervisor.Task.all()[0].answer, ground_truth_answer)
"""
UNREACHABLE = """
import typer

def download():
    raise ConnectionError("Max retries exceeded " + "and again " * 12 + "(Name or service not known)")

typer.run(download)
"""


@pytest.fixture
def root(starter_root, tmp_path, monkeypatch):
    root = official_root(starter_root, tmp_path / "my memory" / "appworld")
    monkeypatch.setenv("APPWORLD_ROOT", str(root))
    return root


def ids(selection):
    suite = AppWorldSuite()
    suite.check(selection, scripted=False)
    return [task.id for task in suite.tasks(selection)]


def test_ids_and_splits_select_each_task_once(root):
    assert ids(PLAN_FIT_5) == list(PLAN_FIT_5)
    assert ids(["train"]) == TRAIN
    assert ids(["afc0fce_2", "train", "trip_1"]) == ["afc0fce_2", "29caf6f_1", "b0a8eae_3", "trip_1"]


def test_a_task_has_its_scenario_its_split_and_a_version_that_follows_its_content(root):
    [before] = AppWorldSuite().tasks(["3aa1a22_3"])
    assert (before.scenario, before.split, before.stratum) == ("3aa1a22", "test_normal", "difficulty_2")
    (root / "data/tasks/3aa1a22_3/ground_truth/answer.json").write_text("7")
    assert AppWorldSuite().tasks(["3aa1a22_3"])[0].version != before.version


def test_data_of_another_version_is_refused_before_any_episode(root):
    specs = root / "data/tasks/afc0fce_2/specs.json"
    specs.write_text(json.dumps(json.loads(specs.read_text()) | {"db_version": "0.2.0"}))
    with pytest.raises(InputError, match=r"data 0\.2\.0.*unset APPWORLD_ROOT"):
        ids(PLAN_FIT_5)


@pytest.mark.parametrize(
    ("selection", "said"), [("train", ""), ("test_normal", "forbid"), ("trip_1", "ours")]
)
def test_reports_are_told_of_test_splits_and_of_starter_tasks(root, selection, said):
    suite = AppWorldSuite()
    suite.tasks([selection])
    assert [said in note for note in suite.notes] == ([True] if said else [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_the_users_own_is_read_however_it_was_saved(root, encoding):
    listed = "afc0fce_2:hard \r\n\r\n 29caf6f_1\r\n"
    (root / "data/datasets/mine.txt").write_bytes(listed.encode(encoding))
    assert ids(["mine"]) == ["afc0fce_2", "29caf6f_1"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("tasks/29caf6f_1/specs.json", "The dataset train lists '29caf6f_1', which is not in"),
        ("tasks/29caf6f_1/ground_truth", "The task 29caf6f_1 in .* is incomplete"),
        ("base_dbs", "APPWORLD_ROOT is .*, which has no data/base_dbs; set it to"),
    ],
)
def test_damaged_data_is_refused_with_what_is_missing(root, damage, message):
    (root / "data" / damage).rename(root / "elsewhere")
    with pytest.raises(InputError, match=message):
        ids(["train"])


def test_an_empty_list_is_refused(root):
    (root / "data/datasets/mine.txt").touch()
    with pytest.raises(InputError, match=r"The dataset mine in .* is empty"):
        ids(["mine"])


def test_an_unknown_id_is_answered_with_the_nearest(root):
    with pytest.raises(InputError, match=r"no task '29caf6f_2' in .*; did you mean 29caf6f_1\?"):
        ids(["29caf6f_2"])


@pytest.mark.parametrize(
    ("selection", "scripted", "message"),
    [
        (["recipe1"], True, r"no task 'recipe1'; did you mean recipe_1\?"),
        (["../etc"], False, "no task '../etc'; name a starter task"),
        (PLAN_FIT_5, True, "no script for 29caf6f_1.* --model"),
    ],
)
def test_bad_input_is_refused_before_any_set_up(tmp_path, monkeypatch, selection, scripted, message):
    monkeypatch.setenv("HANDOFF_GATE_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=message):
        AppWorldSuite().check(selection, scripted=scripted)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("stand_in", "cause"),
    [
        (UNREACHABLE, r"ConnectionError: Max retries .* \(Name or service not known\)"),
        ("print('Status code: 403')", "Status code: 403"),  # AppWorld's command then exits 0
    ],
    ids=["unreachable", "forbidden"],
)
@pytest.mark.full
def test_a_failed_download_gives_one_line_and_keeps_nothing(cache, monkeypatch, stand_in, cause):
    monkeypatch.setattr(install, "DOWNLOAD", ("-c", stand_in))
    message = rf"^Could not download AppWorld's official tasks \({cause}\)\. .* set APPWORLD_ROOT to .*$"
    with pytest.raises(InfrastructureError, match=message):
        AppWorldSuite().prepare(PLAN_FIT_5, print)
    assert not list(cache.glob("official*/"))


def answer_seven(request):
    if request["messages"][-1]["role"] == "tool":
        return Reply("Seven.")
    if "create_agent" in [tool["function"]["name"] for tool in request["tools"]]:
        return Reply(calls=[("create_agent", {"goal": "Answer.", "tool_names": [COMPLETE]})])
    return Reply(calls=[(COMPLETE, {"answer": 7})])


@pytest.mark.full
def test_plan_fit_5_fetches_its_data_once_and_runs_with_each_tasks_own_judge(
    starter_root, cache, tmp_path, monkeypatch
):
    source = official_root(starter_root, tmp_path / "source") / "data"
    for task, answer in {"3aa1a22_3": 8, "b0a8eae_3": 7}.items():
        truth = source / "tasks" / task / "ground_truth"
        (truth / "evaluation.py").write_text(QUESTION_JUDGE)
        (truth / "answer.json").write_text(str(answer))
        labels = [{"requirement": "the answer is right", "label": "no_op_fail"}]
        (truth / "test_data.json").write_text(json.dumps(labels))
    copy = f"import shutil; shutil.copytree({str(source)!r}, 'data')"
    monkeypatch.setattr(install, "DOWNLOAD", ("-c", copy))

    with OpenAIServer(answer_seven) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        result = run("plan_fit_5", model="openai:any", out=tmp_path / "run", jobs=2)

    assert result.unfinished is None
    records = list(iter_records(result.folder))
    assert len(records) == 20
    passes = {(record.arm, record.task) for record in records if record.success}
    assert passes == {(arm, "b0a8eae_3") for arm in ("simple", "plan", "plan_gated")}
    assert listing(install.download_root() / "data") == listing(source)  # it is only ever read
    install.download(install.side_python(print), lambda _: pytest.fail("downloaded again"))


def listing(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.mark.full
def test_a_dry_run_of_plan_fit_5_gives_a_likely_cost_and_a_worst_case_of_tens_of_dollars(root, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    priced = run("plan_fit_5", model="openai:gpt-4.1", dry_run=True).preview
    tokens = 3 * (117_309 + 234_286 + 225_174 + 105_322 + 202_475)
    assert (priced.likely_cost, priced.max_cost) == (pytest.approx(tokens * 2.3e-6, rel=1e-3), 75)
    for model in (None, "openai:my-own"):
        unpriced = run("plan_fit_5", model=model, dry_run=True).preview
        assert (unpriced.likely_cost, f"{tokens:,} tokens" in unpriced.likely_cost_reason) == (None, True)
