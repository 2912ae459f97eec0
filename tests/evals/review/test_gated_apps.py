"""Real graphs behind the gate, traced by the real Langfuse SDK."""

import pytest
from deepagents import create_deep_agent
from langgraph.graph import START, StateGraph
from langgraph_supervisor import create_handoff_tool, create_supervisor

from handoff_gate import GateState, HandoffGate, WorkerCap, used_tools
from tests.support.langfuse_apps import THRICE, spawn
from tests.support.langfuse_rows import attempts, kinds, without

pytestmark = pytest.mark.parametrize("mode", ["sync", "async"])


@pytest.fixture
def check(recorder, reviewed, app, mode):
    """Runs a graph, and holds its review to the expected counts and to the app's own tally."""

    def run(graph, expected):
        result = reviewed(recorder.record(graph, mode))
        assert attempts(result) == expected
        assert result.totals["tokens"] == app.tokens()
        assert result.totals["tokens_by_role"] == {role: app.tokens(role) for role, _ in app.model_calls}
        assert result.totals["duplicate_workers"] == 0
        return result

    return run


def test_duplicates_in_turn(app, check):
    result = check(app.planner(*THRICE, middleware=[HandoffGate("create_agent", follow_ups=0)]), (3, 1, 2, 0))

    assert len(app.payments) == 1
    assert (kinds(result), result.totals["wasted_turns"]) == ({"wasted_turn"}, 2)


def test_a_hold_is_a_refusal(app, check):
    check(app.planner(*THRICE, middleware=[HandoffGate("create_agent")]), (3, 1, 0, 2))


def test_duplicates_in_one_message(app, check):
    planner = app.planner([spawn()] * 3, middleware=[HandoffGate("create_agent")])

    assert not check(planner, (3, 1, 2, 0)).findings


def test_finishing_wastes_nothing(app, check):
    gate = HandoffGate("create_agent", after_success="finish")

    assert not check(app.planner(*THRICE, middleware=[gate]), (1, 1, 0, 0)).findings


def test_a_retry_after_a_failure(app, check):
    gate = HandoffGate("create_agent", follow_ups=0, on_unknown="relaunch")

    check(app.planner(*THRICE, middleware=[gate], failures=1), (3, 2, 1, 0))


def test_a_rejected_worker_is_no_success(app, check):
    gate = HandoffGate("create_agent", accept=used_tools, max_failures=2)

    assert not check(
        app.planner(*THRICE, middleware=[gate], worker=app.worker(idle=True)), (3, 2, 0, 1)
    ).findings


def test_a_cap_refuses(app, check):
    result = check(app.planner(*THRICE, middleware=[WorkerCap("create_agent")]), (3, 1, 0, 2))

    assert result.totals["wasted_turns"] == 2


def test_a_second_handler(app, check, recorder):
    planner = app.planner(
        *THRICE, middleware=[HandoffGate("create_agent", follow_ups=0)], handler=recorder.handler
    )

    assert check(planner, (3, 1, 2, 0)).totals["double_counted"] == 2


def test_deepagents(app, check):
    def task(kind):
        return [("task", {"description": "Pay Alice", "subagent_type": kind})]

    subagents = [
        {"name": name, "description": "Pays.", "runnable": app.worker()} for name in ("payer", "clerk")
    ]
    gate = HandoffGate("task", job=lambda call: call["args"]["subagent_type"])
    model = app.planner_model(task("nobody"), task("payer"), task("clerk"), task("payer"))

    check(create_deep_agent(model, subagents=subagents, middleware=[gate]), (4, 2, 1, 1))


def test_supervisor(app, check):
    tools = HandoffGate("transfer_to_payer").tool_node([create_handoff_tool(agent_name="payer")])
    model = app.planner_model(*[[("transfer_to_payer", {})]] * 3)

    check(
        create_supervisor([app.worker()], model=model, tools=tools, state_schema=GateState).compile(),
        (3, 1, 2, 0),
    )


def test_a_worker_that_is_a_node(app, check):
    worker = HandoffGate("payer").node(app.worker())
    graph = (
        StateGraph(GateState).add_sequence([("first", worker), ("again", worker)]).add_edge(START, "first")
    )

    check(graph.compile(), (2, 1, 1, 0))


def test_a_gated_node_that_an_edge_chose_counts_once(app, check):
    choices = iter(["payer", "payer", "__end__"])
    graph = StateGraph(GateState).add_node("payer", HandoffGate("payer").node(app.worker()))
    graph.add_node("route", lambda _: {}).add_edge(START, "route").add_edge("payer", "route")

    check(graph.add_conditional_edges("route", lambda _: next(choices)).compile(), (2, 1, 1, 0))


@pytest.mark.parametrize("lost", [(), ("metadata",), ("input", "output"), ("input", "output", "metadata")])
def test_the_gates_spans_suffice_for_any_tool_and_export(recorder, reviewed, app, mode, lost):
    planner = app.planner(*[[spawn(name="hire")]] * 3, name="hire", middleware=[HandoffGate("hire")])
    result = reviewed(without(recorder.record(planner, mode), *lost))

    assert attempts(result) == (3, 1, 2, 0)
    assert result.totals["tokens_by_role"]["worker"] == app.tokens("worker")
    assert "possible_spawn_tool" not in kinds(result)


def test_a_hold_is_a_refusal_and_a_stop_is_no_attempt(app, check):
    check(app.planner(*THRICE, middleware=[HandoffGate("create_agent")]), (3, 1, 0, 2))


def test_a_gate_that_only_observes_lets_every_worker_run(recorder, reviewed, app, mode):
    gate = HandoffGate("create_agent", observe=True)
    result = reviewed(recorder.record(app.planner(THRICE[0], *THRICE, middleware=[gate]), mode))

    assert (len(app.payments), *attempts(result)) == (4, 4, 4, 0, 0)
    assert result.totals["duplicate_workers"] == 3
    assert "observe=True" in result.findings[0].fix


def test_the_suggested_gate_keeps_the_other_job_and_saves_what_was_said(recorder, reviewed, app, mode):
    def team(*middleware):
        def task(goal, kind):
            return [("task", {"description": goal, "subagent_type": kind})]

        workers = {"payer": app.worker(), "writer": app.worker(idle=True)}
        subagents = [{"name": name, "description": name, "runnable": each} for name, each in workers.items()]
        turns = [task(goal, "payer") for goal in ("Pay Alice $20", "pay Alice $20.", "Send Alice $20")]
        model = app.planner_model(*turns, task("Write the memo", "writer"))
        return reviewed(
            recorder.record(create_deep_agent(model, subagents=subagents, middleware=middleware), mode)
        )

    before = team()
    assert 'middleware=[HandoffGate("task")]' in before.findings[0].fix
    after = team(HandoffGate("task"))

    assert after.totals["workers"] == before.totals["workers"] - before.summary["savings"]["workers"] == 2
    assert after.totals["tokens"] == before.totals["tokens"] - before.summary["savings"]["tokens"]


@pytest.mark.parametrize(("follow_up", "payments"), [([], 1), ([{"follow_up": "She is owed it twice."}], 2)])
def test_a_stopped_write_is_no_repeat_and_nor_is_a_released_one(
    recorder, reviewed, app, mode, follow_up, payments
):
    again = [[("create_agent", {"goal": "Settle the debt"} | more)] for more in [{}, *follow_up]]
    result = reviewed(
        recorder.record(app.planner([spawn()], *again, middleware=[HandoffGate("create_agent")]), mode)
    )

    assert (len(app.payments), result.totals["spawn_attempts"]) == (payments, 1 + payments)
    assert (result.totals["stopped_writes"], result.totals["repeated_writes"]) == (1, 0)
    assert "The gate stopped 1 repeated write." in result.verdict
    assert not any("HandoffGate" in each.fix for each in result.findings)
