"""One try of a model call. A stream that was cut short must not pass for a whole reply.

LangChain accepts a stream with no ending from any server but the provider's own, and it completes the JSON of
a tool call's arguments. So `pay(1250)`, cut short, would run as `pay(12)`.
"""

import asyncio
import json
from collections import defaultdict
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.callbacks import (
    AsyncCallbackManagerForLLMRun,
    BaseCallbackHandler,
    CallbackManagerForLLMRun,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.messages.tool import invalid_tool_call
from langchain_core.outputs import ChatResult

from handoff_gate_harness import compat
from handoff_gate_harness.models.calls import ModelCall

SENDING: ContextVar[bool] = ContextVar("sending", default=False)
"""True below the meter, so that a model which wraps another is counted once."""
_ALWAYS_SIGNAL_THE_END = ("openai-chat", "azure-openai-chat", "anthropic-chat", "chat-google-generative-ai")


def with_whole_streams(model: BaseChatModel) -> BaseChatModel:
    """`model`, set to raise when its stream ends early, unless the user chose otherwise."""
    streams = getattr(model, "streaming", False) and compat.model_kind(model) in _ALWAYS_SIGNAL_THE_END
    if streams and model.require_finish_signal is None:
        return model.model_copy(update={"require_finish_signal": True})
    return model


async def send_once(call: ModelCall, *, is_async: bool) -> ChatResult:
    """The time-out is ours, since a client's own may be unset and does not cover a slow stream.

    A synchronous client gets a thread, so that its caller can give up on it.
    """
    watch, send = _ArgumentWatch(), compat.untraced_call(call.model, is_async=is_async)
    kind = AsyncCallbackManagerForLLMRun if is_async else CallbackManagerForLLMRun
    streams = getattr(call.model, "streaming", False) or call.options.get("stream")
    manager = kind(run_id=uuid4(), handlers=[watch], inheritable_handlers=[]) if streams else None
    request = partial(send, call.messages, call.stop, manager, **call.options)
    sending = SENDING.set(True)
    try:
        async with asyncio.timeout(call.retry.timeout):
            result: ChatResult = await (request() if is_async else asyncio.to_thread(request))
    finally:
        SENDING.reset(sending)
    if not result.generations:
        raise ConnectionError("The reply held no message.")
    for generation in result.generations:
        if isinstance(generation.message, AIMessage):
            watch.check(generation.message)
    return result


class _ArgumentWatch(BaseCallbackHandler):
    """Collects the arguments of a stream's tool calls as they were really sent."""

    run_inline = True

    def __init__(self) -> None:
        self._ids: dict[Any, str] = {}
        self._arguments: dict[str | None, str] = defaultdict(str)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        for part in getattr(getattr(chunk, "message", None), "tool_call_chunks", ()):
            if part["id"]:
                self._ids[part["index"]] = part["id"]
            self._arguments[self._ids.get(part["index"])] += part["args"] or ""

    def check(self, reply: AIMessage) -> None:
        """A call whose arguments were not whole JSON becomes an invalid one, as it would with no stream."""
        for call in list(reply.tool_calls):
            sent = self._arguments[call["id"]]
            try:
                json.loads(sent.strip() or "{}", strict=False)
            except ValueError as error:
                reply.tool_calls.remove(call)
                invalid = invalid_tool_call(name=call["name"], args=sent, id=call["id"], error=str(error))
                reply.invalid_tool_calls.append(invalid)
