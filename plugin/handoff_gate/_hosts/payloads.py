"""Reads a node's input as the calls that it stands for, and takes the gate's own argument out of it."""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, ToolCall

from handoff_gate._base.formats import KEY
from handoff_gate._base.messages import Messages, contents_of, ids_in, messages_of, without_follow_up
from handoff_gate._base.outputs import NODE_CALL, fields_of
from handoff_gate._hosts.edges import has_changed
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._pipeline.calls import Step
from handoff_gate._turns.invocation import execution
from handoff_gate_rules.attempts import FOLLOW_UP


def step_for(
    payload: Any, sent: Mapping[int, Any], name: str, options: Options, log: TurnLog, messages: Messages
) -> Step:
    step = partial(Step, options, log, execution().checkpoint_id, messages=messages)
    if sent:
        return step(_sent_calls(sent, name, messages), are_payloads=_call_in(payload) is None)
    has_news = partial(has_changed, state=payload)
    if asked := routed_calls(payload):
        tool = name if any(call["name"] == name for call in asked) else asked[0]["name"]
        return step(
            [ToolCall(name=name, args=c["args"], id=c["id"]) for c in asked if c["name"] == tool],
            has_news=has_news,
        )
    call = _as_call(payload, name, f"{NODE_CALL}{execution().task_id}", messages)
    return step([call], are_payloads=True, has_news=has_news, has_goals=False)


def _sent_calls(payloads: Mapping[int, Any], name: str, messages: Messages) -> list[ToolCall]:
    made_up = [f"{NODE_CALL}{execution().checkpoint_id}:{place}" for place in payloads]
    calls = [
        _as_call(each, name, id_, messages) for each, id_ in zip(payloads.values(), made_up, strict=True)
    ]
    lent = Counter(call["id"] for call in calls)
    for call, own_id in zip(calls, made_up, strict=True):
        if lent[call["id"]] > 1:  # One tool call has fanned out, and no single task answers it.
            call["id"] = own_id
    return calls


def _call_in(payload: Any) -> Mapping[str, Any] | None:
    """The tool call that a payload is, or holds."""
    fields = fields_of(payload) or {}
    asked = fields if fields.get("type") == "tool_call" else fields.get("tool_call")
    return asked if isinstance(asked, Mapping) and asked.get("id") else None


def _as_call(payload: Any, name: str, made_up_id: str, messages: Messages) -> ToolCall:
    """The attempt as `job=` and the events see it. A tool call that stands behind it lends its id."""
    if asked := _call_in(payload):
        return ToolCall(name=name, args=asked.get("args", {}), id=asked["id"])
    if (fields := fields_of(payload)) is None:
        fields = {"input": payload}
    args = {key: value for key, value in fields.items() if key not in ("messages", "remaining_steps", KEY)}
    call_id = args.pop("tool_call_id", None) or made_up_id
    given, listed = messages_of(fields), fields.get("messages")
    if listed and not (isinstance(listed, list | tuple) and len(listed) == len(given)):
        args["messages"] = listed  # These are the app's own data, such as mails, and no chat history.
    # Messages that the graph's history lacks were written for this worker, so they are part of its goal.
    extra = () if given is messages else given
    shared = ids_in(messages) if extra else ()
    own = [contents_of(each) for each in extra if each.id not in shared and each not in messages[-1:]]
    if own or (given and not args):
        args["request"] = "\n".join(own) or contents_of(given[-1])
    return ToolCall(name=name, args=args, id=call_id)


def routed_calls(state: Any) -> list[ToolCall]:
    """The tool calls on which an edge led to the worker."""
    messages = messages_of(state)
    return messages[-1].tool_calls if messages and isinstance(messages[-1], AIMessage) else []


def as_given(payload: Any, withheld: set[str | None]) -> Any:
    """The payload without `follow_up`, and without the withheld calls: a worker would carry out each one."""
    if (call := _call_in(payload)) and FOLLOW_UP in call.get("args", {}):
        stripped = without_follow_up(ToolCall(**call))  # type: ignore[typeddict-item]
        is_wrapped = "tool_call" in (fields_of(payload) or {})
        return _with(payload, "tool_call", stripped) if is_wrapped else stripped
    calls = [without_follow_up(call) for call in routed_calls(payload) if call["id"] not in withheld]
    if calls == routed_calls(payload):
        return payload
    *earlier, asked = messages_of(payload)
    content = asked.content
    if isinstance(content, list):  # Some providers' blocks repeat the calls.
        content = [
            b for b in content if isinstance(b, str) or b.get("call_id", b.get("id", 0)) not in withheld
        ]
    return _with(
        payload, "messages", [*earlier, asked.model_copy(update={"tool_calls": calls, "content": content})]
    )


def _with(state: Any, key: str, value: object) -> Any:
    if isinstance(state, Mapping):
        return {**state, key: value}
    state = copy(state)
    setattr(state, key, value)
    return state
