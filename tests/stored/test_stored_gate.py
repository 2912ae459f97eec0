"""The gate's checkpoints and ledger as version 1 wrote them, dumped as SQL. Never regenerate one.

`gate_v1/checkpoints.sql` holds a thread for each host, paused where its test resumes it. In the first two,
and in `gate_v1/ledger.sql`, the job "rent" has succeeded, and "wages" has paid Ann and then failed. In the
ledger, the process also died inside the job "tax".
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from langgraph_supervisor import create_handoff_tool, create_supervisor

from handoff_gate import GateState, HandoffGate, WriteOnce
from tests.plugin import kit

CONFIRM = kit.both_ways(lambda: interrupt("ok?"), "confirm")


def restored(name, folder, then=""):
    with closing(sqlite3.connect(folder / name)) as database:
        database.executescript((Path(__file__).parent / "gate_v1" / f"{name}.sql").read_text() + then)
    return folder / name


@pytest.fixture
def saver(tmp_path):
    with SqliteSaver.from_conn_string(str(restored("checkpoints", tmp_path))) as opened:
        yield opened


def payroll(build, planner, worker, bank, checkpointer=None, **options):
    payer = create_agent(worker, [kit.both_ways(bank.work, "pay")], middleware=[WriteOnce("pay")])
    gate = HandoffGate("launch", job=lambda call: (call["args"]["goal"], 2026), **options)
    return build(planner, [kit.delegating_to(payer), CONFIRM], gate, checkpointer=checkpointer)


def wages():
    return kit.says(kit.call("pay", goal="Ann"), kit.call("pay", goal="Bob"), "Wages paid.")


def entered_twice(planner, bank, saver):
    agent = create_agent(planner, [bank.launch], middleware=[HandoffGate("launch")])
    outer = StateGraph(MessagesState).add_sequence([("first", agent), ("again", agent)])
    return outer.add_edge(START, "first").compile(saver, interrupt_before=["again"])


def supervised(planner, worker, saver):
    tools = HandoffGate("transfer_to_payer").tool_node([create_handoff_tool(agent_name="payer")])
    payer = create_agent(worker, [CONFIRM], name="payer")
    return create_supervisor([payer], model=planner, tools=tools, state_schema=GateState).compile(saver)


@pytest.mark.parametrize("host", ["agent", "graph"])
def test_a_version_1_checkpoint_holds_the_runs_jobs_and_writes(saver, host):
    bank, planner = kit.Bank(), kit.says(kit.launch("rent"), kit.launch("wages"))
    app = payroll(getattr(kit, host), planner, wages(), bank, saver)
    rent, _ = kit.answers(app.invoke(Command(resume="yes"), kit.thread(host)))[-2:]
    assert 'Its goal: {"goal": "rent"}\nIts result: Rent paid.' in rent.text
    assert bank.paid == ["Bob"]


def test_a_version_1_answer_restores_an_agent_that_is_entered_again(saver):
    bank = kit.Bank()
    result = entered_twice(kit.says(kit.launch()), bank, saver).invoke(None, kit.thread("entered twice"))
    assert "Its result: receipt 1" in kit.answers(result)[-1].text
    assert bank.started == 0


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
def test_a_version_1_handoff_finds_its_workers_result(saver):
    app = supervised(kit.says(kit.call("transfer_to_payer")), kit.says("Rent paid."), saver)
    result = app.invoke(Command(resume="yes"), kit.thread("supervisor"))
    assert "Its result: Rent paid." in kit.answers(result)[-1].text


def test_a_version_1_ledger_holds_results_writes_and_unknown_outcomes(tmp_path):
    bank, planner = kit.Bank(), kit.says(*map(kit.launch, ["rent", "wages", "tax"]))
    path = restored("ledger", tmp_path, "UPDATE handoff_gate_claims SET lease_end = 0")  # on any clock
    app = payroll(kit.agent, planner, wages(), bank, ledger=f"sqlite:///{path}")
    rent, _, tax = kit.answers(app.invoke(kit.ask(id="m1"), kit.thread()))
    assert 'Its goal: {"goal": "rent"}\nIts result: Rent paid.' in rent.text
    assert "outcome is unknown" in tax.text
    assert bank.paid == ["Bob"]
