"""Finds the turn of a planner inside a larger graph that has kept none of the planner's messages.

Successive runs of one planner form a *lane*, and share a turn. Planners in parallel branches each have
their own lane. A run's place is the list of tasks that lead to it from the outermost graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from handoff_gate._base.compat import checkpoint_ids
from handoff_gate._base.formats import Turn
from handoff_gate._log import TurnLog
from handoff_gate._turns.inputs import has_raised
from handoff_gate._turns.invocation import invocation, newest_heading, own_graph, thread_id
from handoff_gate._worker import current_worker

Place = Sequence[Sequence[str]]
"""For each graph around a planner, its checkpoint and the task that leads on."""


@dataclass
class Lane:
    turn: Turn
    place: Place
    log: TurnLog | None = None
    is_taken: bool = False
    retry_key: str = ""
    """A digest of the messages and plain values that this run was given."""

    def is_busy_in_task(self, place: Place) -> bool:
        is_busy = self.is_taken or (self.log is not None and self.log.is_planning)
        return is_busy and _relation(self.place, place) == "same task"


async def earlier_turn(tools: Sequence[str], branch_key: str, retry_key: str) -> Turn | None:
    """The turn of the run that this one follows, in this `invoke` or else in the thread's journal."""
    lanes, place = _lanes(tools), _place()
    heading = {} if lanes else await newest_heading()
    if heading.get("planner") == list(tools) and not lanes:  # Another task may have added one meanwhile.
        lanes.append(Lane(Turn.of(heading["record"]), heading["place"]))
    failed = await _failed_try(lanes, place, retry_key)
    with invocation().lock:
        ahead = [lane for lane in lanes if _relation(lane.place, place) != "parallel"]
        if len(ahead) > 1:  # After a fan-out, only its input tells which of the branches this run follows.
            ahead = [lane for lane in ahead if lane.turn.branch.startswith(branch_key)]
        for lane in ahead:
            if not lane.is_busy_in_task(place) or (lane is failed and not lane.is_taken):
                lane.place, lane.is_taken = place, True
                return lane.turn
    return None


async def _failed_try(lanes: Sequence[Lane], place: Place, retry_key: str) -> Lane | None:
    """A `RetryPolicy` runs a failed subgraph afresh, in the same task and on the same input.

    Only an agent sees its own run fail, so any other planner still seems to be busy.
    """
    for lane in lanes[::-1]:
        if lane.retry_key == retry_key and lane.is_busy_in_task(place):
            return lane if await has_raised("|".join(task for _, task in lane.place)) else None
    return None


def enter_lane(log: TurnLog, last: Turn | None, tools: Sequence[str], retry_key: str) -> None:
    lanes, place = _lanes(tools), _place()
    log.heading = {"planner": list(tools), "place": place}
    with invocation().lock:
        lanes[:] = [lane for lane in lanes if lane.turn.id not in (log.turn.id, last and last.id)]
        lanes.append(Lane(log.turn, place, log, retry_key=retry_key))
        log.is_planning = True


def _lanes(tools: Sequence[str]) -> list[Lane]:
    return invocation().lanes[tuple(tools), thread_id(), current_worker()]


def _place() -> Place:
    checkpoints, tasks = checkpoint_ids(), own_graph().split("|")
    return [[checkpoints.get("|".join(tasks[:depth]), ""), task] for depth, task in enumerate(tasks)]


def _relation(earlier: Place, later: Place) -> str:
    """A task's name holds a colon. LangGraph adds a bare number for each further graph that one task runs."""
    for (one_checkpoint, one_task), (other_checkpoint, other_task) in zip(earlier, later, strict=False):
        if one_task != other_task:
            if ":" not in one_task or ":" not in other_task:
                return "same task"
            return "parallel" if one_checkpoint == other_checkpoint else "later"
    return "later" if len(earlier) == len(later) else "same task"
