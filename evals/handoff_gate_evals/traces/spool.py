"""Gathers rows that come in any order into traces. They wait on disk, so memory holds one trace at a time."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryFile, gettempdir
from typing import IO, NamedTuple, Self

import msgspec
from msgspec.structs import astuple
from zstandard import ZstdCompressor, ZstdDecompressor

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.traces.assembly import GRAPH_TYPES, assemble
from handoff_gate_evals.traces.json_rows import TOO_DEEP
from handoff_gate_evals.traces.json_text import without_half_emoji
from handoff_gate_evals.traces.model import Trace
from handoff_gate_evals.traces.rows import Metadata, RowError, StoredRow, TraceRow

_IN_MEMORY = 16 * 2**20
_KEY = re.compile(rb"[ps]k-lf-[\w-]+")


_ENCODER = msgspec.json.Encoder(enc_hook=str)
_DECODER = msgspec.json.Decoder(StoredRow)


class PackedTrace(NamedTuple):
    """The rows of one trace, still encoded: small to keep, and quick to send to another process."""

    id: str
    data: bytes

    def unpack(self) -> Trace:
        has_key = self.data.rfind(b"k-lf-") >= 0  # From the right, ids with dashes slow the search less.
        data = _KEY.sub(b"[key]", self.data) if has_key else self.data
        return assemble(_decode(data, self.id))


class Spool:
    """Use it as a context manager: add every row, then read `traces()` once."""

    def __init__(self) -> None:
        self.rows = 0
        self.trace_ids: set[str] = set()
        """The traces that have an observation."""
        self._stack = ExitStack()
        self._file: IO[bytes] | None = None
        # Rows repeat one another, so compressing them costs less than writing them out whole.
        self._compressor, self._decompressor = ZstdCompressor(level=-1), ZstdDecompressor()
        self._pending: dict[str, list[bytes]] = defaultdict(list)
        self._pending_size = 0
        self._places: dict[str, array[int]] = defaultdict(partial(array, "q"))
        """For each trace, the offset and then the size of each piece of it in the file."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, rows: Iterable[TraceRow]) -> None:
        pending, encode = self._pending, _ENCODER.encode
        for row in rows:
            self.rows += 1
            if row.type:
                self.trace_ids.add(row.trace_id)
            graph_output: tuple[msgspec.Raw, ...] = ()
            if row.type in GRAPH_TYPES:
                if row.parent_observation_id and (row.type == "CHAIN" or _is_graph_node(row.metadata)):
                    row.input = None
                if type(row.output) is msgspec.Raw and memoryview(row.output)[0] in b"{[":
                    graph_output, row.output = (row.output,), None
            try:
                data = encode(astuple(row) + graph_output)
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            pending[row.trace_id].append(data)
            self._pending_size += len(data)
        if self._pending_size > _IN_MEMORY:
            self._flush()

    def traces(self) -> Iterator[PackedTrace]:
        """Yields the traces in the order of their ids. A trace with no observation is left out."""
        for trace_id in sorted(self.trace_ids):
            places = self._places.pop(trace_id, ())
            stored = map(self._read, places[::2], places[1::2])
            yield PackedTrace(trace_id, b"".join([*stored, *self._pending.pop(trace_id, ())]))

    def _flush(self) -> None:
        try:
            file = self._file = self._file or self._stack.enter_context(TemporaryFile())  # noqa: SIM115
            offset = file.tell()
            for trace_id, rows in self._pending.items():
                size = file.write(self._compressor.compress(b"".join(rows)))
                self._places[trace_id].extend((offset, size))
                offset += size
            file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep rows in {gettempdir()} ({error.strerror}); set TMPDIR to a folder with room."
            ) from error
        self._pending.clear()
        self._pending_size = 0

    def _read(self, offset: int, size: int) -> bytes:
        assert self._file
        self._file.seek(offset)
        return self._decompressor.decompress(self._file.read(size))


def _is_graph_node(metadata: Metadata | str | None) -> bool:
    """The input of a LangGraph node is the whole history again. That of another agent is its goal."""
    return (
        "langgraph_step" in metadata
        if isinstance(metadata, str)
        else bool(metadata and metadata.langgraph_step)
    )


def _decode(data: bytes, trace_id: str) -> list[StoredRow]:
    """Inputs and outputs may be decoded here for the first time."""
    try:
        try:
            return _DECODER.decode_lines(data)
        except msgspec.DecodeError:
            return _DECODER.decode_lines(without_half_emoji(data.decode()))
    except RecursionError:
        raise InputError(f"Trace {trace_id}: {TOO_DEEP}.") from None
    except msgspec.DecodeError as error:
        raise InputError(f"Trace {trace_id} holds JSON that cannot be read ({error}); remove it.") from None
