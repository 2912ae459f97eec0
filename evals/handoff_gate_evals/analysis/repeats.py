"""Which spawn attempts asked again for work that had already succeeded."""

from collections.abc import Hashable
from itertools import islice

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.generations import Generation
from handoff_gate_evals.analysis.spawns import Spawn, spawns_before
from handoff_gate_evals.analysis.tree import Node


def mark_repeats(spawns: list[Spawn], generations: list[Generation]) -> bool:
    """Sets `Spawn.repeats` and `Generation.wasted`. False when a missing result leaves that in doubt.

    A job is one spawn tool and kind of worker, for one caller in one user turn. As at the gate,
    the wording of the goal is no part of it.
    """
    turns = _turns(generations)
    first: dict[Hashable, Spawn] = {}
    certain = True
    opening = next((each for each in generations if each.role == "planner"), None)
    for spawn in [*(spawns_before(opening, spawns) if opening else ()), *spawns]:
        turn = turns.get(spawn.call.generation, 0)
        job = (spawn.caller, _run(spawn.node), turn, spawn.call.name, spawn.kind)
        if earlier := first.get(job):
            # The gate returns only a success, so its return also vouches for the result.
            if earlier.succeeded or spawn.outcome == "gate_return":
                spawn.repeats = earlier
            else:
                certain = False
        elif spawn.succeeded is not False:
            first[job] = spawn

    asked: dict[Generation, list[Spawn]] = {}
    for spawn in spawns:
        if spawn.call.generation:
            asked.setdefault(spawn.call.generation, []).append(spawn)
    for generation, attempts in asked.items():
        generation.wasted = all(s.repeats and s.repeats.call.generation is not generation for s in attempts)
    return certain


def _run(node: Node) -> Node | None:
    """The call of the graph that the node belongs to. One trace may hold several."""
    for above in node.ancestors():
        seen = above.observation
        if seen.metadata.get("is_langchain_root") in (True, "true") or not seen.parent_id:
            return above
    return None


def _turns(generations: list[Generation]) -> dict[Generation | None, int]:
    turns: dict[Generation | None, int] = {}
    latest: dict[Spawn | None, Generation] = {}
    for generation in generations:
        before = latest.get(generation.worker)
        turns[generation] = turns[before] + _starts_turn(generation, before) if before else 0
        latest[generation.worker] = generation
    return turns


def _starts_turn(generation: Generation, before: Generation) -> bool:
    """The user speaks after a reply. A reminder that follows a tool's result starts nothing."""
    if not generation.calls and not generation.is_blind:  # it may be a guardrail's, with a prompt of its own
        return False
    replied = not before.calls and not before.is_blind and before.observation.level != "ERROR"
    roles = [
        messages.role(message) for message in islice(messages.newest_first(generation.observation.input), 2)
    ]
    if not roles:
        return replied
    return roles[0] == "user" and (replied or roles[1:] == ["assistant"])
