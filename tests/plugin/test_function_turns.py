"""A gated function has no history to read, so its turn comes from the graphs around it."""

from copy import deepcopy
from itertools import count
from threading import Event

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from handoff_gate import HandoffGate, NotStarted
from tests.plugin.kit import as_after_a_restart, ask, run_sync, thread


def chain(*nodes, saver=None, **options):
    named = [(f"step{place}", node) for place, node in enumerate(nodes)]
    return StateGraph(MessagesState).add_sequence(named).add_edge(START, "step0").compile(saver, **options)


def paying(bank, **options):
    pay = HandoffGate("work", **options).function(bank.work)
    return lambda _: pay("pay Alice") and None


def approval(_):
    interrupt("Go on?")


SHAPES = {
    "subgraph twice": lambda pay: (chain(pay), chain(pay)),
    "node, then subgraph": lambda pay: (pay, chain(pay)),
    "subgraph, then node": lambda pay: (chain(pay), pay),
    "nested": lambda pay: (chain(pay, chain(pay)), chain(chain(pay), pay)),
    "invoked by a node": lambda pay: (lambda state: chain(pay).invoke(state),) * 2,
}


@pytest.mark.parametrize("saver", [lambda: None, InMemorySaver], ids=["no checkpointer", "checkpointer"])
@pytest.mark.parametrize("shape", SHAPES)
def test_graphs_that_run_one_after_the_other_share_a_turn(bank, shape, saver):
    app = chain(*SHAPES[shape](paying(bank)), saver=saver())
    run_sync(app)
    assert len(bank.paid) == 1
    run_sync(app, "Again.")
    assert len(bank.paid) == 2


@pytest.mark.parametrize("shape", SHAPES)
def test_they_share_it_across_a_pause_and_a_restart(bank, shape):
    saver = InMemorySaver()
    for given in (ask(), Command(resume="yes")):
        first, second = SHAPES[shape](paying(bank))
        result = run_sync(chain(first, approval, second, saver=as_after_a_restart(saver)), given)
    assert ("__interrupt__" in result, len(bank.paid)) == (False, 1)


def test_a_subgraph_in_a_loop_pays_once(bank):
    rounds = count(1)
    builder = StateGraph(MessagesState).add_node("team", chain(paying(bank))).add_edge(START, "team")
    run_sync(builder.add_conditional_edges("team", lambda _: "team" if next(rounds) < 4 else END).compile())
    assert (next(rounds), len(bank.paid)) == (5, 1)


def test_a_subgraph_hands_the_job_of_a_cut_off_turn_to_the_next(bank):
    def notify(_):
        raise ConnectionError

    app = chain(chain(paying(bank)), notify, saver=InMemorySaver())
    with pytest.raises(ConnectionError):
        run_sync(app)
    with pytest.raises(NotStarted, match="in a turn that was cut off"):
        run_sync(app, "Continue.")
    assert len(bank.paid) == 1


def refunding(bank, **options):
    """The goal is the same for every customer. Only the state, which is no part of it, says who is meant."""
    refund = HandoffGate("work", **options).function(lambda goal, state: bank.work(state["messages"][0].text))
    return lambda state: refund("Refund the customer", state) and None


def fan_out(team, *rounds, saver=None):
    builder = StateGraph(MessagesState)
    for place, names in enumerate(rounds):
        builder.add_node(f"send{place}", lambda _: None).add_node(f"team{place}", team)
        builder.add_edge(f"team{place - 1}" if place else START, f"send{place}")
        sends = [Send(f"team{place}", ask(name, id=name)) for name in names]
        builder.add_conditional_edges(f"send{place}", lambda _, sends=sends: sends)
    return builder.compile(saver)


def test_subgraphs_side_by_side_each_have_a_turn_and_so_do_those_after_them(bank):
    run_sync(fan_out(chain(refunding(bank)), "AB", "CD", "E"))
    assert sorted(bank.paid) == list("ABCDE")


def in_order(node, first):
    """Makes the other of two branches wait until `first` has run the node."""
    has_run = Event()

    def ordered(state):
        assert state["messages"][0].text == first or has_run.wait(5)
        node(state)
        has_run.set()

    return ordered


@pytest.mark.parametrize("has_ledger", [False, True])
def test_each_keeps_its_turn_whichever_goes_on_first_after_a_restart(bank, tmp_path, has_ledger):
    saver, options = InMemorySaver(), {"ledger": f"sqlite:///{tmp_path}/ledger.db"} if has_ledger else {}
    for given, first in ((ask(), "A"), (None, "B")):
        refund = in_order(refunding(bank, **options), first)
        team = chain(refund, refund, interrupt_before=["step1"])
        app = fan_out(team, "AB", saver=as_after_a_restart(saver))
        run_sync(app, given)
    assert (app.get_state(thread()).next, bank.paid) == ((), ["A", "B"])


def test_two_processes_that_meet_the_branches_in_another_order_agree_in_the_ledger(bank, tmp_path):
    savers = {"A": InMemorySaver(), "B": InMemorySaver()}
    run_sync(fan_out(chain(approval), "AB", saver=savers["A"]), interrupt_before=["team0"])
    for table in ("storage", "writes", "blobs"):
        setattr(savers["B"], table, deepcopy(getattr(savers["A"], table)))
    for first, saver in savers.items():
        refund = in_order(refunding(bank, ledger=f"sqlite:///{tmp_path}/ledger.db"), first)
        run_sync(fan_out(chain(refund), "AB", saver=saver), None)
    assert bank.paid == ["A", "B"]


def test_subgraphs_that_one_node_runs_each_have_a_turn(bank):
    team = chain(refunding(bank))
    run_sync(chain(lambda _: team.batch([ask("A"), ask("B")]) and None))
    assert sorted(bank.paid) == ["A", "B"]


@pytest.mark.parametrize(
    ("update", "payments"),
    [
        (None, 1),
        (ask(id="m1"), 1),
        ({"messages": [("system", "Be brief.")]}, 1),
        (ask("Pay her once more.", id="m1"), 2),
        ({"messages": [HumanMessage("Pay Alice.")]}, 2),
    ],
    ids=["nothing", "the same message", "a note", "an edited request", "a new request"],
)
def test_an_update_of_the_state_begins_a_turn_only_with_a_new_request(bank, update, payments):
    pay = paying(bank)
    app = chain(pay, approval, pay, saver=InMemorySaver())
    run_sync(app, ask(id="m1"))
    app.update_state(thread(), update, as_node="step1")
    run_sync(app, None)
    assert len(bank.paid) == payments
