"""The text of Excel, Word, PowerPoint and PDF files. The libraries are those of the `gaia` extra."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import IO, Any, NamedTuple


class Reader(NamedTuple):
    library: str
    lines: Callable[[IO[bytes]], Iterator[str]]


def _workbook(file: IO[bytes]) -> Iterator[str]:
    """One line for each row. Cells carry their address and fill, since questions ask about both."""
    from openpyxl import load_workbook

    # A formula that was never calculated has no value, so it is shown as written.
    books = (load_workbook(file, read_only=True, data_only=values).worksheets for values in (True, False))
    sheets: Iterable[tuple[Any, Any]] = zip(*books, strict=True)
    for calculated, written in sheets:
        yield f"# Sheet {calculated.title}"
        for sheet in (calculated, written):
            sheet.reset_dimensions()  # some programs declare a size that leaves rows out
        for rows in zip(calculated.rows, written.rows, strict=True):
            if cells := list(filter(None, map(_cell, *rows))):
                yield " | ".join(cells)


def _cell(cell: Any, written: Any) -> str:
    value = written.value if cell.value is None else cell.value
    parts = [] if value is None else [str(value)]
    if isinstance(value, datetime):
        parts = [str(value).removesuffix(" 00:00:00")]
    if getattr(cell.fill, "patternType", None) == "solid":
        colour = cell.fill.fgColor
        name = f"#{colour.rgb[-6:]}" if colour.type == "rgb" else f"{colour.type} {colour.value}"
        parts.append(f"[fill {name}]")
    return f"{cell.coordinate}: {' '.join(parts)}" if parts else ""


def _document(file: IO[bytes]) -> Iterator[str]:
    from docx import Document

    return _blocks(Document(file))


def _blocks(container: Any) -> Iterator[str]:
    for block in container.iter_inner_content():
        if hasattr(block, "rows"):
            yield from (" | ".join(" ".join(_blocks(cell)) for cell in row.cells) for row in block.rows)
        elif block.text:
            yield block.text


def _slides(file: IO[bytes]) -> Iterator[str]:
    from pptx import Presentation

    for number, slide in enumerate(Presentation(file).slides, 1):
        yield f"# Slide {number}"
        yield from _shapes(slide.shapes)


def _shapes(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        yield from _shapes(getattr(shape, "shapes", ()))
        if getattr(shape, "has_table", False):
            yield from (" | ".join(cell.text for cell in row.cells) for row in shape.table.rows)
        elif shape.has_text_frame and shape.text:
            yield shape.text.replace("\v", "\n")


def _pdf(file: IO[bytes]) -> Iterator[str]:
    from pypdf import PdfReader

    for number, page in enumerate(PdfReader(file).pages, 1):
        yield f"# PDF page {number}"
        yield page.extract_text().strip() or "(no text; it may be a picture)"


READERS = {
    ".xlsx": Reader("openpyxl", _workbook),
    ".docx": Reader("docx", _document),
    ".pptx": Reader("pptx", _slides),
    ".pdf": Reader("pypdf", _pdf),
}
