"""The layout of a run folder, and reading it back. The harness writes it."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, Field

from handoff_gate_evals.record import SCHEMA_VERSION, EpisodeRecord

MANIFEST = "run.json"


class Manifest(BaseModel):
    """What was asked for, written before the first episode."""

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
    cohort: dict[str, Any]
    """The resolved cohort, without keys."""
    versions: dict[str, str]
    notes: list[str] = Field(default_factory=list)
    """Sentences that every report of this run must carry."""


def record_path(folder: Path, arm: str, task: str, repeat: int) -> Path:
    return folder / "episodes" / _file_name(arm, task, repeat)


def trace_path(folder: Path, arm: str, task: str, repeat: int) -> Path:
    return folder / "traces" / _file_name(arm, task, repeat)


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / MANIFEST).read_bytes())


def read_records(folder: Path) -> list[EpisodeRecord]:
    paths = sorted((folder / "episodes").glob("*.json"))
    return [EpisodeRecord.model_validate_json(path.read_bytes()) for path in paths]


def _file_name(arm: str, task: str, repeat: int) -> str:
    # Quoting keeps any name inside the folder, and never produces the "+" that joins the parts.
    return f"{quote(arm, safe='')}+{quote(task, safe='')}+{repeat}.json"
