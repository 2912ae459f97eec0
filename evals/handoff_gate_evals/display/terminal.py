"""Printing to a terminal. Whatever the console's settings, text from files and models stays text."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from handoff_gate_evals.display.formats import TIMES, Table, one_line, plain

_ASCII = str.maketrans({TIMES: "x", "…": "...", "→": "->", "·": "|"})


def print_text(console: Console, text: str, style: str = "", *, indent: int = 0, hanging: int = 0) -> None:
    """A wrapped paragraph. Lines after the first are indented by `hanging` more."""
    lines = _text(console, plain(text), style).wrap(console, max(console.width - indent - hanging, 1))
    for number, line in enumerate(lines):
        line.pad_left(indent + hanging * bool(number))
        _print_line(console, line)


def print_command(console: Console, command: str) -> None:
    """On one line, however long, so that it can be copied."""
    _print_line(console, _text(console, f"  {one_line(command, 2000)}", "cyan"))


def _print_line(console: Console, line: Text) -> None:
    line.rstrip()
    console.print(line, soft_wrap=True)


def print_heading(console: Console, title: str) -> None:
    console.print()
    print_text(console, title, "bold")


def print_table(console: Console, table: Table) -> None:
    """A table under its title, unless it has no rows. In a narrow terminal, text wraps before figures do."""
    if not table.rows:
        return
    print_heading(console, table.title)
    rows = [[_text(console, one_line(cell, 400)) for cell in row] for row in table.rows]
    widths, gap = _layout(console, table, rows)
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    for index, name in enumerate(table.columns):
        heading = _text(console, plain(name))
        grid.add_column(heading, justify="left" if table.is_text(index) else "right", overflow="fold")
    for column, width in zip(grid.columns, widths, strict=True):
        column.width = width
    for row in rows:
        grid.add_row(*row)
    for line in console.render_lines(grid, pad=False):
        _print_line(console, Text.assemble(*((part.text, part.style or "") for part in line)))
    if table.note:
        print_text(console, table.note, "dim")


def _layout(console: Console, table: Table, rows: list[list[Text]]) -> tuple[list[int], int]:
    """Returns the columns' widths and the gap between them.

    To fit, it wraps headings, then prose, then long labels. Before it would break a figure or a short
    label, it narrows the gap.
    """
    columns = range(len(table.columns))
    cells = [max((row[index].cell_len for row in rows), default=1) for index in columns]
    words = [max(map(len, name.split()), default=1) for name in table.columns]
    widths = [max(cell, *map(len, name.split("\n"))) for cell, name in zip(cells, table.columns, strict=True)]
    unbroken = [max(cell, word) for cell, word in zip(cells, words, strict=True)]
    narrowest = [min(10, unbroken[index]) if table.is_text(index) else unbroken[index] for index in columns]
    gap = 2 if sum(narrowest) + 2 * (len(widths) - 1) <= console.width else 1
    for floors in (
        unbroken,
        [24 if table.columns[index] in table.prose else unbroken[index] for index in columns],
        narrowest,
        [1] * len(widths),
    ):
        while sum(widths) + gap * (len(widths) - 1) > console.width:
            slack, index = max((widths[index] - floors[index], index) for index in columns)
            if slack <= 0:
                break
            widths[index] -= 1
    return widths, gap


def _text(console: Console, text: str, style: str = "") -> Text:
    if not console.encoding.startswith("utf"):
        text = text.translate(_ASCII).encode(console.encoding, "backslashreplace").decode(console.encoding)
    return Text(text, style)
