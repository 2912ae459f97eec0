"""Writes a review's cases to a file, without secrets."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import orjson

from handoff_gate_evals.display.formats import counted, one_line
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.files.text import open_text
from handoff_gate_evals.records.recording import COLUMN, Recording
from handoff_gate_evals.reviews.result import Review
from handoff_gate_harness.suites.case_rows import MAX_BYTES
from handoff_gate_harness.suites.playback.masks import with_secrets_hidden

_GOAL_CHARS = 80


@dataclass
class WrittenCases:
    """What `write_cases` did, by the ids of traces."""

    path: str
    added: list[str] = field(default_factory=list)
    already_there: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of these has no case."""

    def lines(self) -> Iterator[str]:
        """The same for a person, with the next step."""
        for trace, reason in self.skipped.items():
            yield one_line(f"No case for trace {trace}: {reason}.", 400)
        if not (self.added or self.already_there):
            cause = "" if self.skipped else " No trace has a duplicate worker or a repeated write."
            yield f"Wrote no case.{cause}"
            return
        kept = f" It already had {len(self.already_there):,} of the traces." if self.already_there else ""
        yield f"Wrote {counted(len(self.added), 'new case')} to {self.path}.{kept}"
        yield "The file quotes your users' text and your tools' results. Known secrets are left out."
        cohort = Path(self.path).with_suffix(".toml")
        if not cohort.exists():
            yield f"To play them, write {cohort} like this, and give it to `handoff-gate run`:"
            yield f"  suite = {orjson.dumps(Path(self.path).name).decode()}"
            yield '  arms.app.graph = "./app.py:graph"'


def write_cases(review: Review, path: str | PathLike[str]) -> WrittenCases:
    """Makes a test case of each trace that has a duplicate worker or a repeated write.

    Args:
        review: A review that was made with `keep_cases=True`.
        path: The JSON Lines file to add the cases to. Those that it already has are left as they are.

    Returns:
        The ids of the traces that were `added` and `already_there`, and why others were `skipped`.

    Raises:
        InputError: The file holds something else, or cannot be written.

    Example:
        ```python
        written = write_cases(review("exports/", keep_cases=True), "incidents.jsonl")
        print(written.added)
        ```
    """
    lines, written = cases_in(Path(path)), WrittenCases(str(path))
    size = sum(map(len, lines.values()))
    for trace, case in review.cases():
        if trace in lines:
            written.already_there.append(trace)
        elif not isinstance(case, dict):
            written.skipped[trace] = str(case)
        elif size + len(line := _line_of(case)) > MAX_BYTES:
            written.skipped[trace] = f"the file would pass its limit of {MAX_BYTES // 2**20} MB"
        else:
            lines[trace], size = line, size + len(line)
            written.added.append(trace)
    if written.added:
        _replace(Path(path), b"".join(lines.values()))
    return written


def _line_of(case: dict[str, Any]) -> bytes:
    """Goals are shortened only after the secrets are hidden, since part of a secret is not recognised."""
    safe = with_secrets_hidden(case)
    recording = Recording.model_validate(safe[COLUMN])
    for agent in recording.agent.team():
        agent.goal = one_line(agent.goal, _GOAL_CHARS)
    return orjson.dumps(safe | {COLUMN: recording.stored()}) + b"\n"


def cases_in(path: Path) -> dict[str, bytes]:
    """The lines of an earlier file by their cases' ids. Raises `InputError` for any other file."""
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(f"Cases are written as JSON Lines, so name the file {path.stem or 'cases'}.jsonl.")
    if not path.exists():
        return {}
    lines = {}
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                case = orjson.loads(line) if line.strip() else None
            except orjson.JSONDecodeError:
                case = {}
            if case is None:
                continue
            if not (isinstance(case, dict) and COLUMN in case) or str(case.get("id", number)) in lines:
                raise InputError(f"{path}, line {number}, is no case from a review; name another file.")
            lines[str(case.get("id", number))] = line.strip().encode() + b"\n"
    return lines


def _replace(path: Path, data: bytes) -> None:
    """The earlier cases outlive a failed write. A link stays a link, and a private file stays private."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        if target.exists():
            shutil.copymode(target, draft)
        draft.write_bytes(data)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}; name another file.") from error
