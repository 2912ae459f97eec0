"""What to do about a duplicate. The line that is suggested must keep all the distinct work in the trace.

So it is always a gate with its default options, which launches a different job. The options that end the run
at the first success save more, but one trace cannot show that an app never has a second job.
"""

import orjson

from handoff_gate_evals.analysis import Analysis, Node, Spawn
from handoff_gate_evals.analysis.repeats import actions
from handoff_gate_evals.analysis.tree import graph_task, is_agent
from handoff_gate_evals.display.formats import one_line

NEEDS_A_GOAL = (
    "A gate would stop distinct work here: workers that were asked alike did different things. "
    "Say in each call what differs, and review again."
)


def unsafe_to_gate(analysis: Analysis) -> set[str]:
    """The spawn tools whose workers did new work under one goal or none, which a gate would stop."""
    done: dict[object, set[bytes | None]] = {}
    unsafe = set()
    for spawn in analysis.spawns:
        if spawn.outcome == "worker" and (work := spawn.writes if spawn.goal_key else actions(spawn)):
            earlier = done.setdefault((spawn.caller, spawn.worker, spawn.goal_key), set())
            if earlier and not earlier.issuperset(work):
                unsafe.add(spawn.call.name)
            earlier.update(work)
    return unsafe


def stopped_by_gate(analysis: Analysis) -> list[Spawn]:
    """The duplicates that the suggested gate would have kept from running."""
    stoppable = [spawn for spawn in analysis.spawns if spawn.is_duplicate and spawn.gate_would_stop]
    unsafe = unsafe_to_gate(analysis) if stoppable else set()
    return [spawn for spawn in stoppable if spawn.call.name not in unsafe]


def duplicate_fix(analysis: Analysis, duplicates: list[Spawn], stopped: list[Spawn]) -> str:
    if not stopped:
        if any(spawn.gate_would_stop for spawn in duplicates):
            return NEEDS_A_GOAL
        writes = [call.name for spawn in duplicates for call in (spawn.writes | spawn.failed_writes).values()]
        return f"A gate takes these for different jobs. {write_fix(analysis, writes)}"
    first = stopped[0]
    gate = f"HandoffGate({_quoted([spawn.call.name for spawn in stopped])})"
    if first.event and not first.is_gated:
        return "The gate only observed. Remove its observe=True."
    if not _is_langgraph(analysis):
        return f"Wrap the function that launches the worker in {gate}.function(...), inside gate.run()."
    if first.is_graph_node:
        return f"Wrap the worker's node in {gate}.node(...), and derive the graph's state from GateState."
    if first.call.is_handoff:
        return f"Give the supervisor tools={gate}.tool_node([...]), and state_schema=GateState."
    return f"Add middleware=[{gate}] to the planner. Different jobs still run."


def write_fix(analysis: Analysis, tools: list[str]) -> str:
    if not _is_langgraph(analysis):
        return f"Give {_quoted(tools)} an idempotency key, so that the same write runs once."
    return f"Add middleware=[WriteOnce({_quoted(tools)})] to the agent that writes."


def _is_langgraph(analysis: Analysis) -> bool:
    """An export may have no metadata, so only another framework's own marks rule LangGraph out."""
    for node in analysis.nodes:
        if graph_task(node.observation):
            return True
    return not any(map(_has_another_mark, analysis.nodes))


def _has_another_mark(node: Node) -> bool:
    seen = node.observation
    is_named_so = seen.type == "SPAN" and is_agent(node)
    return is_named_so or "tool_name" in seen.metadata or "agent_name" in seen.metadata


def _quoted(names: list[str]) -> str:
    return ", ".join([orjson.dumps(one_line(name, 80)).decode() for name in dict.fromkeys(names)])
