"""All that is known of one user turn.

While a turn goes on, its tasks share one `TurnLog` in memory. Whatever changes in it is also appended to
the journal, from which another process, or a later `invoke`, builds the log again.
"""

import threading
from asyncio import AbstractEventLoop
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from langchain_core.messages import ToolMessage

from handoff_gate._base.errors import GateError
from handoff_gate._base.formats import (
    FIELDS,
    LONGEST_TEXT,
    Stored,
    Turn,
    attempts_in,
    capped,
    dump,
    dump_write,
    fields_from,
)
from handoff_gate._base.messages import Messages, exchanges, opening, without_follow_up
from handoff_gate._claims.journal import Journal
from handoff_gate._claims.ledger import SqlStore
from handoff_gate._claims.shared import IN_LEDGER, SharedClaims
from handoff_gate_rules.attempts import Attempt, Write
from handoff_gate_rules.history import History
from handoff_gate_rules.values import as_json

NO_THREAD = 'ledger= tells requests apart by thread. Pass {"configurable": {"thread_id": ...}}.'


class TurnLog:
    """Whoever reads or changes `history` holds `lock`, and awaits nothing while it does.

    Args:
        turn: The turn.
        thread: The id of its thread, if it has one.
        depth: The number of gated workers around its planner.
        journal: Where it is kept, if the app has a checkpointer.
    """

    def __init__(
        self, turn: Turn, thread: str | None = None, depth: int = 0, journal: Journal | None = None
    ) -> None:
        self.turn, self.thread, self.depth, self.journal = turn, thread, depth, journal
        self.history = History()
        self.lock = threading.RLock()
        self.heading: Stored = {}
        """What the journal's first entry is to say beside the turn and the request."""
        self.is_planning = True
        """False once an agent has given its last answer, or has raised."""
        self.steps: dict[object, tuple[object, Any]] = {}
        """For each guard, the last step that it has read, after what it was read from. Its calls share it."""
        self.has_lost_work = False
        self.arguments: list[object] = []
        """Objects that a goal knows only by their address. While they are kept, no other one can get it."""
        self.loops: dict[str, AbstractEventLoop | None] = {}
        """The event loop on which each attempt was last started, by its key."""
        self._unsettled: list[Attempt] = []
        self._claims: dict[SqlStore | None, SharedClaims] = {}
        self._has_heading = False
        self._saved: dict[str, Stored] = defaultdict(dict)
        """What the journal has of each attempt, by its key."""

    @property
    def is_durable(self) -> bool:
        return self.journal is not None and not self.journal.is_broken

    @property
    def needs_records(self) -> bool:
        """Whether attempts must go into the graph's state too: to be kept at all, or for `not_run`."""
        return self.has_lost_work or not self.is_durable

    @property
    def has_paused_worker(self) -> bool:
        """Whether a worker waits in the middle of its job. A user who types a message leaves it there."""
        return any(attempt.reason == "paused" and not attempt.is_inherited for attempt in self.attempts())

    def claims(self, ledger: SqlStore | None) -> SharedClaims:
        if ledger and self.thread is None and not self.turn.is_named:
            raise GateError(NO_THREAD)
        with self.lock:
            if ledger not in self._claims:
                self._claims[ledger] = SharedClaims(ledger, self.history, self.turn, self.thread, self.depth)
                self._claims[ledger].note_unsettled()
            return self._claims[ledger]

    def step(self, guard: object, source: object) -> Any:
        """The step that a guard has made of `source`, or None."""
        known, step = self.steps.get(guard, (None, None))
        return step if known is source or (isinstance(source, tuple) and known == source) else None

    def attempts(self) -> list[Attempt]:
        with self.lock:
            return list(self.history.attempts.values())

    def record(self, attempts: Iterable[Attempt] = (), *, with_results: bool = False) -> Stored:
        """For the graph's state or a stamp. It has the attempts only if they are needed there."""
        with self.lock:
            return self.turn.record(attempts if self.needs_records else (), with_results=with_results)

    def add(self, attempt: Attempt) -> None:
        with self.lock:
            self.history.add(attempt)
            self.has_lost_work |= attempt.is_lost
            if attempt.reason in ("twin", "running", "handed_off"):
                self._unsettled.append(attempt)

    def unsettled(self, reason: str) -> list[Attempt]:
        """The twins or the handoffs, whose results come only after their calls have been answered."""
        with self.lock:
            self._unsettled = [
                a for a in self._unsettled if a.reason in ("twin", "running", "paused", "handed_off")
            ]
            return [attempt for attempt in self._unsettled if attempt.reason == reason]

    def tries(self, key: str) -> list[Attempt]:
        """Every try of one call. Retry middleware, a resume or a second dispatch may make several."""
        found: list[Attempt] = []
        while attempt := self.history.attempts.get(f"{key}~{len(found)}" if found else key):
            found.append(attempt)
        return found

    def last_try(self, key: str) -> Attempt | None:
        return next(reversed(self.tries(key)), None)

    def next_try(self, asked: Attempt) -> Attempt:
        """An attempt for the call, under a key that is free. The caller holds `lock` and adds it."""
        earlier = len(self.tries(asked.key))
        return asked.as_try(f"{asked.key}~{earlier}" if earlier else asked.key)

    async def save(
        self, *attempts: Attempt, also: Iterable[Literal["content", "writes", "output"]] = ()
    ) -> None:
        """Appends to the journal what has changed in the attempts, with their results only if asked."""
        self.has_lost_work |= any(attempt.is_lost for attempt in attempts)
        if self.journal is None:
            return
        entries = []
        with self.lock:
            for attempt in attempts:
                saved, fields = self._saved[attempt.key], dump(attempt, (*FIELDS, *also))
                if "output" in fields and not self.journal.can_hold(fields["output"]):
                    del fields["output"]
                if news := {name: value for name, value in fields.items() if saved.get(name) != value}:
                    entries.append({"key": attempt.key, **news})
        await self._append(entries)

    async def save_write(self, attempt: Attempt, write: Write) -> None:
        await self._append([{"key": attempt.key, "writes": {write.key: dump_write(write)}}])

    async def _append(self, entries: list[Stored]) -> None:
        if not (self.journal and entries):  # A turn in which nothing happens stores nothing.
            return
        if not self._has_heading:
            self._has_heading = True
            entries[0] |= {**self.heading, "record": self.turn.record(), "request": self.history.request_text}
        await self.journal.append(entries)
        for entry in entries:
            self._saved[entry["key"]] |= entry

    def note_request(self, messages: Messages) -> None:
        """Keeps what the user asked for, which a summary may remove."""
        if not self.history.request_text and (place := opening(messages)) is not None:
            self.history.request_text = capped(messages[place].content)

    async def load(self, records: Iterable[Stored], messages: Messages) -> None:
        """Reads what other processes, and earlier calls of `invoke`, have done in this turn."""
        entries = await self.journal.read() if self.journal else []
        with self.lock:
            for entry in entries:
                self._saved[entry["key"]] |= entry
                if "record" in entry:
                    self._has_heading, self.history.request_text = True, entry["request"]
            read = dict.fromkeys(filter(None, [self._apply(entry["key"], entry) for entry in entries]))
            for attempt in read:  # Nobody in this process is at work on them.
                attempt.reason = "died" if attempt.reason == "running" else attempt.reason
                for write in attempt.writes.values():
                    write.status = "unknown" if write.status == "sending" else write.status
            self._read_results(read, messages)
        await self.adopt(records, messages)
        with self.lock:
            for claims in self._claims.values():
                claims.note_unsettled()

    async def adopt(self, records: Iterable[Stored], messages: Messages) -> None:
        """Adds the attempts that only the graph's state or a stamp knows of."""
        with self.lock:
            rows = {
                key: row
                for record in records
                if record["id"] == self.turn.id
                for key, row in attempts_in(record).items()
                if key not in self.history.attempts or self.history.attempts[key].reason == "died"
            }
            calls = {key: call for key, call, _ in exchanges(messages)} if rows else {}
            adopted: list[Attempt] = []
            for key, row in rows.items():
                is_whole = 0 < len(row.get("goal", "")) < LONGEST_TEXT
                if not is_whole and (call := calls.get(key.partition("~")[0])):
                    row = {**row, "goal": as_json(without_follow_up(call)["args"])}
                adopted += filter(None, [self._apply(key, row)])
            self._read_results(adopted, messages)
        await self.save(*adopted, also=("content", "writes"))

    async def inherit(self, last: "TurnLog", *, with_own_jobs: bool = True) -> None:
        """Takes over what the turn before this one did, or only what that turn had itself taken over."""
        with last.lock:
            jobs = [each for each in last.attempts() if with_own_jobs or each.is_inherited]
            done = [each for each in jobs if each.launched or each.succeeded or each.writes]
            rows = {each.key: dump(each, (*FIELDS, "content", "writes")) for each in done}
        for row in rows.values():
            row["notes"] = {**row.get("notes", {}), IN_LEDGER: False}
            row |= {"is_inherited": True, "is_lost": False}
            if row["reason"] == "running":  # Its thread has outlived the turn, and may go on writing.
                row |= {"reason": "died", "is_pending": True}
        with self.lock:
            inherited = [self._apply(key, row) for key, row in rows.items()]
        await self.save(*filter(None, inherited), also=("content", "writes"))

    def _apply(self, key: str, row: Mapping[str, Any]) -> Attempt | None:
        """Makes or updates an attempt from some of its stored fields."""
        fields = fields_from(row)
        writes: dict[str, Write] = fields.pop("writes", {})
        if attempt := self.history.attempts.get(key):
            vars(attempt).update(fields)
            self.has_lost_work |= attempt.is_lost
        elif "tool" in fields:
            self.add(attempt := Attempt(key=key, **fields))
        else:  # The entry that began it was never saved.
            return None
        for name, write in writes.items():
            if name in attempt.writes:
                vars(attempt.writes[name]).update(vars(write))
            else:
                self.history.add_write(attempt, write)
        return attempt

    def _read_results(self, attempts: Iterable[Attempt], messages: Messages) -> None:
        wanted = {attempt.call_key: attempt for attempt in attempts if attempt.launched}
        for key, _, answer in exchanges(messages) if wanted else ():
            if answer and key in wanted:
                take_result(wanted[key], answer)


def take_result(attempt: Attempt, answer: ToolMessage) -> None:
    """Takes an attempt's result from the history, and so after any redaction.

    An error there for a job that succeeded was written by other middleware, which gave up waiting for it.
    """
    is_its_answer = attempt.failed or (attempt.reason == "succeeded" and answer.status != "error")
    if is_its_answer and not attempt.is_undelivered and "handoff" not in attempt.notes:
        attempt.content = answer.content or attempt.content or ""
