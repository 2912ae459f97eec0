"""Sums up a worker's tool calls: whether the gate saw all it did, and whether it can safely run again."""

from dataclasses import dataclass, field
from typing import Literal

from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.tools import ToolKind

_MOST_LISTED = 20


@dataclass(kw_only=True, eq=False)
class ToolUse:
    """One tool call of a worker, without its arguments."""

    name: str
    kind: ToolKind | Literal["delegation"]
    """A delegation launches a worker or hands off. What counts is the calls that follow it."""
    is_by_model: bool = True
    """False if the worker's own code made the call, which may then do more out of sight."""
    safe_to_repeat: Literal["never", "if_guarded", "always"] = "never"
    """A write is safe while the gate guards it. One under `WriteOnce`, or marked as idempotent, always is."""
    is_complete: bool = False


@dataclass
class Conduct:
    """All that the gate has seen one worker do."""

    uses: list[ToolUse] = field(default_factory=list)
    model_calls: int = 0
    was_declined: bool = False
    """Whether a person rejected one of its tool calls."""

    @property
    def actions(self) -> list[ToolUse]:
        return [use for use in self.uses if use.kind not in ("read", "delegation")]

    def sum_up(
        self, attempt: Attempt, *, is_guarded: bool = True, is_once: bool = False, is_cut_short: bool = False
    ) -> None:
        """Fills in what the worker did, once `attempt.reason` says how it ended.

        Args:
            attempt: The attempt that launched the worker.
            is_guarded: False under `writes=False`, where every job is unseen.
            is_once: True under `follow_ups=0`, which does not leave a second payment to a guess.
            is_cut_short: Whether the worker timed out, or reported that it did only part of the job.
        """
        kinds = {use.kind for use in self.uses} - {"delegation"}
        has_called = bool(kinds or attempt.stopped)
        is_in_sight = "unknown" not in kinds and all(use.is_by_model for use in self.uses)
        attempt.is_watched = is_guarded and has_called and is_in_sight and self.model_calls > 0
        attempt.has_changed = bool(kinds - {"read"} or attempt.stopped)
        if not (attempt.failed or attempt.cut_off):
            return
        trusts_the_guard = attempt.is_watched and attempt.failed and not is_once
        safe = ("always", "if_guarded") if trusts_the_guard else ("always",)
        unsafe = [use for use in self.actions if use.safe_to_repeat not in safe]
        if unsafe:
            listed = self.actions[-_MOST_LISTED:]
            attempt.acted = [
                f"{use.name} {'completed' if use.is_complete else 'did not complete'}" for use in listed
            ]
        elif is_cut_short and not (has_called and is_in_sight and self.model_calls):
            attempt.acted = ["unknown"]
