"""Random turns, many at once on one gate, checked against a plain model of the rule.

Each job is to pay one person. A person is paid once, and once more for each stopped write that the planner
releases. No call has its job done twice, however often it is tried.
A call that starts no worker is told so, and a planner that answers gets everyone paid.
The exception is a worker that was cancelled before its first model call, which the user must check on.
"""

import asyncio
import json
import random
from collections import Counter
from typing import Annotated
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model, wrap_tool_call
from langchain_core.messages import RemoveMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.types import Command, interrupt

from handoff_gate import HandoffGate
from handoff_gate._turns.invocation import _open_logs
from tests.plugin import kit

PEOPLE = ["Ann", "Bob", "Cy"]
WORDINGS = [
    "Pay {} $20",
    "pay {} $20.",
    "Send {} her $20",
    "Make sure that {} is not out of pocket any longer",
]
CONDUCTS = ["pay"] * 4 + ["fail", "pay, fail", "pay, raise", "pay, pause", "pause, pay", "pay, hang"]


class Crash(Exception):
    pass


class Run:
    """One user's turn: its planner, and what really happened."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.trims, self.restarts = self.random.random() < 0.5, self.random.random() < 0.5
        self.paid, self.released, self.asked = Counter(), Counter(), set()
        self.jobs, self.started, self.open_stops = {}, set(), Counter()
        self.left_to_the_user, self.crashes, self.tried_again = set(), 0, set()
        self.successes = Counter()
        self.planner, self.task, self.cancellations = self._plan(), None, 0

    def _call(self, person, conduct, like=None, **more):
        goal, who = self.random.choice(WORDINGS).format(person), self.random.choice(["clerk", "general"])
        call = {**kit.task(goal, who), "id": uuid4().hex}
        call["args"] |= {**(like["args"] if like else {}), **more}
        mishap = self.random.choice([None] * 6 + ["retry", "crash"])
        self.jobs[call["id"]] = {"person": person, "conduct": conduct, "mishap": mishap}
        self.asked.add(person)
        return call

    def _send(self, calls):
        answers = yield calls
        for call in calls:
            is_told = answers[call["id"]].startswith("Not started")
            has_stop = "were not sent" in answers[call["id"]] and not is_told
            self.open_stops[self.jobs[call["id"]]["person"]] += has_stop
            if (self.cancellations or self.crashes) and "Tell the user, who should check" in answers[
                call["id"]
            ]:
                self.left_to_the_user.add(self.jobs[call["id"]]["person"])
            assert is_told or call["id"] in self.started, self.seed
            # After a cancellation, a call that had started may be answered by the gate on its second try.
            is_second_try = self.cancellations or self.crashes or call["id"] in self.tried_again
            assert is_second_try or not (is_told and call["id"] in self.started), self.seed
        return answers

    def _plan(self):
        for _ in range(self.random.randint(1, 4)):
            people = self.random.choices(PEOPLE, k=self.random.randint(1, 3))
            calls = [self._call(person, self.random.choice(CONDUCTS)) for person in people]
            answers = yield from self._send(calls)
            for person, call in zip(people, calls, strict=True):
                if self.random.random() < 0.3:  # The planner wants it again, whatever it was told.
                    yield from self._answer(person, call, answers[call["id"]])
        for person in sorted(self.asked):
            call, answer = None, ""
            for _ in range(4):
                if not self.paid[person]:
                    call, answer = yield from self._answer(person, call, answer)
        yield "Done."

    def _answer(self, person, blocked, answer):
        reason = {"follow_up": uuid4().hex} if "`follow_up`" in answer else {}
        if reason and self.open_stops[person]:
            self.open_stops[person] -= 1
            self.released[person] += 1
        call = self._call(person, "pay", like=blocked, **reason)
        return call, (yield from self._send([call]))[call["id"]]


def app_for(runs, saver):
    def run():
        return runs[int(get_config()["configurable"]["thread_id"])]

    @tool
    async def pay(to: str, memo: str):
        """Pays."""
        run().paid[to] += 1
        await asyncio.sleep(0)
        return "Sent."

    @tool
    async def get_approval(hangs: bool):
        """Pauses, or cancels the run as a time-out would."""
        if hangs and run().cancellations == 2:  # A worker that resumes makes the same call again.
            return "Approved."
        if hangs:
            if not run().task.cancelling():  # A second cancellation would cut LangGraph's clean-up short.
                run().task.cancel()
            await asyncio.Event().wait()
        return interrupt("ok?")

    def work(messages):
        job = json.loads(messages[0].text)
        step = [*job["conduct"].split(", "), "report"][len(messages) // 2]
        if step == "raise":
            raise ConnectionError
        return {
            "pay": kit.call("pay", to=job["person"], memo=uuid4().hex),
            "pause": kit.call("get_approval", hangs=False),
            "hang": kit.call("get_approval", hangs=True),
            "fail": '{"status": "failed"}',
        }.get(step, "Paid.")

    worker = create_agent(kit.Model(script=work), [pay, get_approval])

    @tool
    async def task(subagent_type: str, goal: str, call_id: Annotated[str, InjectedToolCallId]):
        """Launches a worker."""
        run().started.add(call_id)
        return (await worker.ainvoke(kit.ask(json.dumps(run().jobs[call_id]))))["messages"][-1].text

    @before_model
    def trim(state, _):
        last = max((n for n, message in enumerate(state["messages"]) if message.type == "ai"), default=0)
        return {
            "messages": [RemoveMessage(message.id) for message in state["messages"][: last * run().trims]]
        }

    @wrap_tool_call
    async def lose_answers(request, handler):
        """The gate has answered, and the call is tried again or the run dies before the answer is saved."""
        answer = await handler(request)
        mishap = run().jobs[request.tool_call["id"]].pop("mishap", None)
        if mishap == "crash":
            raise Crash
        if mishap == "retry":
            run().tried_again.add(request.tool_call["id"])
            return await handler(request)
        return answer

    def plan(messages):
        return run().planner.send({m.tool_call_id: m.text for m in messages if m.type == "tool"} or None)

    def count(event):
        run().successes[event.tool_call_id] += event.reason == "succeeded"

    gate = HandoffGate("task", max_failures=99, max_replays=None, on_event=count)
    guards = [lose_answers, gate, kit.errors_as_messages(), trim]
    return create_agent(kit.Model(script=plan), [task], middleware=guards, checkpointer=saver)


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 220), marks=pytest.mark.full)], ids=str)
async def test_nobody_is_paid_twice_unasked_and_nobody_is_left_out(seeds):
    runs, saver = {seed: Run(seed) for seed in seeds}, InMemorySaver()
    shared, other_process = app_for(runs, saver), app_for(runs, saver)

    async def play(run):
        app, given = shared, kit.ask("Pay Ann, Bob and Cy.")
        while True:
            config = kit.thread(str(run.seed), recursion_limit=200)
            run.task = asyncio.create_task(app.ainvoke(given, config, durability="sync"))
            await asyncio.wait([run.task])
            if run.task.cancelled():
                given, run.cancellations = None, run.cancellations + 1
                for job in run.jobs.values():
                    job["conduct"] = job["conduct"].replace("hang", "report")
            elif isinstance(run.task.exception(), Crash):
                given, run.crashes = None, run.crashes + 1
            elif pauses := run.task.result().get("__interrupt__"):
                given = Command(resume={pause.id: "yes" for pause in pauses})
            else:
                return
            if run.restarts:
                app = other_process
                for key in [key for key in _open_logs if key[:2] == (id(saver), str(run.seed))]:
                    _open_logs.pop(key, None)

    await asyncio.gather(*map(play, runs.values()))
    for run in runs.values():
        overpaid = [each for each in run.asked if run.paid[each] > 1 + run.released[each]]
        unpaid = [each for each in run.asked - run.left_to_the_user if not run.paid[each]]
        assert (overpaid, unpaid) == ([], []), (run.seed, run.paid, run.released)
        assert max(run.successes.values(), default=0) <= 1, run.seed
    assert any(run.paid[each] > 1 for run in runs.values() for each in run.asked)
