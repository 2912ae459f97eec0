"""The gate. This is the way of one call, from start to end:

1. A host in `_hosts/` receives the call, finds the run's record (`_record.py`) and makes an `Attempt`.
2. `_rules.decide` compares the call's goal with the run's earlier jobs (`_goals.py`). It gives back a
   decision: `Launch`, `Return`, `Hold` or `Refuse`.
3. `_spawn.carry_out` answers in the worker's place (`_wording.py`), or takes a claim (`_durable/`), runs the
   worker and judges how it ended (`_worker.py`, `_outcome.py`). It reports one `GateEvent`.
4. The host saves the outcome, so that the next call sees it.

While an agent's jobs come one at a time and simply succeed, `_hosts/streak.py` takes a shorter way.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal, ParamSpec, TypeVar, get_args

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.config import get_stream_writer

from handoff_gate._attempt import AfterSuccess, Options, SameJob
from handoff_gate._durable.claims import Memory
from handoff_gate._durable.jobs import NO_THREAD
from handoff_gate._durable.ledger import Ledger
from handoff_gate._errors import GateError, require_at_least, require_choice, require_functions
from handoff_gate._events import GateEvent, Listener
from handoff_gate._hosts import function
from handoff_gate._hosts.agent import AGENT
from handoff_gate._hosts.guard import RecordingGuard, ToolHost
from handoff_gate._hosts.handoffs import is_handoff_tool
from handoff_gate._hosts.node import Worker, guarded_node
from handoff_gate._hosts.offering import offered, tool_name
from handoff_gate._hosts.outputs import Output
from handoff_gate._hosts.planner_turn import ModelHandler, ModelOutput
from handoff_gate._hosts.streak import allows_streaks, launch_in_streak, turn_in_streak
from handoff_gate._hosts.tool_node import ToolHandler
from handoff_gate._hosts.turns import Turn, execution
from handoff_gate._mode import Mode
from handoff_gate._rules import Rules
from handoff_gate._worker import Accept, UsedTools

P = ParamSpec("P")
T = TypeVar("T")

OnUnknown = Literal["refuse", "relaunch"]
"""What to do with a job that may have been done: tell the planner so, or risk doing it twice."""


class HandoffGate(RecordingGuard):
    """Keeps a planner from running a job twice in one run, and lets different jobs through.

    The same goal again gets the stored result. A plainly different job is launched. Anything else may be a
    rewording, and is held until the planner says in `follow_up` what is new. A run is one user turn, across
    any number of interrupts, resumes and restarts.

    Args:
        tools: The names of the tools that launch a worker.
        follow_ups: The most jobs after the first. With 0, the first success is the run's last.
        job: Maps a call to a key. The key decides which calls are one job, with no guess and no question.
        same_job: Settles unclear cases: a function of the call and a finished job, or a chat model.
        accept: A further check on a result, such as `used_tools`. A rejected result is a failure.
        after_success: What follows a success: `"replay"`, `"withdraw"` or `"finish"`.
        max_failures: After this many failures of a job, its spawns are refused.
        max_replays: After this many model turns spent on blocked calls since a worker last ran, the run
            is ended. None never ends it.
        turn: Names the turn, given the state and the config.
        ledger: A `sqlite:///` or `postgresql://` URL, or a `Ledger`, to hold across processes and crashes.
        on_unknown: `"refuse"` or `"relaunch"` a job whose worker was cut off, or failed after it had acted.
        observe: Decides and reports, but blocks and changes nothing.
        on_event: Called with a `GateEvent` at the end of each attempt.
        stream: Also writes each event to the graph's custom stream.

    Example:
        ```python
        agent = create_agent(model, tools, middleware=[HandoffGate("launch_worker")])
        ```
    """

    def __init__(
        self,
        *tools: str,
        follow_ups: int | None = None,
        job: Callable[[ToolCall], object] | None = None,
        same_job: SameJob | None = None,
        accept: Accept | None = None,
        after_success: AfterSuccess = "replay",
        max_failures: int = 3,
        max_replays: int | None = 3,
        turn: Turn | None = None,
        ledger: str | Ledger | None = None,
        on_unknown: OnUnknown = "refuse",
        observe: bool = False,
        on_event: Listener | None = None,
        stream: bool = False,
    ) -> None:
        super().__init__(*tools, on_event=on_event)
        require_choice(get_args(AfterSuccess), after_success=after_success)
        require_choice(get_args(OnUnknown), on_unknown=on_unknown)
        require_functions(accept=accept, job=job, turn=turn)
        require_functions(same_job=None if isinstance(same_job, BaseChatModel) else same_job)
        require_at_least(1, max_failures=max_failures, max_replays=1 if max_replays is None else max_replays)
        require_at_least(0, follow_ups=follow_ups or 0)
        if after_success == "finish" and (job or follow_ups):
            other = "job=" if job else f"follow_ups={follow_ups}"
            raise GateError(
                f'after_success="finish" ends the run at its first success, so {other} cannot work.'
            )
        if after_success == "withdraw" and job:
            raise GateError(
                'after_success="withdraw" closes the tool to other jobs too, so job= cannot work.'
            )
        if follow_ups is None and (job or after_success != "replay"):
            follow_ups = 0
        if same_job is not None and follow_ups == 0:
            raise GateError("same_job= settles unclear cases, and with job= or follow_ups=0 there are none.")

        if ledger is not None and not isinstance(ledger, Ledger):
            ledger = Ledger(ledger)
        self._options = Options(
            tools=self._options.tools,
            rules=Rules(
                follow_ups=follow_ups, max_failures=max_failures, relaunches_unknown=on_unknown == "relaunch"
            ),
            after_success=after_success,
            accept=accept,
            max_replays=max_replays,
            job=job,
            same_job=same_job,
            turn=turn,
            ledger=ledger._store if ledger else None,
            observes=observe,
        )
        self._allows_streaks = allows_streaks(self._options)
        self._function_options = replace(self._options, memory=Memory(function.REMEMBERED_RUNS))
        self._offered: dict[str, tuple[object, BaseTool]] = {}
        self._listeners += [_write_to_stream] if stream else []

    def __getstate__(self) -> dict[str, Any]:
        """The tools that a gate has seen are only a cache, and most tools cannot be pickled."""
        return {**vars(self), "_offered": {}}

    def tools_to_bind(self, tools: Sequence[Any]) -> list[Any]:
        """The tools with `follow_up` added to the gated ones, for an app that calls `bind_tools` itself."""
        if not self._options.asks:
            return list(tools)
        return [
            self._with_follow_up(tool) if tool_name(tool) in self._options.tools else tool for tool in tools
        ]

    def node(self, worker: Worker, *, name: str | None = None) -> Runnable[Any, Any]:
        """`worker`, a node or a subgraph, behind this gate. The graph's state must extend `GateState`.

        `job=` is given a call whose `args` are the node's input. `name` says which of the gate's
        names this worker is, when it has several.
        """
        return guarded_node(worker, self._one_name("node", name), self._options, self._listeners)

    def function(
        self, worker: Callable[P, T], *, name: str | None = None, on_block: Callable[[str], Any] | None = None
    ) -> Callable[P, T]:
        """`worker`, a function or a coroutine, behind this gate. Its arguments are its goal.

        A repeat returns the first call's value. Any other blocked call raises `NotStarted` with a text for
        the planner, or returns what `on_block` makes of that text.
        """
        name = self._one_name("function", name)
        return function.guarded_function(worker, name, self._function_options, self._listeners, on_block)

    def run(self, name: str | None = None) -> AbstractContextManager[None]:
        """Marks one run for gated functions, outside a graph. A ledger knows the run again by its name."""
        return function.explicit_run(name)

    def _one_name(self, method: str, name: str | None) -> str:
        names = self._options.tools
        if name is None and len(names) == 1:
            (name,) = names
        if name is None or name not in names:
            raise GateError(f"{method}() needs name= to be one of {', '.join(names)}, not {name!r}.")
        self._refuse_finish()
        return name

    def _with_follow_up(self, tool: object) -> BaseTool:
        """The same stand-in on every call, since building one costs more than the rest of the hook."""
        known, stand_in = self._offered.get(tool_name(tool), (None, None))
        if stand_in is None or known is not tool:
            stand_in = offered(tool, with_follow_up=True)
            self._offered[tool_name(tool)] = tool, stand_in
        return stand_in

    async def _on_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, mode: Mode
    ) -> ModelOutput:
        options = self._options
        if options.after_success == "finish" and request.response_format is not None:
            raise GateError('after_success="finish" skips the model call that response_format= needs.')
        if options.ledger and not (options.observes or options.turn) and execution().thread_id is None:
            raise GateError(NO_THREAD)
        if options.asks:
            request = request.override(tools=self.tools_to_bind(request.tools))
        if self._allows_streaks and (output := await turn_in_streak(options, request, handler)):
            return output
        return await super()._on_model_call(request, handler, mode)

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: ToolHost
    ) -> Output:
        if host is AGENT and self._allows_streaks and request.tool_call["name"] in self._options.tools:
            output = await launch_in_streak(self._options, self._listeners, request, handler, mode)
            if output is not None:
                return output
        return await super()._on_tool_call(request, handler, mode, host)

    def _check(self, host: ToolHost, tools: Sequence[object]) -> None:
        super()._check(host, tools)
        is_agent, options = host is AGENT, self._options
        if not is_agent:
            self._refuse_finish()
        if any(is_handoff_tool(tool) for tool in tools if tool_name(tool) in options.tools):
            if options.ledger:
                raise GateError(
                    "ledger= cannot follow a worker past a handoff tool. Call it from a tool instead."
                )
            if not is_agent and isinstance(options.accept, UsedTools):
                raise GateError(
                    "accept=used_tools cannot see the tools of a supervisor's workers. Leave it out."
                )

    def _refuse_finish(self) -> None:
        if self._options.after_success == "finish":
            raise GateError(
                'after_success="finish" needs a hook on the model, which only create_agent gives.'
            )


def _write_to_stream(event: GateEvent) -> None:
    get_stream_writer()(event)
