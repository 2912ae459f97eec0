"""Studies of scripted peers, whose planted strengths the metrics must find."""

import re
from pathlib import Path

import pytest

from handoff_gate_cohorts import load_cohort
from handoff_gate_evals import InputError
from handoff_gate_evals.delegation.study import read_study
from handoff_gate_evals.records.run_folder import read_records
from handoff_gate_harness import run
from tests.support.browser import browser, open_page, overflows  # noqa: F401

DOC = (Path(__file__).parents[3] / "docs/how-to/delegation.md").read_text("utf-8")
(STUDY, CUSTOM), (_, ROUTER) = (
    re.findall(f"```{kind}\n(.*?)```", DOC, re.DOTALL) for kind in ("toml", "python")
)

SUITE = """
from langchain_core.tools import ToolException

from handoff_gate_graphs import Call, ScriptedModel
from handoff_gate_graphs.playbook import Playbook
from handoff_gate_harness import Case
from handoff_gate_harness.suites.cases import CaseSuite
from handoff_gate_harness.suites.local_tool import LocalTool

NAMES = "find", "add"

def strict(arguments):
    if arguments:
        raise ToolException("Unknown argument.")
    return "ok"

class Errands(CaseSuite):
    def __init__(self):
        schema = {"type": "object", "properties": {}}
        tools = [LocalTool(name=n, description=n, args_schema=schema, function=strict) for n in NAMES]
        super().__init__([Case(f"{t.name}{n}", t.name, "ok".__eq__, tools) for t in tools for n in range(4)])

    def scripted_model(self, task, variant):
        def solve(request):
            return (yield Call(task.id[:-1]))

        return ScriptedModel(script=Playbook(solve=solve, tools=[task.id[:-1]], relaunches=1))

def stubborn(handoff):
    return "idler"
"""
PEERS = {
    "boss": "",
    "idler": "",
    "finder": ", information_retrieval = 1",
    "adder": ", numerical_computation = 1",
}


def write_cohort(folder, settings, peers=PEERS):
    pool = "".join(
        f'[[delegation.pool]]\nname = "{name}"\nvendor = "{name}"\nmodel = "scripted"\n'
        f'rubric = "Good at {strength}"\nstrengths = {{ default = 0{strength} }}\n'
        for name, strength in peers.items()
    )
    (folder / "simulated_study.py").write_text(SUITE)
    (folder / "my_router.py").write_text(ROUTER)
    (folder / "study.toml").write_text(
        'suite = "simulated_study:Errands"\n[delegation]\njudges = ["scripted"]\n'
        f'profile_tasks = ["find0", "find1", "find2", "add0", "add1", "add2"]\n{settings}\n{pool}'
    )
    return folder / "study.toml"


@pytest.fixture(scope="module")
def orchestrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    settings = 'orchestrators = ["boss", "idler"]\nconditions = ["aware-c1", "aware-tool-only"]\nsolo = true'
    return run(write_cohort(folder, settings), out=folder / "run")


def test_stage_one_finds_the_planted_strengths_and_the_cards_lead_to_them(orchestrated):
    summary = orchestrated.report.summary
    [suite] = summary["delegation_study"]["suites"].values()
    best = {skill: peers[0] for skill, peers in suite["ranking"].items() if peers}
    assert (best["information_retrieval"], best["numerical_computation"]) == ("finder", "adder")
    assert list(summary["delegation"]) == ["aware-c1", "aware-tool-only"]
    for figures in summary["delegation"].values():
        assert (figures["quality"], figures["fidelity_at_1"], figures["held_out_ceiling"]) == (1, 1, 1)
        assert figures["fidelity_chance"] == pytest.approx(1 / 3)
    assert [figures["profile_reads"] for figures in summary["delegation"].values()] == [0, 12]


def test_the_conditions_are_the_arms_and_each_orchestrator_is_paired_with_itself(orchestrated):
    summary = orchestrated.report.summary
    assert list(summary["arms"]) == ["aware-c1", "aware-tool-only", "do_nothing"]
    assert summary["comparisons"][0]["fair_pairs"] == 4
    records = [record for record in read_records(orchestrated.folder) if record.mode == "orchestrator"]
    assert {(record.repeat, record.delegation.agent) for record in records} == {(0, "boss"), (1, "idler")}
    assert "This is a simulation" in " ".join(summary["notes"])


def test_a_planner_chooses_its_workers_model_and_a_gate_return_is_no_delegation(tmp_path):
    settings = (
        'graph = "planner"\nfixes = ["gate"]\norchestrators = ["boss"]\n'
        'conditions = ["aware-c2", "stubborn"]\n'
        'custom.stubborn.policy = "simulated_study:stubborn"'
    )
    folder = run(write_cohort(tmp_path, settings), out=tmp_path / "run").folder
    assert {
        (r.arm, r.task): (r.success, r.gate_returns, [each.peer for each in r.delegation.delegations])
        for r in read_records(folder)
        if r.mode == "planner"
    } == {
        ("aware-c2", "find3"): (True, 1, ["finder"]),
        ("aware-c2", "add3"): (True, 1, ["adder"]),
        ("stubborn", "find3"): (False, 1, ["idler"]),
        ("stubborn", "add3"): (False, 1, ["idler"]),
    }


def test_a_misspelt_skill_or_arm_is_refused(tmp_path):
    with pytest.raises(InputError, match="strength in 'maths'; use default or numerical_computation"):
        run(write_cohort(tmp_path, "", PEERS | {"odd": ", maths = 1"}), out=tmp_path / "run")
    with pytest.raises(InputError, match="no arm 'aware'; choose from blind"):
        run(write_cohort(tmp_path, ""), arms=["aware"], out=tmp_path / "run")


def test_the_manuals_examples_run(tmp_path):
    (tmp_path / "example.toml").write_text(STUDY + CUSTOM)
    assert list(load_cohort(tmp_path / "example.toml").delegation.custom) == ["my-router"]

    peers = {"boss": "", "idler": "", "finder": PEERS["finder"]}
    cohort = write_cohort(tmp_path, 'orchestrators = ["boss"]\n' + CUSTOM, peers)
    folder = run(cohort, arms=["my-router"], out=tmp_path / "run").folder
    assert {each.peer for r in read_records(folder) if r.delegation for each in r.delegation.delegations} == {
        "finder"
    }


@pytest.mark.full
def test_on_the_starter_world_fidelity_stands_beside_the_strict_verdicts(tmp_path):
    result = run("delegation_starter", out=tmp_path, arms=["blind", "aware-c2"])
    summary = result.report.summary
    assert result.unfinished is None
    for name, figures in summary["delegation"].items():
        assert summary["arms"][name]["judged"] == 5
        assert figures["delegations"] == summary["arms"][name]["workers"]
        assert figures["quality"] == summary["arms"][name]["strict_passes"] / 5
        assert 0 <= figures["fidelity_at_1"] <= 1
    assert (
        summary["delegation"]["aware-c2"]["fidelity_at_1"]
        > summary["delegation"]["aware-c2"]["fidelity_chance"]
    )


@pytest.mark.full
def test_the_bfcl_study_runs_all_five_conditions_into_a_page(tmp_path, open_page):  # noqa: F811
    whole = (load_cohort("delegation_bfcl").folder / "delegation_bfcl.toml").read_text()
    small = whole.replace("base:44", "base/trading:5").replace("solo = true", "")
    (tmp_path / "small.toml").write_text(re.sub("profile_tasks = .*", "", small))
    result = run(tmp_path / "small.toml", out=tmp_path / "run")
    study = read_study(result.folder)
    assert (len(study.stage_1), len({*study.stage_2} - {*study.stage_1})) == (1, 4)
    assert "ranking a peer takes 3" in " ".join(result.report.summary["notes"])
    delegation = result.report.summary["delegation"]
    assert [figures["episodes"] for figures in delegation.values()] == [8] * 5

    result.report.write_html(tmp_path / "page.html")
    page = open_page(tmp_path / "page.html", width=390)
    assert not overflows(page)
    assert "This is a simulation" in page.inner_text("main")
    assert page.locator("section:has-text('Quality against cost') svg svg").count() == 10
    cells = page.locator("section:has(h3:text('Who delegates to whom')) td").all_inner_texts()
    assert sum(int(cell) for cell in cells if cell.isdecimal()) == sum(
        f["delegations"] for f in delegation.values()
    )


@pytest.mark.full
def test_on_tau_the_user_is_kept_apart_and_the_floor_is_shown(tmp_path):
    pool = "".join(
        f'[[delegation.pool]]\nname = "{name}"\nvendor = "v"\nmodel = "scripted"\nstrengths.default = 0.9\n'
        for name in "ab"
    )
    (tmp_path / "tau.toml").write_text(
        'suite = "tau"\ntasks = ["airline_0", "airline_1", "airline_11"]\n'
        'prices = { scripted = { input = 1, output = 1 }, "scripted:user" = { input = 9, output = 9 } }\n'
        f'[delegation]\norchestrators = ["a"]\nconditions = ["blind"]\nprofile_tasks = ["airline_0"]\n{pool}'
    )
    result = run(tmp_path / "tau.toml", out=tmp_path / "run")
    assert result.report.summary["delegation_study"]["suites"]["tau"]["floor"] == 0.5
    blind = result.report.summary["delegation"]["blind"]
    records = [record for record in read_records(result.folder) if record.arm == "blind"]
    assert blind["cost"] == pytest.approx(sum(record.tokens for record in records) / 2e6)
    assert blind["user_cost"] > 0
    assert blind["cost"] > blind["peer_cost"] > 0
    assert records[-1].delegation.steps == records[-1].iterations - records[-1].workers
    assert any("domain_policy_compliance" in record.delegation.skill_counts for record in records)


@pytest.mark.full
def test_dask_workers_give_the_same_records(orchestrated, tmp_path):
    spread = run(orchestrated.folder.with_name("study.toml"), out=tmp_path, scheduler="local", jobs=2)
    varying = {"seconds": True, "trace_id": True, "delegation": {"delegations": {"__all__": {"seconds"}}}}
    ours, theirs = (
        [r.model_dump(exclude=varying) for r in read_records(x.folder)] for x in (orchestrated, spread)
    )
    assert ours == theirs
