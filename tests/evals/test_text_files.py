import csv
import gzip
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_evals import InputError
from handoff_gate_evals.text_files import open_text, read_delimited

TEXT = "name,note\r\ncafé,5 €\r\n"


def read(path):
    with open_text(path) as text:
        return text.read()


def table(text):
    found = read_delimited(io.StringIO(text, newline=""), Path("f.csv"), lambda names: "note" in names)
    return found and list(found.rows)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_usual_encoding_reads_the_same(tmp_path, encoding, pack):
    (tmp_path / "f").write_bytes(pack(TEXT.encode(encoding)))
    assert read(tmp_path / "f") == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PK\x03\x04...", "save the sheet as CSV"),
        (b"\0\0\0\1\2", "not a text file"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "cut short"),
        (None, "No such file"),
    ],
)
def test_what_is_not_text_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "f").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "f")


def test_rows_keep_the_numbers_that_a_spreadsheet_shows():
    text = 'A title, with a comma\n\nname;note\na;"two\nlines"\n;\nname;note\nb\n'
    assert table(text) == [(4, ["a", "two\nlines"]), (7, ["b", ""])]
    assert table("a,b\n1,2\n") is None


@pytest.mark.parametrize(("text", "cause"), [("a,1,000\n", "row 2: 3 cells"), ('a,"open\n', "row 2.*quote")])
def test_a_broken_row_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        table("name,note\n" + text)


cells = st.text(st.sampled_from('ab,;\t|"\r\n é'), max_size=6).map(lambda text: f"x{text}")


@given(st.lists(st.lists(cells, min_size=2, max_size=2), max_size=4), st.sampled_from(",;\t|"))
def test_whatever_csv_writes_is_read_back(rows, delimiter):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter).writerows([["name", "note"], *rows])
    assert [row for _, row in table(text.getvalue())] == rows
