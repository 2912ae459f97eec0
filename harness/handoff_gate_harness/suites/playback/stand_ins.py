"""Puts a recording in the place of every model and tool that an episode calls."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.messages.tool import invalid_tool_call, tool_call
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, ToolException
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.recording import RecordedAnswer, RecordedCall, RecordedReply
from handoff_gate_evals.traces.json_text import as_text
from handoff_gate_harness import compat
from handoff_gate_harness.late_calls import refusing_late_calls
from handoff_gate_harness.models.calls import ModelCall, Send
from handoff_gate_harness.models.metered import tool_names
from handoff_gate_harness.models.own import NO_REQUESTS
from handoff_gate_harness.suites.playback.masks import accepting_masks
from handoff_gate_harness.suites.playback.script import PlaybackScene, Script

NOT_RECORDED = "Error: playback has no recording of this, so the agent was ended."
REMOTE_GRAPH = (
    "A served graph cannot be played back, since its models and tools are out of reach; "
    "name the graph's code, or add --live."
)
_OWN_CLIENT = (
    "The app calls a model through a provider's own client, which playback cannot answer; "
    "use a LangChain chat model, or add --live."
)

_HERE: ContextVar[tuple[Script, PlaybackScene] | None] = ContextVar("playback", default=None)
_playing: list[Script] = []
"""The scripts of this process. While there is one, a call that belongs to none of them is refused."""


@contextmanager
def playing(script: Script) -> Iterator[None]:
    """Within the block, and in the tasks and pools that it starts, tools are answered from the script."""
    with compat.patching(), refusing_late_calls(), _in_scene(script, script.first_scene):
        compat.divert_tools(_run_tool)
        compat.check_model_calls(_require_a_script)
        compat.check_remote_graphs(_refuse_remote_graph)
        _playing.append(script)
        token = NO_REQUESTS.set(_OWN_CLIENT)
        try:
            yield
        finally:
            NO_REQUESTS.reset(token)
            _playing.remove(script)


async def recorded_reply(call: ModelCall, send: Send) -> ChatResult:
    """The only step of a model call in playback. It never sends."""
    here = _HERE.get()
    assert here, "The suite opens a script for each episode."
    script, scene = here
    opening = next((str(each.text).strip() for each in call.messages if each.type == "human"), "")
    offered = set(tool_names(call.options.get("tools") or ()))
    reply = script.reply(scene, _task(None), opening, offered)
    call.reused = True  # Its tokens were paid for when it was recorded.
    message = _message(reply or RecordedReply(text=NOT_RECORDED, input_tokens=0, output_tokens=0))
    if call.options.get("response_format"):  # OpenAI's client hands over a structured reply already parsed.
        with suppress(ValueError):
            message.additional_kwargs["parsed"] = json.loads(message.text)
    return ChatResult(generations=[ChatGeneration(message=message)])


def _message(reply: RecordedReply) -> AIMessage:
    message = AIMessage(reply.text)
    for call in reply.calls:
        if isinstance(call.args, dict):
            message.tool_calls.append(tool_call(name=call.name, args=deepcopy(call.args), id=call.id))
        else:
            invalid = invalid_tool_call(name=call.name, args=as_text(call.args), id=call.id)
            message.invalid_tool_calls.append(invalid)
    if reply.input_tokens is not None:
        prompt, output = reply.input_tokens, reply.output_tokens or 0
        message.usage_metadata = {
            "input_tokens": prompt,
            "output_tokens": output,
            "total_tokens": prompt + output,
        }
    return message


@contextmanager
def _run_tool(tool: BaseTool, args: Any, call_id: str | None, config: Any) -> Iterator[BaseTool]:
    """Gives the tool that is to run. A stand-in starts its callbacks like the real one, so a gate sees it."""
    if not (here := _HERE.get()):
        _require_a_script()
        yield tool
        return
    script, scene = here
    task = _task(config)
    call = script.call_for(scene, task, tool.name, args, call_id)
    tool = accepting_masks(tool, args)
    if call and call.runs:
        inner_scene = script.enter(scene, call)
        try:
            with _in_scene(script, inner_scene):
                yield tool
        except GraphInterrupt:
            script.note_paused(call, inner_scene)
            raise
        return

    def answer() -> Any:
        if call:
            script.note_made(call)
        if call and call.answer:
            return _output(call, call.answer, call_id)
        script.end_caller(scene, task, tool.name, call)
        if call_id is None:
            raise ToolException(NOT_RECORDED)
        return ToolMessage(NOT_RECORDED, tool_call_id=call_id, name=tool.name, status="error")

    yield compat.with_body(tool, answer)


def _output(call: RecordedCall, answer: RecordedAnswer, call_id: str | None) -> Any:
    if answer.has_raised:
        raise ToolException(as_text(answer.content))
    if call_id is None:
        return deepcopy(answer.content)
    status = "error" if answer.is_error else "success"
    message = ToolMessage(as_text(answer.content), tool_call_id=call_id, name=call.name, status=status)
    if not (command := answer.command):
        return message
    update = deepcopy(command.get("update") or {}) | {"messages": [message]}
    return Command(goto=command.get("goto") or (), graph=command.get("graph"), update=update)


@contextmanager
def _in_scene(script: Script, scene: PlaybackScene) -> Iterator[None]:
    token = _HERE.set((script, scene))
    try:
        yield
    finally:
        _HERE.reset(token)


def _task(config: Any) -> str:
    return str(ensure_config(config).get("metadata", {}).get("langgraph_checkpoint_ns", ""))


def _require_a_script() -> None:
    """A bare thread has none of its episode's context, so its calls would be real ones."""
    if _playing and not _HERE.get():
        raise InputError(
            "A model or a tool was called in a thread that playback cannot follow, and did not run; "
            "start that thread with a ThreadPoolExecutor or with contextvars.copy_context().run."
        )


def _refuse_remote_graph() -> None:
    if _playing:
        raise InputError(REMOTE_GRAPH)
