"""Claims that outlive a process: one table in SQLite or PostgreSQL."""

import hashlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from handoff_gate._claims import Status
from handoff_gate._databases import Execute, database_at
from handoff_gate._errors import GateError, LedgerError
from handoff_gate._events import log

VERSION = 1
_PURGE_EVERY = 60.0
_RETRY_WAITS = (0.1, 0.5, 2.0)

# Times come from the database's clock, so that machines need not agree on theirs.
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS handoff_gate_claims (
        key TEXT PRIMARY KEY, owner TEXT NOT NULL, lease_end DOUBLE PRECISION NOT NULL,
        expiry DOUBLE PRECISION NOT NULL, encoding TEXT, result {bytes})""",
    "CREATE INDEX IF NOT EXISTS handoff_gate_claims_expiry ON handoff_gate_claims (expiry)",
)
_CLAIM = """
    INSERT INTO handoff_gate_claims AS old (key, owner, lease_end, expiry) VALUES (?, ?, {now} + ?, {now} + ?)
    ON CONFLICT (key) DO UPDATE SET
        owner = excluded.owner, lease_end = excluded.lease_end, expiry = excluded.expiry,
        encoding = NULL, result = NULL
    WHERE old.expiry < {now} OR (? AND old.result IS NULL AND old.lease_end < {now})"""
_READ = "SELECT encoding, result, lease_end < {now} FROM handoff_gate_claims WHERE key = ?"
# A holder that lost its lease has still done the work, so it writes its result unless one is there.
_COMPLETE = """
    INSERT INTO handoff_gate_claims AS old (key, owner, lease_end, expiry, encoding, result)
    VALUES (?, ?, 0, {now} + ?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET
        owner = excluded.owner, expiry = excluded.expiry,
        encoding = excluded.encoding, result = excluded.result
    WHERE old.result IS NULL"""
_HELD = "WHERE key = ? AND owner = ? AND result IS NULL"
_RENEW = "UPDATE handoff_gate_claims SET lease_end = {now} + ?, expiry = {now} + ? " + _HELD
_ABANDON = "UPDATE handoff_gate_claims SET lease_end = 0, owner = '' " + _HELD
_RELEASE = "DELETE FROM handoff_gate_claims " + _HELD
_PURGE = "DELETE FROM handoff_gate_claims WHERE expiry < {now}"


class Ledger:
    """Where claims on work are kept, for `HandoffGate(ledger=...)`. A URL alone takes the defaults.

    Args:
        url: `sqlite:///relative.db`, `sqlite:////absolute.db` or `postgresql://...`.
        lease: Seconds after which the claim of a process that has gone silent runs out.
            A running worker renews it three times in that span, however long the work takes.
        keep: Seconds for which an entry is kept. A request sent again after that is a new request.
    """

    def __init__(self, url: str, *, lease: float = 30, keep: float = 7 * 24 * 3600) -> None:
        if (
            not all(isinstance(span, int | float) for span in (lease, keep))
            or not 0 < lease <= keep < math.inf
        ):
            raise GateError(f"A ledger needs 0 < lease <= keep, in seconds, not {lease=} and {keep=}.")
        self._store = SqlStore(url, float(lease), float(keep))

    def __repr__(self) -> str:
        return f"Ledger({self._store.database.label!r})"


class SqlStore:
    def __init__(self, url: str, lease: float, keep: float) -> None:
        self.database = database_at(url)
        self._lease, self._keep = lease, keep
        self._serializer = JsonPlusSerializer()
        self._is_ready = False
        self._next_purge = 0.0
        self._renewals: dict[str, threading.Event] = {}

    def claim(self, key: str, owner: str, take_over: bool) -> tuple[Status, Any]:
        with self.database.connect() as execute:
            self._maintain(execute)
            if execute(_CLAIM, _digest(key), owner, self._lease, self._keep, take_over).rowcount:
                ended = self._renewals[owner] = threading.Event()
                threading.Thread(target=self._renew, args=(key, owner, ended), daemon=True).start()
                return "mine", None
            encoding, result, has_run_out = execute(_READ, _digest(key)).fetchone() or ("", None, False)
        if result is not None:
            return "done", self._serializer.loads_typed((encoding, bytes(result)))
        return "unknown" if has_run_out and not take_over else "busy", None

    def complete(self, key: str, owner: str, value: dict[str, Any]) -> None:
        try:
            encoded = self._serializer.dumps_typed(value)
        except (TypeError, ValueError):
            log.warning("A worker's output cannot be serialised, so the ledger keeps only its text.")
            encoded = self._serializer.dumps_typed({**value, "output": None})
        self._end(owner, lambda execute: execute(_COMPLETE, _digest(key), owner, self._keep, *encoded))

    def release(self, key: str, owner: str) -> None:
        self._end(owner, lambda execute: execute(_RELEASE, _digest(key), owner))

    def abandon(self, key: str, owner: str) -> None:
        self._end(owner, lambda execute: execute(_ABANDON, _digest(key), owner))

    def _end(self, owner: str, write: Callable[[Execute], object]) -> None:
        """Never raises: that would lose the worker's result. The lease runs out, which is safe."""
        try:
            for wait in (*_RETRY_WAITS, None):
                try:
                    with self.database.connect() as execute:
                        write(execute)
                    return
                except LedgerError as error:
                    if wait is None:
                        log.error("A claim could not be closed, and will read as unknown. %s", error)
                    else:
                        time.sleep(wait)
        finally:
            self._renewals.pop(owner).set()

    def _renew(self, key: str, owner: str, ended: threading.Event) -> None:
        while not ended.wait(self._lease / 3):
            try:
                with self.database.connect() as execute:
                    execute(_RENEW, self._lease, self._keep, _digest(key), owner)
            except LedgerError as error:
                log.warning("A lease could not be renewed. %s", error)

    def _maintain(self, execute: Execute) -> None:
        if not self._is_ready:
            self._prepare(execute)
            self._is_ready = True
        if time.monotonic() >= self._next_purge:
            self._next_purge = time.monotonic() + min(_PURGE_EVERY, self._keep)
            execute(_PURGE)

    def _prepare(self, execute: Execute) -> None:
        for statement in self.database.begin_alone:
            execute(statement)
        if not execute(self.database.has_table, "handoff_gate_version").fetchone():
            for statement in (*_SCHEMA, "CREATE TABLE handoff_gate_version (version INTEGER NOT NULL)"):
                execute(statement)
            execute("INSERT INTO handoff_gate_version VALUES (?)", VERSION)
        (version,) = execute("SELECT max(version) FROM handoff_gate_version").fetchone()
        execute("COMMIT")
        if version != VERSION:
            raise LedgerError(
                f"The ledger at {self.database.label} has version {version}, and this release reads "
                f"version {VERSION}. Upgrade handoff-gate."
            )


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
