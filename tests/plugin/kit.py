"""A strict scripted model, a bank that counts real payments, and one way to run sync and async."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import iscoroutinefunction
from typing import Any
from uuid import uuid4

from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import tools_condition
from pydantic import Field

from handoff_gate import GateState, HandoffGate
from handoff_gate._base.compat import CALLERS_TASK
from handoff_gate._turns.invocation import _open_logs


def call(name, /, **args):
    return {"name": name, "args": args}


def launch(goal="pay Alice", **args):
    return call("launch", goal=goal, **args)


def check_history(messages):
    """Raises as a hosted provider does: each call is answered once, right after its message."""
    waiting = set()
    for message in messages:
        if isinstance(message, ToolMessage):
            assert message.tool_call_id in waiting, (
                f"{message.tool_call_id} is answered twice, or was not asked"
            )
            waiting.remove(message.tool_call_id)
        else:
            assert not waiting, f"unanswered calls: {waiting}"
            waiting = {each["id"] for each in getattr(message, "tool_calls", ())}
    assert not waiting, f"unanswered calls: {waiting}"


class Model(BaseChatModel):
    """`script` maps the prompt to the next step: text, a call, or a list of calls."""

    script: Callable
    prompts: Any = Field(default_factory=list)
    offered: Any = Field(default_factory=list)

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self.bind(tools=[convert_to_openai_function(tool) for tool in tools])

    def _generate(self, messages, stop=None, run_manager=None, tools=(), **_):
        check_history(messages)
        self.prompts.append(messages)
        self.offered.append({tool["name"]: tool for tool in tools})
        step = self.script(messages)
        if isinstance(step, str):
            message = AIMessage(step)
        else:
            calls = step if isinstance(step, list) else [step]
            message = AIMessage("", tool_calls=[{"id": f"call_{uuid4().hex}", **each} for each in calls])
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        return self._generate(messages, **options)


def says(*steps):
    """A model that takes these steps, whatever its prompt, and then says "done"."""
    remaining = itertools.chain(steps, itertools.repeat("done"))
    return Model(script=lambda _: next(remaining))


def playing(*steps):
    """A model that takes these steps, and raises those that are errors."""
    remaining = iter(steps)

    def script(_):
        if isinstance(step := next(remaining), Exception):
            raise step
        return step

    return Model(script=script)


def each_turn(*steps):
    """A model with no memory: it finds its place by counting its messages since the user's last."""

    def script(messages):
        turn = itertools.takewhile(lambda message: not isinstance(message, HumanMessage), reversed(messages))
        place = sum(isinstance(message, AIMessage) for message in turn)
        return steps[place] if place < len(steps) else "done"

    return Model(script=script)


def forever(step):
    return Model(script=lambda _: step)


def both_ways(function, name=None):
    """A tool with a coroutine of its own, so that an async run does not use a thread."""

    async def coroutine(**args):
        return function(**args)

    tool = StructuredTool.from_function(function, name=name, description="A tool.")
    tool.coroutine = coroutine
    return tool


@dataclass
class Bank:
    """`launch` is the worker. It first plays out `outcomes` (a result, an error or a function), then pays."""

    outcomes: list = field(default_factory=list)
    paid: list = field(default_factory=list)
    started: int = 0

    def work(self, goal: str):
        self.started += 1
        if self.outcomes:
            outcome = self.outcomes.pop(0)
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome() if callable(outcome) else outcome
        self.paid.append(goal)
        return f"receipt {len(self.paid)}"

    @property
    def launch(self):
        return both_ways(self.work, "launch")


class Events(list):
    def __call__(self, event):
        self.append(event)

    @property
    def reasons(self):
        return [event.reason for event in self]

    @property
    def kinds(self):
        return Counter(event.kind for event in self)


class SlowSaver(InMemorySaver):
    """LangGraph saves in the background, and on a busy database a step's writes land after the next step.

    Those of the caller's `Command` are sent first, and here they land last.
    """

    def put_writes(self, config, writes, task_id, task_path=""):
        time.sleep(self._delay(config, task_id))
        super().put_writes(config, writes, task_id, task_path)

    async def aput_writes(self, config, writes, task_id, task_path=""):
        await asyncio.sleep(self._delay(config, task_id))
        super().put_writes(config, writes, task_id, task_path)

    def _delay(self, config, task_id):
        if config["configurable"]["checkpoint_ns"]:
            return 0
        return 0.1 if task_id == CALLERS_TASK else 0.02


def as_after_a_restart(saver):
    """An app on an earlier app's checkpointer stands for a new process, and shares no memory."""
    for key in [key for key in _open_logs if key[0] == id(saver)]:
        _open_logs.pop(key, None)
    return InMemorySaver() if saver is None else saver


def agent(model, tools, *guards, checkpointer=None, **options):
    saver = as_after_a_restart(checkpointer)
    return create_agent(model, tools, middleware=guards, checkpointer=saver, **options)


def graph(model, tools, *guards, checkpointer=None, state_schema=GateState, before=None, **options):
    """The same agent, built by hand around a ToolNode."""
    is_gate = isinstance(guards[0], HandoffGate)
    bound = model.bind_tools(guards[0].tools_to_bind(tools) if is_gate else tools)
    builder = StateGraph(state_schema)
    builder.add_node("before", before or (lambda _: None))
    builder.add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]})
    builder.add_node("tools", guards[0].tool_node(tools, middleware=guards[1:], **options))
    builder.add_edge(START, "before").add_edge("before", "model").add_edge("tools", "before")
    builder.add_conditional_edges("model", tools_condition)
    return builder.compile(checkpointer=as_after_a_restart(checkpointer))


def one_node(body, checkpointer=None, **options):
    """A graph that only calls `body`, a function or a coroutine with no arguments."""

    async def anode(_):
        await body()

    def node(_):
        body()

    builder = StateGraph(GateState).add_node("node", anode if iscoroutinefunction(body) else node, **options)
    builder.add_edge(START, "node")
    return builder.compile(checkpointer or InMemorySaver())


def thread(name="t", **more):
    return {"configurable": {"thread_id": name}, **more}


def ask(text="Pay Alice.", **fields):
    return {"messages": [HumanMessage(text, **fields)]}


def run_sync(app, given="Pay Alice.", config=None, **options):
    return app.invoke(ask(given) if isinstance(given, str) else given, config or thread(), **options)


def run_async(app, given="Pay Alice.", config=None, **options):
    given = ask(given) if isinstance(given, str) else given
    return asyncio.run(app.ainvoke(given, config or thread(), **options))


def answers(result):
    return [message for message in result["messages"] if isinstance(message, ToolMessage)]


def delegating_to(worker):
    def work(goal: str):
        return worker.invoke(ask(goal))["messages"][-1].text

    async def awork(goal: str):
        return (await worker.ainvoke(ask(goal)))["messages"][-1].text

    spawn = both_ways(work, "launch")
    spawn.coroutine = awork
    return spawn


def errors_as_messages():
    return ToolRetryMiddleware(max_retries=0, on_failure="continue")


def stored_by_the_gate(saver):
    """The bytes of an `InMemorySaver` that the gate has written, in its journal or to the state."""
    writes = [write for each in saver.writes.values() for write in each.values()]
    return b"".join(data for _, channel, (_, data), _ in writes if channel == "handoff_gate")


def task(goal, who="clerk", **more):
    return call("task", subagent_type=who, goal=goal, **more)


def pay(to="ann", amount=20, **more):
    return call("pay", to=to, amount=amount, **more)


class Office:
    """Workers that are real agents. `scripts` gives each goal's steps, or a list of them for each launch.

    A step is a call, a list of calls, a last answer, or an exception for the worker's model to raise. Any
    tool may be called. `made` has the calls that ran, and `told` what each worker's model last read.
    """

    def __init__(self, scripts, tools=(), **options):
        self.made, self.launched, self.told = [], [], []
        self._scripts, self._tools, self._options = scripts, list(tools), options

    @property
    def paid(self):
        return [args["to"] for name, args in self.made if name == "pay"]

    def tool(self, name):
        def act(**args):
            self.made.append((name, args))
            return "ok"

        async def aact(**args):
            return act(**args)

        schema = {"type": "object", "properties": {}}
        return StructuredTool(name=name, description="A tool.", args_schema=schema, func=act, coroutine=aact)

    def _worker(self, goal):
        steps = self._scripts[goal]
        if isinstance(steps, tuple):
            steps = steps[min(self.launched.count(goal), len(steps) - 1)]
        self.launched.append(goal)

        def script(messages):
            self.told = [message.text for message in messages if message.type == "tool"]
            place = sum(message.type == "ai" for message in messages)
            if isinstance(step := steps[place] if place < len(steps) else "Done.", Exception):
                raise step
            return step

        calls = [c for step in steps for c in (step if isinstance(step, list) else [step])]
        names = {each["name"] for each in calls if isinstance(each, dict)} - {t.name for t in self._tools}
        return create_agent(Model(script=script), [*map(self.tool, names), *self._tools], **self._options)

    @property
    def task(self):
        def work(subagent_type: str, goal: str):
            return self._worker(goal).invoke(ask(goal))["messages"][-1].text

        async def awork(subagent_type: str, goal: str):
            return (await self._worker(goal).ainvoke(ask(goal)))["messages"][-1].text

        return StructuredTool.from_function(work, awork, name="task", description="Launches a worker.")
