"""Counting each model call once, however many handlers and instrumentations recorded it."""

from collections import defaultdict, deque
from math import inf
from typing import Any

from msgspec.structs import replace

from handoff_gate_evals.analysis.messages import requests, said
from handoff_gate_evals.analysis.tree import Node, Tree, graph_task, is_agent, is_tool
from handoff_gate_evals.analysis.usage import read_tokens
from handoff_gate_evals.traces.json_text import decoded
from handoff_gate_evals.traces.model import Observation

_MOST_AT_ONCE = 50
"""How many running model calls a new one is compared with. It keeps the work linear."""


def find_copies(tree: Tree) -> list[Node]:
    """The roots of the subtrees that repeat another, model call for model call and at the same time.

    The second handler's root lands under, or beside, the first handler's span for the same run.
    Equal calls alone prove nothing: an app may sample one prompt several times at once.
    """
    copies: set[Node] = set()
    stop = 0
    for node in tree.nodes:
        if node.model_calls < 2 or node.index < stop:
            continue
        if node in copies:
            stop = node.stop
            continue
        earlier = None
        for child in node.children:
            if not child.model_calls:
                continue
            name = child.observation.name
            if (name == node.observation.name and _repeats_parent(tree, child, node)) or (
                earlier and name == earlier.observation.name and _repeats_sibling(tree, child, earlier)
            ):
                copies.add(child)
            earlier = child
    return [node for node in tree.nodes if node in copies] if copies else []


def keep_each_call_once(tree: Tree, nodes: list[Node]) -> tuple[list[Node], list[Node]]:
    """Leaves one generation in the tree for each model call that two instrumentations recorded.

    Returns the recordings whose usage would have counted twice, and the agents that became a generation
    because their span alone has the usage of their model calls.
    """
    echoes: list[Node] = []
    generations = [node for node in nodes if node.observation.type == "GENERATION"]
    for outer in reversed(generations):
        if outer.model_calls > 1 and (inner := _wrapped(outer)):
            echoes += _unwrap(tree, outer, inner)
    if len({node.observation.name for node in generations}) > 1:
        echoes += _join_side_by_side(
            tree, [node for node in generations if node.observation.type == "GENERATION"]
        )
    summed = []
    for node in reversed(nodes) if not generations else ():
        if not node.model_calls and is_agent(node) and read_tokens(node.observation.usage):
            node.observation = replace(node.observation, output=decoded(node.observation.output))
            tree.retype(node, "GENERATION")
            summed.append(node)
    return echoes, summed


def _wrapped(node: Node) -> list[Node]:
    """The generations right inside a span. Those of a tool or an agent under it are other calls."""
    return [
        found
        for child in node.children
        if child.model_calls and not is_tool(child) and not is_agent(child)
        for found in ([child] if child.observation.type == "GENERATION" else _wrapped(child))
    ]


def _unwrap(tree: Tree, outer: Node, inner: list[Node]) -> list[Node]:
    """The inner recording is nearer to the provider, so its usage is trusted."""
    if len(inner) == 1:
        return _join(tree, inner[0], outer)
    has_usage = bool(read_tokens(outer.observation.usage))
    if has_usage and not any(read_tokens(each.observation.usage) for each in inner):
        for each in inner:
            tree.retype(each, "SPAN")
        return []
    tree.retype(outer, "SPAN")
    return [outer] * has_usage


def _join(tree: Tree, kept: Node, echo: Node) -> list[Node]:
    """Fills what one recording lacks from the other. Returns the echo if both have usage."""
    ours, theirs = kept.observation, echo.observation
    has_usage = bool(read_tokens(ours.usage))
    lacks_reply = ours.output is None or (requests(theirs.output) and not requests(ours.output))
    kept.observation = replace(
        ours,
        input=ours.input or theirs.input,
        output=theirs.output if lacks_reply else ours.output,
        usage=ours.usage if has_usage else theirs.usage,
        usage_estimated=ours.usage_estimated if has_usage else theirs.usage_estimated,
        cost=theirs.cost if ours.cost is None else ours.cost,
    )
    tree.retype(echo, "SPAN")
    return [echo] if has_usage and read_tokens(theirs.usage) else []


def _join_side_by_side(tree: Tree, generations: list[Node]) -> list[Node]:
    echoes = []
    running: dict[str, deque[Node]] = defaultdict(lambda: deque(maxlen=_MOST_AT_ONCE))
    latest_end = -inf
    for node in sorted(generations, key=lambda node: node.observation.start or 0):
        seen = node.observation
        is_alone, latest_end = latest_end < (seen.start or 0), max(latest_end, seen.end or 0)
        if is_alone:
            running.clear()
            running[seen.name].append(node)
            continue
        for name in [name for name, group in running.items() if _ended_before(group[-1], seen)]:
            del running[name]
        others = (other for name, group in running.items() if name != seen.name for other in group)
        twin = next((other for other in others if _is_one_call(node, other)), None)
        if twin is None:
            running[seen.name].append(node)
            if len(running) > _MOST_AT_ONCE:
                del running[next(iter(running))]
            continue
        # The framework's own recording has its place in the graph, or at least lies deeper.
        kept, echo = sorted((twin, node), key=lambda each: (not graph_task(each.observation), -each.depth))
        echoes += _join(tree, kept, echo)
    return echoes


def _ended_before(node: Node, seen: Observation) -> bool:
    return (node.observation.end or 0) < (seen.start or 0)


def _is_one_call(node: Node, other: Node) -> bool:
    ours, theirs = node.observation, other.observation
    if (
        theirs.type != "GENERATION"
        or (graph_task(ours) and graph_task(theirs))
        or not at_one_time(ours, theirs)
    ):
        return False
    totals = {tokens.total for each in (ours, theirs) if (tokens := read_tokens(each.usage))}
    models = sorted(((each.model or "").rpartition("/")[2] for each in (ours, theirs)), key=len)
    if len(totals) > 1 or models[0] not in models[1]:
        return False
    if ours.output is None or theirs.output is None:
        return node.parent is other.parent and bool(ours.model and ours.usage and theirs.usage)
    if not _same_reply(ours.output, theirs.output):
        return False
    # Two workers may well give the same text, but not the same call id.
    is_in_line = not node.parent or not other.parent or node.parent.holds(other) or other.parent.holds(node)
    return is_in_line or all(any(call.id for call in requests(each.output)) for each in (ours, theirs))


def at_one_time(one: Observation, other: Observation) -> bool:
    """Whether most of the shorter one lies within the longer."""
    if one.start is None or one.end is None or other.start is None or other.end is None:
        return False
    shared = min(one.end, other.end) - max(one.start, other.start)
    shorter, longer = sorted((one.end - one.start, other.end - other.start))
    return longer > 0 and shared >= shorter / 2


def _same_reply(one: Any, other: Any) -> bool:
    """Whatever their shapes. An instrumentation may leave out the ids of the calls."""
    ours, theirs = requests(one), requests(other)
    if not ours or not theirs:
        return not ours and not theirs and said(one) == said(other) != ""
    return len(ours) == len(theirs) and all(
        a.id == b.id if a.id and b.id else (a.name, a.args) == (b.name, b.args)
        for a, b in zip(ours, theirs, strict=True)
    )


def _repeats_parent(tree: Tree, child: Node, parent: Node) -> bool:
    if not _alike(child.observation, parent.observation):
        return False
    if not 0 < parent.model_calls - child.model_calls <= child.model_calls:
        return False
    outside = tree.nodes[parent.index : child.index] + tree.nodes[child.stop : parent.stop]
    inside = tree.under(child)
    # A third handler nests once more, so only one of the recordings inside is compared.
    for inner in child.children:
        if _repeats_parent(tree, inner, child):
            inside = [node for node in inside if not inner.holds(node)]
    return _mirrored(_generations(outside), _generations(inside))


def _repeats_sibling(tree: Tree, node: Node, earlier: Node) -> bool:
    one, other = node.observation, earlier.observation
    if not _alike(one, other):
        return False
    task = graph_task(one)
    if task != graph_task(other) or not (task or one.type == "GENERATION"):
        return False
    if not _overlap(one, other) or one.type == "TOOL":
        return False
    generations = _generations(tree.under(node))
    has_call_id = any(request.id for each in generations for request in requests(each.output))
    return has_call_id and _mirrored(generations, _generations(tree.under(earlier)))


def _generations(nodes: list[Node]) -> list[Observation]:
    return [node.observation for node in nodes if node.observation.type == "GENERATION"]


def _mirrored(first: list[Observation], second: list[Observation]) -> bool:
    return 0 < len(first) == len(second) and all(
        _alike(one, other)
        and one.usage == other.usage
        and one.output == other.output
        and _overlap(one, other)
        for one, other in zip(first, second, strict=True)
    )


def _alike(one: Observation, other: Observation) -> bool:
    return one.name == other.name and one.type == other.type


def _overlap(one: Observation, other: Observation) -> bool:
    return max(one.start or 0, other.start or 0) <= min(
        one.end or one.start or 0, other.end or other.start or 0
    )
