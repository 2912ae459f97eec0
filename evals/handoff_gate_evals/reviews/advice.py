"""What to do about a repeat. No line is suggested that would lose distinct work in the trace, or cannot work.

So the gate is always suggested with its default options, which launch a different job. The options that end
the run at the first success save more, but one trace cannot show that an app never has a second job.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from shlex import quote

import orjson

from handoff_gate_evals.analysis import Analysis, Spawn, ToolCall
from handoff_gate_evals.analysis.tree import graph_task, node_names
from handoff_gate_evals.display.formats import counted, one_line

NEEDS_A_GOAL = (
    "A gate would stop distinct work here: workers that were asked alike did different things. "
    "Say in each call what differs, and review again."
)
_OPEN_ENDED_NAME = re.compile(r"bash|shell|terminal|python|repl(?![a-z])|sql|computer|command", re.I)
_OPEN_ENDED_ARGUMENTS = frozenset({"command", "commands", "cmd", "code", "script", "sql"})


def gate_is_safe(analysis: Analysis) -> bool:
    """False if a gate would have kept back new work without asking the planner about it."""
    for spawn in analysis.spawns:
        is_unasked = spawn.gate_would == "return" or (spawn.gate_would == "hold" and spawn.is_graph_node)
        if is_unasked and (not spawn.repeats or _did_more(spawn, spawn.repeats)):
            return False
    return True


def _did_more(spawn: Spawn, earlier: Spawn) -> bool:
    before = {call.key for call in earlier.calls if call.key}
    acts = {call.key for call in spawn.calls if call.key and call.fate == "done" and not call.original}
    return bool(before and acts - before)


def duplicate_fix(analysis: Analysis, duplicates: list[Spawn]) -> str:
    if blocked := [spawn for spawn in duplicates if spawn.gate_would != "launch"]:
        return _gate_fix(analysis, blocked[0])
    writes = [call for spawn in duplicates for call in spawn.writes]
    if writes and all(call.fate == "stopped" for call in writes):
        return "The gate stopped their writes. To save the workers too, have each say plainly what it did."
    if repeated := [call for call in writes if call.original]:
        return write_fix(analysis, repeated)
    return "A gate lets these run. Have workers say plainly what they finished."


def write_fix(analysis: Analysis, writes: list[ToolCall]) -> str:
    """The gate for the writes that it would stop, and another fix for the rest."""
    launches = (_launch_of(call) for call in writes if call.gate_would_stop)
    ungated = next((spawn for spawn in launches if spawn and not spawn.is_gated), None)
    rest = [call for call in writes if not (call.gate_would_stop and ungated)]
    fixes = [_gate_fix(analysis, ungated)] if ungated else []
    if fixes == [NEEDS_A_GOAL] or not rest:
        return fixes[0]
    tools = _quoted(call.name for call in rest)
    is_one_agent = all(call.original and not (call.worker or call.original.worker) for call in rest)
    # Under a gate, `WriteOnce` takes a worker's own equal writes for separate ones.
    if is_one_agent and not analysis.spawns and analysis.is_langgraph:
        return f"If {tools} must never run twice with equal arguments, add middleware=[WriteOnce({tools})]."
    return " ".join([*fixes, f"Give {tools} an idempotency key, so that the same write runs once."])


def possible_write_fix(calls: list[ToolCall]) -> str:
    if unsure := [call.name for call in calls if call.doubt]:
        return f"See whether both calls of {_quoted(unsure)} went through, and whether both were wanted."
    if raised := [call for call in calls if call.kind == "write"]:
        return (
            f"See whether the first call went through, and give {_quoted(c.name for c in raised)} an "
            "idempotency key."
        )
    if not (plain := [call for call in calls if not _can_run_anything(call)]):
        return (
            f"Workers rightly repeat calls of {_quoted(call.name for call in calls)}, so never guard it. "
            "If such a call acts, give the action a tool of its own, for --write-tool and writes= to name."
        )
    name = one_line(plain[0].name, 80)
    return (
        f"If {name} acts, review again with --write-tool {quote(name)}, and give the gate "
        f"writes=[{_quoted([name])}]. If it only reads, add --read-tool {quote(name)}."
    )


def _can_run_anything(call: ToolCall) -> bool:
    """Guarding a shell would stop a second test run."""
    names = call.args if isinstance(call.args, dict) else ()
    return bool(_OPEN_ENDED_NAME.search(call.name)) or not _OPEN_ENDED_ARGUMENTS.isdisjoint(names)


def _launch_of(call: ToolCall) -> Spawn | None:
    """The spawn that a gate must guard to stop the call: the outermost that does not hold both writes."""
    first = call.original
    for own, other in ((call, first), (first, call)):
        spawn, found = own.worker if own else None, None
        while spawn and not (other and other in spawn.calls):
            spawn, found = spawn.caller, spawn
        if found:
            return found
    return None


def _gate_fix(analysis: Analysis, spawn: Spawn) -> str:
    """A gate takes a refusal in a tool's own words for a write that was made, and would stop its retry."""
    fix = _where_to_gate(analysis, spawn)
    retried = [call.name for call in analysis.calls if call.doubt == "answers" and call.gate_would_stop]
    if retried and fix != NEEDS_A_GOAL:
        return f"First make {_quoted(retried)} answer with an error whenever it declines. {fix}"
    return fix


def _where_to_gate(analysis: Analysis, spawn: Spawn) -> str:
    """The gate covers all of that planner's workers, since a write may come back through any of them."""
    if spawn.event and not spawn.is_gated:
        return "The gate only observed. Remove its observe=True."
    if not gate_is_safe(analysis):
        return NEEDS_A_GOAL
    peers = [each for each in analysis.spawns if each.caller is spawn.caller]
    gate = _gate_line(
        tuple({each.call.name: None for each in peers}), analysis.tools.reads, analysis.tools.writes
    )
    others = len([each for each in peers if each.gate_would == "hold" and not each.repeats])
    price = f" It would also have asked the planner about {counted(others, 'other job')}." if others else ""
    asker, wrap = (
        spawn.call.generation,
        f"Wrap the function that starts the worker in {gate}.function(..., on_block=str)",
    )
    if not analysis.is_langgraph:
        return f"{wrap}, inside gate.run().{price}"
    if asker and spawn.roots and not (spawn.call.span or spawn.call.is_handoff):  # No tool runs the worker.
        return f"{wrap}.{price}"
    if spawn.is_graph_node:
        return f"Wrap the worker's node in {gate}.node(...), and derive the graph's state from GateState."
    if spawn.call.is_handoff:
        return f"Give the supervisor tools={gate}.tool_node([...]), and state_schema=GateState.{price}"
    nodes = node_names(graph_task(asker.observation) or "") if asker else []
    if nodes and nodes[-1] != "model":  # Only `create_agent` takes middleware, and that is its node.
        return (
            f"Run the planner's tools in {gate}.tool_node([...]), and derive its state from GateState.{price}"
        )
    return f"Add middleware=[{gate}] to the planner.{price or ' Different jobs still run.'}"


@lru_cache(maxsize=256)  # An app has the same few tools in all its traces.
def _gate_line(spawn_tools: tuple[str, ...], reads: frozenset[str], writes: frozenset[str]) -> str:
    options = [_quoted(spawn_tools)]
    for option, names in (("reads", reads), ("writes", writes)):
        options += [f"{option}=[{_quoted(sorted(names))}]"] if names else []
    return f"HandoffGate({', '.join(options)})"


def _quoted(names: Iterable[str]) -> str:
    return ", ".join([orjson.dumps(one_line(name, 80)).decode() for name in dict.fromkeys(names)])
