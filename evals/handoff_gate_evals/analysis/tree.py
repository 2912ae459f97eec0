"""A trace's observations as a tree, in an order that does not depend on the order of the rows."""

import re
from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.traces.model import Observation, Trace

MAX_DEPTH = 200
_AGENT_SPAN = re.compile(
    r"agent_run \[(.+)\]|invoke_agent (.+)|Agent run: '(.+)'|(.+)\.(?:run|agent|_execute_core)"
)
# LangGraph pauses and hands off by raising, and Google ADK hands off by closing the agent's generator.
# Some exporters record these as errors.
_PAUSE = re.compile(r"(\w*Interrupt\(+|\()Interrupt\(|(Graph|Node)Interrupt\b")
_HANDOFF = re.compile(r"(ParentCommand\b\W*)?Command\(|ParentCommand\b|GeneratorExit\b")


class Node:
    __slots__ = ("children", "depth", "index", "model_calls", "observation", "parent", "stop")

    def __init__(self, observation: Observation) -> None:
        self.observation = observation
        self.parent: Node | None = None
        self.children: list[Node] = []
        self.depth = 0
        self.index = -1
        """The place in `Tree.nodes`. The node and its descendants are `nodes[index:stop]`."""
        self.stop = -1
        self.model_calls = 0
        """The generations among the node and its descendants."""

    def holds(self, other: "Node") -> bool:
        """Whether `other` is this node or one of its descendants."""
        return self.index <= other.index < self.stop

    def ancestors(self) -> "Iterator[Node]":
        node = self.parent
        while node:
            yield node
            node = node.parent


class Tree:
    """A trace's observations, linked to their parents and children.

    `nodes` is depth first, with siblings in the order in which they started.
    """

    def __init__(self, trace: Trace) -> None:
        by_id = {each.id: Node(each) for each in trace.observations}
        self.roots: list[Node] = []
        self.orphans: list[Node] = []
        """The roots whose parent should be in the trace, and is not."""
        for node in by_id.values():
            parent_id = node.observation.parent_id
            if parent := by_id.get(parent_id or ""):
                node.parent = parent
                parent.children.append(node)
                continue
            self.roots.append(node)
            if parent_id and not _is_app_root(node.observation, trace):
                self.orphans.append(node)

        self.roots.sort(key=_start_order)
        self.orphans.sort(key=_start_order)
        self.nodes: list[Node] = []
        for root in self.roots:
            self._number(root, 0, trace)
        if len(self.nodes) < len(by_id):
            looped = _on_cycle(min((node for node in by_id.values() if node.index < 0), key=_start_order))
            raise InputError(
                f"Trace {trace.id} has a parent cycle: observation {looped.observation.id} is its own "
                "ancestor. Export the trace again, or remove it from the file."
            )

    def under(self, node: Node) -> list[Node]:
        """The node and its descendants."""
        return self.nodes[node.index : node.stop]

    def retype(self, node: Node, kind: str) -> None:
        """Makes a model call of a span, or a span of a model call. The trace itself stays as it is."""
        change = (kind == "GENERATION") - (node.observation.type == "GENERATION")
        node.observation = replace(
            node.observation, type=kind, usage=node.observation.usage if change > 0 else None
        )
        for each in (node, *node.ancestors()):
            each.model_calls += change

    def _number(self, node: Node, depth: int, trace: Trace) -> None:
        if depth >= MAX_DEPTH:
            raise InputError(
                f"Trace {trace.id} nests observations deeper than the limit of {MAX_DEPTH} levels. "
                "Remove it from the file."
            )
        node.depth, node.index = depth, len(self.nodes)
        self.nodes.append(node)
        seen = node.observation
        if seen.level == "ERROR" and (is_pause(node) or _HANDOFF.match(seen.status_message or "")):
            node.observation = replace(seen, level="DEFAULT")
        if seen.type == "GENERATION":
            node.model_calls = 1
        if len(node.children) > 1:
            node.children.sort(key=_start_order)
        for child in node.children:
            self._number(child, depth + 1, trace)
            node.model_calls += child.model_calls
        node.stop = len(self.nodes)


def is_pause(node: Node) -> bool:
    """Whether the span ended because the run waits for a human."""
    return bool(node.observation.status_message and _PAUSE.match(node.observation.status_message))


def is_tool(node: Node) -> bool:
    seen = node.observation
    return seen.type == "TOOL" or seen.name.startswith(("execute_tool ", "Function: "))


def is_handoff_span(seen: Observation) -> bool:
    """The OpenAI Agents SDK's mark of a handoff, as each of its instrumentations names it."""
    return seen.name.startswith(("handoff to ", "agent_handoff", "Handoff: ")) or seen.name.endswith(
        ".handoff"
    )


def is_agent(node: Node) -> bool:
    """LangGraph's nodes are left out, since any with "agent" in its name is given this type."""
    seen = node.observation
    if seen.type == "AGENT":
        return "langgraph_step" not in seen.metadata and seen.name != "agent"
    return seen.type == "SPAN" and seen.name.startswith(("agent_run [", "invoke_agent ", "Agent run: "))


def agent_name(node: Node) -> str:
    """The agent that a span stands for, spelled as in the name of a handoff tool."""
    seen = node.observation
    found = _AGENT_SPAN.fullmatch(seen.name) if seen.type in ("AGENT", "SPAN") else None
    return snake_case(
        str(seen.metadata.get("agent_name") or (found[found.lastindex or 0] if found else seen.name))
    )


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return re.sub(r"\W+", "_", name.strip().lower())


def graph_task(observation: Observation) -> str | None:
    """The id of the LangGraph task that made it, which is the same for every handler."""
    task = observation.metadata.get("langgraph_checkpoint_ns")
    return task if isinstance(task, str) else None


def node_names(task: str) -> list[str]:
    """The graph nodes in the id of a task, such as "payer:ID|model:ID"."""
    return [part.partition(":")[0] for part in task.split("|") if ":" in part]


def is_langgraph(nodes: list[Node]) -> bool:
    """An export may have no metadata, so only another framework's own marks rule LangGraph out."""
    for node in nodes:
        if graph_task(node.observation):
            return True
    return not any(map(_has_another_mark, nodes))


def _has_another_mark(node: Node) -> bool:
    seen = node.observation
    is_named_so = seen.type == "SPAN" and is_agent(node)
    return is_named_so or "tool_name" in seen.metadata or "agent_name" in seen.metadata


def _start_order(node: Node) -> tuple[float, int, bool, float, str]:
    observation = node.observation
    # Exports round to a millisecond, and spreadsheets to a minute, so siblings often tie.
    start, step = observation.start or 0.0, observation.metadata.get("langgraph_step")
    if type(step) is not int:
        step = int(step) if isinstance(step, str) and step.isdecimal() and len(step) < 10 else 0
    return start, step, observation.type != "GENERATION", observation.end or start, observation.id


def _is_app_root(observation: Observation, trace: Trace) -> bool:
    """A run under a chosen trace id has a made-up parent, and v4 names the trace itself as one."""
    marks = (observation.metadata.get(key) for key in ("is_app_root", "is_langchain_root"))
    return observation.parent_id in (trace.id, f"t-{trace.id}") or any(m in (True, "true") for m in marks)


def _on_cycle(node: Node) -> Node:
    seen = set()
    while node not in seen and node.parent:
        seen.add(node)
        node = node.parent
    return node
