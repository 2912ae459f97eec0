"""Figures, terminal tables and plots."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from handoff_gate_evals import InputError
from handoff_gate_evals.display import formats, plots
from handoff_gate_evals.display.formats import Table
from handoff_gate_evals.display.page import write_page
from handoff_gate_evals.display.terminal import print_table, print_text


def shown(table, width):
    console = Console(file=io.StringIO(), width=width)
    print_table(console, table)
    return console.file.getvalue()


def test_figures():
    assert [formats.number(v, 1, sign=True) for v in (1234.56, -0.01, None)] == ["+1,234.6", "0.0", "-"]
    assert [formats.percent(0.286), formats.percent(float("nan"))] == ["29%", "-"]
    assert [formats.dollars(0.01234), formats.dollars(1200)] == ["$0.0123", "$1,200.00"]
    assert [formats.listed(list("abcdef")[:n]) for n in (1, 2, 6)] == [
        "a",
        "a and b",
        "a, b, c, d and 2 more",
    ]


@given(st.text(st.characters(max_codepoint=0x2100) | st.sampled_from("\x1b\x9b\r\u202e\ud800")))
def test_no_text_can_drive_a_terminal(text):
    assert not set(formats.plain(text)) & set("\x1b\x9b\r\x07\x08\u202e\ud800")
    assert "\n" not in formats.one_line(text)


def test_markup_in_a_cell_is_text():
    assert "[red]x[/] :smile: \\x1b[2J" in shown(Table("T", ["a"], [["[red]x[/] :smile: \x1b[2J"]]), 80)


@pytest.mark.parametrize("width", [40, 60, 80])
def test_a_narrow_terminal_wraps_text_and_keeps_figures_whole(width):
    row = ["a_rather_long_arm_name", "many words " * 12, "1,234,567"]
    text = shown(Table("T", ["arm", "why", "mean tokens"], [row], prose=["why"]), width)
    assert max(map(len, text.splitlines())) <= width
    assert "1,234,567" in text
    assert text.count("words") == 12


def test_an_ascii_terminal_gets_ascii():
    raw = io.BytesIO()
    file = io.TextIOWrapper(raw, "ascii", write_through=True)
    print_text(Console(file=file), f"{formats.times(1.5)} café")
    assert raw.getvalue().strip() == b"1.50x caf\\xe9"


@given(st.lists(st.floats(1e-3, 1e9), min_size=1, max_size=4), st.booleans())
def test_an_axis_holds_its_values_and_a_few_ticks(values, log):
    axis = plots.Axis.around(values, log=log)
    assert all(0 < axis.at(value) < 100 for value in values)
    assert 1 <= len(axis.ticks()) <= 5


def test_a_plot_with_no_data_is_empty():
    assert plots.interval_plot([plots.Estimate("a", None, None, "")]) == ""
    assert plots.bar_plot({"a": [0]}, ["x"]) == plots.paired_plot([], "x", "y") == ""


def test_a_page_that_cannot_be_written_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="Cannot write"):
        write_page(tmp_path, "")


def test_columns_move_together_before_a_short_label_is_broken():
    table = Table("T", ["arm", "passed", "tokens"], [["do_nothing", "0/3", "123,456"]])
    assert shown(table, 26).splitlines()[-1] == "do_nothing    0/3 123,456"
