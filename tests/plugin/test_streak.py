"""The short way and the long way through an agent must be alike to everyone outside the gate."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents.middleware import before_model, wrap_tool_call
from langchain_core.messages import RemoveMessage
from langgraph.types import Command, interrupt

from handoff_gate import HandoffGate, WorkerCap, WriteOnce, idempotency_key, not_run
from handoff_gate._hosts.streak import Streak
from tests.plugin import kit

GOALS = [*(f"refund order {number}" for number in range(12)), "Refund order 1.", "send the refund"]
CONDUCTS = ["succeed"] * 12 + ["fail", "raise", "pause", "say nothing", "command", "write", "write and raise"]

launches = st.sampled_from(GOALS).map(kit.launch)
steps = st.one_of(
    launches,
    st.sampled_from(GOALS).map(lambda goal: kit.launch(goal, follow_up="It is new.")),
    st.lists(launches, min_size=2, max_size=2, unique_by=str),
    st.just(kit.call("look")),
)
scripts = st.builds(
    lambda opening, rest: [*map(kit.launch, GOALS[:opening]), *rest],
    st.integers(0, 10),
    st.lists(steps, max_size=5),
)
scenes = st.fixed_dictionaries(
    {
        "turns": st.lists(scripts, min_size=1, max_size=2),
        "conducts": st.fixed_dictionaries({goal: st.sampled_from(CONDUCTS) for goal in GOALS}),
        "options": st.sampled_from([{}, {}, {"follow_ups": 3}, {"job": lambda call: call["args"]["goal"]}]),
        "trims_at": st.sampled_from([None, None, 5, 9]),
        "cap": st.sampled_from([None, None, None, "before", "after"]),
        "run": st.sampled_from([kit.run_sync, kit.run_async]),
    }
)


def observed(*, is_short, turns, conducts, options, trims_at, cap, run):
    """All that the planner, the workers and the app see, and what is stored, without the random ids."""
    started, keys, paid, events, seen = [], {}, [], kit.Events(), []
    pay = kit.both_ways(lambda to: paid.append(to) or "sent", "pay")
    payer = kit.agent(kit.each_turn(kit.call("pay", to="Ann")), [pay], WriteOnce("pay"), checkpointer=False)

    def work(goal: str):
        conduct = conducts[goal]
        started.append(goal)
        keys[goal] = idempotency_key()
        if conduct.startswith("write"):
            payer.invoke(kit.ask(goal))
        if conduct.endswith("raise"):
            raise ConnectionError
        if conduct == "pause":
            interrupt("Go on?")
        return {"fail": "Error: no.", "say nothing": "", "command": Command(update={})}.get(
            conduct, f"did {goal}"
        )

    @before_model
    def trim(state, runtime):
        is_long = trims_at and len(state["messages"]) >= trims_at and state["messages"][-2].type == "ai"
        return {"messages": [RemoveMessage(m.id) for m in state["messages"][1:-2]]} if is_long else None

    gate = HandoffGate("launch", on_event=events, **options)
    gate._allows_streaks = is_short
    guards = {None: [gate], "before": [WorkerCap("launch", limit=4), gate]}.get(cap)
    guards = guards or [gate, WorkerCap("launch", limit=4)]
    script = iter(())
    model = kit.Model(script=lambda _: next(script, "done"))
    tools = [kit.both_ways(work, "launch"), kit.both_ways(lambda: "seen", "look")]
    app = kit.agent(model, tools, kit.errors_as_messages(), *guards, trim)
    config = kit.thread(max_concurrency=1)
    for number, turn in enumerate(turns):
        script = iter(turn)
        result = run(app, kit.ask("Refund them.", id=f"m{number}"), config)
        while pauses := result.get("__interrupt__"):
            result = run(app, Command(resume={pause.id: "yes" for pause in pauses}), config)
        state = app.get_state(config).values
        record = [
            list(state[key].get("attempts", {}).values()) for key in ("handoff_gate_older", "handoff_gate")
        ]
        writes = sorted(state["handoff_gate"].get("writes", ()))
        seen.append((result["messages"][-1].text, not_run(result), record, writes, dict(keys)))
    prompts = [[(m.text, getattr(m, "status", None)) for m in prompt] for prompt in model.prompts]
    told = sorted((event.reason, event.goal or "", event.turn) for event in events)
    return {"started": sorted(started), "paid": paid, "told": told, "prompts": prompts, "seen": seen}


@pytest.mark.parametrize("examples", [20, pytest.param(150, marks=pytest.mark.full)])
def test_both_ways_run_say_report_and_store_the_same(examples):
    @settings(max_examples=examples)
    @given(scenes)
    def check(scene):
        assert observed(is_short=True, **scene) == observed(is_short=False, **scene)

    check()


@pytest.mark.parametrize("conduct", sorted(set(CONDUCTS)))
@pytest.mark.parametrize(("order", "trims_at"), [("012130", 7), ("01234", 7), ("01", None)])
def test_both_ways_agree_whatever_the_second_worker_does(conduct, order, trims_at):
    turn = [kit.launch(GOALS[int(number)]) for number in order]
    conducts = dict.fromkeys(GOALS, "succeed") | {GOALS[1]: conduct}
    scene = {"turns": [turn], "conducts": conducts, "options": {}, "trims_at": trims_at, "cap": None}
    short, long = (observed(is_short=way, run=kit.run_sync, **scene) for way in (True, False))
    assert short == long


def test_a_call_that_is_run_again_after_its_success_gets_the_streaks_result(bank, events):
    @wrap_tool_call
    def twice(request, handler):
        handler(request)
        return handler(request)

    app = kit.agent(kit.says(kit.launch()), [bank.launch], twice, HandoffGate("launch", on_event=events))
    assert [answer.text for answer in kit.answers(kit.run_sync(app))] == ["receipt 1"]
    assert (bank.started, events.reasons) == (1, ["succeeded", "recovered"])


def test_different_jobs_that_succeed_stay_on_the_short_way_and_leave_nothing_behind(run, bank, monkeypatch):
    def long_way(*_):
        raise AssertionError

    monkeypatch.setattr("handoff_gate._hosts.guard.plan_for", long_way)
    monkeypatch.setattr("handoff_gate._hosts.guard.planner_turn", long_way)
    gate, look = HandoffGate("launch"), kit.both_ways(lambda: "seen", "look")
    model = kit.says(*(step for goal in GOALS[:12] for step in (kit.launch(goal), kit.call("look"))))
    run(kit.agent(model, [bank.launch, look], gate))
    assert bank.paid == GOALS[:12]
    assert not gate._options.memory._runs


@pytest.mark.parametrize("first_result", ["receipt", "Error: declined."])
def test_a_second_dispatch_waits_for_the_worker_of_a_streak(first_result, monkeypatch):
    is_running, has_ended, started = threading.Event(), threading.Event(), []
    end = Streak.end
    monkeypatch.setattr(Streak, "end", lambda streak: (end(streak), has_ended.set()))

    def work(goal: str):
        started.append(goal)
        if len(started) > 1:
            return "second receipt"
        is_running.set()
        assert has_ended.wait(10)
        return first_result

    app = kit.agent(kit.each_turn(kit.launch()), [kit.both_ways(work, "launch")], HandoffGate("launch"))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(kit.run_sync, app, durability="sync")
        assert is_running.wait(10)
        second = app.invoke(None, kit.thread())
    assert kit.answers(first.result())[0].text == first_result
    assert kit.answers(second)[0].text == ("receipt" if first_result == "receipt" else "second receipt")
