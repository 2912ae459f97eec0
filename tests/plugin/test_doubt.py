"""A worker that may have acted is not simply run again, and one that has not acted is."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from handoff_gate import GateError, HandoffGate, idempotency_key
from tests.plugin.kit import (
    Model,
    Office,
    agent,
    answers,
    ask,
    both_ways,
    call,
    delegating_to,
    errors_as_messages,
    launch,
    playing,
    run_sync,
    says,
    task,
    thread,
)

FAILED = '{"status": "failed"}'
PAY = call("shell", goal="Alice")
"""The gate cannot tell what a shell does, so it could not stop this payment a second time."""


def worker(bank, *steps, **options):
    """An agent that takes these steps. An exception among them is raised by its model."""
    look = both_ways(lambda: "seen", "look")
    look.metadata = {"readOnlyHint": True}
    shell = both_ways(bank.work, "shell")
    login = both_ways(lambda password: "ok", "login")
    return delegating_to(create_agent(playing(*steps), [shell, look, login], **options))


@pytest.mark.parametrize("retry", ["pay Alice", "send Alice $20"])
@pytest.mark.parametrize("options", [{}, {"follow_ups": 0}], ids=str)
def test_a_worker_that_paid_and_failed_is_held_until_the_planner_follows_up(
    run, build, bank, events, retry, options
):
    tools = [worker(bank, call("login", password="hunter2"), PAY, FAILED, "Mailed the receipt.")]
    steps = launch(), launch(retry, follow_up="early"), launch(retry), launch(retry, follow_up="only mail")
    result = run(build(says(*steps), tools, HandoffGate("launch", on_event=events, **options)))
    assert events.reasons == ["failed", "may_have_acted", "may_have_acted", "succeeded"]
    assert "shell completed" in answers(result)[1].text
    assert "hunter2" not in str(result)
    assert bank.paid == ["Alice"]


@pytest.mark.parametrize("order", [1, -1], ids=["gate outside", "gate inside"])
@pytest.mark.parametrize("retry", ["pay Alice", "send Alice $20"])
def test_so_is_one_that_paid_and_raised(run, bank, events, order, retry):
    guards = [HandoffGate("launch", on_event=events), errors_as_messages()][::order]
    steps = launch(), launch(retry), launch(retry, follow_up="only mail"), launch("pay Bob")
    run(agent(says(*steps), [worker(bank, PAY, TimeoutError(), "Mailed.", "Paid Bob.")], *guards))
    assert events.reasons[1:] == ["may_have_acted", "succeeded", "succeeded"]
    assert bank.paid == ["Alice"]


def test_that_outlives_a_restart_when_middleware_around_the_gate_answered_the_error(run, bank, events):
    tools = [worker(bank, PAY, TimeoutError(), PAY, "Paid."), both_ways(lambda: interrupt("ok?"), "wait")]
    model, saver = says(launch(), call("wait"), launch()), None
    for given in (ask(), Command(resume="yes")):
        gate = HandoffGate("launch", on_event=events)
        run(app := agent(model, tools, errors_as_messages(), gate, checkpointer=saver), given)
        saver = app.checkpointer
    assert (bank.paid, events.reasons) == (["Alice"], ["raised", "may_have_acted"])


def test_retry_middleware_around_the_gate_does_not_pay_again(run, bank):
    retry = ToolRetryMiddleware(max_retries=2, initial_delay=0)
    result = run(
        agent(says(launch()), [worker(bank, PAY, TimeoutError(), PAY, "Paid.")], retry, HandoffGate("launch"))
    )
    assert "may have acted" in answers(result)[0].text
    assert bank.paid == ["Alice"]


def test_with_a_ledger_that_holds_in_another_process(run, bank, url):
    tools = [worker(bank, PAY, TimeoutError(), PAY, "Paid.")]
    with pytest.raises(TimeoutError):
        run(agent(says(launch()), tools, HandoffGate("launch", ledger=url)), ask(id="m1"))
    result = run(agent(says(launch()), tools, HandoffGate("launch", ledger=url)), ask(id="m1"))
    assert "shell completed" in answers(result)[0].text
    assert bank.paid == ["Alice"]


@pytest.mark.parametrize("before", [[], [call("look")]], ids=["no call", "a read-only call"])
def test_a_worker_that_has_not_acted_is_retried_at_once(run, build, bank, before):
    run(build(says(launch(), launch()), [worker(bank, *before, FAILED, PAY, "Paid.")], HandoffGate("launch")))
    assert bank.paid == ["Alice"]


def test_relaunch_opts_out(run, bank):
    gate = HandoffGate("launch", on_unknown="relaunch")
    run(agent(says(launch(), launch()), [worker(bank, PAY, FAILED, PAY, "Paid.")], gate))
    assert bank.paid == ["Alice", "Alice"]


def test_a_worker_whose_only_call_a_person_rejected_has_not_acted(run, bank, events):
    approval = HumanInTheLoopMiddleware({"shell": True})
    tools = [worker(bank, call("shell", goal="Alex"), "I did not pay.", PAY, "Paid.", middleware=[approval])]
    app = agent(says(launch(), launch()), tools, HandoffGate("launch", on_event=events))
    run(app)
    run(app, Command(resume={"decisions": [{"type": "reject", "message": "It is Alice."}]}))
    run(app, Command(resume={"decisions": [{"type": "approve"}]}))
    assert (bank.paid, events.reasons) == (["Alice"], ["failed", "succeeded"])


@pytest.mark.parametrize(("before", "reason"), [([], "succeeded"), ([PAY], "outcome_unknown")])
async def test_a_cancelled_agent_is_run_again_only_if_it_had_begun_no_tool_call(bank, events, before, reason):
    is_waiting = asyncio.Event()

    class Hanging(Model):
        async def _agenerate(self, messages, **options):
            if len(self.prompts) == len(before) and not is_waiting.is_set():
                is_waiting.set()
                await asyncio.Event().wait()
            return self._generate(messages, **options)

    inner = create_agent(Hanging(script=says(PAY, "Paid.").script), [both_ways(bank.work, "shell")])
    steps = says(launch(), launch("send Alice $20"))
    app = agent(steps, [delegating_to(inner)], HandoffGate("launch", on_event=events))
    first = asyncio.create_task(app.ainvoke(ask(), thread()))
    await is_waiting.wait()
    first.cancel()
    await asyncio.wait([first])
    await app.ainvoke(None, thread())
    assert events.reasons[:2] == ["cancelled", reason]
    assert events.kinds["refusal"] == 1 + bool(before)
    assert bank.paid == ["Alice"]


def test_the_idempotency_key_is_stable_for_a_job_and_differs_between_jobs(build):
    keys, outcomes = [], [FAILED, FAILED, "Paid.", "Paid."]

    @tool("launch")
    def pay(goal: str):
        """Pays."""
        keys.append(idempotency_key())
        assert len({keys[-1], idempotency_key("Ann"), idempotency_key("Bob")}) == 3
        return outcomes.pop(0) if outcomes else "Paid."

    def send(*steps, message_id="m1"):
        run_sync(build(says(*steps), [pay], HandoffGate("launch")), ask(id=message_id))

    send(launch(), launch(), launch("send Alice $20"), launch("pay Bob"))
    send(launch())
    send(launch(), message_id="m2")
    assert [key == keys[0] for key in keys] == [True, True, True, False, True, False]
    with pytest.raises(GateError, match="only inside a worker"):
        idempotency_key()


@pytest.mark.parametrize("order", [1, -1], ids=["failure first", "success first"])
@pytest.mark.parametrize("retry", ["settle the rent", "see that the rent is settled"])
def test_another_jobs_success_does_not_clear_a_worker_that_paid_and_failed(
    run, build, bank, events, order, retry
):
    pay = both_ways(bank.work, "pay")

    def work(goal: str):
        return pay.invoke({"goal": "rent"}) and FAILED if "rent" in goal else "Done."

    model = says([launch("settle the rent"), launch("read the news")][::order], launch(retry))
    run(build(model, [both_ways(work, "launch")], HandoffGate("launch", on_event=events)))
    assert (bank.paid, events.reasons[-1]) == (["rent"], "may_have_acted")


RENT, NEWS = launch("settle the rent"), launch("read the news")


@pytest.mark.parametrize(
    "steps",
    [
        ([RENT, NEWS], NEWS, RENT),
        ([RENT, NEWS], [NEWS, RENT]),
        ([RENT, NEWS], launch("go through the news"), launch("get the rent settled")),
        (RENT, [NEWS, RENT]),
        (RENT, [launch("get the rent settled"), NEWS]),
    ],
)
def test_jobs_that_run_side_by_side_each_keep_their_own_idempotency_key(build, steps):
    keys = {"rent": set(), "news": set()}

    def work(goal: str):
        keys["rent" if "rent" in goal else "news"].add(idempotency_key())
        return FAILED

    run_sync(build(says(*steps), [both_ways(work, "launch")], HandoffGate("launch")))
    assert (len(keys["rent"]), len(keys["news"]), len(keys["rent"] | keys["news"])) == (1, 1, 2)


def paying_with_a_bare_key(payees, replies=(), **options):
    """An app whose one worker pays each of the payees, and the keys that it has sent."""
    keys, replies = [], iter(replies)

    def send(to: str, ref: int):
        keys.append(idempotency_key())
        return next(replies, "Sent.")

    steps = [call("pay", to=to, ref=ref) for to, ref in payees]
    office = Office({"Pay the team": steps}, tools=[both_ways(send, "pay")])
    return agent(says(task("Pay the team")), [office.task], HandoffGate("task", **options)), keys


def test_a_second_write_is_not_sent_under_the_key_of_the_first(run):
    app, keys = paying_with_a_bare_key([("ann", 1), ("bob", 1)])
    with pytest.raises(GateError, match=r"idempotency_key\(payee\)"):
        run(app)
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("payees", "replies", "options"),
    [
        ([("ann", 1), ("ann", 1)], [], {}),
        ([("ann", 1), ("account 17", 2)], ["Error: connection reset"], {}),
        ([("ann", 1), ("ann", 2)], [], {"writes": {"pay": ["to"]}}),
    ],
    ids=["the same call", "spelt anew after an error", "the same by the arguments that decide"],
)
def test_what_may_be_the_same_write_keeps_its_key(run, payees, replies, options):
    app, keys = paying_with_a_bare_key(payees, replies, **options)
    run(app)
    assert keys == [keys[0]] * 2
