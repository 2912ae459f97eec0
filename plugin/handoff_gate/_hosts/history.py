"""Reads a graph's messages: the planner's calls, their answers, and the gate's stamps on those answers.

A stamp is a part of the record, kept in a message's metadata. It is saved together with the answer, and
it outlives the state of an agent that is left and entered again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage, convert_to_messages

from handoff_gate._hosts.outputs import as_json, canonical
from handoff_gate._record import KEY, LONGEST_TEXT, Record, Stored, attempt_key, digest, step_key

FOLLOW_UP = "follow_up"
"""The argument that the gate adds to a tool, and takes off again."""

History = Sequence[BaseMessage]
Message = TypeVar("Message", bound=BaseMessage)


def history(state: Any) -> History:
    messages = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", None)
    if not isinstance(messages, list | tuple):
        return []
    if all(issubclass(kind, BaseMessage) for kind in set(map(type, messages))):
        return messages
    return [message for each in messages for message in _converted(each)]


def _converted(item: Any) -> History:
    """A reducer other than `add_messages` leaves tuples and dicts as they came."""
    try:
        return convert_to_messages([item])
    except (ValueError, TypeError, KeyError, NotImplementedError):
        return []


def contents_of(message: BaseMessage) -> str:
    """The message's text, and a digest of each image or file in it. A block's id may be made up anew."""
    blocks = message.content if isinstance(message.content, list) else []
    attached = [block for block in blocks if isinstance(block, dict) and block.get("type") != "text"]
    digests = [digest(as_json(canonical({**block, "id": None}))) for block in attached]
    return "\n".join([message.text, *digests])


def last_request(messages: History, call: ToolCall | None = None) -> tuple[History, list[ToolCall]]:
    """The history up to the model's last message (the last that holds `call`), and its unanswered calls."""
    for place in reversed(range(len(messages))):
        asked = messages[place]
        if isinstance(asked, AIMessage) and (
            not call or any(c["id"] == call["id"] for c in asked.tool_calls)
        ):
            answered = {m.tool_call_id for m in messages[place:] if isinstance(m, ToolMessage)}
            answered.discard(call["id"] or "" if call else "")
            return messages[: place + 1], [c for c in asked.tool_calls if c["id"] not in answered]
    return messages, [call] if call else []


def keys_of(step: str, calls: Sequence[ToolCall]) -> list[str]:
    """The record's key for each call of one message."""
    keys, seen = [], dict[str | None, int]()
    for call in calls:
        seen[call["id"]] = earlier = seen.get(call["id"], -1) + 1
        keys.append(attempt_key(step, call["id"], earlier))
    return keys


def exchanges(messages: History) -> Iterator[tuple[str, ToolCall, ToolMessage | None]]:
    """Each tool call with its key and its answer, from the newest message back."""
    answers: dict[str | None, list[ToolMessage]] = defaultdict(list)
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            answers[message.tool_call_id].append(message)
        elif isinstance(message, AIMessage):
            for key, call in zip(
                keys_of(message.id or "", message.tool_calls), message.tool_calls, strict=True
            ):
                yield key, call, answers[call["id"]].pop() if answers[call["id"]] else None


def ids_in(messages: History) -> set[str]:
    return {message.id for message in messages if message.id}


def spawned_nothing(messages: History, tools: Collection[str]) -> bool | None:
    """Whether the planner's last step called none of these tools and left no stamp, if there is a step."""
    for message in reversed(messages):
        if KEY in message.response_metadata:
            return False
        if message.type == "ai":
            return not any(call["name"] in tools for call in getattr(message, "tool_calls", ()))
    return None


def steps_in(messages: History) -> set[str]:
    return {step_key(message.id or "") for message in messages if message.type == "ai"}


def with_texts(record: Record, messages: History) -> Record:
    """The record with each goal and result that the history shows, and so after any redaction."""
    attempts = dict(record.attempts)
    wanted = {key for key, entry in attempts.items() if not entry.handoff}
    for key, call, answer in exchanges(messages):
        if not wanted:
            break
        if key in wanted:
            wanted.remove(key)
            entry = attempts[key]
            content = answer.content if answer else entry.content
            is_whole = 0 < len(entry.goal) < LONGEST_TEXT  # A goal that was cut cannot be compared.
            attempts[key] = entry._replace(goal=entry.goal if is_whole else goal_of(call), content=content)
    return record._replace(attempts=attempts)


def goal_of(call: ToolCall) -> str:
    return as_json(without_follow_up(call)["args"])


def without_follow_up(call: ToolCall) -> ToolCall:
    if FOLLOW_UP not in call["args"]:
        return call
    return {**call, "args": {name: value for name, value in call["args"].items() if name != FOLLOW_UP}}


def stamped(message: Message, record: Record) -> Message:
    return with_metadata(message, **record._replace(gated=()).dump())


def with_metadata(message: Message, **fields: object) -> Message:
    metadata = {**message.response_metadata, KEY: {**message.response_metadata.get(KEY, {}), **fields}}
    return message.model_copy(update={"response_metadata": metadata})


def stamps(messages: History) -> Iterator[Stored]:
    for message in messages:
        if "version" in (stamp := message.response_metadata.get(KEY, ())):
            yield {name: value for name, value in stamp.items() if name not in ("stopped", "not_run")}
