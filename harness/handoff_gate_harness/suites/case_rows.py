"""Reads a case from its columns, so that a row of JSON, of a CSV file and of a workbook mean the same."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any
from unicodedata import normalize

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.files.tables import REMARKS, read_table
from handoff_gate_evals.traces.json_text import encodable
from handoff_gate_harness.suites.expected_calls import CallPattern, read_calls

MAX_BYTES = 64 * 2**20
MAX_CASES = 100_000
MORE_COLUMNS = ("expected_calls", "forbidden_calls", "config")
_HEADINGS = {
    "id": ("id", "caseid", "taskid"),
    "input": ("input", "question", "prompt", "instruction", "query"),
    "expected": ("expected", "expectedoutput", "expectedanswer", "target", "reference", "answer"),
    **{column: (column.replace("_", ""),) for column in MORE_COLUMNS},
}
"""What each column may be called, in order of preference, without case or punctuation."""
_ONE_FIELD = re.compile(r"(input|config) ?\. ?(.+)", re.IGNORECASE)
_OTHER_WORDS_FOR_CALLS = re.compile(
    r"(?:(?P<expected>expect(?:ed)?)|forbid(?:den)?)(?:tools?|toolcalls?|calls?)|forbid(?:den)?"
)
_STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u201e", '"""')


@dataclass(frozen=True)
class CaseRow:
    """One case, as its source gives it."""

    where: str
    id: str
    input: Any
    """Text, a list of the user's turns or of messages, or an object of state keys."""
    expected: Any
    expected_calls: Sequence[CallPattern]
    forbidden_calls: Sequence[CallPattern]
    fields: dict[str, Any]
    """More keys for the graph's input, from the columns `input.<key>`."""
    config: dict[str, Any]
    cells: dict[str, Any]
    """Every column under its own heading, for a user's judge, reset or `on_interrupt`."""
    unread: Sequence[str]
    """The headings of the cells that none of the above holds."""


def file_rows(path: Path) -> Iterator[CaseRow]:
    table = read_table(
        path, lambda header: "input" in _columns(*header), needs="`input`", max_bytes=MAX_BYTES, as_shown=True
    )
    columns = _columns(*table.header)
    if "input" not in columns and table.rows:
        raise InputError(f"{path} has no key `input`; give one to each case.")
    if len(table.rows) > MAX_CASES:
        raise InputError(f"{path} has over {MAX_CASES:,} cases, which is the limit; split it.")
    if twice := next((name for name in columns.values() if table.header.count(name) > 1), None):
        raise InputError(f"{path} has two columns named '{twice}'; keep one.")
    for number, row in table.rows:
        where = f"{path}, row {number}"
        cells = {heading: cell for heading, cell in zip(table.header, row, strict=True) if heading}
        is_remark = str(row[0]).lstrip().startswith(REMARKS) and not any(map(plain_cell, row[1:]))
        if is_remark and plain_cell(cells[columns["input"]]) is None:
            continue
        if table.format != "json":
            cells[columns["input"]] = _turns_in(cells[columns["input"]], where)
        yield read_row(where, cells)


def read_row(where: str, given: Mapping[str, Any]) -> CaseRow:
    """Raises `InputError`, which starts with `where`, for a cell or a heading that cannot be meant."""
    columns, cells = _columns(*given), {heading: plain_cell(cell) for heading, cell in given.items()}
    own = {column: cells[heading] for column, heading in columns.items()}
    if own.get("input") is None:
        raise InputError(f"{where} has no input; add one, or remove the row.")
    config = _decoded(own.get("config"), where, "config") or {}
    if not isinstance(config, dict):
        raise InputError(f'{where}: config is no object; write one, as in {{"user_id": "u7"}}.')
    fields: dict[str, dict[str, Any]] = {"input": {}, "config": dict(config)}
    unread = []
    for heading in (name for name in cells if name not in columns.values() and cells[name] is not None):
        if one := _ONE_FIELD.fullmatch(heading):
            # A heading that was restyled as a whole, such as "Config.User Id", stands for the usual key.
            table, key = one.groups()
            if not (table.islower() or re.search("[a-z][A-Z]", key)):
                key = re.sub(r"\s+", "_", key.lower())
            fields[table.lower()][key] = given[heading] if _is_number(given[heading]) else cells[heading]
        elif meant := _misspelling_of(heading):
            raise InputError(f"{where}: there is no column '{heading}'; rename it to {meant}.")
        else:
            unread.append(heading)
    expected_calls, forbidden_calls = (
        read_calls(_decoded(own.get(column), where, column), f"{where}: {column}", column)
        for column in ("expected_calls", "forbidden_calls")
    )
    return CaseRow(
        where=where,
        id=str(own.get("id") or ""),
        input=own["input"],
        expected=own.get("expected"),
        expected_calls=expected_calls,
        forbidden_calls=forbidden_calls,
        fields=fields["input"],
        config=fields["config"],
        cells=cells,
        unread=unread,
    )


def require_no_lost_check(row: CaseRow) -> None:
    """Refuses a heading that looks like a misnamed check, which would otherwise be ignored.

    Call it only for a row that no judge of the user's reads.
    """
    for heading in row.unread:
        if meant := _check_meant_by(heading, has_expected=row.expected is not None):
            raise InputError(f"{row.where}: no judge reads '{heading}'; rename it to {meant}, or remove it.")


@lru_cache(maxsize=256)
def _check_meant_by(heading: str, *, has_expected: bool) -> str | None:
    if calls := _OTHER_WORDS_FOR_CALLS.fullmatch(_plain(heading)):
        return "expected_calls" if calls["expected"] else "forbidden_calls"
    if not has_expected and get_close_matches(_plain(heading), ["expected"], cutoff=0.82):
        return "expected"
    return None


def plain_cell(value: Any) -> Any:
    """A value as text, so that a workbook, JSON and CSV read alike. Lists and objects stay; blank is None."""
    if isinstance(value, dict | list | tuple) or value is None:
        return (list(value) if isinstance(value, tuple) else value) or None
    if isinstance(value, float):
        value = f"{value:.15g}"
    text = re.sub(r"\r+\n?", "\n", str(value).lower() if isinstance(value, bool) else str(value))
    return normalize("NFC", encodable(text)).strip() or None


def _is_number(value: Any) -> bool:
    """Only JSON gives numbers and bools, and a graph is to get them as they were written."""
    return isinstance(value, int | float)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", normalize("NFKC", heading).casefold())


@lru_cache(maxsize=256)
def _columns(*header: str) -> dict[str, str]:
    """The heading of each of our columns that is there."""
    headings = {_plain(heading): heading for heading in reversed(header)}
    found = {column: [name for name in names if name in headings] for column, names in _HEADINGS.items()}
    return {column: headings[names[0]] for column, names in found.items() if names}


@lru_cache(maxsize=256)
def _misspelling_of(heading: str) -> str | None:
    """A misspelt `forbidden_calls` would pass every case, so a near miss is an error and no mere note."""
    names = {_plain(column): column for column in MORE_COLUMNS}
    near = get_close_matches(_plain(heading), names, n=1, cutoff=0.82)
    is_another_word = near == ["config"] and len(_plain(heading)) > len("configs")  # As `config_id` is.
    return names[near[0]] if near and not is_another_word else None


def _turns_in(cell: Any, where: str) -> Any:
    """A cell that starts like a JSON list of strings or of messages is one. Any other is one turn."""
    text = plain_cell(cell) or ""
    if re.fullmatch(r'(?s)\[\s*(["\u201c\u201e]|\{\s*"role").*\]|\{\s*"messages".*\}', text):
        return _decoded(text, where, "the input")
    return cell


def _decoded(cell: Any, where: str, column: str) -> Any:
    """The JSON in a cell. Text that does not start like JSON stays text."""
    if not (isinstance(cell, str) and cell.startswith(("[", "{"))):
        return cell
    if '"' not in cell:  # A spreadsheet has made the quotes curly as they were typed.
        cell = cell.translate(_STRAIGHT_QUOTES)
    try:
        return json.loads(cell.replace("\N{NO-BREAK SPACE}", " "), strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {column} is not valid JSON ({error}); correct it.") from None
