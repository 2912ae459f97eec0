"""One script for a task that plays every role: single agent, planner and worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handoff_gate_graphs.scripted import Scene, Steps


@dataclass(frozen=True, kw_only=True)
class Playbook:
    """How the scripted model does a task, and the habits it has when it plans one."""

    solve: Callable[[str], Steps]
    """Does the work, given a message that holds the task's text. Tools are searched for on its behalf."""
    tools: Sequence[str]
    """The tools that the planner names for its worker."""
    relaunches: int = 0
    """How often the planner launches again, reworded, after a success."""
    in_parallel: bool = False
    """Whether those launches go in the same message as the first."""
    unregistered: Sequence[str] = ()
    """Optional tools that the planner's first launch asks for, whether or not they are registered."""
    asks_human: bool = False
    """Whether the planner starts with a clarifying question, when it is offered that tool."""
    idle_first_worker: bool = False
    """Whether the first worker reports success without calling anything."""

    def __call__(self, scene: Scene) -> Steps:
        return self.solve(scene.request)
