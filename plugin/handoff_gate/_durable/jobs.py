"""The claims on a run's jobs, as one attempt sees them.

A claim can know what the record does not: that another process is running the job, that a crash lost its
result, or that a worker acted and then raised.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from langchain_core.runnables import RunnableConfig

from handoff_gate._attempt import Attempt, Options, depth, thread_of
from handoff_gate._durable.claims import Claim, Claims, Row, RunMemory, Scope
from handoff_gate._durable.journal import Journal
from handoff_gate._errors import GateError
from handoff_gate._hosts.outputs import Output, as_json
from handoff_gate._record import Content, Entry, Record, State, Stored, capped
from handoff_gate._rules import Launch, Spawn

NO_THREAD = 'ledger= tells requests apart by thread. Pass {"configurable": {"thread_id": ...}}.'
_NOTED = ("key", "tool", "reason", "fingerprint", "job", "origin", "acted", "goto")


def note_for(entry: Entry) -> Stored:
    return {"goal": capped(entry.goal), **{name: getattr(entry, name) for name in _NOTED}}


def value_for(entry: Entry, call_id: str | None, output: Output) -> Stored:
    """What a claim keeps of a job that is done, so that another task or process can recover it."""
    return {"step": entry.step, "call_id": call_id, "content": entry.content, "output": output}


def scope_of(options: Options, record: Record, config: RunnableConfig) -> Scope:
    ledger, thread = options.ledger, thread_of(config)
    namespace = ledger.namespace if ledger else ""
    turn = record.turn if record.turn and (thread is not None or record.is_named) else record.id
    name = as_json([namespace, thread, turn, record.request, record.branch, depth()])
    old_name = None if namespace or not ledger else as_json([thread, turn, depth()])
    return Scope(name, thread, record.turn, old_name)


def claim_key(options: Options, job: str, fingerprint: str, rerun: int) -> str:
    has_one_job = options.rules is not None and options.rules.follow_ups == 0
    return _named(options, job if has_one_job else f"{job}\n{fingerprint}\n{rerun}")


def _named(options: Options, job: str) -> str:
    return as_json(["job", sorted(options.tools), job])


class JobClaims:
    def __init__(self, attempt: Attempt, spawn: Spawn, memory: RunMemory) -> None:
        self._attempt, self._spawn, self._memory = attempt, spawn, memory
        options, record = attempt.options, attempt.record
        self._has_one_job = options.rules is not None and options.rules.follow_ups == 0
        self._ledger = None if options.observes else options.ledger
        if self._ledger and thread_of(attempt.config) is None and not record.is_named:
            raise GateError(NO_THREAD)
        if self._ledger:
            self._ledger.check(record)
        self._claims = Claims(self._ledger or memory, scope_of(options, record, attempt.config))
        self.values: dict[str, Stored] = {}
        """The stored values of the finished entries that `elsewhere` gave, by their key."""

    def hold(self, launch: Launch, elsewhere: list[Entry]) -> AbstractAsyncContextManager[Claim]:
        """Takes over an unknown outcome only if the rules have seen it, and have let the call through."""
        spawn, rules = self._spawn, self._attempt.options.rules
        is_seen = any(e.acted or e.reason == "cancelled" for e in (*self._attempt.past, *elsewhere))
        take_over = is_seen or (rules is not None and rules.relaunches_unknown)
        note = note_for(spawn.entry("running", origin=launch.origin))
        key = claim_key(self._attempt.options, spawn.job, spawn.fingerprint, launch.rerun)
        return self._claims.hold(key, note, self._attempt.mode, take_over=take_over)

    def journal(self, launch: Launch) -> Journal:
        self._memory.writes.update(self._attempt.record.writes)
        first_wording = launch.origin or self._spawn.fingerprint
        job = claim_key(self._attempt.options, self._spawn.job, first_wording, launch.rerun)
        return Journal(self._claims, self._memory.writes, self._attempt.known, depth(), job)

    async def elsewhere(self) -> list[Entry]:
        """The claims of which the record does not know, as entries."""
        entries = []
        for row in await self._unrecorded():
            value = await self._claims.value(row, self._attempt.mode) if row.status == "done" else None
            entries.append(self._entry(row, value))
            if value:
                self.values[entries[-1].key] = value
        return entries

    async def has_rival(self, elsewhere: list[Entry]) -> bool:
        """Whether another step has claimed a job of this run since `elsewhere` was read."""
        seen = {entry.key for entry in elsewhere}
        rows = await self._unrecorded(has_claim=True)
        return any(self._entry(row, None).key not in seen for row in rows)

    async def with_arguments(self, doubts: Sequence[Entry]) -> list[Entry]:
        """The entries with their workers' tool calls in full, where a claim still has those."""
        rows = await self._claims.rows([], self._attempt.mode)
        calls = {row.note["key"]: tuple(row.note["acted"]) for row in rows if row.note.get("acted")}
        return [entry._replace(acted=calls.get(entry.key.removesuffix("!"), entry.acted)) for entry in doubts]

    def worth_keeping(self, elsewhere: list[Entry]) -> list[Entry]:
        """The record must outlast this process's memory. A ledger keeps unknown outcomes for an operator."""
        return [e for e in elsewhere if e.failed or (e.reason == "cancelled" and not self._ledger)]

    @staticmethod
    def content_of(value: Stored) -> Content:
        """Version 1 kept the result inside a copy of the entry."""
        content: Content = value.get("entry", value)["content"]
        return content

    async def _unrecorded(self, *, has_claim: bool = False) -> list[Row]:
        attempt, spawn = self._attempt, self._spawn
        old_keys = [_named(attempt.options, spawn.job)] if self._ledger else []
        rows = await self._claims.rows(old_keys, attempt.mode)
        if not (rows := [row for row in rows if not (has_claim and row.note.get("key") == spawn.key)]):
            return rows
        done = {(entry.job, entry.fingerprint) for entry in attempt.past if entry.succeeded}
        doubted = {
            entry.key.removesuffix("!")
            for entry in attempt.past
            if entry.acted or entry.reason == "cancelled"
        }
        step = spawn.entry("running").step

        def is_news(row: Row) -> bool:
            note = row.note
            if not note:  # Version 1 stored this claim.
                return row.status != "done" or not any(job == spawn.job for job, _ in done)
            if note.get("tool") not in attempt.options.tools or "key" not in note:
                return False
            if note["key"].startswith(step):  # The plan has already decided between this message's calls.
                return self._has_one_job or note["fingerprint"] == spawn.fingerprint
            return (
                (note["job"], note["fingerprint"]) not in done
                if row.status == "done"
                else note["key"] not in doubted
            )

        return [row for row in rows if is_news(row)]

    def _entry(self, row: Row, value: Stored | None) -> Entry:
        """Its key ends in "!", so that it never replaces the entry of a call that was run again."""
        old = (value or {}).get("entry", {})
        fields: dict[str, Any] = {"tool": old.get("tool", self._spawn.tool), "job": self._spawn.job}
        fields |= {name: old[name] for name in ("goal", "goto") if name in old}
        fields |= {name: row.note[name] for name in ("goal", *_NOTED) if name in row.note}
        reasons: dict[str, State] = {"done": "succeeded", "running": "running"}
        reason = reasons.get(row.status) or fields.get("reason", "running")
        fields |= {
            "key": f"{fields.get('key', row.id)}!",
            "reason": "cancelled" if (row.status, reason) == ("unknown", "running") else reason,
            "acted": () if row.status == "done" else tuple(fields.get("acted", ())),
            "goto": tuple(fields.get("goto", ())),
            "content": value and self.content_of(value),
        }
        return Entry(**fields)
