"""Keeps one episode's writes from being made twice, and from deciding another episode's verdict.

All of this concerns a shared world: one that no `reset` restores, and that is not an episode's own.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_evals.display.formats import counted, listed
from handoff_gate_evals.records.run_folder import record_path
from handoff_gate_harness.episodes.agents import Episode
from handoff_gate_harness.episodes.tool_calls import may_write
from handoff_gate_harness.suites.cases import CaseSuite
from handoff_gate_harness.suites.protocol import CallMade, Suite

_WRITING = "writing"
_ID = re.compile(r"[\w.:+-]*\d[\w.:+-]*|\b[A-Z]{5,8}\b|\b[a-f]{6,}\b")
"""A number, a time, or a code such as a booking reference."""


def has_shared_world(cohort: Cohort, suite: Suite, episode: Episode) -> bool:
    """A suite's `open` makes its own tools afresh, but not an MCP server's, a case's or a user's graph's."""
    if cohort.reset or cohort.isolated or episode.is_floor:
        return False
    if isinstance(suite, CaseSuite):
        return bool(cohort.mcp or episode.agent.is_users_code or suite.cases[episode.task.id].tools)
    return bool(cohort.mcp) or (episode.agent.is_users_code and not suite.isolated)


class WriteMark:
    """A file that says that an episode has begun to write. It outlives a process that is killed.

    Once the episode has a record, its trace says the same, and the mark is removed.
    """

    def __init__(self, folder: Path, episode: Episode) -> None:
        name = record_path(folder, *episode.key).stem
        self._path = folder / _WRITING / f"{name}.txt"
        self._is_done = False

    def tool(self) -> str | None:
        """The first tool that the episode called which is not a read."""
        return (self._path.read_text(errors="replace") or "a tool") if self._path.exists() else None

    def set(self, tool: str) -> None:
        if not self._is_done:
            self._is_done = True
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_text(tool, errors="replace")

    def remove(self) -> None:
        self._is_done = True  # A tool's thread may outlive its episode.
        self._path.unlink(missing_ok=True)


def why_held_back(episodes: Sequence[str]) -> str:
    return (
        f"{counted(len(episodes), 'episode')} had been cut off after a call that is not a read, which "
        f"playing again would repeat: {listed(list(episodes))}. Undo those calls if need be, "
        "and add --play-again."
    )


def met_other_data(earlier: Sequence[CallMade], later: Sequence[CallMade]) -> str | None:
    """A tool that answered a `later` episode differently, after an `earlier` one of its task had written.

    Only calls up to each episode's own first write are compared. The answer to a write may hold a new id,
    so only its other words are: "Booked" differs from "That room is taken".
    """
    if not any(use.ran and not use.failed and may_write(use.name) for use in earlier):
        return None
    before = _up_to_first_write(earlier)
    for use in _up_to_first_write(later):
        for other in (each for each in before if (each.name, each.args) == (use.name, use.args)):
            if use.failed != other.failed or _telling_part(use) != _telling_part(other):
                return use.name
    return None


def _telling_part(use: CallMade) -> object:
    return _ID.sub("", str(use.result)) if may_write(use.name) else use.result


def _up_to_first_write(uses: Sequence[CallMade]) -> list[CallMade]:
    made = [use for use in uses if use.ran]
    first = next((place for place, use in enumerate(made) if may_write(use.name)), len(made))
    return made[: first + 1]
