"""Figures, text and tables for people. One `Table` is shown both in the terminal and on a page."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, log10
from os.path import commonprefix
from typing import Any, Self

from handoff_gate_evals.secrets.names import is_secret

UNKNOWN = "-"
TIMES = "\N{MULTIPLICATION SIGN}"
# Control codes, lone surrogates, and the marks that reorder text on screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Cell(str):
    """A cell's text, with what only a page can show: a link, a tone, and the figure that it sorts by."""

    link: str
    tone: str
    order: float | None

    def __new__(cls, text: str, *, link: str = "", tone: str = "", order: float | None = None) -> Self:
        cell = super().__new__(cls, text)
        cell.link, cell.tone, cell.order = link, tone, order
        return cell


@dataclass(frozen=True)
class Table:
    """Cells are text. The first `labels` columns and those named in `prose` align left, the rest right."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    labels: int = 1
    prose: Sequence[str] = ()
    badges: Sequence[str] = ()
    """The columns whose cells list kinds, with commas between. A page can filter by each kind."""
    longest: Mapping[str, int] = field(default_factory=dict)
    """The characters to which a page shortens a column of labels. Search and hover use the whole name."""
    id: str = ""
    """The table's address on a page. By default it is made from the title."""
    keys: Sequence[str] = ()
    """Each row's name in its address. By default it is the row's labels."""
    details: Sequence[str] = ()
    """For each row, the markup that it opens to on a page."""

    def is_text(self, column: int) -> bool:
        name = self.columns[column]
        return column < self.labels or name in self.prose or name in self.badges


Columns = Mapping[str, Callable[[Any], str]]
"""For each column's heading, the function that makes its cell from a row's figures."""


def table_of(
    title: str,
    label: str | Sequence[str],
    rows: Mapping[Any, Any],
    columns: Columns,
    note: str = "",
    prose: Sequence[str] = (),
) -> Table:
    """A table with a row for each entry of `rows`, without the columns and rows that are wholly unknown.

    `label` heads the column of the entries' keys. With several labels, each key is a tuple of as many names.
    """
    labels, keys = ([label], [[key] for key in rows]) if isinstance(label, str) else (label, list(rows))
    cells = {name: [cell(row) for row in rows.values()] for name, cell in columns.items()}
    cells = {name: column for name, column in cells.items() if set(column) - {UNKNOWN}}
    filled = [[*key, *row] for key, *row in zip(keys, *cells.values(), strict=True) if set(row) - {UNKNOWN}]
    return Table(title, [*labels, *cells], filled, note, len(labels), prose)


def count_of(key: str) -> Callable[[Mapping[str, Any]], str]:
    """A column for `table_of` that shows one whole number."""
    return lambda row: number(row[key])


def plain(text: object) -> str:
    """Text that cannot drive a terminal: control codes are spelled out. Tabs and line feeds stay."""
    if (text := str(text)).isprintable():
        return text
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: object, limit: int = 200) -> str:
    return clip(" ".join(plain(text).split()), limit)


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def shortened(name: str, limit: int) -> str:
    """A name without its middle. Long names, such as paths and ids, tend to differ at the end."""
    start = limit // 3
    return name if len(name) <= limit else f"{name[:start]}…{name[start + 1 - limit :]}"


def distinct_names(names: Iterable[str], limit: int) -> dict[str, str]:
    """Each name with a short form that no other has. Names that would look alike show where they differ."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(shortened(name, limit), []).append(name)
    short_forms: dict[str, str] = {}
    taken = set(alike)
    for short, group in alike.items():
        if len(group) == 1:
            short_forms[group[0]] = short
            continue
        start = max(len(commonprefix(group)) - limit // 3, 0)  # noqa: RUF071 (They are names, not paths.)
        for place, name in enumerate(group, 1):
            form = name if len(name) <= limit else clip("…" * bool(start) + name[start:], limit)
            while form in taken and form != name:
                form += f" ({place})"
            taken.add(form)
            short_forms[name] = form
    return short_forms


def without_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, less its credentials."""
    return {name: value for name, value in arguments.items() if not is_secret(name, value)}


def number(value: float | None, digits: int = 0, *, sign: bool = False) -> str:
    if value is None or value != value:
        return UNKNOWN
    return f"{value:{'+' if sign and round(value, digits) else ''}z,.{digits}f}"


def about(value: float) -> float:
    """An estimate, to two significant digits."""
    return float(f"{value:.2g}")


def percent(share: float | None, digits: int = 0) -> str:
    """A share between 0 and 1, as a percentage."""
    return UNKNOWN if share is None or share != share else f"{share:z.{digits}%}"


def times(ratio: float | None, digits: int = 2) -> str:
    return UNKNOWN if ratio is None or ratio != ratio else number(ratio, digits) + TIMES


def dollars(amount: float | None) -> str:
    return UNKNOWN if amount is None or amount != amount else f"${amount:,.{2 if amount >= 1 else 4}f}"


def points(share: float | None, digits: int = 1) -> str:
    """A difference between two shares, in percentage points and with its sign."""
    return number(None if share is None else 100 * share, digits, sign=True)


def out_of(part: int | None, whole: int) -> str:
    return UNKNOWN if part is None or not whole else f"{part:,}/{whole:,}"


def p_value(p: float | None) -> str:
    """Two significant digits, and more where two would hide the side of 0.05 on which it lies."""
    if p is None:
        return UNKNOWN
    if p < 0.001:
        return "<0.001"
    return f"{p:.4f}" if 0.049 < p < 0.051 else f"{p:.2g}"


def interval(bounds: Sequence[float] | None, scale: float = 1, digits: int = 2, *, sign: bool = False) -> str:
    """Writes bounds as "0.76 to 1.18".

    A bound that is close to a tie gets more digits, so that rounding does not seem to reach the tie.
    """
    if not bounds:
        return UNKNOWN
    low, high = (scale * bound for bound in bounds)
    if not sign and (0 < 1 - high < 0.005 or 0 < low - 1 < 0.005):
        digits += 2
    if sign and 0 < min(abs(low), abs(high)) < 0.5 / 10**digits:
        digits = ceil(-log10(min(abs(low), abs(high))))
    upper = "over 1,000" if high > 1000 else number(high, digits, sign=sign)
    return f"{number(low, digits, sign=sign)} to {upper}"


def with_interval(value: float | None, bounds: Sequence[float] | None, show: Callable[[float], str]) -> str:
    """Writes a value with its bounds and one unit, as in "80% (38 to 96)"."""
    if value is None:
        return UNKNOWN
    if not bounds:
        return show(value)
    low, high = (show(bound).rstrip("%" + TIMES) for bound in bounds)
    return f"{show(value)} ({low} to {high})"


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun, as in "1 task" or "1,200 tasks"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """Writes names as "a, b and c", or as "a, b, c, d and 7 more"."""
    shown = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
