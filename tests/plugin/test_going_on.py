"""A turn that goes on after a pause, an error or a typed "continue" neither repeats work nor loses any."""

import asyncio
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import LLMToolSelectorMiddleware, ModelRetryMiddleware, wrap_tool_call
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.func import task as as_task
from langgraph.types import Command, RetryPolicy, interrupt

from handoff_gate import HandoffGate, NotStarted, idempotency_key, not_run
from tests.plugin.kit import (
    Model,
    Office,
    agent,
    answers,
    as_after_a_restart,
    ask,
    both_ways,
    call,
    delegating_to,
    each_turn,
    forever,
    launch,
    one_node,
    pay,
    run_async,
    run_sync,
    says,
    task,
    thread,
)

ANN, BOB = "Pay Ann $20", "Pay Bob $30"
OUTAGE = ConnectionError("The provider is down.")


@tool
def get_approval():
    """Asks a person."""
    return interrupt("ok?")


def fails_once():
    errors = [OUTAGE]

    def fail():
        if errors:
            raise errors.pop()

    return fail


def planner_with_outage(*steps):
    remaining = iter(steps)

    def script(_):
        if (step := next(remaining, "Done.")) is OUTAGE:
            raise step
        return step

    return Model(script=script)


def test_a_stop_is_told_although_the_worker_goes_on_from_its_own_checkpoint(run, build, events):
    build_is_red, lunch = "Tell the team that the build is red", "Let everyone know that lunch is here"
    tell = call("send_message", channel="ops", text="Lunch is here.")
    office = Office(
        {build_is_red: [{**tell, "args": {**tell["args"], "text": "Red."}}], lunch: ([tell, OUTAGE], [tell])}
    )
    app = build(says(task(build_is_red), task(lunch)), [office.task], HandoffGate("task", on_event=events))
    with pytest.raises(ConnectionError):
        run(app, "Do my chores.")
    result = run(app, None)
    assert len(office.made) == events.kinds["stop"] == 1
    assert "were not sent" in answers(result)[-1].text
    assert [job["reason"] for job in not_run(result)] == ["repeated_write"]


def test_a_stop_is_told_although_the_answer_that_told_of_it_was_lost():
    office, saver, fail = (
        Office({ANN: [pay()], "Settle up with Ann": [pay(memo="x")]}),
        InMemorySaver(),
        fails_once(),
    )

    @wrap_tool_call
    def dying(request, handler):
        answer = handler(request)
        return fail() or answer if "not sent" in answer.text else answer

    def app():
        planner = each_turn(task(ANN), task("Settle up with Ann", "other"))
        return agent(planner, [office.task], dying, HandoffGate("task"), checkpointer=saver)

    with pytest.raises(ConnectionError):
        run_sync(app())
    assert "were not sent" in answers(run_sync(app(), None))[-1].text
    assert (office.paid, len(office.launched)) == (["ann"], 2)


@pytest.mark.parametrize("how", ["no checkpoints of its own", "update_state", "a typed answer"])
def test_a_paused_worker_that_starts_from_the_top_does_not_pay_again(run, build, how):
    options = {"checkpointer": False} if how == "no checkpoints of its own" else {}
    office = Office({ANN: [pay(), call("get_approval")]}, [get_approval], **options)
    app = build(each_turn(task(ANN)), [office.task], HandoffGate("task"))
    run(app)
    if how == "update_state":
        app.update_state(thread(), {"messages": []})
        run(app, None)
    if how == "a typed answer":
        app.update_state(thread(), {"messages": [answer_to(app)]})
        run(app, "yes")
    assert "were not sent" in answers(run(app, Command(resume="yes")))[-1].text
    assert office.paid == ["ann"]


def answer_to(app):
    """A provider refuses a history with an open call, so an app closes it before the user's next message."""
    (asked,) = app.get_state(thread()).values["messages"][-1].tool_calls
    return {"role": "tool", "content": "Cancelled.", "tool_call_id": asked["id"]}


def test_a_state_that_is_edited_after_the_turns_first_call_has_raised(run, build):
    office = Office({ANN: ([pay(), OUTAGE], [pay()])})
    app = build(each_turn(task(ANN)), [office.task], HandoffGate("task"))
    with pytest.raises(ConnectionError):
        run(app)
    app.update_state(thread(), {"messages": []})
    run(app, None)
    assert (office.paid, len(office.launched)) == (["ann"], 2)


def test_a_tool_that_retries_its_own_worker(run, build):
    office = Office({})
    worker = create_agent(planner_with_outage(pay(), OUTAGE, pay()), [office.tool("pay")])
    retrying = delegating_to(worker.with_retry(wait_exponential_jitter=False))
    assert "were not sent" in answers(run(build(says(launch()), [retrying], HandoffGate("launch"))))[0].text
    assert office.paid == ["ann"]


@pytest.mark.parametrize("place", [0, 1], ids=["outside the gate", "inside the gate"])
def test_continue_after_middleware_has_answered_for_a_model_that_is_down(run, place):
    office, guards = Office({ANN: [pay()]}), [HandoffGate("task")]
    guards.insert(place, ModelRetryMiddleware(max_retries=0))
    app = agent(planner_with_outage(task(ANN), OUTAGE, task(ANN), "Done.", task(ANN)), [office.task], *guards)
    run(app)
    run(app, "continue")
    assert office.paid == ["ann"]
    run(app, "Pay her again.")
    assert office.paid == ["ann", "ann"]


def test_a_job_that_was_cut_off_keeps_its_idempotency_key_across_continue():
    keys, fail = [], fails_once()

    def work(goal: str):
        keys.append(idempotency_key("ann"))
        return fail() or "Paid."

    planner = says(launch(), launch(), "Done.", launch())
    app = agent(planner, [both_ways(work, "launch")], HandoffGate("launch"))
    with pytest.raises(ConnectionError):
        run_sync(app)
    app.update_state(thread(), {"messages": [answer_to(app)]})
    run_sync(app, "continue")
    run_sync(app, "Pay her again.")
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("in_block", [False, True])
def test_each_function_call_in_a_node_gets_its_own_approval(in_block):
    paid, gate, seen = [], HandoffGate("work"), []

    @gate.function
    def work(goal):
        return "Declined." if interrupt(goal) != "yes" else paid.append(goal) or "Paid."

    def body():
        with gate.run() if in_block else nullcontext():
            seen.append([work(ANN), work(BOB), interrupt("Anything else?")])

    app = one_node(body)
    results = [run_sync(app, given) for given in ("Pay them.", Command(resume="yes"), Command(resume="no"))]
    run_sync(app, Command(resume="That is all."))
    assert [result["__interrupt__"][0].value for result in results] == [ANN, BOB, "Anything else?"]
    assert (paid, seen) == ([ANN], [["Paid.", "Declined.", "That is all."]])


@pytest.mark.parametrize("mishap", [call("get_approval"), OUTAGE], ids=["pause", "error"])
@pytest.mark.parametrize("is_async", [False, True])
def test_each_function_call_in_a_node_gets_its_own_workers_checkpoint(mishap, is_async):
    bob = [call("get_rate"), pay("bob"), "Paid Bob."]
    first = [bob[0], mishap, *bob[1:]]
    office = Office(
        {ANN: [pay(), "Paid Ann."], BOB: (first, bob) if mishap is OUTAGE else first}, [get_approval]
    )
    work, seen = HandoffGate("work").function(office.task.coroutine if is_async else office.task.func), []

    async def together():
        seen.append(await asyncio.gather(work("clerk", ANN), work("clerk", BOB), return_exceptions=True))
        for error in (each for each in seen[-1] if isinstance(each, Exception)):
            raise error

    app = one_node(together if is_async else lambda: seen.append([work("clerk", ANN), work("clerk", BOB)]))
    run = run_async if is_async else run_sync
    with pytest.raises(ConnectionError) if mishap is OUTAGE else nullcontext():
        run(app)
    run(app, None if mishap is OUTAGE else Command(resume="yes"))
    assert (office.paid, seen[-1]) == (["ann", "bob"], ["Paid Ann.", "Paid Bob."])


@pytest.mark.parametrize("is_async", [False, True])
def test_each_function_call_in_an_entrypoint_gets_its_own_tasks_result(is_async):
    send, gate = as_task(lambda goal: f"Did: {goal}", name="send"), HandoffGate("work")
    work = gate.function(lambda goal: send(goal).result())

    @gate.function
    async def awork(goal):
        return await send(goal)

    async def amain(_):
        return [await awork(ANN), interrupt("Go on?"), await awork(BOB)]

    main = amain if is_async else lambda _: [work(ANN), interrupt("Go on?"), work(BOB)]
    app, run = entrypoint(checkpointer=InMemorySaver())(main), run_async if is_async else run_sync
    run(app)
    assert run(app, Command(resume="yes")) == [f"Did: {ANN}", "yes", f"Did: {BOB}"]


@dataclass
class Receipt:
    number: int


@pytest.mark.parametrize("value", [Receipt(1), {"receipt": Receipt(1)}, AIMessage("Paid."), None, 0])
@pytest.mark.parametrize("has_ledger", [False, True])
def test_a_functions_result_keeps_its_type_after_a_restart(value, has_ledger, tmp_path):
    saver, seen = InMemorySaver(), []
    for given in (ask(id="m1"), Command(resume="yes")):
        gate = HandoffGate("work", ledger=f"sqlite:///{tmp_path}/claims.db" if has_ledger else None)
        work = gate.function(lambda goal: seen.append("ran") or value)
        run_sync(
            one_node(lambda work=work: (seen.append(work(ANN)), interrupt("ok?")), as_after_a_restart(saver)),
            given,
        )
    assert seen == ["ran", value, value]


def test_tasks_that_fan_one_request_out_each_have_a_turn(bank):
    planner = create_agent(each_turn(launch()), [bank.launch], middleware=[HandoffGate("launch")])
    plan = as_task(lambda: planner.invoke(ask()) and None, name="plan")
    # Tasks that wait for a free thread look the same to the gate as these, which start one after the other.
    run_sync(entrypoint(checkpointer=InMemorySaver())(lambda _: [plan().result() for _ in range(3)]))
    assert len(bank.paid) == 3


def test_a_worker_that_asks_a_side_model_the_same_at_each_step_has_not_started_again():
    selector = LLMToolSelectorMiddleware(model=forever(call("ToolSelectionResponse", tools=["pay"])))
    office = Office({"Pay everyone": [pay(name) for name in ("ann", "bob", "cy")]}, middleware=[selector])
    run_sync(agent(says(task("Pay everyone")), [office.task], HandoffGate("task")))
    assert office.paid == ["ann", "bob", "cy"]


def test_a_worker_that_runs_one_agent_on_one_prompt_for_each_item_makes_all_its_writes():
    office = Office({})
    inner = create_agent(says(pay("ann"), "Next.", pay("bob"), "Next."), [office.tool("pay")])
    loop = both_ways(lambda goal: [inner.invoke(ask(goal)) for _ in range(2)] and "Done.", "launch")
    run_sync(agent(says(launch("Pay the next one")), [loop], HandoffGate("launch")))
    assert office.paid == ["ann", "bob"]


@pytest.mark.parametrize(
    ("answer", "orders"),
    [
        (AIMessage(""), 2),
        (AIMessage("Error 500 came from the proxy, and I restarted it."), 2),
        (AIMessage("Try again later.", additional_kwargs={"deerflow_error_fallback": True}), 1),
        (AIMessage("Model call limits exceeded: run limit (2/2)"), 1),
    ],
)
def test_only_an_answer_that_middleware_wrote_hands_a_turn_on(bank, answer, orders):
    app = agent(each_turn(launch()), [bank.launch], HandoffGate("launch"))
    last = run_sync(app)["messages"][-1]
    app.update_state(thread(), {"messages": [answer.model_copy(update={"id": last.id})]})
    run_sync(app)
    assert len(bank.paid) == orders


@pytest.mark.parametrize("options", [{}, {"follow_ups": 0}])
def test_another_request_after_an_error_has_another_idempotency_key(options):
    keys, fail = [], fails_once()
    work = both_ways(lambda goal: keys.append(idempotency_key("ann")) or fail() or "Paid.", "launch")
    app = agent(says(launch(ANN), launch("Pay Ann $500")), [work], HandoffGate("launch", **options))
    with pytest.raises(ConnectionError):
        run_sync(app)
    app.update_state(thread(), {"messages": [answer_to(app)]})
    run_sync(app, "Forget that. Pay her the $500 rent.")
    assert len(set(keys)) == 2


@pytest.mark.parametrize("how", ["a retried node", "job=", "a run around the graph"])
def test_a_function_gets_its_own_approval_however_its_calls_are_known_again(how):
    gate = HandoffGate("work", job=(lambda call: call["args"]["goal"]) if how == "job=" else None)
    paid, fail = [], fails_once()
    work = gate.function(lambda goal, ref: paid.append(goal) if interrupt(goal) == "yes" else "Declined.")

    def body():
        work(ANN, uuid4().hex if how == "job=" else "")
        fail()
        work(BOB, "")

    app = one_node(body, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    given, replies = "Pay them.", {ANN: "yes", BOB: "no"}
    for _ in range(4):  # Older versions of LangGraph ask again after a node's retry.
        with gate.run("request-1") if how == "a run around the graph" else nullcontext():
            questions = run_sync(app, given).get("__interrupt__")
        if not questions:
            break
        given = Command(resume=replies[questions[0].value])
    assert (paid, questions) == ([ANN], None)


@pytest.mark.parametrize("name", [None, "request-1"])
def test_a_run_in_a_node_gives_each_call_the_same_answer_after_a_restart(bank, name):
    saver, seen = InMemorySaver(), []
    for given in ("Look them up.", Command(resume="yes")):
        gate = HandoffGate("work")

        def body(gate=gate):
            with gate.run(name):
                seen.append(list(map(gate.function(bank.work), ["Mars", "Mars", "Venus"])))
            interrupt("Publish?")

        run_sync(one_node(body, as_after_a_restart(saver)), given)
    assert seen == [["receipt 1", "receipt 1", "receipt 2"]] * 2


def test_a_function_whose_paused_worker_was_left_does_not_pay_again():
    office = Office({ANN: [pay(), call("get_approval")]}, [get_approval])
    work = HandoffGate("work").function(office.task.func)
    app = one_node(lambda: work("clerk", ANN))
    run_sync(app)
    run_sync(app, "yes")
    assert (office.paid, len(office.launched)) == (["ann"], 2)


def test_a_function_that_was_running_when_its_process_died_can_be_released():
    saver, copies, seen = InMemorySaver(), [], []
    work = HandoffGate("work").function(
        lambda goal: copies.append(deepcopy(saver.writes)) or "Paid.", on_block=str
    )
    run_sync(one_node(lambda: (work(ANN), interrupt("ok?")), saver))
    saver.writes = copies[0]
    app = one_node(
        lambda: seen.extend([work(ANN), work(ANN, follow_up="It was not sent.")]), as_after_a_restart(saver)
    )
    run_sync(app, None)
    assert "outcome is unknown" in seen[0]
    assert seen[1] == "Paid."


def test_a_result_that_cannot_be_stored_is_kept_in_memory_and_never_replaced_by_its_text():
    saver, receipt, seen = InMemorySaver(), object(), []
    work = HandoffGate("work").function(lambda goal: receipt, on_block=lambda _: "blocked")

    def body():
        seen.append(work(ANN))
        interrupt("ok?")

    run_sync(one_node(body, saver))
    run_sync(one_node(body, saver), None)
    run_sync(one_node(body, as_after_a_restart(saver)), None)
    assert seen == [receipt, receipt, "blocked"]


@pytest.mark.parametrize("place", ["node", "entrypoint", "task"])
def test_a_function_is_not_run_again_at_the_second_continue(bank, place):
    work, turns = HandoffGate("work").function(bank.work, on_block=str), []

    def body(_=None):
        turns.append(len(turns))
        if len(turns) != 2:
            as_task(lambda: work(ANN), name="work")().result() if place == "task" else work(ANN)
        if len(turns) < 3:
            raise OUTAGE

    app = one_node(body) if place == "node" else entrypoint(checkpointer=InMemorySaver())(body)
    for given in ("Pay Ann.", "continue"):
        with pytest.raises(ConnectionError):
            run_sync(app, given)
    run_sync(app, "continue")
    assert bank.paid == [ANN]


def test_a_release_holds_once_although_the_node_is_retried_and_takes_another_way():
    paid, errors, fail = [], ["Error: busy"], fails_once()
    work = HandoffGate("work").function(
        lambda goal: errors.pop() if goal == BOB and errors else paid.append(goal)
    )

    def body():
        work(ANN)
        if work(BOB):
            work(BOB)
        try:
            work(ANN)
        except NotStarted:
            work(ANN, follow_up="A second payment is due.")
        fail()

    run_sync(one_node(body, retry_policy=RetryPolicy(initial_interval=0, jitter=False)))
    assert paid == [ANN, BOB, ANN]


def test_a_node_that_resumes_gets_its_pending_result_again_and_a_poll_is_still_held(run):
    sent, seen = [], []
    refund = HandoffGate("refund").function(lambda goal: sent.append(goal) or {"status": "pending"})

    def body():
        seen.append(refund(ANN))
        interrupt("Send the receipt?")
        with pytest.raises(NotStarted):
            refund(ANN)

    app = one_node(body)
    run(app)
    run(app, Command(resume="yes"))
    assert (sent, seen) == ([ANN], [{"status": "pending"}] * 2)


@pytest.mark.parametrize("checkpointer", [None, False], ids=["the graph's checkpointer", "none"])
def test_an_agent_that_only_reads_can_poll_with_a_pause_between_polls(run, checkpointer):
    statuses = ['{"status": "running"}'] * 2 + ["The export is finished."]
    polls, seen = iter(statuses), []
    office = Office({})

    def script(messages):
        return next(polls) if messages[-1].type == "tool" else call("get_status", id=1)

    worker = create_agent(Model(script=script), [office.tool("get_status")], checkpointer=checkpointer)
    check = HandoffGate("check").function(lambda goal: worker.invoke(ask(goal))["messages"][-1].text)

    def body():
        while "running" in (status := check("Check the export")):
            interrupt("Look again?")
        seen.append(status)

    app = one_node(body)
    result = run(app)
    for _ in statuses:
        if "__interrupt__" in result:
            result = run(app, Command(resume="yes"))
    assert (seen, len(office.made)) == (statuses[-1:], 3)


def test_a_function_that_first_read_and_then_acted_unseen_is_not_taken_for_a_reader(run):
    office, sent = Office({}), []

    def script(messages):
        return '{"status": "running"}' if messages[-1].type == "tool" else call("get_status", id=1)

    reader = create_agent(Model(script=script), [office.tool("get_status")], checkpointer=False)

    @HandoffGate("export").function
    def export(goal):
        if not office.made:
            return reader.invoke(ask(goal))["messages"][-1].text
        sent.append(goal)
        return '{"status": "running", "sent": 1}'

    def body():
        export("Send the export")
        export("Send the export")
        with pytest.raises(NotStarted):
            export("Send the export")

    run(one_node(body))
    assert sent == ["Send the export"]
