import gzip
from datetime import date
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from handoff_gate_harness.suites.gaia.attachment import MAX_BYTES, PAGE_CHARS, attachment_tool


async def read(path, **arguments):
    call = {"type": "tool_call", "id": "1", "name": "read_attachment", "args": arguments}
    return await attachment_tool(path).ainvoke(call)


async def lines(path):
    result = await read(path)
    assert result.status == "success", result.text
    return result.text.splitlines()[1:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "menu.txt").write_bytes("café\r\n€3".encode(encoding))
    assert await lines(tmp_path / "menu.txt") == ["café", "€3"]


async def test_a_long_file_comes_in_pages(tmp_path):
    path = tmp_path / "long.txt"
    path.write_text("a" * PAGE_CHARS + "end")
    assert (await read(path, page=2)).text == "long.txt, page 2 of 2\nend"
    assert (await read(path, page=3)).text == "long.txt ends at page 2."
    assert (await read(path, page=0)).status == "error"


def test_the_tool_runs_in_a_synchronous_graph(tmp_path):
    (tmp_path / "a.txt").write_text("plain")
    assert attachment_tool(tmp_path / "a.txt").invoke({}).endswith("plain")


async def test_an_archive_shows_each_member_and_unpacks_none_beside_it(tmp_path):
    with ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("../up.txt", "docs/README", "photo.png", "inner.zip", "__MACOSX/._up.txt"):
            archive.writestr(name, "words")
    assert await lines(tmp_path / "all.zip") == [
        *("## ../up.txt", "words", "## docs/README", "words"),
        *("## photo.png", "(This tool cannot read .png files inside an archive.)"),
        *("## inner.zip", "(This tool cannot read .zip files inside an archive.)"),
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["all.zip"]


@pytest.mark.parametrize("name", ["big.zip", "big.xlsx", "big.txt.gz"])
async def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, name):
    path, content = tmp_path / name, b"a" * (MAX_BYTES + 1)
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(content, 1))
    else:
        with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("a.txt", content)
    assert (await read(path)).text == "The file is over the limit of 20 MB, unpacked."


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.mp3", "cannot read .mp3"),
        ("a.bin", "not text"),
        ("a.zip", "damaged"),
        *(pytest.param(f"a.{kind}", "damaged", marks=pytest.mark.full) for kind in ("xlsx", "docx", "pdf")),
    ],
)
async def test_an_unreadable_file_is_an_error_for_the_agent(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"\0\0\1\2")
    result = await read(tmp_path / name)
    assert result.status == "error"
    assert message in result.text


@pytest.mark.full
async def test_a_workbook_shows_addresses_dates_fills_and_formulas(tmp_path):
    from openpyxl import Workbook
    from openpyxl.styles import PatternFill

    book = Workbook()
    book.active.append(["crates", 0, 2.5, date(2023, 4, 5), "=B1+C1"])
    book.active["B3"].fill = PatternFill("solid", fgColor="00FF00")
    book.create_sheet("Plots")["C2"] = False
    book.save(tmp_path / "a.xlsx")
    assert await lines(tmp_path / "a.xlsx") == [
        "# Sheet Sheet",
        "A1: crates | B1: 0 | C1: 2.5 | D1: 2023-04-05 | E1: =B1+C1",
        "B3: [fill #00FF00]",
        "# Sheet Plots",
        "C2: False",
    ]


@pytest.mark.full
async def test_a_word_file_keeps_its_tables_in_place(tmp_path):
    from docx import Document

    document = Document()
    document.add_paragraph("Before")
    left, right = document.add_table(1, 2).rows[0].cells
    left.text, right.text = "a", "b"
    document.add_paragraph("After")
    document.save(tmp_path / "a.docx")
    assert await lines(tmp_path / "a.docx") == ["Before", "a | b", "After"]


@pytest.mark.full
async def test_slides_show_grouped_text_and_tables(tmp_path):
    from pptx import Presentation

    deck = Presentation()
    first, second = (deck.slides.add_slide(deck.slide_layouts[6]).shapes for _ in range(2))
    first.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Crabs"
    table = second.add_table(1, 2, 0, 0, 9, 9).table
    table.cell(0, 0).text, table.cell(0, 1).text = "a", "b"
    deck.save(tmp_path / "a.pptx")
    assert await lines(tmp_path / "a.pptx") == ["# Slide 1", "Crabs", "# Slide 2", "a | b"]


@pytest.mark.full
async def test_a_pdf_says_which_pages_have_no_text(tmp_path):
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def table(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, content = PdfWriter(), DecodedStreamObject()
    page, _ = (writer.add_blank_page(200, 200) for _ in range(2))
    font = table(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page.update(table(Resources=table(Font=table(F1=font))))
    content.set_data(b"BT /F1 12 Tf 20 100 Td (Twelve crates) Tj ET")
    page.replace_contents(content)
    writer.write(tmp_path / "a.pdf")
    expected = ["# PDF page 1", "Twelve crates", "# PDF page 2", "(no text; it may be a picture)"]
    assert await lines(tmp_path / "a.pdf") == expected
