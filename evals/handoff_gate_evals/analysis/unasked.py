"""Workers under no tool span: an agent called from code, a node behind a router, and a handed-down brief.

Each finder gives spawns whose `roots` are already known.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from itertools import groupby, takewhile
from math import inf
from typing import Any

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.parts import Generation, Spawn, ToolCall
from handoff_gate_evals.analysis.tree import Node, Tree, agent_name, graph_task, is_agent, is_tool, snake_case
from handoff_gate_evals.traces.json_text import as_text, decoded
from handoff_gate_rules.values import leaves

_AGENT_LOOP = frozenset({"model", "agent", "tools", "__start__"})
"""The nodes of one LangGraph agent. Its edges are conditional too, and launch nobody."""
_MANAGED_AGENT = re.compile(
    r"You're a helpful agent named '([^'\n]+)'.\n[^\n]*\n---\nTask:\n(.*?)\n---\n", re.DOTALL
)
"""How smolagents opens the brief of a managed agent."""
_MOST_SPANS_BETWEEN = 20
"""Parsers and edges between a model call and the next node. The bound keeps the search linear."""
_SHORTEST_BRIEF = 8
_MOST_AT_ONCE = 50


def nested_agents(agents: list[Node], nodes: list[Node], calls: list[ToolCall]) -> Iterator[Spawn]:
    """An agent's span inside that of another, which has a model of its own and is no mere workflow."""
    if len(agents) < 2:
        return
    asked = {call.span for call in calls}
    first_turn: dict[Node | None, int] = {}
    for node in nodes:
        if node.observation.type == "GENERATION":
            first_turn.setdefault(_enclosing(node), node.index)
    for node in agents:
        outer = _enclosing(node)
        is_second_agent = outer and is_agent(outer) and first_turn.get(outer, node.index) < node.index
        if is_second_agent and node.model_calls and node not in asked:
            seen = node.observation
            goal = seen.input.get("task", seen.input) if isinstance(seen.input, dict) else seen.input
            managed = _MANAGED_AGENT.search(goal) if isinstance(goal, str) else None
            yield _spawn(agent_name(node), managed[2] if managed else goal, [node], decoded(seen.output))


def agents_elsewhere(
    agents: list[Node], generations: list[Generation], calls: list[ToolCall]
) -> Iterator[Spawn]:
    """An agent that ran while a call waited, outside any span of the call, and that has its name or brief."""
    agents = sorted([node for node in agents if node.model_calls], key=_start)
    if len(agents) < 2:
        return
    taken = {call.span for call in calls}
    for call in calls:
        if call.is_handoff or (call.span and call.span.model_calls):
            continue
        start, end = _wait(call)
        first = bisect_left(agents, start, key=_start)
        for agent in agents[first : first + _MOST_AT_ONCE]:
            is_during = (agent.observation.end or inf) <= end and not agent.holds(call.node)
            if is_during and agent not in taken and _works_for(agent, call, generations):
                taken.add(agent)
                yield Spawn(call, roots=[agent])
                break


def _wait(call: ToolCall) -> tuple[float, float]:
    """When the call's span ran, or else the time from the request to the end of the span around it."""
    if call.span:
        return _start(call.span), call.span.observation.end or 0
    around = _enclosing(call.node)
    return _start(call.node), (around.observation.end or 0) if around else 0


def _works_for(agent: Node, call: ToolCall, generations: list[Generation]) -> bool:
    name = agent_name(agent)
    if call.span and name in snake_case(call.name):
        return True
    if not call.span:  # Any later agent may be its worker, so the call must pick this one, right under it.
        picked = Spawn(call).worker.rpartition("/")[2]
        return snake_case(picked) == name and _enclosing(agent) is _enclosing(call.node)
    turn = generations[bisect_left(generations, agent.index, key=lambda each: each.node.index)]
    brief = brief_of(call)
    return len(brief) >= _SHORTEST_BRIEF and brief == messages.opening(turn.observation.input)


def brief_of(call: ToolCall) -> str:
    """The longest text in a call's arguments."""
    return max((text for _, text in leaves(call.args)), key=len, default="")


def _start(node: Node) -> float:
    return node.observation.start or 0


def _enclosing(node: Node) -> Node | None:
    return next((above for above in node.ancestors() if is_agent(above) or is_tool(above)), None)


def routed_nodes(tree: Tree, nodes: list[Node], named: Collection[str]) -> Iterator[Spawn]:
    """A LangGraph node that calls a model, and that the step before it chose by name."""
    graphs = {
        node.parent: None
        for node in nodes
        if node.model_calls
        and node.children
        and node.observation.name not in _AGENT_LOOP
        and _is_graph_node(node)
    }
    for graph in filter(None, graphs):
        before: list[Node] = []
        for _, group in groupby(filter(_is_graph_node, graph.children), _step):
            step, routers, before = list(group), before, []
            for node in step:
                if node.observation.name in named or any(_routes_to(tree, each, node) for each in routers):
                    spawn = _spawn(node.observation.name, {}, [node])
                    spawn.is_graph_node = True
                    yield spawn
                else:
                    before.append(node)


def _is_graph_node(node: Node) -> bool:
    """Whatever runs inside a node has the same task id as the node.

    A run's own traces leave out the node around a tool, so there a tool's task differs from its parent's.
    """
    task = None if node.observation.type == "TOOL" else graph_task(node.observation)
    return bool(task and node.parent and task != graph_task(node.parent.observation))


def _step(node: Node) -> Any:
    return node.observation.metadata.get("langgraph_step")


def _routes_to(tree: Tree, router: Node, node: Node) -> bool:
    name = node.observation.name
    if not node.model_calls or name in _AGENT_LOOP or router.observation.name in ("__start__", "tools"):
        return False
    turns = [each.observation for each in tree.under(router) if each.observation.type == "GENERATION"]
    if turns and messages.chooses(turns[-1].output, name):
        return True
    # A rule chose it. Then it is a worker only if it is a whole agent, and not one step of a workflow.
    task = graph_task(node.observation)
    inner = (e for e in tree.under(node) if e.model_calls and graph_task(e.observation) != task)
    # An agent under a tool's span is that call's worker, and the node only runs tools.
    is_whole_agent = any(not _is_in_a_tool(each, node) for each in inner)
    outputs = [each.observation.output for each in (router, *router.children[-1:])]
    return is_whole_agent and any(_names(decoded(output), name) for output in outputs)


def _is_in_a_tool(inner: Node, outer: Node) -> bool:
    return any(map(is_tool, takewhile(outer.holds, inner.ancestors())))


def _names(output: Any, node: str) -> bool:
    """Whether an edge's output, a `Send` or a `Command` names the node."""
    if isinstance(output, dict):
        output = output.get("goto") or output.get("node")
    targets = output if isinstance(output, list) else [output]
    return any(
        node == (each.get("node") if isinstance(each, dict) else each)
        or f"Send(node={node!r}" in str(each)[:200]
        for each in targets
    )


def briefed_workers(generations: list[Generation]) -> Iterator[Spawn]:
    """Finds workers in a trace that holds only model calls.

    A worker is a series of calls whose prompt opens with what the call before them asked for.
    """
    if len({each.node.parent for each in generations}) == len(generations):  # No two are siblings.
        return
    place = 1
    while place < len(generations):
        asker, start = generations[place - 1], place
        while place < len(generations) and (found := _briefed(asker, generations[place])):
            stop = place + 1
            while stop < len(generations) and _shares_brief(generations[stop], generations[place], found[1]):
                stop += 1
            call, turns = found[0], generations[place:stop]
            call.result = _last_word(turns[-1]) if call.result is None else call.result
            yield Spawn(call, roots=[each.node for each in turns])
            place = stop
        place += place == start


def workers_run_by_hand(tree: Tree, generations: list[Generation]) -> Iterator[Spawn]:
    """The tool is only a schema, and the graph's next node runs a subgraph on each call's brief."""
    real_tools = {call.name for each in generations for call in each.calls if call.span}
    by_node = {each.node: each for each in generations}
    for asker in generations:
        waiting = [call for call in asker.calls if call.name not in real_tools]
        after = tree.nodes[asker.node.stop : asker.node.stop + _MOST_SPANS_BETWEEN] if waiting else []
        step = next((node for node in after if node.model_calls), None)
        for graph in step.children if step and not is_tool(step) else ():
            if graph.model_calls < 2 and not (graph.model_calls and graph.observation.name == "LangGraph"):
                continue  # One model call in a chain is no agent.
            first = next((by_node[node] for node in tree.under(graph) if node in by_node), asker)
            opening = messages.opening(first.observation.input)
            briefs = {call: brief_of(call) for call in waiting}
            fitting = [
                call for call in waiting if len(briefs[call]) >= _SHORTEST_BRIEF and briefs[call] in opening
            ]
            if fitting and opening != messages.opening(asker.observation.input):
                waiting.remove(call := max(fitting, key=lambda each: len(briefs[each])))
                yield Spawn(call, roots=[graph])


def _briefed(asker: Generation, turn: Generation) -> tuple[ToolCall, str] | None:
    """The call that the turn works for, and its brief."""
    if asker.node.parent is not turn.node.parent or not (opening := messages.opening(turn.observation.input)):
        return None
    own = messages.opening(asker.observation.input)
    if not own or opening == own:
        return None
    for call in asker.calls:
        brief = brief_of(call)
        is_handed_down = (
            len(brief) >= _SHORTEST_BRIEF and " " in brief and brief in opening and brief not in own
        )
        if is_handed_down and not (call.span and call.span.children):
            return call, brief
    managed = _MANAGED_AGENT.search(opening)
    if managed and f"{managed[1]}(" in messages.said(asker.observation.output) and managed[0] not in own:
        return ToolCall(managed[1], None, {"task": managed[2]}, turn.node, asker), managed[0]
    return None


def _shares_brief(turn: Generation, first: Generation, brief: str) -> bool:
    return turn.node.parent is first.node.parent and brief in messages.opening(turn.observation.input)


def _last_word(turn: Generation) -> str | None:
    return (
        messages.said(turn.observation.output) or as_text(turn.calls[0].args if turn.calls else None) or None
    )


def _spawn(name: str, args: Any, roots: list[Node], result: Any = None) -> Spawn:
    return Spawn(ToolCall(name, None, args, roots[0], result=result), roots=roots)
