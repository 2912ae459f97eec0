"""The manual's links lead somewhere, and its cohort files and suite run."""

import re

import pytest

from handoff_gate_cohorts import load_cohort
from handoff_gate_harness import run
from tests.support.openai_server import OpenAIServer, Reply
from tests.support.toy import ROOT, acted

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), anchor


def test_the_cohort_files_shown_are_real(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("cohorts.md", "toml")[0])
    assert list(load_cohort(tmp_path / "mine.toml").arms) == ["simple", "plan_gated"]
    assert blocks("own-agents.md", "toml")[0] == (ROOT / "examples/own_agents/compare.toml").read_text()


def test_the_suite_shown_judges_side_effects(tmp_path, monkeypatch):
    def refunds_a1(request):
        answered = request["messages"][-1]["role"] == "tool"
        return Reply("Done.") if answered else Reply(calls=[("refund", {"order": "A1"})])

    (tmp_path / "manual_tasks.py").write_text(blocks("own-agents.md", "python")[-1])
    (tmp_path / "c.toml").write_text('suite = "manual_tasks:Refunds"\narms.simple.graph = "single"')
    with OpenAIServer(refunds_a1) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        folder = run(tmp_path / "c.toml", model="openai:gpt-test", out=tmp_path / "run").folder
    assert {record.task: record.success for record in acted(folder)} == {"A1": True, "B2": False}
