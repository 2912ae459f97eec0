"""Reads and amends what a tool or a node returns: a message, a `Command`, or a list of them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage, convert_to_messages
from langgraph.types import Command, Overwrite, Send
from pydantic import BaseModel

from handoff_gate._base.formats import KEY, merge_copy
from handoff_gate_rules.attempts import Content, State, kind_of_event
from handoff_gate_rules.values import as_json, json_object

Output = Any
"""LangGraph's own types say `ToolMessage | Command`, and it also passes lists of them."""

NODE_CALL = "node:"
"""Starts the id of a call that no tool call stands behind."""


def reply(call: ToolCall, reason: State, content: Content) -> BaseMessage:
    """The gate's own answer to a call. A return is a success, and a refusal an error."""
    if (call["id"] or "").startswith(NODE_CALL):
        return AIMessage(content, name=call["name"])
    status = "success" if kind_of_event(reason) == "return" else "error"
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"], status=status)


def parts(output: Output) -> list[Any]:
    return output if isinstance(output, list) else [output]


def update_of(part: Any) -> Mapping[str, Any]:
    if isinstance(part, BaseMessage):
        return {"messages": [part]}
    if isinstance(part.update, Mapping):
        return part.update
    return {key: value for key, value in (fields_of(part.update) or {}).items() if value is not None}


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """The keys of a state or an update, which LangGraph also takes as a model or a dataclass."""
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    return (
        {field.name: getattr(value, field.name) for field in fields(value)} if is_dataclass(value) else None
    )


def messages_in(output: Output) -> list[BaseMessage]:
    found = []
    for part in parts(output):
        messages = update_of(part).get("messages") or []
        messages = messages.value if isinstance(messages, Overwrite) else messages
        found += convert_to_messages(messages if isinstance(messages, list) else [messages])
    return found


def answer_in(output: Output, call: ToolCall, known: Callable[[], Collection[str]] = tuple) -> BaseMessage:
    """The worker's answer: its reply to the call, or else its last new message, or else its update."""
    messages = messages_in(output)
    for message in reversed(messages):
        if _answers(message, call):
            return message
    if new := [message for message in messages if message.id not in known()]:
        return new[-1]
    return AIMessage(as_json(other_updates(output)))


def answer_of_tool(output: object) -> BaseMessage:
    """What a tool returned, as a message. Called with plain arguments, it returns a plain value."""
    if all(isinstance(part, BaseMessage | Command) for part in parts(output)):
        return next(reversed(messages_in(output)), AIMessage(""))
    return AIMessage(output if isinstance(output, str) else as_json(fields_of(output) or output))


def other_updates(output: Output) -> dict[str, Any]:
    """What the output writes, apart from messages and the gate's record."""
    updates = (item for part in parts(output) for item in update_of(part).items())
    return {key: value for key, value in updates if key not in ("messages", KEY)}


def with_note(answer: BaseMessage, text: str, **fields: object) -> BaseMessage:
    """`answer` with `text` at its end. A JSON object gets `fields` instead, so that it stays JSON."""
    content: Content
    if (result := json_object(str(answer.text))) is not None:
        content = as_json({**result, **fields})
    elif isinstance(answer.content, str):
        content = f"{answer.content}\n\n{text}"
    else:
        content = [*answer.content, {"type": "text", "text": f"\n\n{text}"}]
    return answer.model_copy(update={"content": content})


def handoff_in(output: Output) -> Command[Any] | None:
    """The command, if there is one, that leaves this graph for its parent."""
    return next((p for p in parts(output) if isinstance(p, Command) and p.graph == Command.PARENT), None)


def targets(output: Output) -> list[str | Send]:
    gotos = [part.goto for part in parts(output) if isinstance(part, Command)]
    return [target for goto in gotos for target in ([goto] if isinstance(goto, str | Send) else goto)]


def bookmark(handoff: Command[Any], messages: Sequence[BaseMessage]) -> dict[str, str | None]:
    """Where to look for a handoff's result. The planner's own message, the last, may not reach the parent."""
    names = [target.node if isinstance(target, Send) else target for target in targets(handoff)]
    return {
        "agent": names[0] if names else None,
        "planner": messages[-1].name if messages else None,
        "step": messages[-1].id if messages else None,
        "after": messages[-2].id if len(messages) > 1 else None,
    }


def with_answer(
    output: Output,
    call: ToolCall,
    change: Callable[[BaseMessage], BaseMessage],
    known: Callable[[], Collection[str]] | None = None,
) -> Output:
    """`output` with its reply to `call` changed. With `known`, its last new message will do as the reply."""
    answer = answer_in(output, call, known or tuple)
    if not (known or _answers(answer, call)):
        return output

    def changed(messages: list[Any]) -> list[BaseMessage]:
        return [change(each) if each == answer else each for each in convert_to_messages(messages)]

    amended = [
        changed([p])[0] if isinstance(p, BaseMessage) else with_messages(p, changed) for p in parts(output)
    ]
    return amended if isinstance(output, list) else amended[0]


def with_messages(command: Command[Any], change: Callable[[list[Any]], list[Any]]) -> Command[Any]:
    update = command.update if isinstance(command.update, Mapping) else {}
    messages = [found] if isinstance(found := update.get("messages"), BaseMessage | dict) else found
    return (
        replace(command, update={**update, "messages": change(messages)})
        if isinstance(messages, list)
        else command
    )


def with_update(output: Output, update: Mapping[str, Any], messages: Sequence[BaseMessage] = ()) -> Output:
    """`output` with more to write. It stays one `Command` where it can: other middleware expects that."""
    if isinstance(output, list):
        if not (handoff := handoff_in(output)):
            return [*output, with_update(Command(), update, messages)]
        return [with_update(part, update, messages) if part is handoff else part for part in output]
    command = Command(update=update_of(output)) if isinstance(output, BaseMessage) else output
    own = update_of(command)
    if not isinstance(command.update, Mapping | None) or not isinstance(own.get("messages", []), list):
        return command if command.graph else with_update([command], update, messages)
    joined = {**own, **update}
    if KEY in update and "version" in own.get(KEY, ()):  # A subgraph's copy may hold more.
        joined[KEY] = update[KEY] | merge_copy(update[KEY], own[KEY])
    if messages:
        joined["messages"] = [*own.get("messages", []), *messages]
    if command.graph == Command.PARENT:
        joined.pop("remaining_steps", None)  # Handoff tools copy it, and LangGraph warns of the write.
        if isinstance(command.goto, list):  # ToolNode drops the update that comes with a list of Sends.
            command = replace(command, goto=tuple(command.goto))
    return replace(command, update=joined)


def _answers(message: object, call: ToolCall) -> bool:
    return isinstance(message, ToolMessage) and message.tool_call_id == call["id"]
