"""One trace as a tree of model calls, tool calls and workers, without the graph's plumbing."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from handoff_gate_evals.analysis import Analysis, Generation, Spawn, ToolCall
from handoff_gate_evals.display.formats import counted, listed, one_line
from handoff_gate_evals.reviews.quotes import goal_of

_OUTCOMES = {"gate_return": "gate return", "refusal": "refused", "unknown": "outcome unknown"}


class Line(NamedTuple):
    depth: int
    text: str
    style: str = ""


def outline(analysis: Analysis) -> Iterator[Line]:
    spawns = {spawn.call: spawn for spawn in analysis.spawns}
    steps: dict[Spawn | None, list[Generation | ToolCall]] = defaultdict(list)
    for generation in analysis.generations:
        steps[generation.worker].append(generation)
    for spawn in analysis.spawns:
        if not spawn.call.generation:
            steps[spawn.caller].append(spawn.call)

    def lines(worker: Spawn | None, depth: int) -> Iterator[Line]:
        for step in sorted(steps[worker], key=lambda step: step.node.index):
            if isinstance(step, Generation):
                yield _turn(step, [call for call in step.calls if call not in spawns], depth)
                asked, below = step.calls, depth + 1
            else:
                asked, below = [step], depth
            for spawn in (spawns[call] for call in asked if call in spawns):
                yield _attempt(spawn, below)
                yield from lines(spawn, below + 1)

    return lines(None, 0)


def _turn(generation: Generation, calls: list[ToolCall], depth: int) -> Line:
    tokens, seen = generation.tokens, generation.observation
    parts = [counted(tokens.total, "token") if tokens else "no usage"]
    parts += ["estimated"] * bool(seen.usage_estimated) + ["failed"] * (seen.level == "ERROR")
    parts += ["wasted"] * generation.wasted
    if calls:
        parts.append(
            "calls "
            + listed(
                [
                    one_line(call.name, 60) + " (failed)" * call.failed + " (again)" * bool(call.repeats)
                    for call in calls
                ]
            )
        )
    who = "model" if generation.role == "single" else generation.role
    return Line(depth, f"{who} turn: {', '.join(parts)}", "yellow" if generation.wasted or not tokens else "")


def _attempt(spawn: Spawn, depth: int) -> Line:
    goal = goal_of(spawn, 40)
    asked = (one_line(spawn.call.name, 60) or "spawn") + (f' "{goal}"' if goal else "")
    if spawn.outcome != "worker":
        style = "green" if spawn.outcome == "gate_return" else "yellow"
        return Line(depth, f"{asked}: {_OUTCOMES[spawn.outcome]}", style)
    ending = {True: "succeeded", False: "failed", None: "result unknown"}[spawn.succeeded]
    if spawn.is_duplicate:
        return Line(depth, f"{asked}: duplicate worker, {ending}", "bold red")
    if spawn.is_possible_duplicate:
        return Line(depth, f"{asked}: possible duplicate, {ending}", "yellow")
    return Line(depth, f"{asked}: worker, {ending}", "bold")
