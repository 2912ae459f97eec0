"""Gathers rows that come in any order into traces. They wait on disk, so memory holds one trace at a time."""

import re
from array import array
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, Self

import orjson

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.langfuse.json_rows import TOO_DEEP
from handoff_gate_evals.langfuse.rows import Row, RowError
from handoff_gate_evals.langfuse.times import unwrap_clock
from handoff_gate_evals.trace import Observation, Trace

_IN_MEMORY = 32 * 2**20
_KEY = re.compile(rb"[ps]k-lf-[\w-]+")


class Spool:
    """Use it as a context manager: add every row, then read `traces()`."""

    def __init__(self) -> None:
        self.observations = 0
        self.trace_rows = 0
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed by __exit__)
        self._size = 0
        self._places: dict[str, array[int]] = {}
        """For each trace, the offset and the size of each of its rows."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, row: Row) -> None:
        try:
            data = orjson.dumps(row[1:], default=str)
        except orjson.JSONEncodeError:
            raise RowError(TOO_DEEP) from None
        if b"k-lf-" in data:
            data = _KEY.sub(b"[key]", data)
        try:
            self._file.write(data)
        except OSError as error:
            raise InputError(
                f"Cannot keep rows in {gettempdir()} ({error.strerror}); set TMPDIR to a folder with room."
            ) from error
        if (places := self._places.get(row.trace_id)) is None:
            places = self._places[row.trace_id] = array("q")
        places.extend((self._size, len(data)))
        self._size += len(data)
        if row.observation:
            self.observations += 1
        else:
            self.trace_rows += 1

    def traces(self) -> Iterator[Trace]:
        """In the order of their ids. A trace with no observation is left out."""
        for trace_id in sorted(self._places):
            places, rows = self._places[trace_id], []
            for offset, size in zip(places[::2], places[1::2], strict=True):
                self._file.seek(offset)
                rows.append(orjson.loads(self._file.read(size)))
            if trace := _assemble(trace_id, rows):
                yield trace


def _assemble(trace_id: str, rows: list[list[Any]]) -> Trace | None:
    names, sessions, tags, found, requests = zip(*rows, strict=True)
    # Older servers give every generation an empty list of calls, so one must be filled to trust the rest.
    if any(requests):
        for fields, calls in zip(found, requests, strict=True):
            if calls is not None:
                fields["output"] = {"role": "assistant", "tool_calls": calls}
    by_id: dict[str, dict[str, Any]] = {}
    for fields in filter(None, found):
        other = by_id.get(fields["id"])
        by_id[fields["id"]] = max(fields, other, key=_fullness) if other else fields
    if not by_id:
        return None
    observations = [Observation(**fields) for fields in by_id.values()]
    unwrap_clock(observations)
    return Trace(
        id=trace_id,
        name=min(filter(None, names), default=None),
        session_id=min(filter(None, sessions), default=None),
        tags=sorted(set().union(*tags)),
        observations=observations,
    )


def _fullness(fields: dict[str, Any]) -> tuple[bool, bool, int, bytes]:
    """Exports overlap, and may have caught an observation before it ended."""
    data = orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)
    return fields["end"] is not None, fields["usage"] is not None, len(data), data
