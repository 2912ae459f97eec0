"""A request that `update_state` adds or edits begins a turn, and a cut-off turn is not forgotten."""

import pytest
from langchain.agents.middleware import PIIMiddleware
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from handoff_gate import HandoffGate
from tests.plugin.kit import agent, answers, ask, each_turn, launch, playing, thread


def edited_on_a_fork(app, text, message_id):
    """The config of a fork from just before the model read that message."""
    history = app.get_state_history(thread())
    fork = next(s for s in history if s.next == ("model",) and s.values["messages"][-1].id == message_id)
    return app.update_state(fork.config, ask(text, id=message_id))


def cut_off(run, app, given):
    with pytest.raises(ConnectionError):
        run(app, given)


def test_a_request_that_is_edited_on_a_fork_is_a_new_turn(run, build, bank):
    app = build(playing(launch(), "done", launch(), "done"), [bank.launch], HandoffGate("launch"))
    run(app, ask("Pay January's rent.", id="m1"))
    run(app, None, edited_on_a_fork(app, "Pay February's rent.", "m1"))
    assert len(bank.paid) == 2


def test_a_request_that_middleware_has_redacted_is_no_edit(run, bank):
    model = playing(launch(), "done", launch(), "done")
    app = agent(model, [bank.launch], HandoffGate("launch"), PIIMiddleware("email"))
    run(app, ask("Pay alice@example.com."))
    *_, before_the_model = (each for each in app.get_state_history(thread()) if each.next == ("model",))
    result = run(app, None, before_the_model.config)
    assert (result["messages"][0].text, len(bank.paid)) == ("Pay [REDACTED_EMAIL].", 1)


def test_an_edit_is_a_new_turn_also_after_another_job_was_cut_off(run, build, bank):
    steps = launch("email Zed invoice 77"), ConnectionError(), launch(), "done", launch(), "done"
    app = build(playing(*steps), [bank.launch], HandoffGate("launch"))
    cut_off(run, app, "Email Zed.")
    run(app, ask("Pay January's rent.", id="m2"))
    run(app, None, edited_on_a_fork(app, "Pay February's rent.", "m2"))
    assert bank.paid == ["email Zed invoice 77", "pay Alice", "pay Alice"]


@pytest.mark.parametrize("is_edit", [True, False], ids=["an edit", "a new message"])
def test_a_turn_that_an_update_begins_takes_over_from_one_that_was_cut_off(run, build, bank, is_edit):
    app = build(playing(launch(), ConnectionError(), launch(), "done"), [bank.launch], HandoffGate("launch"))
    cut_off(run, app, ask("Pay Alcie.", id="m1"))
    if is_edit:
        config = edited_on_a_fork(app, "Pay Alice.", "m1")
    else:
        config = app.update_state(thread(), ask("Continue."), as_node=START)
    result = run(app, None, config)
    assert (len(bank.paid), "cut off" in answers(result)[-1].text) == (1, True)


def test_an_edit_of_continue_does_not_forget_the_turn_that_was_cut_off(run, bank):
    steps = launch(), ConnectionError(), ConnectionError(), launch(), "done"
    app = agent(playing(*steps), [bank.launch], HandoffGate("launch"))
    cut_off(run, app, ask())
    cut_off(run, app, ask("Contnue.", id="m2"))
    app.update_state(thread(), ask("Continue.", id="m2"))
    result = run(app, None)
    assert (result["messages"][-1].text, len(bank.paid)) == ("done", 1)


def test_nor_does_it_where_that_message_had_been_answered(run, build, bank):
    steps = launch(), ConnectionError(), launch(), "done", launch(), "done"
    app = build(playing(*steps), [bank.launch], HandoffGate("launch"))
    cut_off(run, app, ask())
    run(app, ask("Contnue.", id="m2"))
    result = run(app, None, edited_on_a_fork(app, "Continue.", "m2"))
    assert (result["messages"][-1].text, len(bank.paid)) == ("done", 1)


def test_nor_where_a_later_turn_has_done_another_job(run, bank):
    steps = launch(), ConnectionError(), launch(), "done", launch("email Zed"), "done", launch(), "done"
    app = agent(playing(*steps), [bank.launch], HandoffGate("launch"))
    cut_off(run, app, ask())
    run(app, ask("Contnue.", id="m2"))
    run(app, "Email Zed.")
    run(app, None, edited_on_a_fork(app, "Continue.", "m2"))
    assert bank.paid == ["pay Alice", "email Zed"]


def test_a_chat_that_waits_at_a_breakpoint_for_each_message_was_not_cut_off(run, build, bank, any_saver):
    planner = build(each_turn(launch()), [bank.launch], HandoffGate("launch")).builder.compile()
    builder = StateGraph(MessagesState).add_sequence([("planner", planner), ("human", lambda _: None)])
    builder.add_edge(START, "planner").add_edge("human", "planner")
    app = builder.compile(any_saver, interrupt_before=["human"])
    run(app, "Pay January's rent.")
    for month in ("February", "March"):
        app.update_state(thread(), ask(f"Pay {month}'s rent."), as_node="human")
        run(app, None)
    assert len(bank.paid) == 3


def test_an_update_needs_no_checkpointer_that_can_list(run, build, bank):
    class Saver(InMemorySaver):
        list, alist = BaseCheckpointSaver.list, BaseCheckpointSaver.alist

    app = build(each_turn(launch()), [bank.launch], HandoffGate("launch"), checkpointer=Saver())
    run(app, "Pay January's rent.")
    run(app, None, app.update_state(thread(), ask("Pay February's rent."), as_node=START))
    assert len(bank.paid) == 2
