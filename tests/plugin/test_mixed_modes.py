"""Sync code inside an async run, and the reverse."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Event, current_thread

import pytest
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from handoff_gate import GateError, HandoffGate
from tests.plugin.kit import (
    Office,
    agent,
    as_after_a_restart,
    ask,
    one_node,
    pay,
    run_async,
    run_sync,
    says,
    task,
    thread,
)

ANN = "Pay Ann $20"


def test_a_worker_on_a_loop_of_its_own_while_the_planners_loop_waits_for_it(monkeypatch):
    monkeypatch.setattr("handoff_gate._claims.journal._LONGEST_WAIT", 0.01)
    office = Office({ANN: [pay()]}, checkpointer=False)

    async def spawn(subagent_type: str, goal: str):
        with ContextThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, office.task.coroutine(subagent_type, goal)).result()

    tool = StructuredTool.from_function(coroutine=spawn, name="task", description="Launches a worker.")
    run_async(agent(says(task(ANN), task(ANN, "other")), [tool], HandoffGate("task")))
    assert (office.paid, len(office.launched)) == (["ann"], 2)


async def test_a_sync_function_on_an_async_checkpointer_is_refused_unless_its_run_is_marked(bank, caplog):
    gate = HandoffGate("work")
    work = gate.function(bank.work)

    async def body():
        with pytest.raises(GateError, match="Gate an `async def` in an async graph"):
            work(ANN)
        with gate.run():
            assert [work(ANN), work(ANN)] == ["receipt 1"] * 2

    async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
        await one_node(body, saver).ainvoke(ask(), thread())
    assert "did not keep the gate's journal" in caplog.text


@pytest.fixture
def awork(bank):
    async def work(goal):
        return bank.work(goal)

    return HandoffGate("work").function(work)


def test_a_coroutine_on_a_sync_checkpointer_is_refused_before_it_runs(awork, bank):
    with (
        SqliteSaver.from_conn_string(":memory:") as saver,
        pytest.raises(GateError, match="cannot be reached"),
    ):
        run_sync(one_node(lambda: asyncio.run(awork(ANN)), saver))
    assert bank.paid == []


def test_a_coroutine_is_saved_from_each_of_its_loops(awork, bank):
    saver = InMemorySaver()

    def body():
        asyncio.run(awork(ANN))
        asyncio.run(awork("Pay Bob $30"))
        interrupt("ok?")

    run_sync(one_node(body, saver))
    run_sync(one_node(body, as_after_a_restart(saver)), Command(resume="yes"))
    assert bank.paid == [ANN, "Pay Bob $30"]


class YieldingSaver(InMemorySaver):
    async def aget_tuple(self, config):
        await asyncio.sleep(0)
        return self.get_tuple(config)


@pytest.mark.timeout(10)
@pytest.mark.parametrize("saver", [InMemorySaver, YieldingSaver])
def test_a_plain_function_that_would_block_the_coroutine_it_waits_for_says_so(saver):
    gate, paid, outcomes = HandoffGate("work"), [], []

    @gate.function
    async def awork(goal):
        await asyncio.sleep(0.01)
        paid.append(goal)
        return "Paid."

    work = gate.function(lambda goal: paid.append(goal) or "Paid.")

    async def blocking():
        return work(ANN)

    async def body():
        gathered = awork(ANN), blocking(), asyncio.to_thread(work, ANN)
        outcomes.extend(await asyncio.gather(*gathered, return_exceptions=True))

    run_async(one_node(body, saver()))
    first, error, in_thread = outcomes
    assert (first, in_thread, paid) == ("Paid.", "Paid.", [ANN])
    assert isinstance(error, GateError)
    assert "to_thread" in str(error)


def test_an_async_function_after_a_sync_one_does_not_block_an_async_checkpointer(bank):
    gate, threads = HandoffGate("look", "work"), []

    class Saver(InMemorySaver):
        """A real one's sync methods wait for its event loop, and so hang if they are called on it."""

        def put_writes(self, config, *writes):
            threads.append(current_thread())
            super().put_writes(config, *writes)

        async def aput_writes(self, config, *writes):
            super().put_writes(config, *writes)

    async def work(goal):
        return bank.work(goal)

    async def paying(_):
        await gate.function(work, name="work")(ANN)

    look = gate.function(lambda goal: "100", name="look")
    steps = [("looking", lambda _: look("Fetch balance 7") and None), paying]
    run_async(StateGraph(MessagesState).add_sequence(steps).add_edge(START, "looking").compile(Saver()))
    assert (bank.paid, bool(threads), current_thread() in threads) == ([ANN], True, False)
    for each in threads:
        each.join(30)
        assert not each.is_alive()


def test_nor_does_it_need_one_of_the_loops_threads(bank):
    gate, has_paid, waits = HandoffGate("look", "work"), Event(), []

    async def work(goal):
        has_paid.set()
        return bank.work(goal)

    async def paying(_):
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        waiting = loop.run_in_executor(None, has_paid.wait, 30)
        await gate.function(work, name="work")(ANN)
        waits.append(await waiting)

    look = gate.function(lambda goal: "100", name="look")
    steps = [("looking", lambda _: look("Fetch balance 7") and None), paying]
    builder = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "looking")
    run_async(builder.compile(InMemorySaver()))
    assert (bank.paid, waits) == ([ANN], [True])
