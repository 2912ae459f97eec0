"""Langfuse's callback handler, told to leave out what the rest of the trace already holds."""

import json
from collections.abc import Callable
from typing import Any
from uuid import UUID

import orjson
from langchain_core.messages import BaseMessage, ToolMessage
from langfuse import LangfuseOtelSpanAttributes
from langfuse.langchain import CallbackHandler
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command, Send
from opentelemetry.trace import Span, get_current_span

from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.models.meter import CallRefused
from handoff_gate_harness.recording.client import PUBLIC_KEY, switched_on

NEVER_SENT = "handoff_gate.never_sent"
"""The status message on the span of a model call that a budget refused."""

_WRAPPER_NODES = ("model", "tools")
_SHOWN = ("tool_calls", "invalid_tool_calls", "tool_call_id", "name", "additional_kwargs")
_PLUMBING = ("langgraph_", "checkpoint_", "ls_", "lc_versions", "thread_id", "revision_id")
_READ_BY_ANALYSIS = ("ls_model_name", "langgraph_checkpoint_ns", "langgraph_step")
"""Without the last two, a worker that is a node of the graph could not be told from its planner."""


class LeanHandler(CallbackHandler):
    """The stock handler writes a graph's whole state into the span of every step, which is quadratic.

    Here steps carry no state, and a node that only wraps a model or a tool call has no span of its own.
    """

    run_inline = True  # or each callback costs a trip to a thread

    def __init__(self, trace_id: str, root_id: str, on_fault: Callable[[Exception], object]) -> None:
        with switched_on():
            super().__init__(
                public_key=PUBLIC_KEY, trace_context={"trace_id": trace_id, "parent_span_id": root_id}
            )
        self._on_fault = on_fault
        self._open_spans: dict[UUID, Span] = {}
        self._parents_of_wrappers: dict[UUID | None, UUID | None] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        name, node = kwargs.get("name"), (kwargs.get("metadata") or {}).get("langgraph_node")
        lean = self._lean(kwargs)
        if name == node and name in _WRAPPER_NODES:
            self._parents_of_wrappers[run_id] = lean["parent_run_id"]
        else:
            super().on_chain_start(serialized, None, run_id=run_id, **lean)
            self._open_spans[run_id] = get_current_span()

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if self._parents_of_wrappers.pop(run_id, None) is None:
            super().on_chain_end(
                _without_state(outputs), run_id=run_id, parent_run_id=kwargs.get("parent_run_id")
            )

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._note_control_flow(error, run_id)
        super().on_chain_error(error, run_id=run_id, **kwargs)

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        """The SDK walks the whole prompt in Python on each call, so orjson writes it instead."""
        lean, params = self._lean(kwargs), dict(kwargs.get("invocation_params") or {})
        tools = [{"role": "tool", "content": tool} for tool in params.pop("tools", None) or ()]
        try:
            prompt = orjson.dumps([*map(_as_langfuse_shows, messages[0]), *tools])
        except TypeError:  # It is not plain JSON.
            super().on_chat_model_start(serialized, messages, **lean)
        else:
            lean["invocation_params"] = params
            super().on_chat_model_start(serialized, [], **lean)
            get_current_span().set_attribute(LangfuseOtelSpanAttributes.OBSERVATION_INPUT, prompt.decode())

    def on_llm_start(self, serialized: Any, prompts: Any, **kwargs: Any) -> None:
        super().on_llm_start(serialized, prompts, **self._lean(kwargs))

    def on_llm_error(self, error: BaseException, **kwargs: Any) -> None:
        super().on_llm_error(Exception(NEVER_SENT) if isinstance(error, CallRefused) else error, **kwargs)

    def on_retriever_start(self, serialized: Any, query: str, **kwargs: Any) -> None:
        super().on_retriever_start(serialized, query, **self._lean(kwargs))

    def on_tool_start(self, serialized: Any, input_str: str, **kwargs: Any) -> None:
        kwargs.pop("color", None)
        if isinstance(arguments := kwargs.get("inputs"), dict):  # Langfuse 4 would keep only their repr.
            input_str = json.dumps(arguments, ensure_ascii=False, default=str, skipkeys=True)
        super().on_tool_start(serialized, input_str, **self._lean(kwargs))
        self._open_spans[kwargs["run_id"]] = get_current_span()

    def on_tool_end(self, output: Any, **kwargs: Any) -> None:
        if isinstance(output, ToolMessage) and output.status == "success":
            output = {"content": output.content, "tool_call_id": output.tool_call_id}
        super().on_tool_end(output, **kwargs)

    def on_tool_error(self, error: BaseException, **kwargs: Any) -> None:
        if isinstance(error, InfrastructureError):  # a graph may swallow it, and then be blamed for it
            self._on_fault(error)
        if self._note_control_flow(error, kwargs["run_id"]):
            no_output: Any = None
            super().on_tool_end(no_output, **kwargs)
        else:
            super().on_tool_error(error, **kwargs)

    def _note_control_flow(self, error: BaseException, run_id: UUID) -> bool:
        """Marks a span that a pause or a handoff ended. Langfuse 4 hides that, or calls it an error."""
        if not (isinstance(error, GraphBubbleUp) and (span := self._open_spans.get(run_id))):
            return False
        message = str(error) or type(error).__name__
        span.set_attribute(LangfuseOtelSpanAttributes.OBSERVATION_STATUS_MESSAGE, message)
        return True

    def _lean(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        parent, metadata = kwargs.get("parent_run_id"), kwargs.get("metadata") or {}
        kept = {k: v for k, v in metadata.items() if k in _READ_BY_ANALYSIS or not k.startswith(_PLUMBING)}
        return kwargs | {
            "parent_run_id": self._parents_of_wrappers.get(parent, parent),
            "metadata": kept if parent else None,  # the SDK copies a root's onto every span
            "tags": None,
        }


def _without_state(outputs: Any) -> Any:
    """Keeps of a step's output only what may name the next node, which shows who launched a worker."""
    if isinstance(outputs, Command):
        return {"goto": _without_state(outputs.goto)} if outputs.goto else None
    if isinstance(outputs, Send):
        return outputs.node
    if isinstance(outputs, list | tuple):
        return [_without_state(each) for each in outputs if isinstance(each, str | Send)] or None
    return outputs if isinstance(outputs, str) else None


def _as_langfuse_shows(message: BaseMessage) -> dict[str, Any]:
    fields, kind = vars(message), message.type.lower().removesuffix("messagechunk")
    role = fields.get("role") or {"human": "user", "ai": "assistant"}.get(kind, kind)
    return {"role": role, "content": message.content} | {
        key: fields[key] for key in _SHOWN if fields.get(key)
    }
