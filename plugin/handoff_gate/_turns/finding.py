"""Tells where one user turn ends and the next begins, and opens the log of the current one.

A turn begins with new input from outside the graph. No such input arrives during one `invoke`, and across
several the thread's checkpoints show which was a resume (`inputs.py`).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from langchain_core.messages import AIMessage

from handoff_gate._base import compat
from handoff_gate._base.formats import Turn, step_key
from handoff_gate._base.messages import Messages, contents_of, is_final, messages_of, opening, steps_in
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._state import read_record, records_in, stamps
from handoff_gate._turns.inputs import (
    descends_from,
    follows_a_cut_off_run,
    is_woken_as_assistant,
    newest_input,
    was_updated,
)
from handoff_gate._turns.invocation import (
    execution,
    invocation,
    journal_of,
    log_for,
    newest_heading,
    own_graph,
)
from handoff_gate._turns.lanes import earlier_turn, enter_lane
from handoff_gate._worker import worker_depth
from handoff_gate_rules.values import digest

Moment = Literal["agent starts", "agent goes on", "tool node", "node"]
"""Where the question is asked. Only an agent has a hook that marks its start."""


async def current_log(options: Options, state: Any, moment: Moment) -> TurnLog:
    """The log of the turn that the caller is in."""
    record, is_live = read_record(state)
    is_to_be_named = moment == "agent starts" and options.turn and not record.get("is_named")
    if is_live and not is_to_be_named and (log := invocation().logs.get((record["id"], worker_depth()))):
        return log
    finder = _Finder(options, state, messages_of(state), moment)
    step = own_graph(), execution().checkpoint_id, worker_depth()
    return await invocation().once(step, finder.open)


@dataclass
class _Finder:
    """Works out the turn on the first call of a guard during an `invoke`."""

    options: Options
    state: Any
    messages: Messages
    moment: Moment

    async def open(self) -> TurnLog:
        last = in_state = await self._last_turn()
        # A turn may have been cut off before the graph's state had any word of it.
        unsaved = await self._newer_in_journal(last)
        if unsaved and await descends_from(unsaved.id):
            last = unsaved
        turn = await self._current_turn(last)
        log = await self._load(turn)
        invocation().logs[turn.id, log.depth] = log
        if own_graph():
            enter_lane(log, last, self.options.tools, self._retry_key)
        if (
            (earlier := unsaved or last)
            and turn.id not in (earlier.id, last and last.id)
            and not turn.is_named
        ):
            await self._inherit(log, earlier)
            # An edited request takes the place of its turn, and keeps what that turn had taken over.
            if edited := next((each for each in (earlier, in_state) if each and turn.is_edit_of(each)), None):
                await log.inherit(await self._load(edited), with_own_jobs=False)
        return log

    async def _newer_in_journal(self, last: Turn | None) -> Turn | None:
        heading = {} if own_graph() else await newest_heading()
        turn = Turn.of(heading["record"]) if heading and "planner" not in heading else None
        return turn if turn and (last is None or turn.id > last.id) else None

    async def _inherit(self, log: TurnLog, last: Turn) -> None:
        before = await self._load(last)
        if not before.history.attempts:
            return
        place = opening(self.messages)
        was_broken_off = place and compat.breaks_a_run_off(self.messages[place - 1])
        if before.has_paused_worker or was_broken_off or await follows_a_cut_off_run(last.id):
            await log.inherit(before)

    async def _load(self, turn: Turn) -> TurnLog:
        depth = worker_depth()
        journal = journal_of(turn.id, is_inner=depth > 0)
        log = invocation().logs.get((turn.id, depth)) or log_for(turn, depth, journal)
        if journal and depth and turn.id == execution().checkpoint_id:
            journal.bind()  # The turn is new, and this may be a worker in which the gate does nothing.
        else:
            await log.load(records_in(self.state, self.messages), self.messages)
        return log

    async def _last_turn(self) -> Turn | None:
        """The turn that this planner last worked on. Its state may not have outlived that."""
        record, _ = read_record(self.state)
        if not record and self.moment == "agent starts":
            record = next(stamps(self.messages[::-1]), {})
        if record:
            return Turn.of(record)
        if not own_graph():
            return None
        return await earlier_turn(self.options.tools, self._branch_key, self._retry_key)

    async def _current_turn(self, last: Turn | None) -> Turn:
        messages, moment = self.messages, self.moment
        workers = self.options.tools if moment == "node" else ()  # They may sign their reports as humans.
        place = opening(messages, workers=workers, is_start=moment == "agent starts")
        if last and moment == "agent goes on" and not await self._has_skipped_start(last, place):
            return last
        if self.options.turn:
            name = str(self.options.turn(self.state, compat.task_config()))
            if last and last.is_named and last.turn == name:
                return last
            return self._next_turn(last, None)._replace(turn=name, is_named=True)
        if last is None or moment == "agent goes on":
            return self._next_turn(last, place)

        is_notice = moment == "agent starts" and bool(messages) and compat.is_marked_as_internal(messages[-1])
        if is_notice or (own_graph() and (last.id, worker_depth()) in invocation().logs):
            return last
        # In the history, a wake-up that is written as the assistant's looks like the turn going on.
        has_ended_before = any(map(is_final, messages[place:][:-1]))
        if has_ended_before and await is_woken_as_assistant(since=last.id):
            return self._next_turn(last, None)
        return last if await self._goes_on(last, place) else self._next_turn(last, place)

    async def _has_skipped_start(self, last: Turn, place: int | None) -> bool:
        """A message that `update_state` edits, or that `Command(goto=...)` brings, passes no start hook."""
        if place is None or any(isinstance(message, AIMessage) for message in self.messages[place:]):
            return False
        if self.messages[place].id != last.turn:
            return place > 0 and is_final(self.messages[place - 1])
        return not self._began_with(last, place) and await was_updated(since=last.id)

    async def _goes_on(self, last: Turn, place: int | None) -> bool:
        """Whether there has been no new input since `last` began. `place` is where the user last spoke."""
        messages = self.messages
        if place is not None and self._began_with(last, place):
            return True
        if self.moment == "agent starts":
            if not own_graph():  # The outermost agent starts only on new input.
                return False
        elif place is None:
            if not compat.saves_each_step():  # With nothing to go by, a resume looks like input.
                return True
        elif messages[place].id != last.turn and await self._precedes_work(last, place):
            return True  # It is a summary.
        newest = opening(messages)
        said = "" if newest is None else messages[newest].text
        return await newest_input(since=last.id, newest_message=said) == ""

    async def _precedes_work(self, turn: Turn, place: int) -> bool:
        steps = steps_in(self.messages[place:])
        attempts = (await self._load(turn)).history.attempts.values() if steps else ()
        return any(attempt.step in steps for attempt in attempts)

    def _began_with(self, turn: Turn, place: int) -> bool:
        """A reducer that only appends gives a message no id, and never moves it, so its place names it."""
        message = self.messages[place]
        is_named_alike = turn.turn == message.id if message.id else (turn.turn or "").endswith(f"#{place}")
        return is_named_alike and turn.request in ("", digest(contents_of(message)))

    def _next_turn(self, last: Turn | None, place: int | None) -> Turn:
        turn = Turn(number=last.number + 1 if last else 1, id=execution().checkpoint_id, turn=None)
        asked = next((message for message in reversed(self.messages) if isinstance(message, AIMessage)), None)
        if asked and asked.tool_calls:
            turn = turn._replace(starts_after=step_key(asked.id))
        if place is not None:
            message = self.messages[place]
            turn = turn._replace(
                turn=message.id or f"{turn.id}#{place}", request=digest(contents_of(message))
            )
        return turn._replace(branch=self._branch()) if own_graph() else turn

    @cached_property
    def _branch_key(self) -> str:
        """Tells which branch of a fan-out a planner is on."""
        return self._digest_of_input(with_values=self.moment.startswith("agent") or bool(self.options.turn))

    @cached_property
    def _retry_key(self) -> str:
        """A retry has the same key as the run that failed."""
        return self._digest_of_input(with_values=True)

    def _digest_of_input(self, *, with_values: bool) -> str:
        given = [contents_of(message) for message in self.messages if message.type in ("system", "human")]
        values = self.state.items() if with_values and isinstance(self.state, Mapping) else ()
        scalars = sorted(
            (k, v) for k, v in values if isinstance(v, str | int | float) and k != "remaining_steps"
        )
        return digest(repr([given, scalars]))

    def _branch(self) -> str:
        """Names a planner inside a larger graph by its input, and its number among those with that input."""
        inputs, graph = self._branch_key, own_graph()
        around = [checkpoint for name, checkpoint in compat.checkpoint_ids().items() if name != graph]
        with invocation().lock:
            siblings = invocation().siblings[inputs, *around]
            return f"{inputs}#{siblings.setdefault(graph, len(siblings))}"
