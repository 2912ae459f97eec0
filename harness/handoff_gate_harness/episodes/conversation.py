"""The turns between an environment's user and an agent."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langgraph.channels import LastValue
from langgraph.types import Interrupt

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.traces.json_text import encodable
from handoff_gate_graphs.single import Graph
from handoff_gate_harness.clock import TimeIsUp
from handoff_gate_harness.episodes.agents import Agent, DoNothing, Kit
from handoff_gate_harness.episodes.apps import Ports, compiled
from handoff_gate_harness.episodes.fixed_tools import FixedTools
from handoff_gate_harness.episodes.hooks import Hooks
from handoff_gate_harness.episodes.memory import Memory
from handoff_gate_harness.episodes.pauses import TURN_IS_OVER, input_to_go_on, rejected_in
from handoff_gate_harness.episodes.served import ServedGraph, server_fault
from handoff_gate_harness.episodes.sync_apps import invoke_in_thread, is_sync_only
from handoff_gate_harness.errors import EpisodeStopped, InfrastructureError
from handoff_gate_harness.models.blame import crash
from handoff_gate_harness.models.meter import budget_spent
from handoff_gate_harness.recording.recording import Recorder
from handoff_gate_harness.secrets import Secrets

STEPS_PER_MODEL_CALL = 20
"""Far above what any stack of middleware takes, so that the budget stops a graph before LangGraph does."""
FLOOR_TURNS = 12
"""A user who asks until it is helped would talk to `do_nothing` for ever. No built-in task has more turns."""
FEWEST_RUNS_ALLOWED = 200
"""Turns and resumes are limited to this or to twice the model calls, since they need not call a model."""


class Conversation:
    def __init__(
        self,
        agent: Agent,
        kit: Kit,
        recorder: Recorder,
        secrets: Secrets,
        handlers: Sequence[object],
        hooks: Hooks,
    ) -> None:
        """`handlers` are further callbacks for the graph."""
        self.answer: str | None = None
        """The agent's last reply."""
        self.state: Any = {}
        """What the graph returned from its last whole turn."""
        self._note_resume = recorder.note_resume
        self._agent, self._kit, self._root, self._secrets = agent, kit, recorder.root, secrets
        self._handlers, self._hooks = [recorder.handler, *handlers], hooks
        self._case = kit.suite.case_of(kit.task)
        self._thread_id = str(UUID(recorder.trace.id))
        self._memory = Memory()
        self._turns = self._runs = 0

    async def hold(self) -> None:
        """Raises `EpisodeStopped` when the agent did not finish. Any other error is not the agent's."""
        environment, clock = self._kit.environment, self._kit.meter.clock
        history = convert_to_messages(environment.graph_input.get("messages", ()))
        built_with, fixed = None, None
        with clock.paused():
            message: str | None = await environment.begin()
        self._root.input = encodable(message or "")
        while message is not None:
            if built_with != (tools := list(map(id, environment.tools))):
                _check_tools(environment.tools)
                if environment.tools_may_change:
                    fixed = fixed or FixedTools(environment.tools)
                    message = fixed.with_news(message, environment.tools)
                with clock.paused():
                    graph, built_with = await self._agent.open(replace(self._kit, fixed_tools=fixed)), tools
                if self._agent.is_users_code or self._hooks.answers_pauses:
                    graph = self._memory.fit(graph)
            history = await self._turn(graph, [*history, HumanMessage(message)])
            self._turns += 1
            if isinstance(self._agent, DoNothing) and self._turns >= FLOOR_TURNS:
                return
            with clock.paused():
                message = await environment.reply(self.answer or "")

    async def _turn(self, graph: Graph, messages: list[BaseMessage]) -> list[BaseMessage]:
        """Lets the agent answer, and returns the history for its next turn."""
        meter, environment = self._kit.meter, self._kit.environment
        ports, thread = Ports(graph, self._agent.arm, environment.graph_input), _thread_of(graph)
        is_new = not (self._turns and thread)
        given = ports.input(
            messages if is_new or not _keeps_messages(thread) else messages[-1:], with_fields=is_new
        )
        config, limit = self._config(graph, ports), meter.budget.seconds
        try:
            work = self._run(graph, given, config, ports.options(config))
            await meter.clock.run_until(work, partial(meter.deadline, limit))
        except TimeIsUp:
            meter.stop(budget_spent("time", limit))
        except (EpisodeStopped, InfrastructureError, InputError) as error:
            meter.stop(error)
        except Exception as error:
            description = self._secrets.describe(error)
            outage = server_fault(error, description) if isinstance(graph, ServedGraph) else None
            meter.stop(outage or crash(error, description))
        if meter.halt:
            raise meter.halt
        self._root.output = self.answer = encodable(ports.answer(self.state, given))
        said = self.state.get("messages") if isinstance(self.state, dict) else None
        return convert_to_messages(said) if isinstance(said, list) else [*messages, AIMessage(self.answer)]

    async def _run(self, graph: Graph, given: Any, config: Any, options: dict[str, Any]) -> None:
        """Runs the graph, and again after each pause that is answered."""
        meter = self._kit.meter
        most_runs = max(FEWEST_RUNS_ALLOWED, 2 * meter.budget.model_calls)
        needs_thread = self._agent.is_users_code and is_sync_only(graph)
        invoke = partial(invoke_in_thread, graph) if needs_thread else graph.ainvoke
        while given is not TURN_IS_OVER:
            self._runs += 1
            if self._runs > most_runs:
                raise EpisodeStopped("budget", f"The episode took over {most_runs} turns and approvals.")
            state = await invoke(given, config, **options)
            if meter.halt:
                return
            self.state = state
            given = await input_to_go_on(_thread_of(graph), config, state, self._ask_the_human)
            if given is not TURN_IS_OVER:
                self._note_resume(rejected_in(given))

    async def _ask_the_human(self, interrupt: Interrupt) -> Any:
        with self._kit.meter.clock.paused():
            return await self._hooks.answer(interrupt, self._case)

    def _config(self, graph: Graph, ports: Ports) -> Any:
        config = ports.config(self._kit.environment.graph_config)
        of_graph: Any = getattr(graph, "config", None) or {}
        if isinstance(graph, ServedGraph):  # The server knows the graph's own limit on steps.
            config = merge_configs(of_graph, config)
        else:
            most_steps = STEPS_PER_MODEL_CALL * self._kit.meter.budget.model_calls + 100
            config.setdefault("recursion_limit", of_graph.get("recursion_limit", most_steps))
        config["configurable"]["thread_id"] = self._thread_id
        return {**config, "callbacks": self._handlers}


def _thread_of(graph: Graph) -> Any:
    """The graph that keeps the episode's state between runs, if there is one."""
    if isinstance(graph, ServedGraph):
        return graph
    return inner if (inner := compiled(graph)) and inner.checkpointer else None


def _keeps_messages(thread: Any) -> bool:
    """A state whose `messages` have no reducer is replaced by each input, so it needs the whole history."""
    if isinstance(thread, ServedGraph):
        return True
    if (channel := thread.channels.get("messages")) is not None:
        return not isinstance(channel, LastValue)
    # An @entrypoint has no state but what it is handed as `previous`.
    functions = (
        getattr(node.bound, kind, None) for node in thread.nodes.values() for kind in ("func", "afunc")
    )
    return any("previous" in inspect.signature(each).parameters for each in functions if each)


def _check_tools(tools: Sequence[object]) -> None:
    if odd := [tool for tool in tools if not isinstance(tool, BaseTool)]:
        name = getattr(odd[0], "__name__", odd[0])
        raise InputError(f"The task's tool {name!r:.80} is not a LangChain tool; use @tool on it.")
