"""Reading a user's text or CSV file, however it was saved. Everything here streams."""

import csv
import gzip
import io
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, cast

from charset_normalizer import from_bytes

from handoff_gate_evals.errors import InputError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

File = Path | zipfile.Path
"""A file on disk, or in an archive."""

MAX_EXPANSION = 200
"""How many times its own size a compressed file may unpack to, once that is over `ALWAYS_UNPACKED`."""
ALWAYS_UNPACKED = 24 * 2**20
HEADER_SEARCH_LINES = 50
MAX_CELL_CHARS = 64 * 2**20
_HEAD_BYTES = 4 * 2**20
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
"""The strictest comes first, since nearly any bytes are valid Windows-1252."""
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook; save the sheet as CSV",
    b"%PDF-": "a PDF; export the data as CSV or JSON",
    b"PAR1": "a Parquet file; export the data as CSV or JSON",
}


@contextmanager
def open_text(path: File) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16, UTF-32 or Windows-1252 text, gzipped or not, with line ends left as they are.

    The first 4 MB decide the encoding. It never seeks, so a pipe works. A failure to read, also inside
    the `with` block, is an `InputError`.
    """
    try:
        with ExitStack() as stack:
            raw = cast(io.BufferedReader, stack.enter_context(path.open("rb")))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = io.BufferedReader(_Unpacked(stack.enter_context(gzip.GzipFile(fileobj=raw)), path))
            head = raw.read(_HEAD_BYTES)
            whole = io.BufferedReader(_Rejoined(head, raw), 2**17)
            yield stack.enter_context(io.TextIOWrapper(whole, _encoding(head, path), newline=""))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not {error.encoding} throughout; save it as UTF-8.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut short or damaged ({error}); copy or export it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}; check the path.") from error


def check_expansion(path: File, unpacked: int, packed: int) -> None:
    if unpacked > max(ALWAYS_UNPACKED, MAX_EXPANSION * packed):
        raise InputError(
            f"{path} unpacks to more than the limit of {MAX_EXPANSION} times its size; "
            "if you trust it, unpack it yourself."
        )


class _Unpacked(io.RawIOBase):
    """A gzip stream that stops at the limit of expansion. Only reading it tells how large it is."""

    def __init__(self, stream: gzip.GzipFile, path: File) -> None:
        self._stream, self._path = stream, path
        on_disk = path if isinstance(path, Path) else Path(str(path.root.filename))
        self._packed = on_disk.stat().st_size if on_disk.is_file() else None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        size = self._stream.readinto(buffer)
        if self._packed is not None:  # A pipe has no size.
            check_expansion(self._path, self._stream.tell(), self._packed)
        return size


def _encoding(head: bytes, path: File) -> str:
    for signature, what in _NOT_TEXT.items():
        if head.startswith(signature):
            raise InputError(f"{path} is {what}.")
    # Data need not look like prose, so no reading is ruled out for its looks: a column of ticks is UTF-8.
    matches = from_bytes(_whole_characters(head), cp_isolation=_ENCODINGS, threshold=inf)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match)[:64]:
        raise InputError(f"{path} is not a text file in a usual encoding; save it as UTF-8 CSV or JSON.")
    return "utf_8_sig" if head.startswith(BOM_UTF8) else match.encoding


def _whole_characters(head: bytes) -> bytes:
    """End a head after plain ASCII, such as a line end. One cut inside a character is no longer UTF-8."""
    if len(head) < _HEAD_BYTES:
        return head
    return head[: next((end for end in range(len(head), 0, -4) if head[end - 2 : end].isascii()), 0)]


class _Rejoined(io.RawIOBase):
    """The head that was already read, and then the rest of the stream."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)


@dataclass(frozen=True)
class Delimited:
    """A CSV or TSV table whose rows are still to be read."""

    header: list[str]
    delimiter: str
    rows: Iterator[tuple[int, list[str]]]
    """Each row's number as a spreadsheet shows it, and exactly one cell for each column."""


def read_delimited(
    lines: Iterable[str], path: File, is_header: Callable[[list[str]], bool], *, is_export: bool = False
) -> Delimited | None:
    """Find the header and its delimiter below any title. None when the first lines hold no header.

    Blank rows and repeats of the header are skipped. `is_header` gets a line's cells, stripped.
    A person may leave out a row's last cells; an export that ends in such a row was cut short.
    """
    lines = iter(lines)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), 1):
        for delimiter in _DELIMITERS:
            try:
                header = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            except csv.Error:
                continue
            if is_header(header):
                return Delimited(header, delimiter, _rows(lines, path, header, delimiter, number, is_export))
    return None


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def _rows(
    lines: Iterator[str], path: File, header: list[str], delimiter: str, number: int, is_export: bool
) -> Iterator[tuple[int, list[str]]]:
    width, line = len(header), ""
    try:
        for cells in csv.reader(
            (line := each for each in lines), delimiter=delimiter, skipinitialspace=True, strict=True
        ):
            number += 1
            if not any(map(_filled, cells)) or (cells[0].endswith(header[0]) and _names(cells) == header):
                continue
            if len(cells) != width:
                if any(map(_filled, cells[width:])):
                    raise InputError(
                        f"{path}, row {number}: {len(cells)} cells under {width} columns; "
                        f"put quotes around any value that holds {delimiter!r}."
                    )
                if is_export and len(cells) < width and not line.endswith(("\r", "\n")):
                    raise InputError(f"{path}, row {number}: the file is cut short here; export it again.")
                cells = list(islice(chain(cells, [""] * width), width))
            yield number, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: {error}; the file is cut short, a quote is not closed, "
            f"or a cell is over {MAX_CELL_CHARS // 2**20} MB. Export it again."
        ) from error


def _filled(cell: str) -> bool:
    return bool(cell.strip(" \t\xa0\x1a"))  # \x1a ends files written by some Windows tools
