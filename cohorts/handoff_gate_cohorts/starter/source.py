"""What can be known of the starter tasks without building their world."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

WORLD_SOURCE = Path(__file__).with_name("world")
"""The world's data, builder and judges. Its Python files run in AppWorld's side environment."""


@cache
def strata() -> Mapping[str, str]:
    """Each task's id, with the app that it writes to."""
    tasks = tomllib.loads((WORLD_SOURCE / "tasks.toml").read_text(encoding="utf-8"))
    return {id: task["stratum"] for id, task in tasks.items()}
