"""Spawn attempts, and what came of each."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from handoff_gate_evals.analysis.calls import ToolCall
from handoff_gate_evals.analysis.generations import Generation
from handoff_gate_evals.analysis.messages import as_text, call_id, decoded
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
_MOST_BESIDE = 200  # spans that start while a tool runs; it keeps the search linear
_OVER_TOOL_NAMES = re.compile(
    r"tools?[_ ](\S+ )?(is |are )?(unavailable|not (available|registered|found))"
    r"|(unknown|unregistered|unavailable) tools?",
    re.IGNORECASE,
)
_TURNED_AWAY = re.compile(
    r"We cannot invoke subagent |Tool call limit |No tool named '|Error: \S+ is not a valid tool"
    r"|Error invoking tool |\d+ validation errors? for |User rejected the tool call|You are a subagent and "
)


@dataclass(slots=True, eq=False)
class Spawn:
    call: ToolCall
    event: Node | None = field(default=None, repr=False)
    """The gate's span for this attempt."""
    outcome: Outcome = "unknown"
    roots: list[Node] = field(default_factory=list, repr=False)
    """The spans that hold the worker's own work."""
    caller: "Spawn | None" = field(default=None, repr=False)
    """The spawn whose worker made this attempt."""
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
        return self.gate_says("reason")

    def gate_says(self, key: str) -> str | None:
        return _says(self.event, key) if self.event else None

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
    hands_off = name.startswith(HANDOFF_PREFIX) and name != "transfer_to_human_agents"  # tau's, to a person
    return name in KNOWN_TOOLS or name in spawn_tools or hands_off


def find_spawns(
    tree: Tree, nodes: list[Node], calls: list[ToolCall], spawn_tools: Collection[str]
) -> list[Spawn]:
    """The attempts in the order of the requests, each with its outcome and its worker's spans."""
    events = [node for node in nodes if node.observation.name in GATE_EVENTS]
    named = {*spawn_tools, *(_says(event, "tool") for event in events)}
    spawns = [Spawn(call) for call in calls if call.name in named or _is_known_spawn(call)]
    if not spawns and not events:
        return []
    _join_events(spawns, events)

    traced = {call.name for call in calls if call.span}
    elsewhere = _Elsewhere(tree, nodes, spawns)
    last_pause = max(
        (node.index for node in nodes if node.observation.status_message and _shows_pause(node)), default=-1
    )
    owners: dict[Node, Spawn] = {}
    attempts: list[Spawn] = []
    for spawn in spawns:
        spawn.caller = _caller(spawn, owners)
        if _hands_back(spawn) or (not spawn.event and _is_paused(spawn.call, last_pause)):
            continue
        verdict = GATE_EVENTS[spawn.event.observation.name] if spawn.event else None
        if verdict in (None, "worker"):
            spawn.roots = _worker_roots(spawn, elsewhere)
            owners.update(dict.fromkeys(spawn.roots, spawn))
            verdict = _outcome(spawn, tree, traced)
        spawn.outcome = verdict or "unknown"
        attempts.append(spawn)
    return attempts


class _Elsewhere:
    """Finds the workers that are not under their tool's span."""

    def __init__(self, tree: Tree, nodes: list[Node], spawns: list[Spawn]) -> None:
        self._by_call: dict[str | None, list[Node]] = defaultdict(list)
        for orphan in tree.orphans:
            self._by_call[call_id(orphan.observation.metadata.get("lc_tool_call_id"))].append(orphan)
        self._by_name: dict[str, list[Node]] = defaultdict(list)
        if any(spawn.call.name.startswith(HANDOFF_PREFIX) for spawn in spawns):
            for node in nodes:
                self._by_name[_plain(node.observation.name)].append(node)
        self._taken: dict[str, Node] = {}
        self._beside: dict[Node | None, Iterator[Node]] = {}

    def beside(self, event: Node) -> list[Node]:
        """A gated node has no tool span, and its worker lands beside the gate's."""
        if event.parent not in self._beside:
            siblings = event.parent.children if event.parent else []
            self._beside[event.parent] = (node for node in siblings if node.model_calls and node.children)
        return list(islice(self._beside[event.parent], 1))

    def orphans_of(self, call: ToolCall) -> list[Node]:
        """Spans that lost their parent, and still name the call that they ran for."""
        found = self._by_call.pop(call.id, []) if call.id else []
        return found if any(node.model_calls for node in found) else []

    def node_after(self, call: ToolCall) -> list[Node]:
        """A handoff tool only routes; its worker is the next node of that name."""
        name = _plain(call.name.removeprefix(HANDOFF_PREFIX))
        named, taken = self._by_name[name], self._taken.get(name)
        start = max(call.node.index + 1, taken.stop if taken else 0)
        place = bisect_left(named, start, key=lambda node: node.index)
        if call.failed or place == len(named):
            return []
        self._taken[name] = named[place]
        return [named[place]]


def _caller(spawn: Spawn, owners: dict[Node, Spawn]) -> Spawn | None:
    node = spawn.call.generation.node if spawn.call.generation else spawn.node
    return next((owners[above] for above in (node, *node.ancestors()) if above in owners), None)


def _is_known_spawn(call: ToolCall) -> bool:
    if call.name == "task" and isinstance(call.args, dict):  # a common name for other tools, too
        return "subagent_type" in call.args or bool(call.span and call.span.children)
    return is_spawn_tool(call.name, ())


def _join_events(spawns: list[Spawn], events: list[Node]) -> None:
    by_id: dict[str | None, deque[Spawn]] = defaultdict(deque)
    by_parent: dict[Node | None, deque[Spawn]] = defaultdict(deque)
    for spawn in spawns:
        if spawn.call.id or not spawn.call.span:
            by_id[spawn.call.id].append(spawn)
        if spawn.call.span:
            by_parent[spawn.call.span.parent].append(spawn)
    for event in events:
        identity = _says(event, "tool_call_id")
        is_known = bool(identity) and identity in by_id
        if is_known:
            fitting = by_id[identity]
        elif GATE_EVENTS[event.observation.name] == "worker":  # an export without metadata or outputs
            fitting = by_parent[event.parent]
        else:
            fitting = by_id[None]
        while fitting and fitting[0].event:
            fitting.popleft()
        if fitting:
            fitting.popleft().event = event
        elif not is_known:  # a resumed call is decided again, and is still one attempt
            spawns.append(Spawn(ToolCall(_says(event, "tool") or "", identity, None, event), event))
    spawns.sort(key=lambda spawn: spawn.call.position)


def _says(event: Node, key: str) -> str | None:
    """The gate writes its decision both as metadata and as output, so that either will do."""
    value = event.observation.metadata.get(key)
    if not value and isinstance(output := decoded(event.observation.output), dict):
        value = output.get(key)
    return as_text(value) or None


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name.strip().lower())


def _hands_back(spawn: Spawn) -> bool:
    """A swarm's agent returns control with the same kind of tool that gave it control."""
    if not spawn.call.name.startswith(HANDOFF_PREFIX):
        return False
    target, caller = _plain(spawn.call.name.removeprefix(HANDOFF_PREFIX)), spawn.caller
    while caller:
        if any(_plain(above.observation.name) == target for above in caller.node.ancestors()):
            return True
        caller = caller.caller
    return False


def _is_paused(call: ToolCall, last_pause: int) -> bool:
    """A call that waits for a human is counted in the trace that resumes it."""
    return call.result is None and (_shows_pause(call.span) if call.span else last_pause >= call.position)


def _shows_pause(node: Node) -> bool:
    return (node.observation.status_message or "").startswith("(Interrupt(")


def _worker_roots(spawn: Spawn, elsewhere: _Elsewhere) -> list[Node]:
    call, span = spawn.call, spawn.call.span
    if orphans := elsewhere.orphans_of(call):
        return [span, *orphans] if span and span not in orphans else orphans
    if span and span.model_calls:
        return [span]
    if call.name.startswith(HANDOFF_PREFIX):
        return elsewhere.node_after(call)
    if span and span.parent:  # run in a thread with the tool's config, a worker lands beside the tool
        siblings, tool = span.parent.children, span.observation
        first = bisect_left(siblings, tool.start or 0, key=_start)
        stop = min(bisect_right(siblings, tool.end or tool.start or 0, key=_start), first + _MOST_BESIDE)
        return [node for node in siblings[first:stop] if node.model_calls and _ran_for(node, call, span)]
    return elsewhere.beside(spawn.event) if spawn.event and not call.generation else []


def _start(node: Node) -> float:
    return node.observation.start or 0


def _ran_for(node: Node, call: ToolCall, span: Node) -> bool:
    sibling, tool = node.observation, span.observation
    if sibling.type in ("TOOL", "GENERATION") or node is span:
        return False
    if identity := sibling.metadata.get("lc_tool_call_id"):
        return bool(identity == call.id)
    return (tool.start or 0) <= (sibling.start or 0) < (sibling.end or 0) <= (tool.end or 0)


def _outcome(spawn: Spawn, tree: Tree, traced: set[str]) -> Outcome:
    call = spawn.call
    if spawn.roots or spawn.event:
        return "worker"
    answer = as_text(call.result)
    if _TURNED_AWAY.match(answer) or (call.failed and (spawn.is_peer or _OVER_TOOL_NAMES.search(answer))):
        return "refusal"
    if call.span:
        return "worker"  # it ran out of the trace's sight
    # A missing span proves a block only where this tool leaves spans, or the run broke off, and none is lost.
    broke_off = call.result is None and any(
        node.observation.level == "ERROR" for node in call.node.ancestors()
    )
    return "refusal" if (call.name in traced or broke_off) and not tree.orphans else "unknown"
