"""The gate and its options. Its hooks are in `_guard.py`. In an agent, one call goes this way:

1. `RecordingGuard.before_agent` has `_turns/` open the log of the current user turn (`_log.py`).
2. `SpawnGuard._on_tool_call` receives the call, and gives it to `handle` in `_pipeline/launching.py`.
3. `handle` asks the pure rules (`handoff_gate_rules.launches`) what to do. If no worker is to start,
   `_pipeline/answers.py` answers in its place.
4. Otherwise `_pipeline/running.py` saves the attempt (`_claims/`) and runs the worker.
5. `_callbacks.py` shows each of the worker's tool calls to `_worker.py`. That has `_writes.py` check a write
   against the other workers' writes, and stops a repeat.
6. `running.py` judges the answer and saves how the attempt ended. `handle` reports one `GateEvent`.
7. The host (`_hosts/agent.py`) hands the result back. Before the next model call, its `around_model` saves
   that result as the planner is shown it, and ends the run if the planner is stuck.

The other hosts in `_hosts/` differ in the first two steps and in the last.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, ParamSpec, TypeVar, get_args

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable
from langgraph.config import get_stream_writer

from handoff_gate._base.errors import GateError, names_in, require_at_least, require_choice, require_functions
from handoff_gate._base.events import GateEvent, Listener
from handoff_gate._base.judging import Accept, UsedTools
from handoff_gate._claims.ledger import Ledger
from handoff_gate._guard import RecordingGuard
from handoff_gate._hosts.agent import AGENT, ModelHandler, ModelOutput
from handoff_gate._hosts.function import guarded_function
from handoff_gate._hosts.handoffs import is_handoff_tool
from handoff_gate._hosts.node import Node, guarded_node
from handoff_gate._hosts.offering import offered, tool_name
from handoff_gate._hosts.tool_calls import ToolHost
from handoff_gate._log import NO_THREAD
from handoff_gate._options import AfterSuccess, NameTurn, Options, SameJob
from handoff_gate._turns.functions import explicit_turn
from handoff_gate._turns.invocation import execution
from handoff_gate_rules.launches import Rules

P = ParamSpec("P")
T = TypeVar("T")

OnUnknown = Literal["refuse", "relaunch"]


class HandoffGate(RecordingGuard):
    """Keeps a planner from having a job done twice in one user turn, and lets different jobs through.

    The gate watches what each worker does. It hands back the result of a job that has already run, asks the
    planner about a likely repeat, and stops a repeated write before it is sent. The planner answers the
    gate with `follow_up`, an argument that the gate adds to the tool and that the worker never sees.

    Args:
        tools: The names of the tools that launch a worker.

        reads: The workers' tools that only read. The gate otherwise goes by MCP's hints and by the first
            verb in a tool's name. List the reads whose names do not say so, such as `"weather"`, so that the
            gate knows that their workers can safely run again.

        writes: The workers' tools that must not act twice, beside those that their names give away. A dict
            also names the arguments that make two calls one write, as in `{"pay": ["to", "amount"]}`, and
            the gate then compares only those. `False` switches the watching off: no write is stopped, and
            each job is judged by its goal alone.

        follow_ups: The most jobs after the first, or with `job=` for each key. With 0, the first success is
            the turn's last, however a later call is worded. Use that for "pay once".

        job: A function from a `ToolCall` to a key. Each key runs once, so the gate does not guess from the
            words of a goal. `20.0` is `20`, and the order of a dict or a set does not count. If the function
            raises, the call is refused.

        same_job: Settles a call that would be held as a possible rewording. It is a function of the new call
            and a finished `WorkerResult` that gives true, false or `None` (hold). Or it is a chat model,
            which is asked one question outside the app's streams and traces.

        accept: A further check on each `WorkerResult`, such as `used_tools`. A result that it rejects is a
            failure, and the planner is told so. If it raises, the result stands.

        after_success: What follows a success. `"replay"` answers repeats with the result. `"withdraw"` also
            says in the last worker's answer that the tool is closed. `"finish"` ends an agent's run with the
            result, with no further model call. Both imply `follow_ups=0`, which only `"withdraw"` lets you
            raise, and neither takes `job=`.

        max_failures: After this many failures of one job, in any wording, its further calls are refused.

        max_replays: After this many planner messages with only blocked calls since a worker last ran, the
            run is ended. A planner gets up to three times as many if it has a new hold to answer, or if it
            repeats only jobs that read. `None` never ends a run.

        turn: A function of the graph's state and config that names the turn, such as an order's id. Without
            it, a turn begins with each new input from outside the graph.

        ledger: A `sqlite:///` or `postgresql://` URL, or a `Ledger`. The app's checkpointer already carries
            a turn across resumes and crashes. A ledger also holds when two processes resume one thread at
            once, and when a request is sent again of which nothing was saved.

        on_unknown: What to do with a job that may have been done, because its worker was cut off or failed
            after it had acted. `"refuse"` tells the planner so. `"relaunch"` simply runs it again.

        observe: If true, the gate decides and reports its events, but blocks and stops nothing. Use it to
            see what the gate would do to an app.

        on_event: Called with a `GateEvent` at the end of each attempt, and for each stopped write.

        stream: If true, each event is also written to the graph's custom stream.

    Example:
        ```python
        agent = create_agent(model, tools, middleware=[HandoffGate("launch_worker")])
        ```
    """

    def __init__(
        self,
        *tools: str,
        reads: Iterable[str] = (),
        writes: bool | Iterable[str] | Mapping[str, Iterable[str]] = True,
        follow_ups: int | None = None,
        job: Callable[[ToolCall], object] | None = None,
        same_job: SameJob | None = None,
        accept: Accept | None = None,
        after_success: AfterSuccess = "replay",
        max_failures: int = 3,
        max_replays: int | None = 3,
        turn: NameTurn | None = None,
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
        tools, (read_tools, write_tools) = self._options.tools, _kinds_of_tools(reads, writes)
        relaunches = on_unknown == "relaunch"
        self._options = Options(
            tools=tools,
            rules=Rules(
                tools=tools, follow_ups=follow_ups, max_failures=max_failures, relaunches_unknown=relaunches
            ),
            after_success=after_success,
            accept=accept,
            max_replays=max_replays,
            job=job,
            same_job=same_job,
            turn=turn,
            ledger=ledger._store if ledger and not observe else None,
            listeners=[*self._options.listeners, *[_write_to_stream] * stream],
            observes=observe,
            guards_writes=writes is not False,
            reads=read_tools,
            writes=write_tools,
        )
        self._offered: dict[str, tuple[object, object]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """The tools that a gate has seen are only a cache, and most tools cannot be pickled."""
        return {**vars(self), "_offered": {}}

    def tools_to_bind(self, tools: Sequence[Any]) -> list[Any]:
        """Returns the tools to offer the planner, for an app that calls `bind_tools` itself.

        The gated tools gain the argument `follow_up`, without which the planner cannot answer a hold.

        Args:
            tools: All the planner's tools, gated or not.

        Example:
            ```python
            planner = model.bind_tools(gate.tools_to_bind(tools))
            builder.add_node("tools", gate.tool_node(tools))
            ```
        """
        if not self._options.asks:
            return list(tools)
        return [
            self._with_follow_up(tool) if tool_name(tool) in self._options.tools else tool for tool in tools
        ]

    def node(self, worker: Node, *, name: str | None = None) -> Runnable[Any, Any]:
        """Returns a node that runs `worker` behind this gate. The graph's state must extend `GateState`.

        The gate's `job=` function is given a call whose `args` are the node's input.

        Args:
            worker: A node or a subgraph.
            name: Which of the gate's names this worker is. It is needed only if the gate has several.

        Example:
            ```python
            builder = StateGraph(GateState)
            builder.add_node("payer", HandoffGate("payer").node(payer))
            ```
        """
        return guarded_node(worker, self._one_name("node", name), self._options)

    def function(
        self, worker: Callable[P, T], *, name: str | None = None, on_block: Callable[[str], Any] | None = None
    ) -> Callable[P, T]:
        """Returns a function that runs `worker` behind this gate.

        A repeat returns the first call's value. Any other blocked call raises `NotStarted`, whose text is
        meant for the planner.

        Args:
            worker: A plain or an async function. Its arguments are its goal.
            name: Which of the gate's names this worker is. It is needed only if the gate has several.
            on_block: Is given that text in place of raising it. The call returns what this returns.

        Example:
            ```python
            research = HandoffGate("research").function(look_up, on_block=str)
            ```
        """
        name = self._one_name("function", name)
        return guarded_function(worker, name, self._options, on_block)

    def run(self, name: str | None = None) -> AbstractContextManager[None]:
        """Marks one user request, for gated functions that are called outside a graph.

        Args:
            name: A name that stays the same if the request is sent again, so that a ledger recognises it.

        Example:
            ```python
            with gate.run("order-17"):
                research("Mars")
                research("Mars")  # This returns the first call's value.
            ```
        """
        return explicit_turn(name)

    def _one_name(self, method: str, name: str | None) -> str:
        names = self._options.tools
        if name is None and len(names) == 1:
            (name,) = names
        if name is None or name not in names:
            raise GateError(f"{method}() needs name= to be one of {', '.join(names)}, not {name!r}.")
        self._refuse_finish()
        return name

    def _with_follow_up(self, tool: object) -> object:
        """The same stand-in on every call, since building one costs more than the rest of the hook."""
        known, stand_in = self._offered.get(tool_name(tool), (None, None))
        if stand_in is None or known is not tool:
            stand_in = offered(tool, self._options)
            self._offered[tool_name(tool)] = tool, stand_in
        return stand_in

    async def _on_model_call(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
        options = self._options
        if options.after_success == "finish" and request.response_format is not None:
            raise GateError('after_success="finish" skips the model call that response_format= needs.')
        if options.ledger and not options.turn and execution().thread_id is None:
            raise GateError(NO_THREAD)
        if options.asks:
            request = request.override(tools=self.tools_to_bind(request.tools))
        return await super()._on_model_call(request, handler)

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


def _kinds_of_tools(
    reads: Iterable[str], writes: object
) -> tuple[frozenset[str], dict[str, tuple[str, ...]]]:
    """The tools that the app calls reads, and those that it calls writes, with their deciding arguments."""
    names = () if isinstance(writes, bool) else names_in(writes, "writes")
    arguments = writes if isinstance(writes, Mapping) else {}
    write_tools = {name: names_in(arguments.get(name) or (), f"writes[{name!r}]") for name in names}
    read_tools = frozenset(names_in(reads, "reads"))
    if both := read_tools.intersection(write_tools):
        raise GateError(f"{min(both)!r} is in both reads= and writes=. Name it in one.")
    return read_tools, write_tools


def _write_to_stream(event: GateEvent) -> None:
    get_stream_writer()(event)
