"""A run counts the workers that are nodes of a graph, as a review of the app's own traces does."""

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from handoff_gate import GateState, HandoffGate
from handoff_gate.testing import call, scripted_model
from handoff_gate_harness import compare
from tests.support.toy import acted


@tool
def send_email(to: str) -> str:
    """Send an email."""
    return "Sent."


mailer = create_agent(scripted_model(call("send_email", to="Ann"), "It is sent."), [send_email])


def graph_with(supervisor, wrap=lambda node: node):
    def email(state):
        return {"messages": mailer.invoke({"messages": "Write to Ann."})["messages"][-1:]}

    return (
        StateGraph(GateState)
        .add_node("supervisor", supervisor)
        .add_node("email", wrap(email))
        .add_edge(START, "supervisor")
    )


def chosen_by_the_model(**options):
    model = scripted_model("email", "email", END)
    graph = graph_with(lambda state: {"messages": [model.invoke(state["messages"])]}, **options)
    graph.add_conditional_edges("supervisor", lambda state: state["messages"][-1].text)
    return graph.add_edge("email", "supervisor")


def gated():
    return chosen_by_the_model(wrap=HandoffGate("email").node)


def twice(state):
    return "email" if len(state["messages"]) < 3 else END


def chosen_by_an_edge():
    return (
        graph_with(lambda state: {})
        .add_conditional_edges("supervisor", twice)
        .add_edge("email", "supervisor")
    )


def chosen_by_a_command():
    return graph_with(lambda state: Command(goto=twice(state))).add_edge("email", "supervisor")


def sent():
    return graph_with(lambda state: {}).add_conditional_edges(
        "supervisor", lambda state: [Send("email", state)] * 2
    )


def a_step_of_a_workflow():
    return graph_with(lambda state: {}).add_edge("supervisor", "email")


@pytest.mark.parametrize(
    ("build", "workers", "duplicates"),
    [
        (chosen_by_the_model, 2, 1),
        (gated, 1, 0),
        (chosen_by_an_edge, 2, 1),
        (chosen_by_a_command, 2, 1),
        (sent, 2, 1),
        (a_step_of_a_workflow, 0, 0),
    ],
)
def test_a_node_that_was_chosen_is_a_worker(tmp_path, build, workers, duplicates):
    result = compare({"app": build().compile()}, [{"input": "Remind Ann.", "expected": "sent"}], out=tmp_path)
    [record] = acted(result.folder)

    assert (record.stop_reason, record.workers, record.duplicate_workers) == ("finished", workers, duplicates)
