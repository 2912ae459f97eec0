import asyncio
import operator
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from langchain.agents.middleware import (
    ModelRetryMiddleware,
    SummarizationMiddleware,
    before_model,
    wrap_tool_call,
)
from langchain_core.messages import HumanMessage, RemoveMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, interrupt

from handoff_gate import GateState, HandoffGate
from tests.plugin.kit import (
    agent,
    answers,
    ask,
    both_ways,
    call,
    check_history,
    each_turn,
    forever,
    graph,
    launch,
    run_sync,
    says,
    thread,
)


def test_without_a_gate_the_same_script_pays_twice(run, bank):
    run(agent(says(launch(), launch()), [bank.launch]))
    assert len(bank.paid) == 2


def test_with_no_follow_ups_any_later_goal_gets_the_first_result_and_its_goal(run, build, bank, events):
    model = says(launch("pay Alice"), launch("pay Alice"), launch("pay Bob"))
    result = run(build(model, [bank.launch], HandoffGate("launch", follow_ups=0, on_event=events)))

    assert bank.paid == ["pay Alice"]
    first, _, last = answers(result)
    assert first.content == "receipt 1"
    assert last.status == "success"
    assert "receipt 1" in last.text
    assert "pay Alice" in last.text
    assert "Do not launch this work again" in last.text
    assert events.reasons == ["succeeded", "duplicate", "duplicate"]


def test_with_no_follow_ups_one_message_starts_one_worker(run, build, bank, events):
    look = both_ways(lambda: "seen", "look")
    model = says([launch("pay Alice"), call("look"), launch("send Alice money"), launch("pay her")])
    result = run(build(model, [bank.launch, look], HandoffGate("launch", follow_ups=0, on_event=events)))

    assert bank.paid == ["pay Alice"]
    assert sum("receipt 1" in answer.text for answer in answers(result)) == 3
    assert events.kinds == {"launch": 1, "return": 2}
    check_history(result["messages"])


def test_one_task_at_a_time_is_enough(run, build, bank):
    app = build(says([launch(), launch()]), [bank.launch], HandoffGate("launch"))
    run(app, config=thread(max_concurrency=1))
    assert bank.paid == ["pay Alice"]


def test_with_no_follow_ups_tools_named_together_share_one_success(run, build, bank):
    other = both_ways(bank.work, "other")
    model = says([launch(), call("other", goal="again")], call("other", goal="and again"))
    run(build(model, [bank.launch, other], HandoffGate("launch", "other", follow_ups=0)))
    assert bank.paid == ["pay Alice"]


def test_two_gates_keep_apart(run, build, bank):
    other = both_ways(bank.work, "other")
    both = [launch(), call("other", goal="mail")]
    run(build(says(both, both), [bank.launch, other], HandoffGate("launch"), HandoffGate("other")))
    assert sorted(bank.paid) == ["mail", "pay Alice"]


def test_a_provider_that_reuses_call_ids_changes_nothing(run, build, bank):
    bank.outcomes = ['{"status": "failed"}']
    same = {**launch(), "id": "call_0"}
    run(build(says(same, same, same), [bank.launch], HandoffGate("launch")))
    assert bank.paid == ["pay Alice"]


@pytest.mark.parametrize(
    "checkpointer", [None, pytest.param(False, marks=pytest.mark.full)], ids=["threads", "no checkpointer"]
)
def test_fifty_concurrent_runs_share_nothing(build, bank, checkpointer):
    model = each_turn([launch(), launch()], launch())
    app = build(model, [bank.launch], HandoffGate("launch"), checkpointer=checkpointer)
    request = ask(id="the same in all")
    configs = [thread(str(n)) if checkpointer is None else {} for n in range(50)]

    async def together():
        return await asyncio.gather(*(app.ainvoke(request, config) for config in configs[25:]))

    with ThreadPoolExecutor(26) as pool:
        in_loop = pool.submit(asyncio.run, together())
        results = [*pool.map(lambda config: app.invoke(request, config), configs[:25]), *in_loop.result()]

    assert len(bank.paid) == 50
    for result in results:
        own, *replays = answers(result)
        assert [f"Its result: {own.text}\n" in replay.text for replay in replays] == [True, True]


def test_the_next_turn_starts_open(run, build, bank):
    app = build(each_turn(launch(), launch()), [bank.launch], HandoffGate("launch"))
    run(app)
    result = run(app)
    assert len(bank.paid) == 2
    assert "receipt 2" in answers(result)[-1].text


def test_the_next_turn_starts_open_when_the_caller_keeps_the_state(run, build, bank):
    app = build(each_turn(launch(), launch()), [bank.launch], HandoffGate("launch"), checkpointer=False)
    state = run(app)
    run(app, {**state, "messages": [*state["messages"], HumanMessage("Again.")]})
    assert len(bank.paid) == 2


@pytest.mark.parametrize("request_", [("user", "Pay."), {"role": "user", "content": "Pay."}])
def test_turns_are_told_apart_under_a_reducer_that_gives_no_ids(run, bank, request_):
    class State(GateState):
        messages: Annotated[list, operator.add]

    model = each_turn(launch(), call("wait"), launch())
    tools = [bank.launch, both_ways(lambda: interrupt("ok?"), "wait")]
    app = graph(model, tools, HandoffGate("launch"), state_schema=State)
    for turn in (1, 2):
        run(app, {"messages": [request_]})
        assert f"receipt {turn}" in answers(run(app, Command(resume="yes")))[-1].text
        assert len(bank.paid) == turn


def test_a_turn_entered_by_goto_starts_open(run, build, bank, any_saver):
    app = build(each_turn(launch(), launch()), [bank.launch], HandoffGate("launch"), checkpointer=any_saver)
    run(app)
    run(app, Command(update=ask("Again."), goto="model"))
    assert len(bank.paid) == 2


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_turn_that_raised_hands_its_jobs_to_the_next_and_no_further(run, build, bank, durability):
    def break_down(_):
        raise ConnectionError

    model = says(launch())
    app = build(model, [bank.launch], HandoffGate("launch"))
    script, model.script = model.script, lambda m: break_down(m) if bank.paid else script(m)
    with pytest.raises(ConnectionError):
        run(app, durability=durability)
    model.script = each_turn(launch(), launch("pay Bob")).script
    held = answers(run(app, "Continue.", durability=durability))[-2]
    assert (held.status, "receipt 1" in held.text, bank.paid) == ("error", True, ["pay Alice", "pay Bob"])
    run(app, "Pay them again.", durability=durability)
    assert bank.paid == ["pay Alice", "pay Bob"] * 2


def test_the_same_message_sent_again_is_the_same_run(run, build, bank):
    app = build(says(launch(), "done", launch()), [bank.launch], HandoffGate("launch"))
    run(app, ask(id="m1"))
    run(app, ask(id="m1"))
    assert len(bank.paid) == 1


def test_langchains_summary_changes_nothing(run, bank):
    summarise = SummarizationMiddleware(
        forever("They talked."), trigger=("messages", 3), keep=("messages", 1)
    )
    model = says(launch(), launch(), launch())
    result = run(agent(model, [bank.launch], summarise, HandoffGate("launch")))
    assert all(message.content != "receipt 1" for message in result["messages"])
    assert len(bank.paid) == 1
    assert "receipt 1" in answers(result)[-1].text


def rewriting(summary):
    def rewrite(state, *_):
        if answers(state):
            return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), summary()]}
        return None

    return rewrite


@pytest.mark.parametrize("kind", [HumanMessage, SystemMessage])
def test_a_history_replaced_by_any_summary_changes_nothing(run, build, bank, kind):
    rewrite = rewriting(lambda: kind("So far: something."))
    model, gate = says(launch(), launch(), launch(), "done", launch()), HandoffGate("launch")
    if build is agent:
        app = agent(model, [bank.launch], before_model(rewrite), gate)
    else:
        app = graph(model, [bank.launch], gate, before=rewrite)
    run(app)
    assert len(bank.paid) == 1
    run(app, "Pay her again.")
    assert len(bank.paid) == 2


def test_a_marked_summary_and_then_a_pause_change_nothing(run, bank):
    rewrite = rewriting(lambda: HumanMessage("So far.", additional_kwargs={"lc_source": "summarization"}))
    wait = both_ways(lambda: interrupt("ok?"), "wait")
    app = graph(
        says(launch(), call("wait"), launch()), [bank.launch, wait], HandoffGate("launch"), before=rewrite
    )
    run(app)
    assert run(app, Command(resume="yes"))["messages"][-1].text == "done"
    assert len(bank.paid) == 1


def test_an_agent_entered_twice_in_one_turn_remembers(run, bank):
    model = says(launch(), "done", launch(), "done", launch())
    planner = agent(model, [bank.launch], HandoffGate("launch"), checkpointer=False)
    outer = StateGraph(MessagesState).add_sequence([("first", planner), ("again", planner)])
    app = outer.add_edge(START, "first").compile()

    result = run(app)
    assert len(bank.paid) == 1
    assert "receipt 1" in answers(result)[-1].text
    run(app, {"messages": [*result["messages"], HumanMessage("Again.")]})
    assert len(bank.paid) == 2


def test_a_planner_inside_a_worker_has_its_own_run(run, bank):
    gate = HandoffGate("launch")
    inner = agent(each_turn(launch(), launch()), [bank.launch], gate, checkpointer=False)

    def delegate(goal: str):
        return answers(inner.invoke(ask(goal)))[0].text

    result = run(agent(says(launch(), launch()), [both_ways(delegate, "launch")], gate))
    assert len(bank.paid) == 1
    assert answers(result)[0].text == "receipt 1"


@pytest.mark.parametrize("pause", [0, 0.05])
def test_a_tool_that_returns_directly_gives_its_result_to_a_twin_too(run, bank, events, pause):
    bank.outcomes.append(lambda: time.sleep(pause) or "receipt")
    worker = bank.launch
    worker.return_direct = True
    result = run(agent(says([launch(), launch()]), [worker], HandoffGate("launch", on_event=events)))
    assert ["receipt" in answer.text for answer in answers(result)] == [True, True]
    assert (bank.started, sorted(events.reasons)) == (1, ["duplicate", "succeeded"])


def test_that_twin_is_redacted_like_the_first_call(bank):
    @wrap_tool_call
    def redact(request, handler):
        answer = handler(request)
        return answer.model_copy(update={"content": "{}"}) if answer.text.startswith("{") else answer

    bank.outcomes.append({"ssn": "123-45-6789"})
    worker = bank.launch
    worker.return_direct = True
    app = agent(says([launch(), launch()]), [worker], redact, HandoffGate("launch"))
    assert [answer.text for answer in answers(app.invoke(ask(), thread()))] == ["{}", "{}"]


def test_that_twin_reports_the_first_calls_failure(run, bank, events):
    bank.outcomes.append("Error: declined.")
    worker = bank.launch
    worker.return_direct = True
    run(agent(says([launch(), launch()]), [worker], HandoffGate("launch", on_event=events)))
    assert (bank.started, sorted(events.reasons)) == (1, ["failed", "twin_failed"])


def test_a_call_that_is_run_again_after_its_success_gets_its_result(bank, events):
    @wrap_tool_call
    def twice(request, handler):
        handler(request)
        return handler(request)

    app = agent(says(launch()), [bank.launch], twice, HandoffGate("launch", on_event=events))
    assert [answer.text for answer in answers(run_sync(app))] == ["receipt 1"]
    assert (bank.started, events.reasons) == (1, ["succeeded", "recovered"])


def test_a_twin_gets_its_result_though_the_next_model_call_is_retried(run, bank, events):
    model = says([launch(), launch()], [None])
    retry = ModelRetryMiddleware(max_retries=1, initial_delay=0)
    result = run(agent(model, [bank.launch], retry, HandoffGate("launch", on_event=events)))
    assert ["receipt 1" in answer.text for answer in answers(result)] == [True, True]
    assert events.reasons == ["succeeded", "duplicate"]
