"""What the suite keeps in the cache: AppWorld's side environment, the starter world, the official data."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from uv import find_uv_bin

from handoff_gate_cohorts.starter import WORLD_SOURCE
from handoff_gate_harness.cache import Progress, built_once, cache_dir
from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.secrets import excerpt

VERSION = "0.1.3.post1"
CONSTRAINTS = Path(__file__).with_name("constraints.txt")
NEWEST_PYTHON = (3, 13)
"""AppWorld pins a uvloop that has no wheel for a later one."""
DOWNLOAD = ("-m", "appworld.cli", "download", "data")
STEP_SECONDS = 900
_MINOR = min(sys.version_info[:2], NEWEST_PYTHON)
_PYTHON_VERSION = "{}.{}".format(*_MINOR)
_PYTHON = Path("Scripts/python.exe" if os.name == "nt" else "bin/python")
_TASKS = Path("data/tasks")


def side_python(progress: Progress) -> Path:
    """The interpreter of an environment that holds AppWorld, whose pydantic 1 cannot share ours."""
    interpreter = sys.executable if sys.version_info[:2] == _MINOR else _PYTHON_VERSION

    def build(folder: Path) -> None:
        progress(f"Installing AppWorld {VERSION} into its own environment (once)")
        uv, what = find_uv_bin(), "install AppWorld"
        _run(what, folder, uv, "venv", "--relocatable", "--python", interpreter, ".")
        shutil.copy(CONSTRAINTS, folder)  # uv would split its full path at a space
        pinned = (f"appworld=={VERSION}", "--constraints", CONSTRAINTS.name)
        fix = "Check that uv can reach your package index; UV_DEFAULT_INDEX names another."
        _run(what, folder, uv, "pip", "install", "--python", folder / _PYTHON, *pinned, fix=fix)
        progress("Unpacking AppWorld's apps (once)")
        _run("unpack AppWorld's apps", folder, folder / _PYTHON, "-m", "appworld.cli", "install")

    name = f"env-{VERSION}-py{_PYTHON_VERSION}-{digest([CONSTRAINTS])}"
    return built_once(_home() / name, _PYTHON, build, progress) / _PYTHON


def starter_version() -> str:
    """Changes with the starter world's data, builder or judges."""
    return digest(path for path in WORLD_SOURCE.iterdir() if path.suffix in (".py", ".toml"))


def starter_root(python: Path, progress: Progress) -> Path:
    def build(folder: Path) -> None:
        progress("Generating the starter world (once)")
        _run("generate the starter world", folder, python, "-P", WORLD_SOURCE / "build.py")

    return built_once(_home() / f"starter-{VERSION}-{starter_version()}", _TASKS, build, progress)


def download_root() -> Path:
    return _home() / f"official-{VERSION}"


def download(python: Path, progress: Progress) -> Path:
    def build(folder: Path) -> None:
        progress("Downloading AppWorld's official tasks (once)")
        what = "download AppWorld's official tasks"
        fix = "Check the network, or set APPWORLD_ROOT to a folder where `appworld download data` has run."
        output = _run(what, folder, python, *DOWNLOAD, fix=fix)
        if not (folder / _TASKS).is_dir():  # the command exits 0 after an HTTP error
            raise InfrastructureError(f"Could not {what} ({last_line(output)}). {fix}")

    return built_once(download_root(), _TASKS, build, progress)


def side_environ() -> dict[str, str]:
    """Ours, without the settings that would mix our packages or the user's data into AppWorld's process."""
    dropped = ("PYTHON", "APPWORLD_", "UV_CONSTRAINT", "UV_OVERRIDE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    # The root is relative because AppWorld takes any path with "memory" in it for an in-memory database.
    folders = {"APPWORLD_ROOT": ".", "APPWORLD_CACHE": "."}
    plain_errors = {"_TYPER_STANDARD_TRACEBACK": "1"}  # unwrapped, so that the last line is the whole cause
    return kept | folders | plain_errors | {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}


def digest(files: Iterable[Path]) -> str:
    content = hashlib.sha256()
    for path in sorted(files):
        content.update(path.name.encode() + b"\0" + path.read_bytes().replace(b"\r\n", b"\n") + b"\0")
    return content.hexdigest()[:12]


def last_line(output: str) -> str:
    return excerpt(output.strip().rpartition("\n")[2], 300) or "it gave no reason"


def _home() -> Path:
    return cache_dir() / "appworld"


def _run(what: str, folder: Path, *command: str | Path, fix: str = "Mend that and run again.") -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=side_environ(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=STEP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"Could not {what} in {STEP_SECONDS} seconds. {fix}") from None
    if done.returncode:
        raise InfrastructureError(f"Could not {what} ({last_line(done.stdout)}). {fix}")
    return done.stdout
