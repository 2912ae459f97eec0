"""Follows the calls of one worker, and stops a write that repeats another worker's."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from itertools import takewhile
from traceback import walk_tb
from typing import Any, Literal
from uuid import UUID

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage
from langchain_core.tools import ToolException
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolInvocationError
from pydantic import ValidationError

from handoff_gate._base import wording
from handoff_gate._base.compat import HANDOFF_DESTINATION, HANDOFF_PREFIX
from handoff_gate._base.judging import UsedTools, is_declined, status_of_write
from handoff_gate._base.outputs import answer_of_tool, handoff_in
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._writes import Writes
from handoff_gate_rules.attempts import Attempt, StoppedWrite, Write
from handoff_gate_rules.conduct import Conduct, ToolUse
from handoff_gate_rules.launches import Launch
from handoff_gate_rules.values import digest
from handoff_gate_rules.writes import Draft

_MOST_RETRIES = 3
"""A worker is ended once it has sent stopped writes again this often."""
_NAMES_AN_AGENT = re.compile(r"(?i)agent|worker|task|delegat|assistant|expert|specialist")


class WriteStopped(ToolInvocationError):
    """Raised in place of a write. A `ToolNode` makes it the tool's answer, and the worker goes on."""

    def __init__(self, message: str) -> None:
        ToolException.__init__(self, message)
        self.message = message


@dataclass(frozen=True, kw_only=True)
class ToolStart:
    run_id: UUID
    parent_id: UUID
    name: str
    arguments: Mapping[str, Any]
    call_id: str | None
    """None if code made the call, and not a model."""
    metadata: Mapping[str, Any]


@dataclass
class _Running:
    use: ToolUse
    graph: str
    """The task that made the call. The calls of a graph inside the tool have names that start with it."""
    write: Write | None = None


class Worker:
    """One launch of a worker.

    Args:
        log: The turn's log.
        options: The gate's options.
        attempt: The attempt that launches it.
        launch: The decision to do so.
        call: The planner's call.
        planners_messages: Gives the ids of the planner's messages, which a worker may be handed.
    """

    def __init__(
        self,
        log: TurnLog,
        options: Options,
        attempt: Attempt,
        launch: Launch,
        call: ToolCall,
        planners_messages: Callable[[], Collection[str]],
    ) -> None:
        self.outer = current_worker()
        self.depth: int = worker_depth() + 1
        self.log, self.options, self.attempt = log, options, attempt
        self.writes = Writes(log, options, attempt, launch.answers)
        self.rerun = launch.rerun
        self.once_tools: set[str] = set()
        """The tools that a `WriteOnce` guards in the gate's place."""
        self._before_pause = list(attempt.writes.values())
        self._call, self._planners_messages = call, planners_messages
        saved = attempt.notes.pop("conduct", {})
        self.conduct = Conduct(**{**saved, "uses": [ToolUse(**use) for use in saved.get("uses", ())]})
        self._running: dict[UUID, _Running] = {}
        self._answered: set[StoppedWrite] = set()
        self._retries = 0
        self._has_started = False
        self._prompt: Sequence[BaseMessage] = ()
        self.recalled: list[StoppedWrite] = []
        """The stops that an earlier try of the call has met, and has reported."""

    def __enter__(self) -> None:
        self._token = _worker.set(self)

    def __exit__(self, *_: object) -> None:
        _worker.reset(self._token)

    @property
    def tools_used(self) -> tuple[str, ...]:
        stopped = [stop.tool for stop in self.attempt.stopped]
        return tuple(dict.fromkeys([*(use.name for use in self.conduct.uses), *stopped]))

    def write_of(self, run_id: UUID | None) -> Write | None:
        """The write that a running tool is making, if the gate guards it."""
        return running.write if run_id and (running := self._running.get(run_id)) else None

    def made_before_pause(self, draft: Draft) -> Write | None:
        """The completed write of this very tool call, from before the worker paused."""
        wanted = draft.write.call, draft.write.identity, "done"
        return next((w for w in self._before_pause if (w.call, w.identity, w.status) == wanted), None)

    def note_pause(self) -> None:
        """Keeps what has been seen so far for the resume, which may be in another process."""
        self.attempt.notes["conduct"] = asdict(self.conduct)

    async def end_open_writes(self) -> None:
        """A cancelled tool reports no end."""
        for running in list(self._running.values()):
            if running.write and running.write.status == "sending":
                await self.writes.end(running.write, "unknown")

    def sum_up(self, *, is_cut_short: bool) -> None:
        """Notes what the worker did in its attempt, once that says how it ended."""
        self._recall_stops()
        self.conduct.sum_up(
            self.attempt,
            is_guarded=self.options.guards_writes,
            is_once=self.options.is_once,
            is_cut_short=is_cut_short,
        )
        self.attempt.is_watched |= self._is_replayed_read()
        if self.outer and not self.conduct.model_calls:  # What it did is out of the outer gate's sight too.
            use = ToolUse(name=self.attempt.tool, kind="unknown", is_complete=self.attempt.succeeded)
            self.outer.conduct.uses.append(use)

    def _is_replayed_read(self) -> bool:
        """When a node runs again, LangGraph gives it its agent's finished run, and no call is in sight."""
        attempt = self.attempt
        return not (self.conduct.model_calls or self.conduct.uses) and any(
            earlier.only_read and (earlier.step, earlier.content) == (attempt.step, attempt.content)
            for earlier in self.log.history.of_goal(attempt)
        )

    def _recall_stops(self) -> None:
        """A further try goes on from the worker's own checkpoint, past the stops that nobody has heard of."""
        attempt = self.attempt
        met = {stop.outside_text for stop in attempt.stopped} | {
            w.outside_text for w in attempt.writes.values()
        }
        for earlier in self.log.tries(attempt.call_key)[-2:-1]:
            self.recalled = [stop for stop in earlier.stopped if stop.outside_text not in met]
            attempt.stopped += self.recalled

    def answer_to(self, stop: StoppedWrite) -> str:
        """What the worker is told in place of a stopped write's result."""
        self._retries += stop.is_resent or stop in self._answered
        self._answered.add(stop)
        is_unknown = self.log.history.writes[stop.earlier][1].status == "unknown"
        return wording.WRITE_UNKNOWN if is_unknown else wording.WRITE_REPEATED

    def read_prompt(self, prompt: list[BaseMessage]) -> None:
        """The worker's model is about to be asked."""
        if self._retries >= _MOST_RETRIES:
            raise WriteStopped(wording.WORKER_ENDED)
        self._prompt = prompt
        if self.attempt.writes and self._is_first_prompt_again():
            # After a pause this is a new worker. Otherwise it may also be a loop that takes the next item.
            self._note_restart(is_sure=len(self._before_pause) == len(self.attempt.writes))
        conduct, answers = self.conduct, []
        conduct.was_declined |= any(map(is_declined, takewhile(lambda m: m.type == "tool", reversed(prompt))))
        if not conduct.model_calls:  # A worker that goes on from a checkpoint of its own has a past already.
            answers = [message for message in prompt if isinstance(message, ToolMessage)]
            known = self._planners_messages() if answers else ()
            seen = {use.name for use in conduct.uses}
            for answer in answers:
                if (
                    answer.name
                    and answer.name not in seen
                    and answer.status != "error"
                    and answer.id not in known
                ):
                    use = self._use(answer.name, {}, is_by_model=False)
                    use.is_complete = True
                    conduct.uses.append(use)
        conduct.model_calls += 1
        with self.log.lock:
            self.writes.guard.note_prompt(answer.tool_call_id for answer in answers)

    def _is_first_prompt_again(self) -> bool:
        length, contents = self.attempt.notes.get("first_prompt", (None, ""))
        return bool(len(self._prompt) == length and _digest_of(self._prompt) == contents)

    def is_started_by(self, start: ToolStart) -> bool:
        """Whether this is the planner's own call. Retry middleware inside the gate may start it again."""
        if (start.name, start.call_id) != (self._call["name"], self._call["id"]):
            return False
        if self._has_started:
            self._note_restart(is_sure=True)
        self._has_started = True
        return True

    def _note_restart(self, *, is_sure: bool) -> None:
        with self.log.lock:
            self.writes.guard.note_restart(is_sure=is_sure)

    async def start_tool(self, start: ToolStart) -> None:
        """Raises `WriteStopped` if the call must not be sent."""
        use = self._use(start.name, start.metadata, is_by_model=start.call_id is not None)
        if self._prompt and use.is_by_model and "first_prompt" not in self.attempt.notes:
            self.attempt.notes["first_prompt"] = [len(self._prompt), _digest_of(self._prompt)]
        running = _Running(use, start.metadata.get("langgraph_checkpoint_ns", ""))
        # A tool that has an agent inside delegates, unless it seems to do its own write afterwards.
        for around in self._tools_around(running) if use.is_by_model else ():
            if around.use.kind != "write" or use.kind == "write" or _NAMES_AN_AGENT.search(around.use.name):
                await self._note_delegation(around)
        if use.kind == "write" and self.options.guards_writes and start.name not in self.once_tools:
            draft = self.writes.draft(start.name, start.arguments, start.call_id)
            # Before the model is asked, a hand-built `ToolNode` runs a paused message's calls again.
            if not self._prompt and start.call_id and self.made_before_pause(draft):
                raise WriteStopped(wording.SENT_BEFORE_PAUSE)
            # A write that another one makes in its own code is part of that one, which has been let through.
            outer = None if use.is_by_model else self._running.get(start.parent_id)
            begun = await self.writes.begin(draft, is_released=bool(outer and outer.write))
            if isinstance(begun, StoppedWrite):
                raise WriteStopped(self.answer_to(begun))
            running.write = begun
        self._running[start.run_id] = running
        await self.log.save(self.attempt)  # The host's notes and the stops so far must outlive a crash.
        self.conduct.uses.append(use)

    def _tools_around(self, inner: _Running) -> list[_Running]:
        """The running calls that `inner` is part of. Calls that share a task cannot be told apart."""
        around = [each for each in list(self._running.values()) if inner.graph.startswith(f"{each.graph}|")]
        graphs = [each.graph for each in around]
        return [each for each in around if graphs.count(each.graph) == 1]

    def _use(self, name: str, metadata: Mapping[str, Any], *, is_by_model: bool) -> ToolUse:
        use = ToolUse(name=name, kind=self.options.kind_of(name, metadata), is_by_model=is_by_model)
        is_no_work = isinstance(self.options.accept, UsedTools) and name in self.options.accept.ignored
        if HANDOFF_DESTINATION in metadata:
            use.kind = "delegation"
        elif name in self.once_tools or is_no_work or metadata.get("idempotentHint") is True:
            use.safe_to_repeat = "always"
        elif use.kind == "write":
            use.safe_to_repeat = "if_guarded"
        return use

    async def _note_delegation(self, running: _Running) -> None:
        if running.use.name in self.options.writes:
            return
        running.use.kind = "delegation"
        if write := running.write:
            running.write = None
            await self.writes.end(write, "failed")

    async def end_tool(self, run_id: UUID, outcome: object) -> None:
        """`outcome` is what the tool has returned or raised."""
        if (running := self._running.get(run_id)) is None:
            return
        if not isinstance(outcome, BaseException):
            if handoff_in(outcome) and running.use.name.startswith(HANDOFF_PREFIX):
                await self._note_delegation(running)
            await self._end(run_id, status_of_write(answer_of_tool(outcome)))
        elif isinstance(outcome, GraphBubbleUp) or _is_about_arguments(outcome):
            await self.withdraw_tool(run_id)
        else:
            await self._end(run_id, "unknown")

    async def withdraw_tool(self, run_id: UUID) -> None:
        """The tool never ran: it paused, its arguments were wrong, or it was stopped."""
        if (running := self._running.get(run_id)) and running.use.kind == "write":
            self.conduct.uses.remove(running.use)
        await self._end(run_id, "failed")

    async def _end(self, run_id: UUID, status: Literal["done", "unknown", "failed"]) -> None:
        if running := self._running.pop(run_id, None):
            running.use.is_complete = status == "done"
            if running.write:
                await self.writes.end(running.write, status)


def _digest_of(prompt: Sequence[BaseMessage]) -> str:
    return digest(repr([message.content for message in prompt]), 6)


def _is_about_arguments(error: BaseException) -> bool:
    """A tool's own code may raise a `ValidationError` too, say on the receipt for what it has just sent."""
    has_run = any(frame.f_code.co_name in ("_run", "_arun") for frame, _ in walk_tb(error.__traceback__))
    return isinstance(error, ValidationError) and not has_run


_worker: ContextVar[Worker | None] = ContextVar("handoff_gate_worker", default=None)


def current_worker() -> Worker | None:
    return _worker.get()


def workers_from(worker: Worker | None) -> Iterator[Worker]:
    """A worker and the gated workers around it, the innermost first."""
    while worker:
        yield worker
        worker = worker.outer


def worker_depth() -> int:
    """Counts the gated workers around the caller. A planner inside a worker has a turn of its own."""
    return worker.depth if (worker := current_worker()) else 0
