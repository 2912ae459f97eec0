"""Reads one trace in steps: its tree, model calls, tool calls, spawn attempts and repeats."""

from msgspec import Struct, field

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.actions import can_compare_writes, mark_actions
from handoff_gate_evals.analysis.calls import find_calls
from handoff_gate_evals.analysis.copies import find_copies, keep_each_call_once
from handoff_gate_evals.analysis.endings import ending, worker_failed
from handoff_gate_evals.analysis.losses import lost_requests, lost_turns
from handoff_gate_evals.analysis.parts import Generation, Spawn, ToolCall, ToolRoles
from handoff_gate_evals.analysis.repeats import find_wasted_turns, mark_repeats
from handoff_gate_evals.analysis.spawns import Owners, find_spawns, is_spawn_tool, spawns_before
from handoff_gate_evals.analysis.tree import Node, Tree, is_langgraph
from handoff_gate_evals.analysis.turns import Turns
from handoff_gate_evals.analysis.twice import mark_own_repeats
from handoff_gate_evals.analysis.usage import read_tokens
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.traces.json_rows import TOO_DEEP
from handoff_gate_evals.traces.model import Trace
from handoff_gate_rules.results import is_failure

CallsByWorker = dict[str | None, list[ToolCall]]
"""The tool calls of each worker, by the id of the call that launched it."""


class Analysis(Struct, eq=False, kw_only=True):
    """Every list is in tree order, and leaves out what was recorded a second time."""

    trace: Trace
    tree: Tree
    tools: ToolRoles = ToolRoles()
    nodes: list[Node] = field(default_factory=list)
    is_langgraph: bool = True
    """False only if it has the marks of another framework."""
    copies: list[Node]
    """The roots of the second recordings. They are in `tree`, and count nowhere."""
    double_counted: int
    """The model calls in them."""
    generations: list[Generation] = field(default_factory=list)
    summed: list[Node] = field(default_factory=list)
    """Agents whose span has the usage of model calls that have none. Each stands as one generation."""
    calls: list[ToolCall] = field(default_factory=list)
    spawns: list[Spawn] = field(default_factory=list)
    paused: list[Spawn] = field(default_factory=list)
    """Attempts that wait for a human. They count in the trace that resumes them."""
    resumed: list[Spawn] = field(default_factory=list)
    """The workers that succeeded before the pause that this trace resumes, as its first prompt shows them."""
    lost: list[Node] = field(default_factory=list)
    """The spans that show a model call of which the trace has no record."""
    lost_spawns: bool = False
    """Whether one of those model calls may have launched a worker."""
    sees_requests: bool = True
    """False when the trace leaves out model outputs that may hold spawn attempts."""
    sees_repeats: bool = True
    """False when it leaves out a goal, a result or an outcome that would show a duplicate."""
    sees_writes: bool = True
    """False when it leaves out the arguments of writes that may be equal."""

    @property
    def tokens_outside_generations(self) -> int:
        """Usage on other types of observation. It sums up model calls, or is no model's, and never counts."""
        recorded = [node.observation for node in self.nodes if node.observation.usage]
        others = [read_tokens(each.usage) for each in recorded if each.type != "GENERATION"]
        return sum([tokens.total for tokens in others if tokens])

    @property
    def untraced_workers(self) -> list[Spawn]:
        """The workers that show no model call, so that their tokens may be missing.

        Even an agent's summed usage can leave its workers out.
        """
        return [s for s in self.spawns if s.outcome == "worker" and not s.generations]

    def release(self) -> None:
        """Breaks reference cycles, to spare the garbage collector. Do not use the analysis afterwards."""
        for node in self.tree.nodes:
            node.parent = None
        for generation in self.generations:
            generation.worker = None
        for call in self.calls:
            call.generation = call.worker = None

    def as_copy(self) -> "Analysis":
        """The analysis of the same trace, once another is known to hold all of its model calls."""
        recorded = self.double_counted + len(self.generations)
        return Analysis(trace=self.trace, tree=self.tree, copies=self.tree.roots, double_counted=recorded)


def analyse(trace: Trace, tools: ToolRoles | None = None, before: CallsByWorker | None = None) -> Analysis:
    """Works out which workers ran in a trace, and which jobs and writes were repeated.

    `before` has the calls of workers that ran before a pause, in other traces.
    """
    try:
        return _analyse(trace, tools or ToolRoles(), before or {})
    except RecursionError:
        raise InputError(f"Trace {trace.id}: {TOO_DEEP}.") from None


def _analyse(trace: Trace, tools: ToolRoles, before: CallsByWorker) -> Analysis:
    tree = Tree(trace)
    copies = find_copies(tree)
    nodes, double_counted = tree.nodes, 0
    if copies:
        copied = {node for copy in copies for node in tree.under(copy)}
        nodes = [node for node in nodes if node not in copied]
        double_counted = sum(copy.model_calls for copy in copies)
    echoes, summed = keep_each_call_once(tree, nodes)

    generations = [Generation.of(node) for node in nodes if node.observation.type == "GENERATION"]
    for generation in generations if summed else ():
        generation.is_summed = True  # Agents stand in only where the trace has no model call at all.
    calls = find_calls(nodes, generations)
    asked, owners = find_spawns(tree, nodes, generations, calls, tools.spawns)
    _assign_workers(tree, generations, calls, owners)
    _assign_roles(tree, generations, asked, tools)
    for spawn in asked:
        spawn.ending = ending(spawn.call.result)
        spawn.succeeded = _succeeded(spawn)

    turns = Turns(nodes, generations, calls)
    resumed = spawns_before(generations, asked) if asked else []
    for spawn in resumed:
        spawn.calls = before.get(spawn.call.id, [])
    mark_actions(calls, asked, tools)
    in_langgraph = is_langgraph(nodes)
    certain = not asked or mark_repeats(asked, resumed, calls, turns, in_langgraph)
    for generation in find_wasted_turns(asked):
        generation.wasted = True
    mark_own_repeats(calls, turns)
    spawns = [spawn for spawn in asked if spawn.outcome != "paused"]
    lost = lost_requests(generations, calls)
    launchers = tools.spawns | {spawn.call.name for spawn in asked}
    return Analysis(
        trace=trace,
        tree=tree,
        tools=tools,
        nodes=nodes,
        is_langgraph=in_langgraph,
        copies=copies + echoes,
        double_counted=double_counted + len(echoes),
        generations=generations,
        summed=summed,
        calls=calls,
        spawns=spawns,
        paused=[spawn for spawn in asked if spawn.outcome == "paused"],
        resumed=resumed,
        lost=[node for node, _ in lost] or (lost_turns(nodes, generations) if generations else []),
        lost_spawns=any(is_spawn_tool(name, launchers) for _, name in lost),
        sees_requests=_sees_requests(nodes, generations, spawns),
        sees_repeats=certain and all(spawn.outcome != "unknown" for spawn in spawns),
        sees_writes=can_compare_writes(calls),
    )


def _assign_workers(tree: Tree, generations: list[Generation], calls: list[ToolCall], owners: Owners) -> None:
    if not owners:
        return
    by_index: list[Spawn | None] = [None] * len(tree.nodes)
    for root in sorted(owners, key=lambda node: node.index):  # An inner worker comes later, and so wins.
        by_index[root.index : root.stop] = [owners[root]] * (root.stop - root.index)
    for call in calls:
        call.worker = worker = by_index[call.position]
        while worker:
            worker.calls.append(call)
            worker = worker.caller
    for generation in generations:
        generation.worker = worker = by_index[generation.node.index]
        while worker:
            worker.generations.append(generation)
            worker = worker.caller


def _assign_roles(tree: Tree, generations: list[Generation], spawns: list[Spawn], tools: ToolRoles) -> None:
    plans = bool(spawns) or _is_offered_a_spawn_tool(generations, tools)
    paused = {n for s in spawns if s.outcome == "paused" and s.call.span for n in tree.under(s.call.span)}
    for generation in generations:
        if generation.worker or generation.node in paused:
            generation.role = "peer" if generation.worker and generation.worker.is_peer else "worker"
        elif plans:
            generation.role = "planner"


def _is_offered_a_spawn_tool(generations: list[Generation], tools: ToolRoles) -> bool:
    offered = messages.offered_tools(generations[0].observation.input) if generations else ()
    return any(is_spawn_tool(name, tools.spawns) for name in offered)


def _succeeded(spawn: Spawn) -> bool | None:
    call = spawn.call
    if spawn.outcome != "worker":
        return False
    if spawn.reason not in (None, "handed_off"):
        return spawn.reason == "succeeded"
    if call.is_handoff or spawn.is_graph_node or (spawn.roots and call.span not in spawn.roots):
        if any(root.observation.level == "ERROR" for root in spawn.roots):
            return False
        # A handoff is answered before the work is done, so the worker's own last reply is its result.
        last = spawn.generations[-1] if spawn.generations else None
        if last and (call.is_handoff or call.result is None):
            went_on = bool(spawn.calls) and spawn.calls[-1].position >= last.node.index
            return went_on or last.is_blind or not worker_failed(messages.said(last.observation.output))
    if call.is_error or is_failure(spawn.ending):
        return False
    return None if call.result is None and call.span and not call.is_handoff else True


def _sees_requests(nodes: list[Node], generations: list[Generation], spawns: list[Spawn]) -> bool:
    if not [generation for generation in generations if generation.is_blind]:
        # A tool span that nobody asked for, after a reply in plain text, means that outputs are masked.
        unasked = [s.node.index for s in spawns if s.call.span and not s.call.generation and not s.event]
        return not unasked or not any(
            not each.worker and isinstance(each.observation.output, str) and each.node.index < unasked[-1]
            for each in generations
        )
    if spawns:
        return all(spawn.event for spawn in spawns)  # A gate leaves a span for every attempt.
    # Some libraries put the text on other spans. With text there and no spawn in sight, there was none.
    return any(node.observation.output is not None for node in nodes if node.parent)
