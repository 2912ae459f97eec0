"""The little that differs between SQLite and PostgreSQL.

Each operation has a connection of its own: that is safe across threads, forks and server restarts,
and costs little beside a worker.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from handoff_gate._errors import GateError, LedgerError

Execute = Callable[..., Any]
"""Takes a statement and its parameters, and gives a cursor."""

_TIMEOUT = 10


@dataclass(frozen=True, kw_only=True)
class Database:
    label: str
    """Names the database in messages, with no password."""
    open: Callable[[], Any] = field(repr=False)
    errors: tuple[type[Exception], ...]
    placeholder: str
    now: str
    bytes: str
    begin_alone: tuple[str, ...]
    """Starts a transaction that only one process at a time can be in."""
    has_table: str

    @contextmanager
    def connect(self) -> Iterator[Execute]:
        def execute(statement: str, *parameters: object) -> Any:
            sql = statement.format(now=self.now, bytes=self.bytes).replace("?", self.placeholder)
            return connection.execute(sql, parameters)

        try:
            with closing(self.open()) as connection:
                yield execute
        except self.errors as error:
            cause = " ".join(str(error).split())
            raise LedgerError(f"The ledger at {self.label} cannot be used: {cause}") from error


def database_at(url: object) -> Database:
    scheme, separator, rest = str(url).partition("://")
    if scheme == "sqlite" and rest.startswith("/") and rest[1:] not in ("", ":memory:"):
        return _sqlite(Path(rest[1:]).expanduser().absolute())
    if scheme in ("postgresql", "postgres"):
        return _postgres(str(url))
    given = f"a {scheme}:// URL" if separator and scheme != "sqlite" else "what was given"
    raise GateError(f"A ledger is sqlite:///FILE or postgresql://..., and {given} is neither.")


def _sqlite(path: Path) -> Database:
    def open_file() -> sqlite3.Connection:
        path.parent.mkdir(parents=True, exist_ok=True)
        return sqlite3.connect(path, timeout=_TIMEOUT, isolation_level=None)

    return Database(
        label=str(path),
        open=open_file,
        errors=(sqlite3.Error, OSError),
        placeholder="?",
        now="((julianday('now') - 2440587.5) * 86400)",
        bytes="BLOB",
        begin_alone=("BEGIN IMMEDIATE",),
        has_table="SELECT 1 FROM sqlite_master WHERE name = ?",
    )


def _postgres(url: str) -> Database:
    try:
        import psycopg
    except ImportError:
        raise GateError('A PostgreSQL ledger needs psycopg: pip install "psycopg[binary]".') from None
    try:
        settings: dict[str, Any] = {"connect_timeout": _TIMEOUT, **psycopg.conninfo.conninfo_to_dict(url)}
    except psycopg.Error:  # its message may quote the password
        raise GateError("The ledger's postgresql:// URL is malformed. Percent-encode its password.") from None
    return Database(
        label=f"postgresql://{str(settings.get('host', '')).rpartition('@')[2]}/{settings.get('dbname', '')}",
        open=lambda: psycopg.connect(autocommit=True, **settings),
        errors=(psycopg.Error,),
        placeholder="%s",
        now="extract(epoch FROM clock_timestamp())::float8",
        bytes="BYTEA",
        begin_alone=("BEGIN", "SELECT pg_advisory_xact_lock(hashtext('handoff_gate'))"),
        has_table="SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = ANY (current_schemas(false))",
    )
