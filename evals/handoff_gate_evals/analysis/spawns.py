"""Spawn attempts, and what came of each."""

import re
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from handoff_gate_evals.analysis.calls import ToolCall
from handoff_gate_evals.analysis.generations import Generation
from handoff_gate_evals.analysis.messages import as_text, decoded, earlier_calls
from handoff_gate_evals.analysis.tree import Node, Tree
from handoff_gate_evals.analysis.workers import HANDOFF_PREFIX, WorkerFinder, agent_name, handoff_target

Outcome = Literal["worker", "gate_return", "refusal", "unknown", "paused"]

PEER_TOOL = "call_model"
KNOWN_TOOLS = frozenset({"create_agent", "task", PEER_TOOL})
GATE_EVENTS: dict[str, Outcome] = {
    "handoff_gate.launch": "worker",
    "handoff_gate.return": "gate_return",
    "handoff_gate.refusal": "refusal",
}
_WORKER_ARGS = ("subagent_type", "agent_type", "agent_name", "agent", "subagent", "worker", "assignee")
_OVER_TOOL_NAMES = re.compile(
    r"tools?[_ ](\S+ )?(is |are )?(unavailable|not (available|registered|found))"
    r"|(unknown|unregistered|unavailable) tools?",
    re.IGNORECASE,
)
# What a handoff tool returns in LangGraph's libraries, as a bare Command, and in OpenAI's Agents SDK.
_HANDED_OFF = re.compile(r'Successfully transferred to |"goto"|"assistant"')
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
    def kind(self) -> str:
        """The kind of worker that was asked for, where the tool has several."""
        args = self.call.args if isinstance(self.call.args, dict) else {}
        if self.is_peer:  # a second opinion, or another subtask, is new work
            return as_text([args.get("name"), args.get("subtask")] if "subtask" in args else args)
        return as_text(
            self.gate_says("job") or next((args[key] for key in _WORKER_ARGS if key in args), None)
        )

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
        if not self.generations or any(each.calls or each.is_blind for each in self.generations):
            return False
        return not any(map(_holds_tool, self.roots))  # its request may be masked, or come before a pause


def _holds_tool(node: Node) -> bool:
    return any(child.observation.type == "TOOL" or _holds_tool(child) for child in node.children)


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
    last_turn = next((node.index for node in reversed(nodes) if node.observation.type == "GENERATION"), -1)
    finder = WorkerFinder(tree, nodes, [spawn.call for spawn in spawns])
    last_pause = max(
        (node.index for node in nodes if node.observation.status_message and _shows_pause(node)), default=-1
    )
    owners: dict[Node, Spawn] = {}
    attempts: list[Spawn] = []
    for spawn in spawns:
        spawn.caller = _caller(spawn, owners)
        if _hands_back(spawn):
            continue
        verdict = GATE_EVENTS[spawn.event.observation.name] if spawn.event else None
        if not spawn.event and _is_paused(spawn.call, last_pause):
            verdict = "paused"
        elif verdict in (None, "worker"):
            spawn.roots = finder.roots(spawn.call, spawn.event)
            if spawn.call.name not in named and _only_transfers(spawn, tree):
                continue
            owners.update(dict.fromkeys(spawn.roots, spawn))
            verdict = _outcome(spawn, tree, traced, last_turn)
        spawn.outcome = verdict or "unknown"
        attempts.append(spawn)
    if not tree.orphans:
        _mark_own_refusals(attempts)
    return attempts


def spawns_before(generation: Generation, spawns: list[Spawn]) -> list[Spawn]:
    """The successes that the first prompt of a resumed run shows, from the traces before its pause."""
    names, here = {each.call.name for each in spawns}, {each.call.id for each in spawns}
    calls = [
        ToolCall(name, identity, args, generation.node, result=result, is_error=is_error)
        for (identity, name, args), (result, is_error) in earlier_calls(generation.observation.input)
        if name in names and identity not in here
    ]
    return [
        Spawn(call, outcome="worker", succeeded=True)
        for call in reversed(calls)
        if not call.failed and not _TURNED_AWAY.match(as_text(call.result))
    ]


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


def _hands_back(spawn: Spawn) -> bool:
    """A swarm's agent returns control with the same kind of tool that gave it control."""
    if not spawn.call.name.startswith(HANDOFF_PREFIX):
        return False
    target, caller = handoff_target(spawn.call), spawn.caller
    while caller:
        if any(agent_name(above.observation.name) == target for above in caller.node.ancestors()):
            return True
        caller = caller.caller
    return False


def _only_transfers(spawn: Spawn, tree: Tree) -> bool:
    """`transfer_to_savings` moves money: it answered in its own words, and no agent took over."""
    call = spawn.call
    if not call.name.startswith(HANDOFF_PREFIX) or spawn.roots or tree.orphans or not call.span:
        return False
    answer = as_text(call.span.observation.output)
    return bool(answer.strip("*")) and not call.failed and not _HANDED_OFF.search(answer)


def _mark_own_refusals(spawns: list[Spawn]) -> None:
    """A tool whose workers show in the trace, and that answered with nothing under it, has its own guard."""
    empty = [each for each in spawns if each.outcome == "worker" and not each.roots and not each.event]
    in_sight = {(each.call.name, each.kind) for each in spawns if each.roots} if empty else set()
    for spawn in empty:
        call = spawn.call
        if (call.name, spawn.kind) in in_sight and call.span and not (call.span.children or call.is_error):
            spawn.outcome = "refusal"


def _is_paused(call: ToolCall, last_pause: int) -> bool:
    """A call that waits for a human is counted in the trace that resumes it."""
    return call.result is None and (_shows_pause(call.span) if call.span else last_pause >= call.position)


def _shows_pause(node: Node) -> bool:
    return (node.observation.status_message or "").startswith("(Interrupt(")


def _outcome(spawn: Spawn, tree: Tree, traced: set[str], last_turn: int) -> Outcome:
    call = spawn.call
    if spawn.roots or spawn.event:
        return "worker"
    answer = as_text(call.result)
    if _TURNED_AWAY.match(answer) or (call.failed and (spawn.is_peer or _OVER_TOOL_NAMES.search(answer))):
        return "refusal"
    if call.span:
        return "worker"  # it ran out of the trace's sight
    # A missing span proves a block only where none is lost, and this tool leaves spans or the run broke off.
    went_on = call.result is not None or call.position < last_turn
    broke_off = call.result is None and any(
        node.observation.level == "ERROR" for node in call.node.ancestors()
    )
    return "refusal" if ((went_on and call.name in traced) or broke_off) and not tree.orphans else "unknown"
