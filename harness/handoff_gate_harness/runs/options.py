"""How one start of the command carries a run out. What is compared is the cohort's business."""

from dataclasses import dataclass
from pathlib import Path

from handoff_gate_evals.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How one start of a run is carried out.

    Each field but `progress` is the option of `handoff-gate run` with that name.
    """

    out: str | Path | None = None
    max_cost: float | None = None
    replay: str | Path | None = None
    share_replies: bool = False
    dry_run: bool = False
    play_again: bool = False
    jobs: int | None = None
    scheduler: str | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"--jobs is {self.jobs}; give 1 or more.")
        if self.max_cost is not None and not self.max_cost > 0:
            raise InputError(f"--max-cost is {self.max_cost:g}; give a number of dollars above 0.")
