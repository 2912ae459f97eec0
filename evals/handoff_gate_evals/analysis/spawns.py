"""Spawn attempts, and what came of each."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from handoff_gate_evals.analysis.calls import ToolCall
from handoff_gate_evals.analysis.generations import Generation
from handoff_gate_evals.analysis.messages import as_text, call_id
from handoff_gate_evals.analysis.tree import Node, Tree

Outcome = Literal["worker", "gate_return", "refusal", "unknown"]

PEER_TOOL = "call_model"
HANDOFF_PREFIX = "transfer_to_"
KNOWN_TOOLS = frozenset({"create_agent", "task", PEER_TOOL})
GATE_EVENTS: dict[str, Outcome] = {
    "handoff_gate.launch": "worker",
    "handoff_gate.return": "gate_return",
    "handoff_gate.refusal": "refusal",
}
_OVER_TOOL_NAMES = re.compile(
    r"tools?[_ ](\S+ )?(is |are )?(unavailable|not (available|registered|found))"
    r"|(unknown|unregistered|unavailable) tools?",
    re.IGNORECASE,
)
_TURNED_AWAY = re.compile(
    r"We cannot invoke subagent |Tool call limit |No tool named '|Error: \S+ is not a valid tool"
    r"|Error invoking tool |\d+ validation errors? for |User rejected the tool call"
)


@dataclass(slots=True, eq=False)
class Spawn:
    call: ToolCall
    event: Node | None = field(default=None, repr=False)
    """The gate's span for this attempt."""
    outcome: Outcome = "unknown"
    roots: list[Node] = field(default_factory=list, repr=False)
    """The spans that hold the worker's own work."""
    generations: list[Generation] = field(default_factory=list, repr=False)
    """The worker's model calls, with those of any workers under it."""
    succeeded: bool | None = False
    """None when a worker ran and the trace leaves out its result."""
    repeats: "Spawn | None" = field(default=None, repr=False)
    """The earlier spawn that succeeded at the same job."""

    @property
    def node(self) -> Node:
        """Where the attempt shows best."""
        return self.call.span or self.event or self.call.node

    @property
    def reason(self) -> str | None:
        """The gate's word for its decision, or for how the worker ended."""
        return as_text(self.event.observation.metadata.get("reason")) or None if self.event else None

    @property
    def is_peer(self) -> bool:
        return self.call.name == PEER_TOOL

    @property
    def is_duplicate(self) -> bool:
        return self.outcome == "worker" and self.repeats is not None

    @property
    def lacked_tools(self) -> bool:
        """Whether it was refused over tool names."""
        if self.outcome != "refusal":
            return False
        return self.reason == "tools_unavailable" or bool(_OVER_TOOL_NAMES.search(as_text(self.call.result)))

    @property
    def used_no_tool(self) -> bool:
        """Whether a worker reported success with no tool call. A peer is given no tools."""
        if not self.succeeded or self.is_peer:
            return False
        result = self.call.result
        if isinstance(result, dict) and type(result.get("tool_calls")) is int:
            return bool(result["tool_calls"] == 0)  # its own count, which leaves out searching for tools
        return bool(self.generations) and not any(each.calls or each.is_blind for each in self.generations)


def is_spawn_tool(name: str, spawn_tools: Collection[str]) -> bool:
    return name in KNOWN_TOOLS or name in spawn_tools or name.startswith(HANDOFF_PREFIX)


def find_spawns(
    tree: Tree, nodes: list[Node], calls: list[ToolCall], spawn_tools: Collection[str]
) -> list[Spawn]:
    """The attempts in the order of the requests, each with its outcome and its worker's spans."""
    events = [node for node in nodes if node.observation.name in GATE_EVENTS]
    named = {*spawn_tools, *(str(event.observation.metadata.get("tool")) for event in events)}
    spawns = [Spawn(call) for call in calls if call.name in named or _is_known_spawn(call)]
    if not spawns and not events:
        return []
    _join_events(spawns, events)

    traced = {call.name for call in calls if call.span}
    by_name: dict[str, list[Node]] = defaultdict(list)
    if any(spawn.call.name.startswith(HANDOFF_PREFIX) for spawn in spawns):
        for node in nodes:
            by_name[_plain(node.observation.name)].append(node)
    attempts: list[Spawn] = []
    for spawn in spawns:
        verdict = GATE_EVENTS[spawn.event.observation.name] if spawn.event else None
        if _hands_back(spawn, attempts) or _is_paused(spawn, tree):
            continue
        if verdict in (None, "worker"):
            spawn.roots = _worker_roots(spawn, tree, by_name)
            verdict = _outcome(spawn, tree, traced)
        spawn.outcome = verdict or "unknown"
        attempts.append(spawn)
    return attempts


def _is_known_spawn(call: ToolCall) -> bool:
    if call.name == "task" and isinstance(call.args, dict):  # a common name for other tools, too
        return "subagent_type" in call.args or bool(call.span and call.span.children)
    return is_spawn_tool(call.name, ())


def _join_events(spawns: list[Spawn], events: list[Node]) -> None:
    by_id: dict[str | None, list[Spawn]] = defaultdict(list)
    for spawn in spawns:
        by_id[spawn.call.id].append(spawn)
    for event in events:
        metadata = event.observation.metadata
        identity = call_id(metadata.get("tool_call_id"))
        if identity and identity in by_id:
            fitting = by_id[identity]
        elif GATE_EVENTS[event.observation.name] == "worker":  # an export without metadata or outputs
            fitting = [s for s in spawns if s.call.span and event.parent and event.parent.holds(s.call.span)]
        else:
            fitting = [s for s in by_id[None] if not s.call.span and s.node.index < event.index]
        if spawn := next((spawn for spawn in fitting if not spawn.event), None):
            spawn.event = event
        elif not (identity and fitting):  # a resumed call is decided again, and is still one attempt
            spawns.append(Spawn(ToolCall(str(metadata.get("tool", "")), identity, None, event), event))
    spawns.sort(key=lambda spawn: (spawn.call.generation or spawn.call).node.index)


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name.strip().lower())


def _hands_back(spawn: Spawn, earlier: list[Spawn]) -> bool:
    """A swarm's agent returns control with the same kind of tool that gave it control."""
    if not spawn.call.name.startswith(HANDOFF_PREFIX):
        return False
    target = _plain(spawn.call.name.removeprefix(HANDOFF_PREFIX))
    node = spawn.node
    for caller in reversed(earlier):
        if any(root.holds(node) for root in caller.roots):
            node = caller.node
            if any(_plain(ancestor.observation.name) == target for ancestor in node.ancestors()):
                return True
    return False


def _is_paused(spawn: Spawn, tree: Tree) -> bool:
    """A call that waits for a human is counted in the trace that resumes it."""
    if spawn.call.result is not None:
        return False
    later = tree.nodes[spawn.call.node.index :][-50:]
    return any((node.observation.status_message or "").startswith("(Interrupt(") for node in later)


def _worker_roots(spawn: Spawn, tree: Tree, by_name: dict[str, list[Node]]) -> list[Node]:
    call, span = spawn.call, spawn.call.span
    if span and _has_generation(tree, span):
        return [span]
    if call.name.startswith(HANDOFF_PREFIX):  # the tool only routes; the worker is a later node
        named = by_name[_plain(call.name.removeprefix(HANDOFF_PREFIX))]
        root = next((node for node in named if node.index > call.node.index), None)
        if root is None or call.failed:
            return []
        named[:] = [node for node in named if not root.holds(node)]
        return [root]
    if span and span.parent:  # run in a thread with the tool's config, a worker lands beside the tool
        return [
            node
            for node in span.parent.children
            if _ran_for(node, call, span) and _has_generation(tree, node)
        ]
    if spawn.event and _has_generation(tree, spawn.event):
        return [spawn.event]
    return []


def _ran_for(node: Node, call: ToolCall, span: Node) -> bool:
    sibling, tool = node.observation, span.observation
    if sibling.type in ("TOOL", "GENERATION") or node is span:
        return False
    if identity := sibling.metadata.get("lc_tool_call_id"):
        return bool(identity == call.id)
    return (tool.start or 0) <= (sibling.start or 0) < (sibling.end or 0) <= (tool.end or 0)


def _has_generation(tree: Tree, node: Node) -> bool:
    return any(each.observation.type == "GENERATION" for each in tree.under(node))


def _outcome(spawn: Spawn, tree: Tree, traced: set[str]) -> Outcome:
    call = spawn.call
    if spawn.roots:
        return "worker"
    answer = as_text(call.result)
    if _TURNED_AWAY.match(answer) or (call.failed and (spawn.is_peer or _OVER_TOOL_NAMES.search(answer))):
        return "refusal"
    if call.span or spawn.event:
        return "worker"  # it ran out of the trace's sight
    # A missing span proves a block only where this tool leaves spans, or the run broke off, and none is lost.
    broke_off = call.result is None and any(
        node.observation.level == "ERROR" for node in call.node.ancestors()
    )
    return "refusal" if (call.name in traced or broke_off) and not tree.orphans else "unknown"
