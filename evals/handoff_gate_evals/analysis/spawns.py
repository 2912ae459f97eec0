"""Spawn attempts, and what came of each."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator

from handoff_gate_evals.analysis.endings import worker_failed
from handoff_gate_evals.analysis.messages import earlier_calls, hands_off
from handoff_gate_evals.analysis.parts import (
    HANDOFF_PREFIX,
    OVER_TOOL_NAMES,
    PEER_TOOL,
    Generation,
    Outcome,
    Spawn,
    ToolCall,
    event_field,
)
from handoff_gate_evals.analysis.tree import (
    Node,
    Tree,
    agent_name,
    graph_task,
    is_agent,
    is_handoff_span,
    is_pause,
    is_tool,
)
from handoff_gate_evals.analysis.unasked import (
    agents_elsewhere,
    briefed_workers,
    nested_agents,
    routed_nodes,
    workers_run_by_hand,
)
from handoff_gate_evals.analysis.workers import WorkerFinder, handoff_target
from handoff_gate_evals.traces.json_text import as_text

Owners = dict[Node, Spawn | None]
"""Whose work each of these spans holds. None is the planner's, after a worker has handed back."""

KNOWN_TOOLS = frozenset({"create_agent", "task", PEER_TOOL})
GATE_EVENTS: dict[str, Outcome] = {
    "handoff_gate.launch": "worker",
    "handoff_gate.return": "gate_return",
    "handoff_gate.refusal": "refusal",
}
_GUARD_SECONDS = 1
"""A guard inside a tool answers sooner than this."""
_TURNED_AWAY = re.compile(
    r"We cannot invoke subagent |Tool call limit |No tool named '|Error: \S+ is not a valid tool"
    r"|Error invoking tool |\d+ validation errors? for |User rejected the tool call|You are a subagent and "
    r"|\s*(Error executing tool\. coworker|I tried reusing the same input)"
)


def is_spawn_tool(name: str, spawn_tools: Collection[str]) -> bool:
    """By its name alone, which is all that a list of offered tools gives."""
    is_handoff = name.startswith(HANDOFF_PREFIX) and name != "transfer_to_human_agents"
    return name in KNOWN_TOOLS or name in spawn_tools or is_handoff


def find_spawns(
    tree: Tree,
    nodes: list[Node],
    generations: list[Generation],
    calls: list[ToolCall],
    spawn_tools: Collection[str],
) -> tuple[list[Spawn], Owners]:
    """The attempts in the order of the requests, each with its outcome and its worker's spans."""
    events = [node for node in nodes if node.observation.name in GATE_EVENTS]
    named = {*spawn_tools, *[event_field(event, "tool") for event in events]}
    known = {call.name for call in calls if _is_known_spawn(call)}
    agents = [node for node in nodes if node.observation.type in ("AGENT", "SPAN") and is_agent(node)]
    elsewhere: list[Spawn] = []
    if not all(call.span for call in calls):
        elsewhere += workers_run_by_hand(tree, generations)
    elsewhere += briefed_workers(generations)
    if agents:
        elsewhere += agents_elsewhere(agents, generations, calls)
    located = {spawn.call: spawn for spawn in elsewhere}
    named |= {
        call.name
        for call in calls
        if call.name not in known and (call in located or _runs_an_agent(call, tree))
    }
    spawns = [
        located.pop(call) if call in located else Spawn(call)
        for call in calls
        if call.name in named or call.name in known
    ]
    if events:
        _join_events(spawns, events)
    # A node whose code only runs the workers of tool calls is no worker itself.
    hosted: dict[Node | None, int] = defaultdict(int)
    for root in (root for spawn in elsewhere for root in spawn.roots):
        hosted[root.parent] += root.model_calls
    gated = {span for event in events for span in _gated_spans(event)}
    unasked = [
        *located.values(),
        *nested_agents(agents, nodes, calls),
        *(
            each
            for each in routed_nodes(tree, nodes, spawn_tools)
            if hosted[each.node] < each.node.model_calls or not each.node.model_calls
        ),
    ]
    spawns += [spawn for spawn in unasked if spawn.roots[0] not in gated]
    if not spawns:
        return [], {}
    spawns.sort(key=lambda spawn: spawn.call.position)

    traced = {call.name for call in calls if call.span}
    last_turn = generations[-1].node.index if generations else -1
    finder = WorkerFinder(tree, nodes, [spawn.call for spawn in spawns])
    last_pause = max(
        [node.index for node in nodes if node.observation.status_message and is_pause(node)], default=-1
    )
    owners: Owners = {}
    attempts: list[Spawn] = []
    for spawn in spawns:
        if spawn.roots and spawn.roots[0] in owners:  # A handoff has launched this agent already.
            continue
        spawn.caller = _caller(spawn, owners)
        if earlier := _hands_back(spawn):
            owners.update(dict.fromkeys(finder.node_after(spawn.call), earlier.caller))
            continue
        verdict = GATE_EVENTS[spawn.event.observation.name] if spawn.event and spawn.is_gated else None
        if not spawn.event and _is_paused(spawn, last_pause):
            verdict = "paused"
        elif verdict in (None, "worker"):
            spawn.roots = spawn.roots or finder.roots(spawn.call, spawn.event)
            if spawn.call.name not in named and _only_transfers(spawn, tree):
                continue
            owners.update(dict.fromkeys(spawn.roots, spawn))
            verdict = _outcome(spawn, tree, traced, last_turn)
        spawn.outcome = verdict or "unknown"
        attempts.append(spawn)
    if len(tree.roots) == 1 or not tree.orphans:
        attempts = _without_ignored_handoffs(attempts)
    if not tree.orphans:
        _mark_own_refusals(attempts)
    return attempts, owners


def _gated_spans(event: Node) -> Iterator[Node]:
    """The spans whose worker the gate's event already counts. `gate.node` has a span inside its node's."""
    task = graph_task(event.observation)
    for span in event.ancestors():
        if span is not event.parent and not (task and graph_task(span.observation) == task):
            return
        yield span


def spawns_before(generations: list[Generation], spawns: list[Spawn]) -> list[Spawn]:
    """The successes that the first prompt of a resumed run shows, from the traces before its pause."""
    if not (first := next((each for each in generations if each.role == "planner"), None)):
        return []
    names, here = {each.call.name for each in spawns}, {each.call.id for each in spawns}
    calls = [
        ToolCall(
            asked.name, asked.id, asked.args, first.node, result=answer.content, is_error=answer.is_error
        )
        for asked, answer in earlier_calls(first.observation.input)
        if asked.name in names and asked.id not in here
    ]
    return [
        Spawn(call, outcome="worker", succeeded=True)
        for call in reversed(calls)
        if not (call.is_error or worker_failed(call.result) or _TURNED_AWAY.match(as_text(call.result)))
    ]


def _caller(spawn: Spawn, owners: Owners) -> Spawn | None:
    node = spawn.call.generation.node if spawn.call.generation else spawn.node
    above: Node | None = node if owners else None
    while above and above not in owners:
        above = above.parent
    return owners[above] if above else None


def _is_known_spawn(call: ToolCall) -> bool:
    # deepagents and the Claude Agent SDK pick the worker with the first of these, and CrewAI with the second.
    if isinstance(call.args, dict) and ("subagent_type" in call.args or "coworker" in call.args):
        return True
    if call.name == "task" and isinstance(call.args, dict):  # Other tools have this name too.
        return bool(call.span and call.span.children)
    return call.name in KNOWN_TOOLS or call.is_handoff


def _runs_an_agent(call: ToolCall, tree: Tree) -> bool:
    """A tool that only calls a model is no worker. An agent has its own span, graph or tools."""
    if not (span := call.span):
        return False
    if is_agent(span) or span.observation.metadata.get("is_agent_tool"):
        return True
    task = graph_task(span.observation)
    return bool(span.children) and any(
        is_agent(node)
        or (span.model_calls and (is_tool(node) or graph_task(node.observation) not in (None, task)))
        for node in tree.under(span)[1:]
    )


def _join_events(spawns: list[Spawn], events: list[Node]) -> None:
    by_id: dict[str | None, deque[Spawn]] = defaultdict(deque)
    by_parent: dict[Node | None, deque[Spawn]] = defaultdict(deque)
    # A gated function does not know the call that it runs for. Those calls have no span.
    by_tool: dict[tuple[str | None, bool], deque[Spawn]] = defaultdict(deque)
    for spawn in spawns:
        if spawn.call.generation and not spawn.call.span:
            by_tool[spawn.call.name, bool(spawn.roots)].append(spawn)
        if spawn.call.id or not spawn.call.span:
            by_id[spawn.call.id].append(spawn)
        if spawn.call.span:
            by_parent[spawn.call.span.parent].append(spawn)
    for event in events:
        identity = event_field(event, "tool_call_id")
        is_known = bool(identity) and identity in by_id
        is_launch = GATE_EVENTS[event.observation.name] == "worker"
        if is_known:
            fitting = by_id[identity]
        else:  # The first two serve an export without metadata or outputs.
            fitting = by_parent[event.parent] if is_launch else by_id[None]
            fitting = fitting or by_tool[event_field(event, "tool"), is_launch]
        while fitting and fitting[0].event:
            fitting.popleft()
        if fitting:
            fitting.popleft().event = event
        elif not is_known:  # a resumed call is decided again, and is still one attempt
            spawns.append(Spawn(ToolCall(event_field(event, "tool") or "", identity, None, event), event))


def _hands_back(spawn: Spawn) -> Spawn | None:
    """An agent may return control with the kind of tool that gave it control. This is the spawn that ends."""
    if not spawn.call.is_handoff:
        return None
    target, caller = handoff_target(spawn.call), spawn.caller
    while caller and not any(agent_name(above) == target for above in caller.node.ancestors()):
        caller = caller.caller
    return caller


def _only_transfers(spawn: Spawn, tree: Tree) -> bool:
    """Whether a call is only named like a handoff, as `transfer_to_savings` is.

    Such a tool answers in its own words, and no agent takes over.
    """
    call = spawn.call
    if not call.is_handoff or spawn.roots or tree.orphans or not call.span:
        return False
    seen = call.span.observation
    return not call.failed and not is_handoff_span(seen) and not hands_off(call.name, seen.output)


def _without_ignored_handoffs(spawns: list[Spawn]) -> list[Spawn]:
    """Of several handoffs in one message, most frameworks run one and drop the rest."""
    handoffs = [spawn for spawn in spawns if spawn.call.is_handoff and spawn.call.generation]
    if len(handoffs) < 2:
        return spawns
    taken = {spawn.call.generation for spawn in handoffs if spawn.roots}
    ignored = {
        spawn
        for spawn in handoffs
        if spawn.call.generation in taken
        and not spawn.roots
        and (spawn.outcome == "worker" or not spawn.event)
    }
    return [spawn for spawn in spawns if spawn not in ignored]


def _mark_own_refusals(spawns: list[Spawn]) -> None:
    """A tool whose workers show in the trace, and that answered with nothing under it, has its own guard.

    Unless it gave a worker's answer, or took a worker's time: then that worker's spans may have been lost.
    """
    empty = [each for each in spawns if each.outcome == "worker" and not each.roots and not each.event]
    quickest: dict[str, float] = {}
    answers = set()
    for each in (each for each in spawns if each.roots) if empty else ():
        quickest[each.worker] = min(_seconds(each.node), quickest.get(each.worker, math.inf))
        answers.add(as_text(each.call.result))
    for spawn in empty:
        call = spawn.call
        if spawn.worker in quickest and call.span and not (call.span.children or call.is_error):
            is_slow = _seconds(call.span) > max(quickest[spawn.worker] / 2, _GUARD_SECONDS)
            spawn.outcome = "unknown" if is_slow or as_text(call.result) in answers else "refusal"


def _seconds(node: Node) -> float:
    return (node.observation.end or 0) - (node.observation.start or 0)


def _is_paused(spawn: Spawn, last_pause: int) -> bool:
    """A call that waits for a human is counted in the trace that resumes it."""
    call, span = spawn.call, spawn.call.span or next(iter(spawn.roots), None)
    return call.result is None and (is_pause(span) if span else last_pause >= call.position)


def _outcome(spawn: Spawn, tree: Tree, traced: set[str], last_turn: int) -> Outcome:
    call = spawn.call
    if spawn.roots or spawn.event:
        return "worker"
    answer = as_text(call.result)
    if _TURNED_AWAY.match(answer) or (call.failed and (spawn.is_peer or OVER_TOOL_NAMES.search(answer))):
        return "refusal"
    if call.span:
        return "worker"  # It ran, and its own spans are not in this trace.
    # A call with no span counts as refused only if the trace is complete, and either this tool normally has
    # spans or the run crashed.
    went_on = call.result is not None or call.position < last_turn
    broke_off = call.result is None and any(
        node.observation.level == "ERROR" for node in call.node.ancestors()
    )
    return "refusal" if ((went_on and call.name in traced) or broke_off) and not tree.orphans else "unknown"
