"""The gate: a run's first successful worker is its last."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from handoff_gate._admission import admit
from handoff_gate._attempt import Attempt, Host, Proceed
from handoff_gate._errors import GateError, require_at_least, require_choice, require_functions
from handoff_gate._events import Listener
from handoff_gate._guard import ModelHandler, ModelOutput, RecordingGuard, tool_name
from handoff_gate._handoffs import is_handoff_tool
from handoff_gate._jobs import FOLLOW_UP, AfterSuccess, Jobs
from handoff_gate._launch import Launcher, required_thread
from handoff_gate._ledger import Ledger
from handoff_gate._mode import Mode
from handoff_gate._node import Worker, guarded_node
from handoff_gate._outputs import Output
from handoff_gate._planner_turn import planner_turn
from handoff_gate._results import Accept
from handoff_gate._used_tools import UsedTools

OnUnknown = Literal["refuse", "relaunch"]
"""What to do with a job whose worker's process died: tell the planner so, or risk doing it twice."""


class _Default(int):
    """A default, which a host that cannot honour it may pass over. The same number, given, raises."""


_THREE = _Default(3)


class HandoffGate(RecordingGuard):
    """Keeps a run's first successful worker result, and returns it to later spawn attempts.

    A run is one user turn, across any number of interrupts, resumes and restarts.

    Args:
        tools: The names of the tools that launch a worker. They share one gate.
        after_success: What follows a success: `"replay"`, `"withdraw"` or `"finish"`.
        accept: A further check on a result, such as `used_tools`. A rejected result is a failure.
        max_failures: After this many failures of a job, its spawns are refused.
        max_replays: After this many model turns spent on blocked calls since a worker last ran, the run
            is ended. None never ends it.
        job: Maps a call to a key. Each key has a gate of its own.
        follow_ups: How many new jobs the planner may declare, through an argument that the gate adds.
        ledger: A `sqlite:///` or `postgresql://` URL, or a `Ledger`, to hold across processes and crashes.
        on_unknown: With a ledger, `"refuse"` or `"relaunch"` a job whose worker's process died.
        on_event: Called with a `GateEvent` at the end of each attempt.

    Example:
        ```python
        agent = create_agent(model, tools, middleware=[HandoffGate("launch_worker")])
        ```
    """

    _is_gate = True

    def __init__(
        self,
        *tools: str,
        after_success: AfterSuccess = "replay",
        accept: Accept | None = None,
        max_failures: int = 3,
        max_replays: int | None = _THREE,
        job: Callable[[ToolCall], object] | None = None,
        follow_ups: int = 0,
        ledger: str | Ledger | None = None,
        on_unknown: OnUnknown = "refuse",
        on_event: Listener | None = None,
    ) -> None:
        super().__init__(*tools, on_event=on_event)
        require_choice(get_args(AfterSuccess), after_success=after_success)
        require_choice(get_args(OnUnknown), on_unknown=on_unknown)
        require_functions(accept=accept, job=job)
        require_at_least(1, max_failures=max_failures, max_replays=1 if max_replays is None else max_replays)
        require_at_least(0, follow_ups=follow_ups)
        if after_success == "finish" and (job or follow_ups):
            other = "job=" if job else f"follow_ups={follow_ups}"
            raise GateError(
                f'after_success="finish" ends the run at its first success, so {other} cannot work.'
            )
        if after_success == "withdraw" and job:
            raise GateError(
                'after_success="withdraw" hides the tool from other jobs too, so job= cannot work.'
            )
        if on_unknown == "relaunch" and ledger is None:
            raise GateError('on_unknown="relaunch" needs ledger=: only a ledger knows of a worker that died.')

        self._jobs = Jobs(
            tools=self._names,
            key=job,
            follow_ups=follow_ups,
            max_failures=max_failures,
            max_replays=max_replays,
            after_success=after_success,
        )
        if ledger is not None and not isinstance(ledger, Ledger):
            ledger = Ledger(ledger)
        self._launcher = Launcher(
            jobs=self._jobs,
            accept=accept,
            ledger=ledger._store if ledger else None,
            relaunches_unknown=on_unknown == "relaunch",
        )

    def node(self, worker: Worker, *, name: str | None = None) -> Runnable[Any, Any]:
        """`worker`, a node or a subgraph, behind this gate. The graph's state must extend `GateState`.

        `job=` is given a call whose `args` are the node's input. `name` says which of the gate's
        names this worker is, when it has several.
        """
        if name is None and len(self._names) == 1:
            (name,) = self._names
        if name is None or name not in self._names:
            raise GateError(f"node() needs name= to be one of {', '.join(self._names)}, not {name!r}.")
        self._check("node", self._names)
        return guarded_node(worker, name, self._admit, self._listeners)

    async def _admit(self, attempt: Attempt, proceed: Proceed, call: ToolCall) -> Output:
        return await admit(self._launcher, attempt, proceed, call)

    async def _on_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, mode: Mode
    ) -> ModelOutput:
        if self._jobs.after_success == "finish" and request.response_format is not None:
            raise GateError('after_success="finish" skips the model call that response_format= needs.')
        if self._launcher.ledger:
            required_thread()
        return await planner_turn(self._launcher, self._listeners, request, handler, mode)

    def _check(self, host: Host, tools: Sequence[object]) -> None:
        super()._check(host, tools)
        guarded = [tool for tool in tools if tool_name(tool) in self._names]
        jobs, launcher = self._jobs, self._launcher
        if jobs.follow_ups and any(isinstance(tool, BaseTool) and FOLLOW_UP in tool.args for tool in guarded):
            raise GateError(f"follow_ups= adds the argument {FOLLOW_UP!r}, which a guarded tool already has.")
        if host != "agent" and (option := _needing_model_hook(jobs, can_stop=host == "supervisor")):
            raise GateError(
                f"{option} needs a hook on the model, which only create_agent gives. Leave it out."
            )
        if any(map(is_handoff_tool, guarded)):
            if launcher.ledger:
                raise GateError(
                    "ledger= cannot follow a worker past a handoff tool. Call it from a tool instead."
                )
            if host == "supervisor" and isinstance(launcher.accept, UsedTools):
                raise GateError(
                    "accept=used_tools cannot see the tools of a supervisor's workers. Leave it out."
                )


def _needing_model_hook(jobs: Jobs, *, can_stop: bool) -> str | None:
    if jobs.after_success != "replay":
        return f'after_success="{jobs.after_success}"'
    if jobs.follow_ups:
        return "follow_ups="
    if not can_stop and not isinstance(jobs.max_replays, _Default | None):
        return "max_replays="
    return None
