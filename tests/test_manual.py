"""The manual's links lead somewhere, and its tutorials, cohort files and suite run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from handoff_gate_cohorts import load_cohort
from handoff_gate_harness import run
from handoff_gate_harness.suites.answers.compare import compare_answer
from tests.support.command import handoff_gate
from tests.support.openai_server import OpenAIServer, Reply
from tests.support.shop import shop_model
from tests.support.toy import IMPORTABLE, ROOT, SIMPLE, acted, cohort_file

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r'```(\w+)(?: title="(.*?)")?\n(.*?)```', re.DOTALL)


def blocks(page, language):
    return [text for kind, _, text in FENCED.findall((ROOT / "docs" / page).read_text()) if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        # `make docs` checks the anchors of the pages that it fills.
        assert not anchor or anchor in anchors(target) or "<!-- generate:" in target.read_text(), anchor


@pytest.mark.full
@pytest.mark.parametrize("page", ["tutorials/compare.md", "tutorials/trace-to-test.md", "how-to/results.md"])
def test_a_page_works_in_an_empty_folder_and_prints_what_it_shows(page, tmp_path):
    env = os.environ | {"COLUMNS": "80", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    commands = 0
    for kind, title, text in FENCED.findall((ROOT / "docs" / page).read_text()):
        if title:
            with (tmp_path / title.removesuffix(" (continued)")).open("a") as file:
                file.write(text)
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", text) if kind == "console" else ():
            done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
            printed = done.stdout + done.stderr
            assert done.returncode == int(command.endswith("# exits 1")), printed
            assert [part for part in shown.split("...\n") if part not in printed] == [], printed
            commands += 1
    assert commands


def test_the_cohort_file_shown_is_valid(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("reference/cohorts.md", "toml")[0])
    assert list(load_cohort(tmp_path / "mine.toml").arms) == ["simple", "plan_gated"]


def test_the_index_of_examples_names_each_one():
    index = (ROOT / "examples/README.md").read_text()
    folders = [path.name for path in (ROOT / "examples").iterdir() if path.is_dir()]
    assert [name for name in folders if f"]({name}" not in index] == []


def test_the_shop_is_shown_as_it_is_and_the_function_shown_approves_its_refund(project):
    shutil.copytree(ROOT / "examples/own_shop", project.folder, dirs_exist_ok=True)
    decide, test = blocks("how-to/own-app.md", "python")[-1], blocks("how-to/ci.md", "python")[-1]
    cohort = blocks("how-to/own-app.md", "toml")[0]
    shown = {
        "compare.toml": cohort,
        "test_shop.py": test,
        "cases.jsonl": blocks("how-to/cases.md", "json")[0],
    }
    assert shown == {name: (project.folder / name).read_text() for name in shown}
    project.write(decide_py=decide)
    project.server.respond = shop_model
    project.run(cohort.replace('"approve"', '"./decide.py:decide"'), arms=["single"])[0].require()


def test_the_default_judge_gives_the_verdicts_shown():
    page = (ROOT / "docs/how-to/cases.md").read_text()
    rows = re.findall(r"(?m)^\| `(.*)` \| `(.*)` \| `(.*)` \| `(.*)` \|$", page)
    verdicts = [[compare_answer(answer, expected).right for answer in answers] for expected, *answers in rows]
    assert verdicts == [[True, False, None]] * 7


def test_the_judges_shown_judge_the_example_app(project):
    def respond(request):
        if "tools" not in request:
            return Reply("VERDICT: PASS")
        answered = request["messages"][-1]["role"] == "tool"
        return Reply("240") if answered else Reply(calls=[("count_stock", {"item": "bolts"})])

    shutil.copytree(ROOT / "examples/own_app", project.folder, dirs_exist_ok=True)
    project.write(judge_py=blocks("how-to/cases.md", "python")[1])
    project.server.respond, cohort = respond, 'suite = "cases.csv"\narms.a.graph = "./app.py:single"\n'
    for out, judge, passes in (
        ("own", 'judge = "./judge.py:judge"', 1),
        ("model", blocks("how-to/cases.md", "toml")[1], 4),
    ):
        _, records = project.run(cohort + judge, out=out)
        assert sum(record.success for record in records.values()) == passes


def test_the_suite_shown_judges_side_effects(tmp_path, monkeypatch):
    def refunds_a1(request):
        answered = request["messages"][-1]["role"] == "tool"
        return Reply("Done.") if answered else Reply(calls=[("refund", {"order": "A1"})])

    (tmp_path / "manual_tasks.py").write_text(blocks("how-to/cases.md", "python")[-1])
    (tmp_path / "c.toml").write_text('suite = "manual_tasks:Refunds"\narms.simple.graph = "single"')
    with OpenAIServer(refunds_a1) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        folder = run(tmp_path / "c.toml", model="openai:gpt-test", out=tmp_path / "run").folder
    assert {record.task: record.success for record in acted(folder)} == {"A1": True, "B2": False}


@pytest.mark.full
def test_the_commands_shown_try_a_run_then_finish_and_replay_it(tmp_path):
    lines = (
        "".join(blocks("how-to/runs.md", "sh")).replace("mine.toml", "--model openai:gpt-4.1").splitlines()
    )
    cohort, paid = cohort_file(tmp_path, SIMPLE + blocks("reference/models.md", "toml")[0], count=5), []
    with OpenAIServer(lambda request: Reply("No.")) as server:
        for line in lines:
            done = handoff_gate("run", cohort, *line.split()[2:], cwd=tmp_path, env=server.env | IMPORTABLE)
            assert done.returncode == 0, done.stderr
            paid.append(len(server.requests))
    assert paid == [0, 3, 5, 5]


def test_a_dry_run_names_no_server_for_the_tutorials_scripted_model(project):
    project.write(app_py=blocks("tutorials/compare.md", "python")[0])
    project.write(cases_csv=blocks("tutorials/compare.md", "csv")[0])
    project.write(cohort_toml=blocks("tutorials/compare.md", "toml")[0])
    places = run(project.folder / "cohort.toml", dry_run=True).preview.destinations
    assert [place.split()[1] for place in places] == ["folder", "arm", "arm"]
