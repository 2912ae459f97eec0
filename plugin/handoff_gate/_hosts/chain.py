"""One tool call on its way through the guards, and the `Attempt` that they share."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool

from handoff_gate._attempt import Attempt, Options, Passage
from handoff_gate._hosts.handoffs import has_news_since, settled
from handoff_gate._hosts.history import history, last_request
from handoff_gate._hosts.turns import execution
from handoff_gate._mode import Mode
from handoff_gate._record import Record


class Chain:
    """The guards that one call has reached so far. Those further in find it during a `with` block.

    Args:
        config: The call's config.
        waiting: The companions that are listed before the gate.
        make_attempt: Makes the attempt when it is first needed. Only the guard that leads gives it.
    """

    def __init__(
        self,
        config: RunnableConfig,
        waiting: Sequence[Any] = (),
        make_attempt: Callable[[], Attempt] | None = None,
    ) -> None:
        self.config, self.waiting, self._make_attempt = config, waiting, make_attempt
        self._attempt: Attempt | None = None

    def attempt(self) -> Attempt | None:
        """The leading guard's attempt, made on the first call. None if no guard leads yet."""
        if self._attempt is None and self._make_attempt:
            self._attempt = self._make_attempt()
        return self._attempt

    def __enter__(self) -> None:
        self._token = _chain.set(self)

    def __exit__(self, *_: object) -> None:
        _chain.reset(self._token)


_chain: ContextVar[Chain | None] = ContextVar("handoff_gate_chain", default=None)


def chain_of(config: RunnableConfig) -> Chain | None:
    """A call made inside a worker has a config of its own, and so starts a new chain."""
    chain = _chain.get()
    return chain if chain and chain.config is config else None


def open_attempt(options: Options, record: Record, request: ToolCallRequest, mode: Mode) -> Attempt:
    call = request.tool_call
    messages, calls = last_request(history(request.state), call)
    is_asked = bool(messages) and any(c["id"] == call["id"] for c in getattr(messages[-1], "tool_calls", ()))
    # Some providers give all of a message's calls one id, and middleware may have edited this call.
    alike = [place for place, each in enumerate(calls) if each["id"] == call["id"]]
    place = next(
        (n for n in alike if (calls[n]["name"], calls[n]["args"]) == (call["name"], call["args"])), alike[0]
    )
    if calls[place]["name"] not in options.tools:
        calls[place] = call
    returns_direct = request.tool is not None and request.tool.return_direct
    return Attempt(
        options=options,
        passage=Passage(),
        mode=mode,
        config=request.runtime.config,
        record=settled(record, options.tools, messages, options.accept),
        messages=messages,
        step=(messages[-1].id if is_asked else None) or execution().checkpoint_id,
        calls=calls,
        place=place,
        has_news=partial(has_news_since, messages=messages),
        runs_in_thread=runs_in_thread(request.tool),
        ends_the_run=returns_direct and all(each["name"] == call["name"] for each in calls),
    )


def runs_in_thread(tool: BaseTool | None) -> bool:
    if tool is None:
        return False
    return tool.coroutine is None if hasattr(tool, "coroutine") else type(tool)._arun is BaseTool._arun
