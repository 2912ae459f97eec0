"""If one of these fails, LangGraph has changed under plugin/handoff_gate/_base/compat.py."""

import operator
import re
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

import handoff_gate
from handoff_gate import GateError, GateState, HandoffGate
from handoff_gate._base.compat import (
    answers_at_hand,
    as_runnable,
    checkpoint_ids,
    checkpointer,
    failed_tasks,
    is_ended_by_update,
    node_counters,
    read_state,
    replace_node_counter,
    saves_each_step,
    sends_of_step,
)
from handoff_gate._turns.invocation import invocation
from tests.plugin.kit import agent, ask, launch, run_sync, says, thread


class State(TypedDict):
    shared: str
    seen: Annotated[list, operator.add]


def seen_by(node, route=lambda _: [Send("node", "a"), Send("node", "b")]):
    builder = StateGraph(State).add_node("node", node).add_conditional_edges(START, route)
    return builder.compile().invoke({"shared": "state"})["seen"]


def test_a_node_under_send_can_read_the_graphs_state():
    seen = seen_by(lambda _: {"seen": [(read_state("shared"), read_state("other"))]})
    assert seen == [("state", None)] * 2


def test_a_node_under_send_knows_its_siblings_and_its_own_place():
    def node(_):
        sends, own = sends_of_step()
        return {"seen": [([send.arg for send in sends], own)]}

    assert seen_by(node) == [(["a", "b"], 0), (["a", "b"], 1)]
    assert seen_by(node, route=lambda _: "node") == [([], None)]


def test_a_function_is_given_what_add_node_would_give_it():
    def node(payload, runtime):
        return {"seen": [(payload, runtime.execution_info.node_attempt)]}

    assert seen_by(as_runnable(node, "node")) == [("a", 1), ("b", 1)]


def test_a_nested_node_sees_the_outermost_invoke_its_checkpointer_and_its_checkpoint():
    def node(_):
        return {
            "seen": [
                (
                    invocation().name,
                    checkpointer() is saver and saves_each_step(),
                    checkpoint_ids()[""],
                )
            ]
        }

    saver, inner = InMemorySaver(), StateGraph(State).add_node(node).add_edge(START, "node").compile()
    outer = StateGraph(State).add_sequence([("a", inner), ("b", inner)]).add_edge(START, "a").compile(saver)
    first, second = (outer.invoke({}, thread(name))["seen"] for name in "12")
    assert len({name for name, _, _ in first}) == 1
    assert first[0][0] < second[0][0]
    assert first[0][1]
    assert first[0][2] in [each.checkpoint["id"] for each in saver.list(thread("1"))]
    assert not outer.invoke({}, thread("3"), durability="exit")["seen"][0][1]


def test_a_node_has_a_counter_each_for_its_interrupts_subgraphs_and_tasks():
    def node(_):
        replace_node_counter("call_counter", lambda: 7)
        return {"seen": [counter() for counter in node_counters().values()]}

    assert seen_by(node, route=lambda _: "node") == [0, 0, 7]
    assert node_counters() == {}


@pytest.mark.parametrize("names_the_interrupt", [False, True])
def test_a_nested_node_knows_what_the_outermost_graph_was_resumed_with(names_the_interrupt):
    def node(_):
        return {"seen": answers_at_hand()}

    def ask_first(state):
        interrupt("Go on?")
        return inner.invoke(state)

    inner = StateGraph(State).add_node(node).add_edge(START, "node").compile()
    outer = StateGraph(State).add_node(ask_first).add_edge(START, "ask_first").compile(InMemorySaver())
    [question] = outer.invoke({}, thread())["__interrupt__"]
    answer = Command(resume={question.id: "yes"} if names_the_interrupt else "yes")
    assert "yes" in outer.invoke(answer, thread())["seen"]


def test_a_checkpoint_shows_an_error_and_whether_an_update_has_ended_the_run():
    def fail(_):
        raise ConnectionError

    saver = InMemorySaver()
    builder = StateGraph(State).add_sequence([("first", lambda _: None), fail]).add_edge(START, "first")
    app = builder.compile(saver)
    with pytest.raises(ConnectionError):
        app.invoke({}, thread())
    assert [len(failed_tasks(each)) for each in saver.list(thread())] == [1, 0, 0]

    updates = [app.update_state(thread(), {"shared": "new"}, as_node=node) for node in ("first", "fail")]
    assert [is_ended_by_update(saver.get_tuple(each)) for each in updates] == [False, True]


def test_no_module_imports_anything_private_when_it_is_loaded():
    private = re.compile(r"^\s*(from|import) lang\S*(\._|.* import _)", re.MULTILINE)
    modules = list(Path(handoff_gate.__file__).parent.rglob("*.py"))
    assert [module.name for module in modules if private.search(module.read_text())] == []
    assert [module.name for module in modules if "__pregel" in module.read_text()] == ["compat.py"]


@pytest.mark.parametrize(
    "name",
    [
        "langgraph.pregel._read.ChannelRead",
        "langgraph._internal._constants.PUSH",
    ],
)
def test_a_missing_name_stops_only_the_host_that_needs_it(name, monkeypatch, bank):
    monkeypatch.delattr(name)
    run_sync(agent(says(launch(), launch()), [bank.launch], HandoffGate("launch")))
    assert len(bank.paid) == 1
    with pytest.raises(GateError, match=rf"{name}, which langgraph \d"):  # noqa: PT012
        builder = StateGraph(GateState).add_node("pay", HandoffGate("pay").node(lambda _: None))
        builder.add_conditional_edges(START, lambda _: [Send("pay", {})]).compile().invoke(ask())
