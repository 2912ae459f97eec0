"""The short way through an agent, for as long as a run is a streak of single jobs that simply succeed.

Such a run needs no claims and no reading of its record, since this process has seen all of it. The rules,
the judge and what is stored are the same as on the long way (see `_gate.py`). At the first thing that is
unusual, the streak ends: it writes what it knows into the run's memory, and the long way takes over.
"""

import threading
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ToolCallRequest
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from handoff_gate._attempt import Attempt, Options, Outcome, depth, event_for, memory_key
from handoff_gate._durable.claims import Claim, Claims, RunMemory
from handoff_gate._durable.jobs import claim_key, note_for, scope_of, value_for
from handoff_gate._durable.journal import Journal
from handoff_gate._events import Listener, emit, is_traced
from handoff_gate._hosts.agent import AGENT, agent_record, keeps_its_state
from handoff_gate._hosts.chain import Chain, chain_of, open_attempt, runs_in_thread
from handoff_gate._hosts.history import FOLLOW_UP, History, ids_in, spawned_nothing
from handoff_gate._hosts.outputs import Output
from handoff_gate._hosts.planner_turn import ModelHandler, ModelOutput, is_final
from handoff_gate._hosts.state import LIVE, as_agent_update, unmarked
from handoff_gate._hosts.tool_node import ToolHandler
from handoff_gate._mode import Mode
from handoff_gate._record import KEY, Entry, Record, Stored, attempt_key
from handoff_gate._rules import PLAIN_LAUNCH, Spawn, decide
from handoff_gate._spawn import Plan, reported, run_worker
from handoff_gate._worker import Watcher, judge


def allows_streaks(options: Options) -> bool:
    """The other options add a step to every launch, which only the long way has."""
    return not (options.ledger or options.accept or options.observes) and options.after_success == "replay"


async def launch_in_streak(
    options: Options,
    listeners: Sequence[Listener],
    request: ToolCallRequest,
    handler: ToolHandler,
    mode: Mode,
) -> Output | None:
    """The call's output, or None if it has not been started and must go the long way."""
    call, config, stored = request.tool_call, request.runtime.config, request.state.get(KEY)
    if not (stored and stored[LIVE]) or FOLLOW_UP in call["args"] or chain_of(config):
        return None
    if mode is Mode.ASYNC and runs_in_thread(request.tool):  # Such a worker outlives a cancellation.
        return None
    run_id, new = memory_key(stored["id"]), None
    if "attempts" not in stored and "writes" not in stored and keeps_its_state(config):
        new = RunMemory()
        new.streak = Streak(options, listeners, new, Record.load(unmarked(stored)), config)
    streak: Streak | None = options.memory.enter(run_id, new).streak
    try:
        return await streak.launch(request, handler, mode) if streak and streak.is_current(stored) else None
    finally:
        options.memory.leave(run_id)


async def turn_in_streak(
    options: Options, request: ModelRequest[Any], handler: ModelHandler
) -> ModelOutput | None:
    """The model call's output, or None if the model has not been called and must go the long way."""
    state: Any = request.state
    stored = state[KEY]
    if not stored[LIVE] or (run_id := memory_key(stored["id"])) not in options.memory:
        return None
    streak: Streak | None = options.memory.enter(run_id).streak
    try:
        return await streak.planner_turn(request, handler) if streak and streak.is_current(stored) else None
    finally:
        options.memory.leave(run_id)


class Streak:
    """What this process knows of one streak. The gate's two hooks take turns with it."""

    def __init__(
        self,
        options: Options,
        listeners: Sequence[Listener],
        memory: RunMemory,
        run: Record,
        config: RunnableConfig,
    ) -> None:
        self._options, self._listeners, self._memory, self._run = options, listeners, memory, run
        self._claims, self._depth = Claims(memory, scope_of(options, run, config)), depth()
        self._lock = threading.Lock()
        self._shown: dict[str, Entry] = {}
        """The finished jobs, with their results as the planner saw them."""
        self._first_step = (0, "")
        """The place in the history, and the id, of the message that asked for the first job."""
        self._newest_saved: str | None = None
        self._job: Spawn | None = None
        """The job that is running, or whose entry the state does not have yet."""
        self._answer: ToolMessage | None = None
        self._claim: Claim | None = None
        """That job's claim, which exists only once the streak has ended."""

    def is_current(self, stored: Stored) -> bool:
        """A replay from the run's start has the same id, and other attempts."""
        return next(reversed(stored.get("attempts", ())), None) == self._newest_saved

    def end(self) -> None:
        """Leaves in the run's memory what the long way would have left there by now."""
        memory = self._memory
        with self._lock:
            if memory.streak is not self:
                return
            memory.shown |= self._shown
            if job := self._job:
                self._claim = Claim(note_for(job.entry("running")), "mine")
                memory.claim(self._claims.scope, self._key(job), "", self._claim.note, take_over=False)
            if job and (answer := self._answer):
                entry = memory.unsaved[job.key] = job.entry("succeeded")
                value = value_for(entry._replace(content=answer.content), answer.tool_call_id, answer)
                memory.close(self._claims.scope, self._key(job), "", Claim(note_for(entry), "done", value))
            memory.streak = None

    async def launch(self, request: ToolCallRequest, handler: ToolHandler, mode: Mode) -> Output | None:
        """The worker's output, or None if the call is not plainly a new job and so has not been started."""
        call, messages, memory = request.tool_call, request.state["messages"], self._memory
        if (job := self._admitted(call, messages)) is None:
            return None
        known = partial(ids_in, messages)
        journal = Journal(self._claims, memory.writes, known, self._depth, self._key(job))
        watcher = Watcher(call, known)
        # A companion further in asks for the attempt. That reads the record, as from outside the worker,
        # and so ends the streak.
        make_attempt = partial(copy_context().run, self._opened, request, mode)
        chain = Chain(request.runtime.config, make_attempt=make_attempt)
        try:
            with journal, watcher, chain:
                ending = await handler(request)
        except BaseException as error:
            ending = error
        if _is_plain_success(ending, call, watcher) and not memory.writes and self._keep_answer(ending):
            if self._listeners or is_traced(chain.config):
                event = event_for(job.entry("succeeded"), call["id"], self._run, chain.config)
                await emit(event, self._listeners, chain.config, mode)
            return ending

        self.end()
        attempt, plan = chain.attempt(), Plan({0: job}, {0: PLAIN_LAUNCH}, {})
        assert attempt
        outcome = await reported(attempt, plan, self._concluded(attempt, job, ending, journal, watcher))
        return await AGENT.save(attempt, plan, outcome)

    def _admitted(self, call: ToolCall, messages: History) -> Spawn | None:
        """Makes the call the streak's job, if it is alone in its message and the rules launch it."""
        options, asked = self._options, messages[-1]
        if not (options.rules and asked.id and getattr(asked, "tool_calls", None) == [call]):
            return None
        try:
            job = options.spawn(call, attempt_key(asked.id, call["id"]))
        except Exception:  # `job=` has raised, which the long way reports.
            return None
        # The user's request is left out, since it can only turn a hold into a launch.
        if decide(list(self._shown.values()), [job], options.rules) != [PLAIN_LAUNCH]:
            return None
        with self._lock:
            if self._job or self._memory.streak is not self:
                return None
            self._job = job
        if not self._shown:
            self._first_step = len(messages) - 1, asked.id
        return job

    def _keep_answer(self, answer: ToolMessage) -> bool:
        """Gives False if the streak ended while the worker ran, since others may now wait for its claim."""
        with self._lock:
            self._answer = answer
            return self._memory.streak is self

    def _opened(self, request: ToolCallRequest, mode: Mode) -> Attempt:
        record = agent_record(self._options, request.state, request.runtime.config)
        attempt = open_attempt(self._options, record, request, mode)
        attempt.passage.listeners += self._listeners
        return attempt

    async def _concluded(
        self, attempt: Attempt, job: Spawn, ending: Output, journal: Journal, watcher: Watcher
    ) -> Outcome:
        """Takes a worker that has already ended through the rest of the long way."""

        async def work(_: ToolCall) -> Output:
            if isinstance(ending, BaseException):
                raise ending
            return ending

        assert self._claim
        try:
            return await run_worker(attempt, job, PLAIN_LAUNCH, work, journal, self._claim, watcher)
        finally:
            self._memory.close(self._claims.scope, self._key(job), "", self._claim)

    async def planner_turn(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput | None:
        """The model's response with the last job's entry, or None if the history is not as it was left."""
        job, answer, messages = self._job, self._answer, request.state["messages"]
        place, first = self._first_step
        if place >= len(messages) or messages[place].id != first:  # A summary or a trim has cut it.
            return None
        if job is None:
            if not spawned_nothing(messages, self._options.tools):
                return None
        elif (
            answer
            and type(shown := messages[-1]) is ToolMessage
            and shown.tool_call_id == answer.tool_call_id
        ):
            self._shown[job.key] = job.entry("succeeded", content=shown.content)
        else:
            return None

        response = await handler(request)
        if job:
            with self._lock:
                self._job, self._answer, self._newest_saved = None, None, job.key
        if is_final(response):
            self._shown.clear()
            self.end()
        if job is None:
            return response
        entry = Entry(job.key, job.tool, "succeeded", job.fingerprint, job.job)
        return ExtendedModelResponse(response, Command(update=as_agent_update([entry], {}, request.state)))

    def _key(self, job: Spawn) -> str:
        return claim_key(self._options, job.job, job.fingerprint, rerun=0)


def _is_plain_success(ending: object, call: ToolCall, watcher: Watcher) -> bool:
    """Whether the history alone will show that the call succeeded, so that its answer needs no stamp."""
    if not isinstance(ending, ToolMessage) or ending.tool_call_id != call["id"] or not ending.content:
        return False
    return judge(ending, call) == "succeeded" and not watcher.was_only_declined
