"""A gated function has no history to read, so its turn comes from the graphs around it."""

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from handoff_gate import HandoffGate, NotStarted
from tests.plugin.kit import ask, run_sync, thread


def chain(*nodes, saver=None):
    named = [(f"step{place}", node) for place, node in enumerate(nodes)]
    return StateGraph(MessagesState).add_sequence(named).add_edge(START, "step0").compile(saver)


def paying(bank, **options):
    pay = HandoffGate("work", **options).function(bank.work)
    return lambda _: pay("pay Alice") and None


def approval(_):
    interrupt("Go on?")


def failing_once():
    errors = [ConnectionError()]

    def notify(_):
        if errors:
            raise errors.pop()

    return notify


def endings(app, requests):
    for request in requests:
        try:
            run_sync(app, request)
            yield "done"
        except (ConnectionError, NotStarted) as error:
            yield type(error).__name__


def test_a_caller_that_keeps_retrying_a_cut_off_turn_stays_held(bank):
    app = chain(paying(bank), failing_once(), saver=InMemorySaver())
    requests = ["Pay for May.", "Continue.", "Pay for May.", "Pay for May."]
    assert list(endings(app, requests)) == ["ConnectionError", *["NotStarted"] * 3]
    assert len(bank.paid) == 1


def test_so_does_one_whose_node_asks_for_approval_and_then_pays(bank):
    pay = paying(bank)
    app = chain(lambda state: approval(state) or pay(state), failing_once(), saver=InMemorySaver())
    requests = [each for text in ("Pay.", "Continue.", "Continue.") for each in (text, Command(resume="yes"))]
    assert list(endings(app, requests))[1::2] == ["ConnectionError", "NotStarted", "NotStarted"]
    assert len(bank.paid) == 1


@pytest.mark.parametrize("is_by_id", [False, True])
def test_a_subgraph_that_is_resumed_and_then_raises_cuts_its_turn_off(bank, is_by_id):
    app = chain(paying(bank), chain(approval, failing_once()), saver=InMemorySaver())
    [pause] = run_sync(app)["__interrupt__"]
    answer = Command(resume={pause.id: "yes"} if is_by_id else "yes")
    assert (list(endings(app, [answer, "Continue."])), len(bank.paid)) == (
        ["ConnectionError", "NotStarted"],
        1,
    )


def test_a_turn_that_ends_well_after_the_hold_frees_the_job(bank):
    pay = HandoffGate("work").function(bank.work, on_block=str)
    app = chain(lambda _: pay("pay Alice") and None, failing_once(), saver=InMemorySaver())
    assert list(endings(app, ["Pay for May.", "Continue."])) == ["ConnectionError", "done"]
    assert len(bank.paid) == 1
    run_sync(app, "Pay for June.")
    assert len(bank.paid) == 2


def test_subgraphs_share_a_turn_that_the_app_names(bank):
    pay = paying(bank, turn=lambda state, config: "request 1")
    run_sync(chain(chain(pay), pay, chain(pay), saver=InMemorySaver()))
    assert len(bank.paid) == 1


def refunding(bank):
    """The goal is the same for every customer. Only the state, which is no part of it, says who is meant."""
    refund = HandoffGate("work").function(lambda goal, state: bank.work(state["messages"][0].text))
    return lambda state: refund("Refund the customer", state) and None


def fan_out(team, *rounds):
    builder = StateGraph(MessagesState)
    for place, names in enumerate(rounds):
        builder.add_node(f"send{place}", lambda _: None).add_node(f"team{place}", team)
        builder.add_edge(f"team{place - 1}" if place else START, f"send{place}")
        sends = [Send(f"team{place}", ask(name, id=name)) for name in names]
        builder.add_conditional_edges(f"send{place}", lambda _, sends=sends: sends)
    return builder.compile()


@pytest.mark.parametrize("rounds", [("AB", "CD", "E"), ("A", "BCD")])
def test_otherwise_each_run_of_a_subgraph_has_its_own(bank, rounds):
    run_sync(fan_out(chain(refunding(bank)), *rounds))
    assert sorted(bank.paid) == list("".join(rounds))


@pytest.mark.parametrize(
    ("update", "payments"),
    [
        (None, 1),
        (ask(id="m1"), 1),
        ({"messages": [("system", "Be brief.")]}, 1),
        (ask(id="m1", additional_kwargs={"approved_by": "finance"}), 1),
        (ask("A note.", additional_kwargs={"lc_source": "app"}), 1),
        (ask("Pay her once more.", id="m1"), 2),
        ({"messages": [HumanMessage("Pay Alice.")]}, 2),
        ({"messages": [RemoveMessage(id="m1"), HumanMessage("Pay Alice.")]}, 2),
    ],
    ids=[
        "nothing",
        "the same message",
        "a note",
        "new metadata",
        "a marked note",
        "an edited request",
        "a new request",
        "a new request in its place",
    ],
)
def test_an_update_of_the_state_begins_a_turn_only_with_a_new_request(bank, update, payments):
    pay = paying(bank)
    app = chain(pay, approval, pay, saver=InMemorySaver())
    run_sync(app, ask(id="m1"))
    app.update_state(thread(), update, as_node="step1")
    run_sync(app, None)
    assert len(bank.paid) == payments


def test_an_update_that_starts_a_finished_graph_again_begins_a_turn(bank):
    app = chain(paying(bank), saver=InMemorySaver())
    run_sync(app)
    app.update_state(thread(), {"messages": []}, as_node=START)
    run_sync(app, None)
    assert len(bank.paid) == 2


def test_so_it_does_where_an_update_has_finished_the_graph(bank):
    app = chain(paying(bank), approval, saver=InMemorySaver())
    run_sync(app)
    app.update_state(thread(), None, as_node="step1")
    app.update_state(thread(), {"messages": []}, as_node=START)
    run_sync(app, None)
    assert len(bank.paid) == 2


def test_two_updates_in_the_middle_of_a_run_begin_none(bank):
    pay = paying(bank)
    app = chain(pay, approval, pay, saver=InMemorySaver())
    run_sync(app)
    for _ in range(2):
        app.update_state(thread(), {"messages": []}, as_node="step1")
    run_sync(app, None)
    assert len(bank.paid) == 1
