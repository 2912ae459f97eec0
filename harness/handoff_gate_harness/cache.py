"""Where downloads and generated data are kept between runs."""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from handoff_gate_harness.errors import InfrastructureError

Progress = Callable[[str], None]


def cache_dir() -> Path:
    moved = os.environ.get("HANDOFF_GATE_CACHE")
    return Path(moved).expanduser().resolve() if moved else user_cache_path("handoff-gate")


def built_once(target: Path, proof: Path, build: Callable[[Path], None], progress: Progress) -> Path:
    """Returns the folder `target`, which `build` fills first unless `proof` is in it.

    It is built under another name and renamed, so it is whole or absent.
    """
    if (target / proof).exists():
        return target
    try:
        with _locked(target, progress):
            if not (target / proof).exists():
                for leftover in (target, *target.parent.glob(f"{target.name}.partial-*")):
                    shutil.rmtree(leftover, ignore_errors=True)
                # A new name each time: a step that a killed run started may still be writing to the last one.
                prefix = f"{target.name}.partial-"
                with TemporaryDirectory("", prefix, target.parent, ignore_cleanup_errors=True) as partial:
                    build(Path(partial))
                    Path(partial).rename(target)
    except OSError as error:
        fix = "Set HANDOFF_GATE_CACHE to a writable folder with 400 MB free."
        raise InfrastructureError(f"Could not set up {target} ({error}). {fix}") from error
    return target


def _locked(target: Path, progress: Progress) -> AbstractContextManager[object]:
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f"{target.name}.lock"))
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        progress(f"Waiting for another process that is setting up {target.parent.name}")
        return lock.acquire()
