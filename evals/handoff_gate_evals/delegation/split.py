"""The deterministic, stratified split of a suite into a profiling stage and an evaluation stage."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

ONE_IN = 5


@dataclass(frozen=True)
class Split:
    stage_1: list[str]
    stage_2: list[str]
    unprofiled: list[str | None]
    """The strata that are too small to give Stage 1 a task."""


def split_tasks(strata: Mapping[str, str | None], *, suite: str, seed: int = 0) -> Split:
    """Give Stage 1 the fifth of each stratum, rounded down, that is first by SHA-256 of `seed|suite|task`."""
    members = defaultdict(list)
    for task in sorted(strata, key=lambda task: sha256(f"{seed}|{suite}|{task}".encode()).digest()):
        members[strata[task]].append(task)
    profiled = {task for tasks in members.values() for task in tasks[: len(tasks) // ONE_IN]}
    return Split(
        stage_1=[task for task in strata if task in profiled],
        stage_2=[task for task in strata if task not in profiled],
        unprofiled=[name for name in dict.fromkeys(strata.values()) if len(members[name]) < ONE_IN],
    )
