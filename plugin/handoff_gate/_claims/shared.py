"""One turn's view of a ledger: what other processes have claimed, and the claims of this one.

A caller looks at the ledger, adds what it saw to the turn's history, decides, and then claims. The claim
fails if the ledger has changed since that look, and the caller starts again.
"""

import asyncio
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import uuid4

from handoff_gate._base.formats import (
    ASKED,
    FIELDS,
    Stored,
    Turn,
    capped,
    dump,
    dump_output,
    dump_write,
    fields_from,
    old_write,
    output_from,
)
from handoff_gate._base.mode import blocking
from handoff_gate._claims.ledger import Row, Scope, SqlStore, Status
from handoff_gate_rules.attempts import Attempt, Write
from handoff_gate_rules.history import History
from handoff_gate_rules.values import as_json

IN_LEDGER = "in_ledger"
"""Marks the notes of an attempt whose claims are in a ledger. Only the ledger says how those ended."""


@dataclass
class Look:
    """The claims of others at one moment."""

    rows: list[Row] = field(default_factory=list)
    unnamed: dict[Row, Attempt | Write] = field(default_factory=dict)
    """Claims that an earlier release stored without saying what for, each with the work that has its key."""
    is_blind: bool = False
    """Whether the ledger did not answer, so that nothing was seen."""


class SharedClaims:
    """With no `store` there is nobody to share with: a look shows nothing, and every claim succeeds."""

    def __init__(
        self, store: SqlStore | None, history: History, turn: Turn, thread: str | None, depth: int
    ) -> None:
        self._store, self._history = store, history
        namespace = store.namespace if store else ""
        name = turn.turn if turn.turn and (thread is not None or turn.is_named) else turn.id
        full_name = as_json([namespace, thread, name, turn.request, turn.branch, depth])
        self.scope = Scope(full_name, uuid4().hex, thread, turn.turn)
        self._version_1 = None if namespace else Scope(as_json([thread, name, depth]), "")
        self._values: dict[str, Stored] = {}
        self._known: dict[str, Attempt | Write] = {}
        self._held: dict[Attempt | Write, str] = {}
        self._unsettled: set[Attempt | Write] = set()
        """Work whose outcome only the ledger knows. An operator may settle it at any time."""
        if store:
            store.check(turn)

    def note_unsettled(self) -> None:
        """Leaves to the ledger the work that the journal shows as begun and not as ended."""
        for attempt in self._history.attempts.values() if self._store else ():
            if attempt.notes.get(IN_LEDGER) and not attempt.is_inherited:
                self._unsettled.update([attempt] if attempt.cut_off else [])
                self._unsettled.update(
                    write for write in attempt.writes.values() if write.status == "unknown"
                )

    async def look(self, old_key: str, work: Attempt | Write) -> Look:
        """`old_key` is the key under which an earlier release would have claimed `work`."""
        return await blocking(partial(self._look, self._store, old_key, work)) if self._store else Look()

    def _look(self, store: SqlStore, old_key: str, work: Attempt | Write) -> Look:
        look = Look(store.rows(self.scope))
        first = store.row(self._version_1.row_id(old_key)) if self._version_1 else None
        second = (
            [row for row in look.rows if row.id == self.scope.row_id(old_key)]
            if isinstance(work, Write)
            else []
        )
        look.unnamed = {
            row: work for row in (first, *second) if row and "write" not in json.loads(row.note or "{}")
        }
        for row in (*look.rows, *look.unnamed):
            if row.status == "done" and row.id not in self._values:
                self._values[row.id] = store.value(row.id)
        return look

    def absorb(self, look: Look) -> None:
        """Brings the history up to date with a look. The caller holds the history's lock."""
        if look.is_blind:
            return
        for work in self._unsettled:  # Whatever is no longer in the ledger did not happen.
            if isinstance(work, Write):
                work.status = "failed"
            elif work.reason in ("running", "cancelled", "died"):
                work.reason = "withdrawn"
            else:
                work.acted = []
        self._unsettled.clear()
        for row in (*look.rows, *look.unnamed):
            known = self._known.get(row.id)
            if known is None or row.status != "done" or not _is_done(known):
                self._absorb_row(row, json.loads(row.note or "{}"), look.unnamed.get(row))

    def _absorb_row(self, row: Row, note: Stored, asked: Attempt | Write | None) -> None:
        value = self._values.get(row.id, {})
        work: Attempt | Write | None = None
        if "write" in note or isinstance(asked, Write):
            work = self._absorb_write(row, note, value, asked.key if isinstance(asked, Write) else "")
        elif "key" in note:
            work = self._absorb_job(row, note, value)
        elif isinstance(
            asked, Attempt
        ):  # Version 1 kept a copy of the attempt in the value, and nothing before the job was done.
            copy = value.get("entry", {})
            note = {"tool": asked.tool, **copy, "key": f"{row.id[:8]}/", "job": asked.job, "follow_up": ""}
            work = self._absorb_job(row, note, {**copy, **value})
        if work:
            self._known[row.id] = work
            self._unsettled.update([work] if row.status != "done" and not asked else [])

    def _absorb_job(self, row: Row, note: Stored, value: Stored) -> Attempt:
        attempt = self._attempt(note)
        is_news = not attempt.succeeded
        for name, stored in fields_from({name: note[name] for name in note if name not in ASKED}).items():
            setattr(attempt, name, stored)
        if row.status == "done":
            attempt.reason, attempt.acted, attempt.output = "succeeded", [], output_from(value.get("output"))
            attempt.is_undelivered |= is_news
            attempt.content = value.get("content") if is_news or attempt.content is None else attempt.content
        elif row.status == "running":
            attempt.reason = "running"
        elif not attempt.failed:
            attempt.reason = "cancelled"
        return attempt

    def _absorb_write(self, row: Row, note: Stored, value: Stored, slot: str) -> Write:
        write = self._known.get(row.id)
        if not isinstance(write, Write):
            by = self._attempt(note.get("by") or {"key": "writes/", "tool": ""})
            stored = Write(**note["write"]) if "write" in note else old_write(slot, None)
            if (write := by.writes.get(stored.key)) is None:
                write, stored.key = stored, ""
                self._history.add_write(by, write)
        write.status = "sending" if row.status == "running" else row.status
        write.content = value.get("content", write.content)
        return write

    def _attempt(self, note: Mapping[str, Any]) -> Attempt:
        if note["key"] not in self._history.attempts:
            asked = {name: note[name] for name in ASKED if name in note}
            self._history.add(Attempt(key=note["key"], reason="withdrawn", **asked))
        return self._history.attempts[note["key"]]

    async def claim(self, key: str, look: Look, by: Attempt, write: Write | None = None) -> bool:
        """Claims a job, or a `write` by its worker. Gives False if `look` is out of date."""
        if (store := self._store) is None:
            return True
        by.notes[IN_LEDGER], work = True, write or by
        note = _note(work, by)
        # If the caller is cancelled, whoever comes second frees the claim: the caller, or the thread.
        arrived, row_id = threading.Lock(), None

        def take() -> None:
            nonlocal row_id
            row_id = store.claim(self.scope, key, note, look.rows)
            if not arrived.acquire(blocking=False):
                free()

        def free() -> None:
            if row_id:
                store.close(self.scope, row_id, None, note)

        try:
            await blocking(take)
        except asyncio.CancelledError:
            if not arrived.acquire(blocking=False):
                await blocking(free)
            raise
        if row_id:
            self._held[work] = row_id
        return row_id is not None

    async def close(self, by: Attempt, write: Write | None = None) -> None:
        """Ends the claim on a job, or on a `write` by its worker. If that is done, others get its result."""
        work = write or by
        if self._store is None or (row_id := self._held.pop(work, None)) is None:
            return
        is_unknown = work.status == "unknown" if isinstance(work, Write) else work.acted or work.cut_off
        status: Status | None = "done" if _is_done(work) else "unknown" if is_unknown else None
        value = {"content": work.content, "output": None if write else dump_output(by.output)}
        await blocking(partial(self._store.close, self.scope, row_id, status, _note(work, by), value))
        if status == "unknown":
            self._known[row_id] = work
            self._unsettled.add(work)


def _is_done(work: Attempt | Write) -> bool:
    return work.status == "done" if isinstance(work, Write) else work.succeeded


def _note(work: Attempt | Write, by: Attempt) -> Stored:
    asked = dump(by, ASKED) | {"key": by.key, "job": by.job, "goal": capped(by.goal)}
    if isinstance(work, Write):
        return {"tool": work.tool, "write": dump_write(work) | {"content": None}, "by": asked}
    return dump(work, FIELDS) | asked
