"""Finds the turn of a planner or a gated function inside a larger graph, where no message names it.

Successive runs of one planner form a *lane*, and share a turn. Planners in parallel branches each have
their own lane. A run's place is the list of tasks that lead to it from the outermost graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from handoff_gate._base.compat import checkpoint_ids
from handoff_gate._base.formats import Turn
from handoff_gate._log import TurnLog
from handoff_gate._turns.invocation import invocation, newest_heading, own_graph, thread_id
from handoff_gate._worker import current_worker
from handoff_gate_rules.values import digest

Place = Sequence[Sequence[str]]
"""For each graph around a planner, its checkpoint and the task that leads on."""


@dataclass
class Lane:
    turn: Turn
    place: Place
    log: TurnLog | None = None
    is_taken: bool = False

    @property
    def is_busy(self) -> bool:
        return self.is_taken or (self.log is not None and self.log.is_planning)


async def earlier_turn(tools: Sequence[str], inputs: str) -> Turn | None:
    """The turn of the run that this one follows, in this `invoke` or else in the thread's journal."""
    lanes, place = _lanes(tools), _place()
    heading = {} if lanes else await newest_heading()
    if heading.get("planner") == list(tools) and not lanes:  # Another task may have added one meanwhile.
        lanes.append(Lane(Turn.of(heading["record"]), heading["place"]))
    with invocation().lock:
        ahead = [lane for lane in lanes if _relation(lane.place, place) != "parallel"]
        if len(ahead) > 1:  # After a fan-out, only its input tells which of the branches this run follows.
            ahead = [lane for lane in ahead if lane.turn.branch.startswith(inputs)]
        for lane in ahead:
            if not (lane.is_busy and _relation(lane.place, place) == "same task"):
                lane.place, lane.is_taken = place, True
                return lane.turn
    return None


def enter_lane(log: TurnLog, last: Turn | None, tools: Sequence[str]) -> None:
    lanes, place = _lanes(tools), _place()
    log.heading = {"planner": list(tools), "place": place}
    with invocation().lock:
        lanes[:] = [lane for lane in lanes if lane.turn.id not in (log.turn.id, last and last.id)]
        lanes.append(Lane(log.turn, place, log))
        log.is_planning = True


async def joins_shared_log(log: TurnLog) -> bool:
    """Whether a gated function uses the turn's shared log, or else one of its own subgraph run.

    Subgraphs share it for as long as they run one after the other. The first that may overlap with another
    is noted with no place, and none joins after it: a function has no input that tells which it follows.
    """
    branch, place = branch_name(), _place() if is_in_subgraph() else []
    with log.lock:
        last = next(reversed(log.places.values()), [])
        is_new = branch not in log.places and last is not None and bool(place or not log.places)
        if is_new:
            log.places[branch] = None if last and _may_overlap(last, place) else place
        # The ledger names a turn by its branch, so every process must give it the same one.
        log.turn = log.turn._replace(branch=next(iter(log.places)))
    if is_new:
        await log.save_place(branch)
    return not place or log.places.get(branch) is not None


def branch_name() -> str:
    return digest(own_graph()) if own_graph() else ""


def is_in_subgraph() -> bool:
    """A `@task` is no subgraph: it has the checkpoint of the graph around it."""
    checkpoints = checkpoint_ids()
    return checkpoints.get(own_graph()) != checkpoints.get("")


def _may_overlap(one: Place, other: Place) -> bool:
    """A graph does not overlap with those inside it. Two graphs that one task runs may do."""
    outer, inner = sorted(([task for _, task in place] for place in (one, other)), key=len)
    is_inside = inner[: len(outer)] == outer and all(":" in task for task in inner[len(outer) :])
    return not is_inside and _relation(one, other) != "later"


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
