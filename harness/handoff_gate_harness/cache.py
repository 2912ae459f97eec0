"""Where downloads and generated data are kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    moved = os.environ.get("HANDOFF_GATE_CACHE")
    return Path(moved).expanduser().resolve() if moved else user_cache_path("handoff-gate")
