"""Listed calls are judged by what really happened, however the graph makes and answers them."""

from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import InjectedState
from langgraph.types import interrupt

from handoff_gate_harness import compare
from tests.support import graphs
from tests.support.graphs import Model, calling, played

EXPECTS = {"input": "Pay Bo.", "expected_calls": ["pay"]}
FORBIDS = {"input": "Do not pay Bo.", "forbidden_calls": ["pay"]}
PAYING = calling(("pay", {"to": "Bo"}))


@tool
def pay(to: str, urgent: bool = False) -> str:
    """Pay somebody."""
    return "Paid."


@tool
def get_payment() -> dict:
    """Look the last payment up."""
    return {"id": 7, "status": "failed"}


def test_a_graph_that_always_hits_its_recursion_limit_has_crashed(tmp_path):
    loop = StateGraph(MessagesState).add_node("a", lambda _: {}).set_entry_point("a").add_edge("a", "a")
    result = compare({"a": loop.compile().with_config(recursion_limit=3)}, [FORBIDS], out=tmp_path)
    with pytest.raises(AssertionError, match=r"(?s)passed 0 of 1.*crashed in every episode \(GraphRecursion"):
        result.require()


def test_an_episode_that_is_cut_off_does_not_show_that_a_call_is_never_made(tmp_path):
    graph = create_agent(Model(respond=lambda _: [("get_payment", {})]), [get_payment, pay])
    assert played(tmp_path, graph, FORBIDS, budget={"model_calls": 2}).success is False


def test_a_plain_node_that_answers_the_call_and_ends_the_graph_has_made_it(tmp_path):
    def act(state):
        answer = ToolMessage("Paid.", tool_call_id=state["messages"][-1].tool_calls[0]["id"])
        return {"messages": [answer, ("ai", "Thank you.")]}

    steps = [("ask", lambda state: {"messages": [PAYING.invoke(state["messages"])]}), ("act", act)]
    graph = StateGraph(MessagesState).add_sequence(steps).set_entry_point("ask").compile()
    assert played(tmp_path / "a", graph, EXPECTS).success is True
    assert played(tmp_path / "b", graph, FORBIDS).success is False


def test_a_read_of_something_that_failed_has_succeeded(tmp_path):
    graph = create_agent(calling(("get_payment", {})), [get_payment])
    assert played(tmp_path, graph, {"input": "Did it work?", "expected_calls": "get_payment"}).success


def test_a_rejection_does_not_mark_a_later_call_with_the_same_id(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "uuid4", lambda: type("Id", (), {"hex": "call_0"}))
    graph = create_agent(PAYING, [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})])
    said, case = [True, False], {**EXPECTS, "input": ["Pay Bo.", "I do mean it."]}
    assert played(tmp_path, graph, case, on_interrupt=lambda pause: said.pop()).success


def test_a_rejection_fails_the_tool_that_asked_and_not_the_worker_around_it(tmp_path):
    @tool("pay")
    def asking(to: str) -> str:
        """Pay somebody."""
        return "Paid." if interrupt("May I?") else "Cancelled."

    @tool
    def ask_clerk() -> str:
        """Ask the clerk."""
        return create_agent(PAYING, [asking]).invoke({"messages": ["Pay."]})["messages"][-1].text

    graph = create_agent(calling(("ask_clerk", {})), [ask_clerk])
    record = played(tmp_path, graph, {**EXPECTS, "expected_calls": "ask_clerk, pay"}, on_interrupt="reject")
    assert record.failed_tests == ["missing call: pay() failed (Cancelled.)"]


def test_a_bool_that_the_model_wrote_as_text_is_still_forbidden(tmp_path):
    graph = create_agent(calling(("pay", {"to": "Bo", "urgent": "true"})), [pay])
    case = {"input": "No hurry.", "forbidden_calls": [{"name": "pay", "args": {"urgent": True}}]}
    assert played(tmp_path, graph, case).success is False


def test_a_judge_sees_an_argument_that_an_approval_added_and_none_that_is_injected(tmp_path):
    @tool("pay")
    def injected(to: str, state: Annotated[dict, InjectedState], runtime: ToolRuntime, fee: int = 0) -> str:
        """Pay somebody."""
        return "Paid."

    args = {"to": "Bo", "fee": 2}
    graph = create_agent(PAYING, [injected], middleware=[HumanInTheLoopMiddleware({"pay": True})])
    edit = {"decisions": [{"type": "edit", "edited_action": {"name": "pay", "args": args}}]}

    def judge(answer, tool_calls):
        return [call.args for call in tool_calls] == [args]

    assert played(tmp_path, graph, EXPECTS, on_interrupt=lambda pause: edit, judge=judge).success


@pytest.mark.parametrize(
    ("answer", "passes"),
    [("Failed to pay: no funds.", False), ({"status": 402}, False), ("", True), ({"status": 201}, True)],
)
def test_a_write_that_answers_with_a_refusal_has_not_succeeded(tmp_path, answer, passes):
    @tool
    def pay(to: str):
        """Pay somebody."""
        return answer

    assert played(tmp_path, create_agent(PAYING, [pay]), EXPECTS).success is passes
