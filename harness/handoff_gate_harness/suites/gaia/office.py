"""The text of Word, PowerPoint and Excel files, which are all zipped XML."""

import posixpath
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

_BUILT_IN_DATE_FORMATS = {str(number) for number in (*range(14, 23), 45, 47)}
_FORMAT_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|\\.')


def document_lines(archive: ZipFile) -> Iterator[str]:
    yield from _blocks(_xml(archive, "word/document.xml"))


def slide_lines(archive: ZipFile) -> Iterator[str]:
    for number, (_, slide) in enumerate(_parts(archive, "ppt/presentation.xml", "sldIdLst"), 1):
        yield f"# Slide {number}"
        yield from _blocks(slide)


def workbook_lines(archive: ZipFile) -> Iterator[str]:
    """One line for each row. Cells carry their address and fill, since questions ask about both."""
    strings = [_text(item) for item in _xml(archive, "xl/sharedStrings.xml", optional=True)]
    styles = _styles(_xml(archive, "xl/styles.xml", optional=True))
    from_1904 = any(node.get("date1904") in ("1", "true") for node in _xml(archive, "xl/workbook.xml"))
    epoch = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 30)

    def shown(cell: Element) -> str:
        value, kind = cell.findtext("{*}v") or _text(cell), cell.get("t", "n")
        is_date, fill = styles.get(cell.get("s", "0"), (False, ""))
        if value and kind == "s":
            value = strings[int(value)]
        elif value and kind == "b":
            value = "TRUE" if value == "1" else "FALSE"
        elif value and kind == "n" and is_date:
            moment = epoch + timedelta(seconds=round(float(value) * 86_400))
            value = str(moment.time()) if float(value) < 1 else str(moment).removesuffix(" 00:00:00")
        elif not value and (formula := cell.findtext("{*}f")):
            value = f"={formula}"  # never calculated
        return f"{cell.get('r', '')}: {' '.join(filter(None, [value, fill]))}" if value or fill else ""

    for entry, sheet in _parts(archive, "xl/workbook.xml", "sheets"):
        yield f"# Sheet {entry.get('name')}"
        for row in sheet.iterfind(".//{*}row"):
            if cells := [text for cell in row.iterfind("{*}c") if (text := shown(cell))]:
                yield " | ".join(cells)


def _styles(sheet: Element) -> dict[str, tuple[bool, str]]:
    """For each cell style, whether it shows a date, and its fill."""
    dates = _BUILT_IN_DATE_FORMATS | {
        entry.get("numFmtId")
        for entry in sheet.iterfind("{*}numFmts/{*}numFmt")
        if re.search("[dyhs]|mmm", _FORMAT_LITERALS.sub("", entry.get("formatCode", "")).lower())
    }
    fills = {str(index): _fill(fill) for index, fill in enumerate(sheet.iterfind("{*}fills/{*}fill"))}
    return {
        str(index): (style.get("numFmtId") in dates, fills.get(style.get("fillId", "0"), ""))
        for index, style in enumerate(sheet.iterfind("{*}cellXfs/{*}xf"))
    }


def _fill(fill: Element) -> str:
    colour = fill.find("{*}patternFill[@patternType='solid']/{*}fgColor")
    if colour is None:
        return ""
    named = " ".join(f"{key} {value}" for key, value in colour.items())
    return f"[fill #{rgb[-6:]}]" if (rgb := colour.get("rgb")) else f"[fill {named}]"


def _blocks(node: Element) -> Iterator[str]:
    """A line for each paragraph and each table row."""
    for child in node:
        if _tag(child) == "tr":
            yield " | ".join(" ".join(_blocks(cell)) for cell in child.iterfind("{*}tc"))
        elif _tag(child) != "p":
            yield from _blocks(child)
        elif text := _text(child):
            yield text


def _text(node: Element) -> str:
    if _tag(node) == "t":
        return node.text or ""
    breaks = {"br": "\n", "tab": "\t", "pPr": "", "rPh": ""}  # the last two hold tab stops and phonetics
    return breaks[_tag(node)] if _tag(node) in breaks else "".join(map(_text, node))


def _parts(archive: ZipFile, index: str, tag: str) -> Iterator[tuple[Element, Element]]:
    """The sheets or slides that `index` lists, in the order shown, which is not that of their files."""
    folder, name = posixpath.split(index)
    targets = {link.get("Id"): link.attrib["Target"] for link in _xml(archive, f"{folder}/_rels/{name}.rels")}
    for entry in _xml(archive, index).iterfind(f"{{*}}{tag}/*"):
        [link] = (value for key, value in entry.items() if key.endswith("}id"))
        yield entry, _xml(archive, posixpath.join(folder, targets[link]).lstrip("/"))


def _xml(archive: ZipFile, name: str, *, optional: bool = False) -> Element:
    return Element("none") if optional and name not in archive.namelist() else fromstring(archive.read(name))


def _tag(node: Element) -> str:
    return node.tag.rpartition("}")[2]
