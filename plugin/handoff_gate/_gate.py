"""The gate: a run's first successful worker is its last."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.graph import END
from langgraph.types import Command

from handoff_gate import _wording
from handoff_gate._attempt import Attempt, Host, Proceed, event_for, last_request, reply
from handoff_gate._errors import GateError, require_at_least, require_choice, require_functions
from handoff_gate._events import Listener, Reason, emit, log
from handoff_gate._guard import ModelHandler, ModelOutput, RecordingGuard, tool_name, without
from handoff_gate._handoffs import is_handoff_tool, settle_handoffs
from handoff_gate._jobs import FOLLOW_UP, Assignment, Jobs
from handoff_gate._launch import Launcher
from handoff_gate._ledger import Ledger
from handoff_gate._mode import Mode
from handoff_gate._node import Worker, guarded_node
from handoff_gate._outputs import Output, as_json, messages_in
from handoff_gate._record import KEY, Content, Entry, Record, attempt_key
from handoff_gate._results import Accept, judge
from handoff_gate._runs import History, agent_run, history
from handoff_gate._state import LIVE, as_update
from handoff_gate._used_tools import UsedTools

AfterSuccess = Literal["replay", "withdraw", "finish"]
"""
- `"replay"`: answer later calls with the first result.
- `"withdraw"`: also take the tool off the model's list.
- `"finish"`: end the run with the worker's result, with no further model call.
"""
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
        max_replays: After this many model turns spent on blocked calls, the run is ended. None never ends it.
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

        self._after_success = after_success
        self._max_replays = max_replays
        self._jobs = Jobs(tools=self._names, key=job, follow_ups=follow_ups, max_failures=max_failures)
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

    # A spawn attempt.

    async def _admit(self, attempt: Attempt, proceed: Proceed, call: ToolCall) -> Output:
        """Of the calls in one step for one job, the first is decided, and it answers the others.

        A lock would not do: each waiting twin would ask a human again, and run again after a crash.
        """
        attempt.passed_gate, attempt.started = True, False
        record, jobs = attempt.record, self._jobs
        settle_handoffs(record, self._names, attempt.messages, self._launcher.accept)
        # Middleware further out may have changed this call. Its job comes from what the model wrote.
        calls = [c if c["name"] in self._names or c["id"] != call["id"] else call for c in attempt.calls]
        assigned = jobs.assign(record, calls)
        own = next(each for each in assigned if each.call["id"] == call["id"])
        first, *twins = (each.call for each in assigned if each.job == own.job)
        if first["id"] != call["id"]:
            attempt.is_twin = True
            return Command(update={"messages": []})

        attempt.job, attempt.follow_up = "" if own.error else own.job, own.follow_up
        attempt.held = self._held(record, assigned)
        if own.error:
            log.warning("job= failed on a call of %s", call["name"], exc_info=own.error)
            output: Output = attempt.answer("invalid_call", _wording.no_job(own.error))
        elif block := jobs.block(record, own.job):
            output = self._blocked(attempt, *block)
        else:
            output = await self._launcher.launch(attempt, proceed, jobs.stripped(call))

        assert attempt.entry
        for twin in (twin for twin in twins if twin["id"] != call["id"]):
            entry, content = jobs.twin(record, attempt.entry, twin)
            attempt.twins.append((twin, entry, reply(twin, entry.reason, content)))
        is_wasted = own is assigned[0] and all(each.call["id"] in attempt.held for each in assigned)
        return self._stopping_supervisor(attempt, output) if is_wasted else output

    def _held(self, record: Record, assigned: Sequence[Assignment]) -> set[str | None]:
        firsts = {each.job: each for each in reversed(assigned)}.values()
        going = {e.call["id"] for e in firsts if not e.error and not self._jobs.block(record, e.job)}
        return {each.call["id"] for each in assigned} - going

    def _blocked(self, attempt: Attempt, reason: Reason, content: Content) -> Output:
        answer = attempt.answer(reason, content)
        # A node that routes by `Command` has no edge out, so its stand-in must route as it did.
        routes = [entry.goto for entry in attempt.record.entries(self._names, attempt.job) if entry.goto]
        return Command(update={"messages": [answer]}, goto=routes[-1] if routes else ())

    def _stopping_supervisor(self, attempt: Attempt, output: Output) -> Output:
        """With no hook on the model, a supervisor is stopped by leaving its graph for the parent's end."""
        if attempt.host != "supervisor" or not attempt.entry:
            return output
        key = attempt_key(attempt.step, attempt.call["id"])
        record = replace(attempt.record, attempts={**attempt.record.attempts, key: attempt.entry})
        if (ending := self._ending(record)) is None:
            return output
        answers = [*messages_in(output), *(answer for _, _, answer in attempt.twins)]
        answered = {answer.tool_call_id for answer in answers if isinstance(answer, ToolMessage)}
        answers += [
            reply(c, "gate_error", _wording.RUN_ENDED) for c in attempt.calls if c["id"] not in answered
        ]
        attempt.twins_answered = True
        messages = [*history(attempt.state), *answers, AIMessage(ending, name=attempt.messages[-1].name)]
        return Command(graph=Command.PARENT, goto=END, update={"messages": messages})

    # The planner's next turn.

    async def _on_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, mode: Mode
    ) -> ModelOutput:
        self._check_request(request)
        state: Any = request.state
        record = agent_run(state)
        record.gated = sorted({*record.gated, *self._names})
        messages = state["messages"]
        settle_handoffs(record, self._names, messages, self._launcher.accept)
        record.writes.update(self._launcher.memory.writes(record.id))
        late = self._catch_up(record, messages)
        answers = [answer for _, _, answer in late]

        if (ending := self._ending(record)) is not None:
            name = next((m.name for m in reversed(messages) if isinstance(m, AIMessage)), None)
            response = ModelResponse([AIMessage(ending, name=name)])
        else:
            response = await handler(self._offering(request, record, answers))
        self._launcher.memory.forget(record)

        for call, entry, _ in late:
            await emit(event_for(call, entry), self._listeners, get_config(), mode)
        if answers:
            response = replace(response, result=[*answers, *response.result])
        if state[KEY] == {**record.dump(), LIVE: True}:
            return response
        return ExtendedModelResponse(response, Command(update=as_update(record)))

    def _catch_up(self, record: Record, messages: History) -> list[tuple[ToolCall, Entry, BaseMessage]]:
        """Records the calls that other middleware answered, and answers the twins that this left open.

        That happens when a human declines a call, or when a worker's exception is made into a message.
        """
        asked, unanswered = last_request(messages)
        later = messages[len(asked) :]
        answers = {message.tool_call_id: message for message in later if isinstance(message, ToolMessage)}
        if not later or not isinstance(later[-1], ToolMessage):
            return []
        step, calls = asked[-1].id or "", getattr(asked[-1], "tool_calls", [])
        missed = [call for call in calls if attempt_key(step, call["id"]) not in record.attempts]
        late = []
        for each in sorted(self._jobs.assign(record, missed), key=lambda each: each.call in unanswered):
            call = each.call
            entry = Entry(
                tool=call["name"], step=step, job=each.job, follow_up=each.follow_up, reason="failed"
            )
            if answer := answers.get(call["id"] or ""):
                reason = judge(answer, call)
                entry = replace(entry, reason=reason, goal=as_json(call["args"]), content=answer.content)
            else:
                entry, content = self._jobs.twin(record, entry, call)
                late.append((call, entry, reply(call, entry.reason, content)))
            record.attempts[attempt_key(step, call["id"])] = entry
        return late

    def _ending(self, record: Record) -> Content | None:
        if self._after_success == "finish" and (success := self._jobs.success(record)):
            return success.content
        if self._max_replays is not None and self._jobs.wasted_turns(record) >= self._max_replays:
            return self._jobs.last_word(record)
        return None

    def _offering(
        self, request: ModelRequest[Any], record: Record, answers: Sequence[Any]
    ) -> ModelRequest[Any]:
        if answers:
            request = request.override(messages=[*request.messages, *answers])
        if self._after_success == "withdraw" and self._jobs.all_done(record):
            return request.override(tools=without(request.tools, self._names))
        if self._jobs.follow_ups:
            return request.override(tools=[self._jobs.offered(tool) for tool in request.tools])
        return request

    # Misuse.

    def _check_request(self, request: ModelRequest[Any]) -> None:
        if self._after_success == "finish" and request.response_format is not None:
            raise GateError('after_success="finish" skips the model call that response_format= needs.')
        if self._launcher.ledger:
            self._launcher.thread()

    def _check(self, host: Host, tools: Sequence[object]) -> None:
        super()._check(host, tools)
        guarded = [tool for tool in tools if tool_name(tool) in self._names]
        if self._jobs.follow_ups and any(isinstance(t, BaseTool) and FOLLOW_UP in t.args for t in guarded):
            raise GateError(f"follow_ups= adds the argument {FOLLOW_UP!r}, which a guarded tool already has.")
        hands_off = any(map(is_handoff_tool, guarded))
        has_no_hook, can_stop = host != "agent", host in ("agent", "supervisor")
        no_hook = "needs a hook on the model, which this host does not give"
        limits = [
            (
                has_no_hook and self._after_success != "replay",
                f'after_success="{self._after_success}"',
                no_hook,
            ),
            (has_no_hook and self._jobs.follow_ups, "follow_ups=", no_hook),
            (not can_stop and not isinstance(self._max_replays, _Default | None), "max_replays=", no_hook),
            (hands_off and self._launcher.ledger, "ledger=", "cannot follow a worker past a handoff tool"),
            (
                hands_off and has_no_hook and isinstance(self._launcher.accept, UsedTools),
                "accept=used_tools",
                "cannot see the tools of a supervisor's workers",
            ),
        ]
        for applies, option, why in limits:
            if applies:
                raise GateError(f"{option} {why}. Leave it out, or launch workers from a create_agent tool.")
