"""The layout of a run folder, and reading it back. The harness writes it."""

from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, Field

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import SCHEMA_VERSION, EpisodeRecord
from handoff_gate_evals.records.versioned import read_versioned

MANIFEST, REPLIES = "run.json", "replies"
_LONGEST_NAME = 200


class Manifest(BaseModel):
    """What was asked for, written before the first episode and extended when the run grows."""

    schema_version: int = SCHEMA_VERSION
    run_id: str
    name: str
    suite: str
    baseline: str | None = None
    arms: list[str]
    """In the order in which reports list them."""
    ablation_of: str | None = None
    """The arm whose fixes `--ablate` took apart. Each record's `fixes` says which it had."""
    planned_episodes: int | None = None
    scripted: bool
    is_test: bool = False
    """Whether every task must pass, as the cases from a review must."""
    cohort: dict[str, Any]
    """The resolved cohort, without keys."""
    versions: dict[str, str]
    prices: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """By model: dollars for a million tokens, their `source`, and the `date` on which they were taken."""
    notes: list[str] = Field(default_factory=list)
    """Sentences that every report of this run must carry."""


def record_path(folder: Path, arm: str, task: str, repeat: int) -> Path:
    return folder / "episodes" / _file_name(arm, task, repeat)


def trace_path(folder: Path, arm: str, task: str, repeat: int) -> Path:
    return folder / "traces" / _file_name(arm, task, repeat)


def replies_path(folder: Path, arm: str, task: str, repeat: int) -> Path:
    return folder / REPLIES / _file_name(arm, task, repeat)


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}. Name the --out of a run.")
    return read_versioned(Manifest, folder / MANIFEST, "restore it")


def read_record(path: Path) -> EpisodeRecord:
    return read_versioned(EpisodeRecord, path, "restore it, or delete it to run that episode again")


def read_records(folder: Path) -> list[EpisodeRecord]:
    return list(iter_records(folder))


def iter_records(folder: Path) -> Iterator[EpisodeRecord]:
    """One record at a time. Hidden files, which archivers and editors leave behind, are passed over."""
    episodes = folder / "episodes"
    try:
        names = sorted(path.name for path in episodes.iterdir())
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"Cannot read {episodes}: {error.strerror}; check its permissions.") from error
    seen: dict[tuple[str, str, int], str] = {}
    for name in (name for name in names if name.endswith(".json") and not name.startswith(".")):
        record = read_record(episodes / name)
        if (first := seen.setdefault((record.arm, record.task, record.repeat), name)) != name:
            raise InputError(f"{episodes} holds one episode twice, as {first} and {name}; delete the copy.")
        yield record


def _file_name(arm: str, task: str, repeat: int) -> str:
    # Quoting keeps any name inside the folder, and never produces the "+" that joins the parts.
    name = f"{quote(arm, safe='')}+{quote(task, safe='')}"
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME - 17]}+{sha256(name.encode()).hexdigest()[:16]}"
    return f"{'%2E' + name[1:] if name.startswith('.') else name}+{repeat}.json"
