"""What a span's attributes mean, under the OpenInference and OpenTelemetry GenAI conventions.

A few older names are read too: Google ADK's, OpenLLMetry's, Logfire's, the Vercel AI SDK's and Langfuse's.
"""

from collections.abc import Mapping
from typing import Any

from handoff_gate_evals.traces.json_text import decoded

Attributes = Mapping[str, Any]

_KINDS = ("langfuse.observation.type", "openinference.span.kind", "traceloop.span.kind")
_TYPES = {
    **dict.fromkeys(["llm", "generation", "chat", "text_completion", "generate_content"], "GENERATION"),
    "call_llm": "GENERATION",
    **dict.fromkeys(["tool", "execute_tool"], "TOOL"),
    **dict.fromkeys(["agent", "invoke_agent"], "AGENT"),
    **dict.fromkeys(["chain", "workflow", "invoke_workflow", "execute_task"], "CHAIN"),
    **dict.fromkeys(["embedding", "embeddings"], "EMBEDDING"),
}
_TOOL_NAME = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name")
_CALL_ID = ("gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id")
_AGENT_NAME = ("gen_ai.agent.name", "agent.name", "graph.node.id")
_USAGE = {
    "input": ("llm.token_count.prompt", "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    "output": ("llm.token_count.completion", "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    "total": ("llm.token_count.total", "gen_ai.usage.total_tokens", "llm.usage.total_tokens"),
}
_INPUT = (
    *("langfuse.observation.input", "input.value", "gen_ai.input.messages", "gen_ai.tool.call.arguments"),
    *("gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.llm_request", "traceloop.entity.input"),
    *("ai.toolCall.args", "ai.prompt.messages", "tool_arguments", "gen_ai.prompt"),
    *("gen_ai.tool.args", "gen_ai.tool.input", "raw_input", "input"),
)
_OUTPUT = (
    *("langfuse.observation.output", "output.value", "gen_ai.output.messages", "gen_ai.tool.call.result"),
    *("gcp.vertex.agent.tool_response", "gcp.vertex.agent.llm_response", "traceloop.entity.output"),
    *("ai.toolCall.result", "ai.response.toolCalls", "ai.response.text", "tool_response"),
    *("gen_ai.completion", "gen_ai.tool.output", "gen_ai.output", "output", "response"),
)


def first(attributes: Attributes, names: tuple[str, ...]) -> Any:
    """The value under the first of these names that has one."""
    for name in names:
        if (value := attributes.get(name)) is not None:
            return value
    return None


def observation_type(attributes: Attributes) -> str:
    for name in (*_KINDS, "gen_ai.operation.name", "llm.request.type"):
        if kind := _TYPES.get(str(attributes.get(name)).lower()):
            return kind
    if first(attributes, _TOOL_NAME):
        return "TOOL"
    names_no_operation = not first(attributes, (*_KINDS, "gen_ai.operation.name"))
    return "GENERATION" if names_no_operation and "gen_ai.request.model" in attributes else "SPAN"


def identity(attributes: Attributes, kind: str) -> dict[str, Any]:
    """The metadata that says which tool or agent a span stands for."""
    found: dict[str, Any] = {}
    if kind == "AGENT":
        found = {"agent_name": first(attributes, _AGENT_NAME)}
    elif kind == "TOOL":
        hints = (value for name, value in attributes.items() if name.endswith(("readOnlyHint", "read_only")))
        found = {
            "tool_name": first(attributes, _TOOL_NAME),
            "tool_call_id": first(attributes, _CALL_ID),
            "is_agent_tool": attributes.get("gen_ai.tool.type") == "AgentTool" or None,
            "read_only": next(hints, None),
        }
    return {name: value for name, value in found.items() if value is not None}


def usage(attributes: Attributes) -> Any:
    """Cached and reasoning tokens are part of the plain counts in both conventions, so they are not read."""
    counts = {
        part: value for part, names in _USAGE.items() if (value := first(attributes, names)) is not None
    }
    return decoded(attributes.get("langfuse.observation.usage_details")) or counts or None


def content(attributes: Attributes, kind: str) -> tuple[Any, Any]:
    """The input and the output. For a model call, the conventions' messages come before a raw payload."""
    given, answer = first(attributes, _INPUT), first(attributes, _OUTPUT)
    if kind in ("GENERATION", "AGENT") and (
        replies := _messages(attributes, "llm.output_messages.", "gen_ai.completion.")
    ):
        answer = replies
    if kind == "GENERATION":
        given = _messages(attributes, "llm.input_messages.", "gen_ai.prompt.") or given
    return given, answer


def _messages(attributes: Attributes, *prefixes: str) -> list[Any]:
    """Rebuilds chat messages from keys such as `llm.input_messages.0.message.tool_calls.0.tool_call.id`."""
    by_place: dict[int, dict[str, Any]] = {}
    for name, value in attributes.items():
        if not name.startswith(prefixes):
            continue
        _, _, place, *path = [part for part in name.split(".") if part not in ("message", "tool_call")]
        if not place.isdecimal() or len(place) > 9 or not path:
            continue
        message = by_place.setdefault(int(place), {})
        if path[0] == "tool_calls" and len(path) > 2:
            message.setdefault("tool_calls", {}).setdefault(path[1], {})[path[-1]] = value
        elif path[0] == "content" or (path[0] == "contents" and path[-1] == "text"):
            message["content"] = message.get("content", "") + str(value)
        elif path in (["role"], ["name"], ["tool_call_id"]):
            message[path[0]] = value
    for message in by_place.values():
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [calls[key] for key in sorted(calls, key=lambda key: (len(key), key))]
    return [by_place[place] for place in sorted(by_place)]
