"""Tool calls: what a model asked for, joined to the span that ran and the answer that came back."""

import re
from bisect import bisect_left
from collections import defaultdict
from itertools import chain
from typing import Any

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.copies import at_one_time
from handoff_gate_evals.analysis.parts import HANDOFF_PREFIX, Generation, ToolCall
from handoff_gate_evals.analysis.tree import Node, agent_name, is_agent, is_handoff_span, is_tool, snake_case
from handoff_gate_evals.traces.json_text import decoded
from handoff_gate_evals.traces.model import Observation

_LOOK_BACK = 200
"""How many open requests a span is compared with. It keeps the join linear."""
_AROUND_A_NAME = re.compile(r"^(execute_tool|Function:) |\.(tool|_?run)$")
"""What instrumentations add to a tool's name when they name its span."""


def find_calls(nodes: list[Node], generations: list[Generation]) -> list[ToolCall]:
    """Every call, in the order of the requests. Fills each generation's `calls`."""
    by_id: dict[str | None, list[ToolCall]] = defaultdict(list)
    by_name: dict[str, list[ToolCall]] = defaultdict(list)
    calls: list[ToolCall] = []
    for generation in generations:
        for asked in messages.requests(generation.observation.output):
            call = ToolCall(asked.name, asked.id, asked.args, generation.node, generation)
            calls.append(call)
            generation.calls.append(call)
            by_id[call.id].append(call)
            by_name[snake_case(call.name)].append(call)

    recorded: dict[str | None, Node] = {}
    for node in nodes:
        span = node.observation
        if span.type in ("CHAIN", "GENERATION"):
            continue
        if not node.parent and span.name.startswith("tools/call "):  # It is an MCP server's own trace.
            continue
        is_own_span = is_tool(node)
        if is_handoff_span(span):
            target = span.name.partition("handoff to ")[2] or _next_agent(nodes, node)
            name, is_own_span = HANDOFF_PREFIX + snake_case(target), True
        elif is_own_span:
            name = (
                span.name if span.name in by_name and "tool_name" not in span.metadata else _tool_name(span)
            )
            if name == "transfer_to_agent" and not span.input and name not in by_name:
                name = HANDOFF_PREFIX + _next_agent(
                    nodes, node
                )  # With no content, only that names the target.
        else:  # Old SDKs record a tool as a plain span, and smolagents records only the agent.
            name = agent_name(node) if is_agent(node) else span.name
        if not is_own_span and not (
            by_name.get(snake_case(name)) and (span.type == "SPAN" or is_agent(node))
        ):
            continue
        identity = _span_call_id(span)
        if name == "(merged tools)" or _is_recorded_again(
            node, name, recorded.get(identity) if identity else None
        ):
            continue
        recorded[identity] = node
        candidates = by_id[identity] if identity and identity in by_id else by_name.get(snake_case(name), [])
        if request := _request_for(node, identity, candidates):
            _attach(request, node)
        elif is_own_span:
            calls.append(_attach(ToolCall(name, identity, None, node), node))

    if unanswered := [call for call in calls if call.result is None and call.id]:
        _read_answers(nodes, unanswered)
    if None in by_id:
        _read_observations(generations)
    return sorted(calls, key=lambda call: call.position)


def agent_after(nodes: list[Node], handoff: Node) -> Node | None:
    start = bisect_left(nodes, handoff.stop, key=lambda node: node.index)
    return next(filter(is_agent, nodes[start : start + _LOOK_BACK]), None)


def _next_agent(nodes: list[Node], handoff: Node) -> str:
    return agent_name(agent) if (agent := agent_after(nodes, handoff)) else "agent"


def _tool_name(span: Observation) -> str:
    return str(span.metadata.get("tool_name") or _AROUND_A_NAME.sub("", span.name))


def _is_recorded_again(node: Node, name: str, with_same_id: Node | None) -> bool:
    """Whether another instrumentation has this call too: in a span around this one, or beside it."""
    if (
        with_same_id
        and not node.holds(with_same_id)
        and at_one_time(node.observation, with_same_id.observation)
    ):
        return node.observation.name != with_same_id.observation.name
    above = node.parent
    while above and not is_tool(above):
        above = above.parent
    if not above or above.model_calls != node.model_calls:
        return False
    return snake_case(_tool_name(above.observation)) == snake_case(name)


def span_arguments(span: Observation) -> Any:
    """What a tool was given, without what a tracer has put around it."""
    args = decoded(span.input)
    if is_handoff_span(span):  # Its input is the name of the agent that hands off.
        return {}
    if isinstance(args, dict) and args.keys() >= {"args", "kwargs"}:  # A decorator recorded the Python call.
        return args["kwargs"] if not args["args"] else [args["args"], args["kwargs"]]
    if isinstance(args, dict) and "input_str" in args:  # OpenLLMetry recorded LangChain's whole callback.
        return args.get("inputs") or args["input_str"]
    return (
        args["input"]
        if isinstance(args, dict) and isinstance(args.get("input"), dict) and len(args) == 1
        else args
    )


def _span_call_id(span: Observation) -> str | None:
    output = span.output if isinstance(span.output, dict) else {}
    return messages.call_id(span.metadata.get("tool_call_id") or output.get("tool_call_id"))


def _request_for(span: Node, identity: str | None, candidates: list[ToolCall]) -> ToolCall | None:
    """The open request nearest before the span. Some models use one id again and again."""
    if len(candidates) == 1 and identity and candidates[0].id == identity:
        return None if candidates[0].span else candidates[0]
    stop = bisect_left(candidates, span.index, key=lambda call: call.position)
    waiting = (
        place
        for place in range(max(0, stop - _LOOK_BACK), stop)
        if not candidates[place].span and (not identity or candidates[place].id in (identity, None))
    )
    args = span_arguments(span.observation)
    best = max(waiting, key=lambda at: (candidates[at].position, candidates[at].args == args), default=None)
    return None if best is None else candidates.pop(best)


def _attach(call: ToolCall, node: Node) -> ToolCall:
    span = node.observation
    call.node = call.span = node
    call.id = call.id or _span_call_id(span)
    call.args = span_arguments(span) if call.args is None else call.args
    answer = messages.tool_answer(decoded(span.output))
    call.result, call.is_error = answer.content, answer.is_error
    if span.level == "ERROR":
        call.result, call.is_error = call.result or span.status_message, True
    return call


def _read_observations(generations: list[Generation]) -> None:
    """A call that the model wrote out has no id, and is answered in that agent's next prompt."""
    for place, asker in enumerate(generations, 1):
        if asker.calls and not (call := asker.calls[0]).id and not call.span:
            later = (each.observation.input for each in generations[place : place + _LOOK_BACK])
            results = (messages.observation_after(asker.observation.input, prompt) for prompt in later)
            call.result = next((result for result in results if result is not None), None)


def _read_answers(nodes: list[Node], calls: list[ToolCall]) -> None:
    """A call with no span is still answered, in the next prompt or in the graph's state."""
    asked = iter(sorted(calls, key=lambda call: call.node.index))
    upcoming = next(asked, None)
    waiting: dict[str | None, list[ToolCall]] = defaultdict(list)
    # Roots come last: their output is the final state.
    roots = [node for node in nodes if not node.parent and node.children]
    for node in chain((node for node in nodes if node.parent or not node.children), roots):
        while upcoming and (upcoming.node.index < node.index or (node.children and not node.parent)):
            waiting[upcoming.id].append(upcoming)
            upcoming = next(asked, None)
        if not waiting:
            continue
        seen = node.observation
        for identity, answer in messages.latest_answers(
            seen.input if seen.type == "GENERATION" else seen.output
        ):
            if identity in waiting:
                call = waiting[identity].pop()
                call.result, call.is_error = answer.content, call.is_error or answer.is_error
                if not waiting[identity]:
                    del waiting[identity]
