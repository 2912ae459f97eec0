"""A `RetryPolicy` runs a whole planner again, and that must be told from another run beside it."""

import time
from threading import Barrier

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy, Send

from handoff_gate import GateState, HandoffGate
from tests.plugin.kit import Model, answers, ask, call, graph, launch, one_node, run_sync

RETRIES = RetryPolicy(initial_interval=0, jitter=False)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_planner_whose_node_is_retried_pays_once(run, build, bank, any_saver, is_nested):
    errors = [ConnectionError(), ConnectionError()]

    def script(messages):
        if messages[-1].type == "tool" and errors:
            raise errors.pop()
        return "done" if messages[-1].type == "tool" else launch()

    team = build(Model(script=script), [bank.launch], HandoffGate("launch")).builder.compile()
    if is_nested:
        team = StateGraph(MessagesState).add_node("planner", team).add_edge(START, "planner").compile()
    builder = StateGraph(MessagesState).add_node("team", team, retry_policy=RETRIES).add_edge(START, "team")
    result = run(builder.compile(any_saver))
    assert (errors, len(bank.paid), "receipt 1" in answers(result)[-1].text) == ([], 1, True)


def retried(team, route=lambda _: "team"):
    builder = StateGraph(MessagesState).add_node("team", team, retry_policy=RETRIES)
    return builder.add_conditional_edges(START, route).compile(InMemorySaver())


def test_so_does_one_whose_other_tool_fails_in_the_same_message(run, build, bank):
    errors = [ConnectionError()]

    @tool
    def get_rate():
        """Reads the rate."""
        while not bank.paid:
            time.sleep(0.01)
        if errors:
            raise errors.pop()

    model = Model(script=lambda said: "done" if said[-1].type == "tool" else [launch(), call("get_rate")])
    run(retried(build(model, [bank.launch, get_rate], HandoffGate("launch")).builder.compile()))
    assert (errors, len(bank.paid)) == ([], 1)


def test_so_does_each_branch_of_a_fan_out(build, bank):
    errors, both_have_paid = {"Alice": ConnectionError(), "Bob": ConnectionError()}, Barrier(2, timeout=30)

    def script(messages):
        if messages[-1].type != "tool":
            return launch(f"pay {messages[0].text}")
        if error := errors.pop(messages[0].text, None):
            both_have_paid.wait()
            raise error
        return "done"

    team = build(Model(script=script), [bank.launch], HandoffGate("launch")).builder.compile()
    run_sync(retried(team, lambda _: [Send("team", ask(name)) for name in ("Alice", "Bob")]))
    assert (errors, sorted(bank.paid)) == ({}, ["pay Alice", "pay Bob"])


class Customer(GateState):
    customer: str


@pytest.mark.parametrize(
    ("inputs", "first_fails"),
    [
        ([ask("Ann"), ask("Bob")], True),
        ([ask() | {"customer": "Ann"}, ask() | {"customer": "Bob"}], True),
        ([ask(), ask()], False),
    ],
    ids=["other messages", "other values", "no failure"],
)
def test_another_run_in_the_same_node_is_no_retry(bank, inputs, first_fails):
    errors = [ConnectionError()] * first_fails

    def script(messages):
        if messages[-1].type == "tool" and errors:
            raise errors.pop()
        return "done" if messages[-1].type == "tool" else launch("Refund the customer")

    team = graph(Model(script=script), [bank.launch], HandoffGate("launch"), state_schema=Customer)
    team = team.builder.compile()
    run_sync(one_node(lambda: team.batch(inputs, {"max_concurrency": 1}, return_exceptions=True)))
    assert (errors, len(bank.paid)) == ([], 2)
