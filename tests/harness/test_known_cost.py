"""The cap on a run's cost, and what a dry run and the progress line say that it will cost."""

import json
from functools import partial
from math import inf

import pytest

from handoff_gate_evals import InputError
from handoff_gate_harness import run
from tests.support.openai_server import Reply
from tests.support.toy import SIMPLE, acted, cohort_file

PRICED = f"{SIMPLE}[prices]\nm = {{ input = 1000, output = 0 }}\n"
"""Each call reads 100 tokens, and so costs ten cents."""
BLOCKING = """
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
async def node(state):
    for _ in range(20):
        ChatOpenAI(model="m").invoke("Go on.")
graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile()
"""


@pytest.fixture
def start(project):
    """Starts a run whose episodes each make `calls` model calls."""

    def start(calls=2, text=PRICED, count=6, **options):
        def respond(request):
            turns = sum(message["role"] == "tool" for message in request["messages"])
            return Reply("Done.") if turns == calls - 1 else Reply(calls=[("pay", {"to": "t0"})])

        project.server.respond = respond
        cohort = cohort_file(project.folder, text, count=count)
        return run(cohort, **{"model": "openai:m", "out": project.folder / "run"} | options)

    return start


def test_the_cap_cuts_a_long_episode_off_and_a_higher_one_pays_only_for_the_rest(start, project):
    assert "raise it with --max-cost" in start(calls=30, count=2, max_cost=0.45).unfinished
    assert len(project.server.requests) == 5
    result = start(calls=30, count=2, max_cost=100)
    assert (result.unfinished, len(acted(result.folder)), len(project.server.requests)) == (None, 2, 60)
    assert json.loads((result.folder / "spending.json").read_text())["cost"] == pytest.approx(6)


@pytest.mark.parametrize("in_the_file", ["", "[budget]\nrun_cost = 25\n"])
def test_a_resume_keeps_the_cap_until_it_is_raised_or_lifted(start, project, capsys, in_the_file):
    again = partial(start, text=PRICED + in_the_file, jobs=1, progress=True)
    again(max_cost=0.35)
    assert "raise it with --max-cost" in again().unfinished
    assert "still capped at $0.35" in capsys.readouterr().err
    assert [again(dry_run=True, max_cost=cap).preview.max_cost for cap in (9, None)] == [8.6, 0]
    assert len(project.server.requests) == 4
    again(max_cost=0.75, limit=3)
    assert (bool(again().unfinished), len(project.server.requests)) == (True, 8)
    again(max_cost=inf, limit=5)
    assert (again().unfinished, len(project.server.requests)) == (None, 12)


def test_a_limit_that_is_taken_out_of_the_cohort_file_is_gone(start):
    assert start(text=f"{PRICED}[budget]\nrun_cost = 0.35\n").unfinished
    assert start().unfinished is None


def test_the_cap_holds_for_a_graph_that_blocks_the_event_loop(project):
    project.write(app_py=BLOCKING, cases_csv="input,expected\nGo,240")
    cohort = 'suite = "cases.csv"\narms.a.graph = "./app.py:graph"\nprices.m = { input = 1000, output = 0 }'
    result, records = project.run(cohort, max_cost=0.25)
    assert ("--max-cost" in result.unfinished, records, len(project.server.requests)) == (True, {}, 3)


@pytest.mark.parametrize(
    ("text", "cap", "said"),
    [
        (PRICED, 0, "above 0"),
        (PRICED, -1, "above 0"),
        (PRICED, float("nan"), "above 0"),
        (SIMPLE, 1, "no known price"),
    ],
)
def test_a_cap_that_cannot_be_kept_is_refused_before_any_call(start, project, text, cap, said):
    with pytest.raises(InputError, match=said):
        start(text=text, max_cost=cap)
    assert project.server.requests == []


def test_the_likely_cost_follows_from_the_episodes_already_played(start, project):
    assert start(dry_run=True).preview.likely_cost is None
    start(limit=2)
    preview = start(dry_run=True, max_cost=5).preview
    assert (preview.likely_cost, preview.max_cost) == pytest.approx((4 * 0.2, 5 - 2 * 0.2))
    assert "The likely cost: $0.8000. That goes by 2 episodes" in str(preview)
    assert f"the model openai:m, at {project.server.url}" in str(preview)


def test_a_dry_run_says_when_the_cap_is_below_the_likely_cost(start):
    start(limit=2)
    said = ["cap would stop" in str(start(dry_run=True, max_cost=cap).preview) for cap in (1.1, 1.3)]
    assert said == [True, False]


@pytest.mark.parametrize(
    ("prices", "is_named"), [("", True), ("prices.m = { input = 1, output = 1 }", False)]
)
def test_a_dry_run_names_an_apps_own_model_that_a_cap_could_not_count(project, prices, is_named):
    app = 'from langchain.agents import create_agent\ngraph = create_agent("openai:m")'
    project.write(app_py=app, cases_csv="input,expected\nGo,240")
    cohort = _written(project, f'suite = "cases.csv"\narms.a.graph = "./app.py:graph"\n{prices}')
    reason = run(cohort, dry_run=True, max_cost=1).preview.max_cost_reason
    assert ("openai:m would stop the run" in reason) == is_named


def test_episodes_without_a_price_give_no_likely_cost(start):
    start(text=SIMPLE, limit=1)
    assert start(text=SIMPLE, dry_run=True).preview.likely_cost is None


def test_the_progress_line_has_what_is_spent_and_the_likely_total(start, capsys, monkeypatch):
    monkeypatch.setattr("handoff_gate_harness.runs.progress.SECONDS_BETWEEN_LINES", 0)
    start(limit=1)
    start(progress=True, jobs=1)
    said = capsys.readouterr().err
    assert "4/12 episodes ($0.4000 spent, likely $1.20 in all)" in said
    assert "12/12 episodes ($1.20 spent)" in said


def test_a_dry_run_with_no_model_still_checks_the_cases_and_the_graphs(project):
    project.write(cases_csv="input,expected\nGo,240", app_py="def broken(model, tools): return 3")
    cohort = 'suite = "cases.csv"\narms.a.graph = "single"\n'
    preview = run(_written(project, cohort), dry_run=True).preview
    assert (preview.episodes, preview.max_cost, "--model" in preview.max_cost_reason) == (2, None, True)
    with pytest.raises(InputError, match="compiled graph"):
        run(_written(project, cohort.replace("single", "./app.py:broken")), dry_run=True)


def _written(project, cohort):
    project.write(c_toml=cohort)
    return project.folder / "c.toml"
