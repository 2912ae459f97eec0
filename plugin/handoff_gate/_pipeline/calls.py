"""What a host hands to the pipeline: one planner message, and one call of it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, cast

from langchain_core.messages import ToolCall

from handoff_gate._base.events import GateEvent, Listener, emit, is_traced, logger
from handoff_gate._base.formats import capped
from handoff_gate._base.messages import Messages, ids_in, keys_of
from handoff_gate._base.outputs import Output
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate_rules.attempts import Attempt, Reason, State, kind_of_event
from handoff_gate_rules.launches import Decision, Launch, Refuse, Twin, Wait, decide, decide_message

Host = Literal["agent", "tool node", "node", "function"]


class Step:
    """The unanswered calls of one planner message, or the `Send`s of one step. Their tasks share it.

    Args:
        options: The guard's options.
        log: The turn's log.
        name: The id of the message, or of the graph's step.
        calls: The calls in order, as the model wrote them.
        messages: The history up to the planner's message.
        are_payloads: Whether code made the calls.
        has_news: For a call with no goal, whether anything has come in since an earlier result.
        has_goals: False if the arguments are a graph's whole state, which is no goal and not for a model.
    """

    def __init__(
        self,
        options: Options,
        log: TurnLog,
        name: str,
        calls: Sequence[ToolCall],
        messages: Messages = (),
        *,
        are_payloads: bool = False,
        has_news: Callable[[Attempt], bool] = lambda result: False,
        has_goals: bool = True,
    ) -> None:
        self.name, self.calls, self.keys = name, calls, keys_of(name, calls)
        self.messages = messages
        self._places: dict[str | None, list[int]] = defaultdict(list)
        self._history, self._rules = log.history, options.rules
        self.asked: dict[int, Attempt] = {}
        """What each guarded call asks for, by its place among all the calls."""
        self.errors: dict[int, str] = {}
        """What `job=` raised."""
        read = Attempt.of_payload if are_payloads else Attempt.of_call
        for place, call in enumerate(calls):
            if call["name"] not in options.tools:
                continue
            self._places[call["id"]].append(place)
            try:
                job = options.job_of(call)
            except Exception as error:
                logger.warning("job= failed on a call of %s", call["name"], exc_info=error)
                job, self.errors[place] = "invalid", repr(error)
            asked = self.asked[place] = read(
                self.keys[place], call["name"], call["args"] if has_goals else {}, job
            )
            if not has_goals or (not are_payloads and asked.words and not asked.words.spelling):
                results = [earlier for earlier in log.history.of_goal(asked) if earlier.succeeded]
                asked.has_new_input = bool(results) and has_news(results[-1])

    def place_of(self, call: ToolCall) -> int | None:
        """Some providers give all of a message's calls one id, and middleware may have edited this call."""
        places = self._places.get(call["id"], [])
        equal = [
            n
            for n in places
            if (self.calls[n]["name"], self.calls[n]["args"]) == (call["name"], call["args"])
        ]
        return next(iter(equal or places), None)

    @cached_property
    def plan(self) -> dict[int, Decision]:
        """How the calls stand to one another and to the turn so far. The caller holds the log's lock."""
        asked = {place: call for place, call in self.asked.items() if place not in self.errors}
        calls = list(asked.values())
        decisions = (
            decide_message(self._history, calls, self._rules) if self._rules else [Launch()] * len(calls)
        )
        return dict.fromkeys(self.errors, Refuse("invalid_call")) | dict(zip(asked, decisions, strict=True))

    def decision_on(self, place: int) -> Decision:
        """What to do with one call now. The caller holds the log's lock."""
        if self._rules is None or place in self.errors:
            return self.plan[place]
        planned = self.plan[place] if len(self.asked) > 1 else None
        if planned and not isinstance(planned, Launch | Wait):
            return planned
        # The plan knows nothing of an earlier try of this very call, or of what has ended since it was made.
        current = decide(self._history, self.asked[place], self._rules)
        return planned if isinstance(planned, Launch) and isinstance(current, Launch) else current

    @cached_property
    def twins(self) -> dict[str, list[int]]:
        """The places of the calls that wait for each call, by its key."""
        twins = defaultdict(list)
        for place, decision in self.plan.items() if len(self.asked) > 1 else ():
            if isinstance(decision, Twin):
                twins[decision.first.key].append(place)
        return twins

    def launches(self, place: int) -> bool:
        """Whether the gate means to run this call. Every task agrees on that, also after a resume."""
        if place not in self.asked or len(self.asked) == 1:
            return True
        return isinstance(self.plan[place], Launch | Wait)


@dataclass(kw_only=True)
class GatedCall:
    """One call on its way through the pipeline."""

    options: Options
    log: TurnLog
    step: Step
    place: int
    """Which of the step's calls it is."""
    host: Host
    runs_in_thread: bool = False
    on_success: Callable[[Attempt, Output], None] | None = None
    """Lets the host add its notes to an attempt before it is saved."""

    # The guards on one call tell each other these.
    listeners: list[Listener] = field(default_factory=list)
    """Where several guards see the call, the `on_event=` of each."""
    has_started: bool = False
    refusal: Reason | None = None
    """Set by a companion that has answered in place of the worker."""
    dropped: tuple[str, ...] = ()

    @property
    def tool_call(self) -> ToolCall:
        return self.step.calls[self.place]

    @property
    def asked(self) -> Attempt:
        return self.step.asked[self.place]

    def planners_messages(self) -> set[str]:
        """The ids of the planner's messages. A worker may be given them, and they are not its work."""
        return ids_in(self.step.messages)

    def jobs_ahead(self, tools: Collection[str]) -> int:
        """Counts the turn's jobs that have succeeded, and the earlier calls of this message that run."""
        with self.log.lock:
            attempts = self.log.history.attempts.values()
            done = [a for a in attempts if a.succeeded and not a.is_inherited and a.step != self.asked.step]
            ahead = [place for place in range(self.place) if self.step.launches(place)]
        return sum(a.tool in tools for a in done) + sum(self.step.calls[n]["name"] in tools for n in ahead)

    async def report(self, attempt: Attempt, reason: State, tool: str | None = None) -> None:
        """Sends this call's event. `tool` names a write that was stopped."""
        listeners = self.listeners or self.options.listeners
        if kind_of_event(reason) != "launch" or listeners or is_traced():
            event = event_of(self.log, self.options, attempt, reason, self.tool_call["id"])
            await emit(replace(event, dropped=self.dropped, tool=tool or event.tool), listeners)

    def beside(self, place: int) -> "GatedCall":
        """Another call of the same message."""
        return replace(self, place=place, dropped=())


def event_of(
    log: TurnLog, options: Options, attempt: Attempt, reason: State, call_id: str | None
) -> GateEvent:
    return GateEvent(
        kind=kind_of_event(reason),
        reason=cast(Reason, reason),
        tool=attempt.tool,
        tool_call_id=call_id or "",
        job=attempt.job or None,
        thread=log.thread,
        turn=log.turn.turn,
        worker=None if kind_of_event(attempt.reason) == "stop" else attempt.worker,
        goal=capped(attempt.goal) or None,
        observed=options.observes,
    )
