"""The tool that reads a question's attachment. It takes no path, so it can read nothing else."""

import asyncio
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from zipfile import ZipFile

from langchain_core.tools import BaseTool, ToolException, tool
from pydantic import Field

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.text_files import open_text
from handoff_gate_harness.suites.gaia import office

MAX_BYTES = 20 * 2**20
"""For a file, and for all that it unpacks to."""
PAGE_CHARS = 20_000

_OFFICE = {".docx": office.document_lines, ".pptx": office.slide_lines, ".xlsx": office.workbook_lines}
_NO_TEXT = {".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".mp3", ".m4a", ".wav", ".mp4", ".mov", ".xls"}


def is_readable(name: str) -> bool:
    return Path(name).suffix.lower() not in _NO_TEXT


def attachment_tool(path: Path) -> BaseTool:
    whole_text = cache(lambda: _text(path))

    @tool
    async def read_attachment(
        page: Annotated[int, Field(ge=1, description="Which page to read, from 1.")] = 1,
    ) -> str:
        """Read the file that is attached to the question, as text. A long file comes in pages."""
        text = await asyncio.to_thread(whole_text)
        pages = max(1, -(-len(text) // PAGE_CHARS))
        if page > pages:
            raise ToolException(f"{path.name} ends at page {pages}.")
        return f"{path.name}, page {page} of {pages}\n{text[(page - 1) * PAGE_CHARS : page * PAGE_CHARS]}"

    read_attachment.handle_tool_error = True
    read_attachment.handle_validation_error = "`page` must be a whole number from 1."
    return read_attachment


def _text(path: Path, *, in_archive: bool = False) -> str:
    suffix = path.suffix.lower()
    if not is_readable(path.name) or (in_archive and suffix == ".zip"):
        raise ToolException(f"This tool cannot read {suffix} files{' inside an archive' * in_archive}.")
    try:
        _check_size(path.stat().st_size)
        if suffix != ".zip" and suffix not in _OFFICE:
            with open_text(path) as file:
                text = file.read(MAX_BYTES + 1)  # it may be gzipped
        else:
            with ZipFile(path) as archive:
                _check_size(sum(member.file_size for member in archive.infolist()))
                text = _joined(_OFFICE.get(suffix, _member_texts)(archive))
        _check_size(len(text))
    except ToolException:
        raise
    except InputError:
        raise ToolException("The file is not text, or is damaged.") from None
    except Exception as error:  # zip, zlib and XML readers share no base class
        raise ToolException(f"The file is damaged or encrypted ({type(error).__name__}).") from error
    return text


def _member_texts(archive: ZipFile) -> Iterator[str]:
    with TemporaryDirectory() as folder:
        for member in archive.infolist():
            if member.is_dir() or member.filename.startswith("__MACOSX/"):
                continue
            # Only the suffix of a member's name is used, so that it cannot point outside the folder.
            copy = Path(folder, "member").with_suffix(Path(member.filename).suffix)
            copy.write_bytes(archive.read(member))
            yield f"## {member.filename}"
            try:
                yield _text(copy, in_archive=True)
            except ToolException as error:
                yield f"({error})"


def _joined(lines: Iterator[str]) -> str:
    kept, size = [], 0
    for line in lines:
        _check_size(size := size + len(line))
        kept.append(line)
    return "\n".join(kept)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ToolException(f"The file is over the limit of {MAX_BYTES // 2**20} MB, unpacked.")
