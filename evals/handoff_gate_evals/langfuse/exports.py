"""Reading an export file. Its format is told from its content, never from its name."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from handoff_gate_evals.analysis.messages import loads
from handoff_gate_evals.display import one_line
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.langfuse.json_rows import TOO_DEEP, TOO_LARGE, JsonStream, rows_in
from handoff_gate_evals.langfuse.rows import Row, RowError, layout
from handoff_gate_evals.text_files import MAX_CELL_CHARS, open_text, read_delimited

_FIRST_LINE_CHARS = 4 * 2**20
_BLANK = " \t\r\n\ufeff\x1a"

_Values = Iterator[tuple[int, Any]]
"""Decoded values, each with the number of its row, or 0 where rows have no numbers."""


def read_export(path: Path, take: Callable[[Row], None]) -> None:
    """Hands each trace and observation in the file to `take`, which may raise `RowError`."""
    number = 0
    try:
        for number, value in _values(path):  # noqa: B007 (an error names it)
            for row in rows_in(value):
                take(row)
    except RowError as error:
        raise _at(path, number, error) from None


def starts_with(path: Path, prefix: bytes) -> bool:
    """False for a pipe, which can be read only once."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(prefix)) == prefix
    except OSError:
        return False  # reading it will say why


def _values(path: Path) -> _Values:
    if starts_with(path, b"PAR1"):
        yield from enumerate(_parquet(path), 1)
        return
    with open_text(path) as text:
        number, first = 1, text.readline(_FIRST_LINE_CHARS)
        while first and not first.strip(_BLANK):
            number, first = number + 1, text.readline(_FIRST_LINE_CHARS)
        if not first.lstrip(_BLANK).startswith(("{", "[")):
            yield from _delimited(chain(["\n"] * (number - 1), [first], _lines(text, path, number + 1)), path)
        elif _is_whole(first):
            yield from _json_lines(enumerate(chain([first], _lines(text, path, number + 1)), number), path)
        else:
            yield from ((0, value) for value in JsonStream(first.lstrip(_BLANK), text))


def _is_whole(line: str) -> bool:
    try:
        loads(line)
    except ValueError:
        return False
    return True


def _lines(text: TextIO, path: Path, number: int) -> Iterator[str]:
    while line := text.readline(MAX_CELL_CHARS + 1):
        if len(line) > MAX_CELL_CHARS:
            raise _at(path, number, TOO_LARGE)
        yield line
        number += 1


def _json_lines(lines: Iterator[tuple[int, str]], path: Path) -> _Values:
    for number, line in lines:
        if not (line := line.strip(_BLANK)):
            continue
        try:
            value = loads(line)
        except ValueError as error:
            cause = getattr(error, "msg", str(error))
            broken = f"the JSON is cut short or not valid ({cause}); export it again, or remove that line"
            raise _at(
                path, number, TOO_DEEP if "depth" in cause or "recursion" in cause else broken
            ) from None
        yield number, value


def _delimited(lines: Iterator[str], path: Path) -> _Values:
    table = read_delimited(lines, path, lambda header: layout(tuple(header)).kind != "other")
    if table:
        for number, cells in table.rows:
            yield number, dict(zip(table.header, cells, strict=True))


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # slow to load, and seldom needed

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            kind, columns = layout(tuple(file.schema_arrow.names))
            if kind != "other":
                for batch in file.iter_batches(1000, columns=[key for _, key in columns]):
                    yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise _at(
            path, 0, f"the Parquet is cut short or damaged ({one_line(error)}); copy it again"
        ) from None


def _at(path: Path, number: int, cause: object) -> InputError:
    return InputError(f"{path}{f', row {number}' if number else ''}: {cause}.")
