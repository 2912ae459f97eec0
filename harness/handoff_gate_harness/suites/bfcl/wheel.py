"""Fetches BFCL's wheel into the cache, without the gigabytes of dependencies that it declares."""

import importlib
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

from uv import find_uv_bin

from handoff_gate_harness.cache import Progress, built_once, cache_dir
from handoff_gate_harness.errors import InfrastructureError

VERSION = "2026.3.23"
WHEELS = {
    f"bfcl-eval=={VERSION}": "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a",
    "mpmath==1.3.0": "a0b2b9fe80bbcd81a6647ff13108738cfb482d481d826cc0e02f5b35e5c88d2c",  # for MathAPI
}


def install(progress: Progress = lambda _: None) -> Path:
    """Fetches `bfcl_eval` if it is missing, and returns its folder."""
    return built_once(cache_dir() / "bfcl" / VERSION, Path("bfcl_eval"), partial(_fetch, progress), progress)


def bfcl_module(name: str) -> ModuleType:
    """Imports from the fetched wheel, and leaves `sys.path` as it was."""
    if name not in sys.modules:
        folder = str(install())
        sys.path.insert(0, folder)
        try:
            importlib.import_module(name)
        finally:
            sys.path.remove(folder)
    return sys.modules[name]


def _fetch(progress: Progress, target: Path) -> None:
    progress(f"Fetching BFCL {VERSION} (2 MB, once)")
    command = [find_uv_bin(), "pip", "install", "--quiet", f"--python={sys.executable}", f"--target={target}"]
    # Copies, because the default links would tie this folder to uv's own cache.
    command += ["--link-mode=copy", "--no-deps", "--only-binary=:all:", "--require-hashes", "-r", "-"]
    pins = "".join(f"{wheel} --hash=sha256:{sha256}\n" for wheel, sha256 in WHEELS.items())
    done = subprocess.run([*command, "--color=never"], input=pins, capture_output=True, text=True)
    if done.returncode:
        raise InfrastructureError(
            f"uv could not fetch bfcl-eval {VERSION}: {' '.join(done.stderr.split())} "
            "Check the network and uv's index settings (UV_DEFAULT_INDEX or uv.toml), then run again."
        )
