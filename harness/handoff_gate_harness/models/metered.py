"""The one point that every model call of an episode passes. Start at `MeteredModel._call`.

Retries happen inside one call, so no tool ever runs again for them.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatResult
from langchain_core.runnables import Runnable, RunnableBinding, RunnableParallel, RunnableSequence
from pydantic import Field

from handoff_gate_cohorts.settings import SCRIPTED, Retry
from handoff_gate_evals.errors import InputError
from handoff_gate_graphs.replies import non_answer
from handoff_gate_harness import compat
from handoff_gate_harness.errors import EpisodeStopped, InfrastructureError, RunStopped
from handoff_gate_harness.event_loop import finish, running_loop
from handoff_gate_harness.models.blame import is_graphs_fault
from handoff_gate_harness.models.calls import ModelCall, Send, Step
from handoff_gate_harness.models.faults import classified
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.models.prices import Tariff
from handoff_gate_harness.models.providers import encodable_messages, legal_messages
from handoff_gate_harness.models.sending import SENDING, send_once
from handoff_gate_harness.models.steps import retry as retry_step
from handoff_gate_harness.secrets import Secrets


class MeteredModel(BaseChatModel):
    inner: BaseChatModel = Field(repr=False)
    model_name: str
    meter: Meter = Field(repr=False)
    retry: Retry = Field(repr=False)
    secrets: Secrets = Field(repr=False)
    steps: Sequence[Step] = Field(default=(retry_step,), repr=False)
    identity: str = Field(repr=False)
    tariff: Tariff = Field(repr=False)
    optional: bool = False
    """Whether the episode can go on when this model fails, as it can without a peer."""
    in_users_graph: bool = False
    """Whether a user's code builds the requests, and so answers for those that a provider refuses."""
    user_created: bool = False
    """Whether the graph made this model for itself. It then gets the model's own exceptions to handle."""
    answered: list[dict[str, Any]] = Field(default_factory=list, repr=False)
    """The options of the requests that the model has answered."""

    @property
    def _llm_type(self) -> str:
        return compat.model_kind(self.inner)

    @cached_property
    def _full_name(self) -> str:
        is_whole = self.model_name.startswith(SCRIPTED) or ":" in self.model_name
        return self.model_name if is_whole else full_name(self.inner)

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> Any:
        """Langfuse takes a generation's model from here, and prices only the name without its provider."""
        if self.model_name.startswith(SCRIPTED):
            return super()._get_ls_params(stop, **kwargs)
        return compat.traced_settings(self.inner, stop, **kwargs)

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Any:
        """The provider's own class formats the tools."""
        return self._in_place_of_inner(self.inner.bind_tools(tools, **kwargs)) or self

    def with_structured_output(self, schema: Any = None, **kwargs: Any) -> Any:
        """Lets the wrapped model build the chain, since only it knows how its provider takes a schema."""
        chain = self._in_place_of_inner(self.inner.with_structured_output(schema, **kwargs))
        return chain or super().with_structured_output(schema, **kwargs)

    def _in_place_of_inner(self, chain: Runnable[Any, Any]) -> Runnable[Any, Any] | None:
        """A chain that the provider's model has built, calling this one. None if it holds no model."""
        if isinstance(chain, BaseChatModel):
            return self if chain is self.inner else self.model_copy(update={"inner": chain})
        if isinstance(chain, RunnableBinding):
            bound = self._in_place_of_inner(chain.bound)
            return bound and chain.model_copy(update={"bound": bound})
        if isinstance(chain, RunnableSequence):
            first = self._in_place_of_inner(chain.first)
            return first and RunnableSequence(first, *chain.steps[1:])
        if isinstance(chain, RunnableParallel) and chain.steps__.keys() == {"raw"}:  # for `include_raw`
            raw = self._in_place_of_inner(chain.steps__["raw"])
            return raw and RunnableParallel(raw=raw)
        return None

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        can_wait = running_loop() is None and not self.meter.clock.is_blocking_the_loop()
        call = self._request(messages, stop, kwargs, can_wait)
        return finish(self._call(call, run_manager, is_async=False))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        can_wait = not self.meter.clock.is_blocking_the_loop()
        return await self._call(self._request(messages, stop, kwargs, can_wait), run_manager, is_async=True)

    def _request(self, messages: list[BaseMessage], stop: Any, options: Any, can_wait: bool) -> ModelCall:
        messages = encodable_messages(messages)
        return ModelCall(
            name=self.model_name,
            model=self.inner,
            messages=messages if self.user_created else legal_messages(self.inner, messages, options),
            stop=stop,
            options=options,
            meter=self.meter,
            identity=self.identity,
            tariff=self.tariff,
            retry=self.retry,
            user_created=self.user_created,
            can_wait=can_wait,
        )

    async def _call(self, call: ModelCall, run_manager: Any, *, is_async: bool) -> ChatResult:
        send: Send = partial(send_once, call, is_async=is_async)
        if SENDING.get():
            return await send()
        for step in reversed(self.steps):
            send = partial(step, call, send)
        with self.meter.call():
            self._note_request(call, run_manager)
            try:
                result = await send()
            except Exception as error:
                raise self._failure(error, call) from None
            self._note_reply(call, result)
        return result

    def _failure(self, error: Exception, call: ModelCall) -> Exception:
        """The exception that the caller gets. Unless the caller may handle it, the episode ends."""
        if isinstance(error, RunStopped):
            return self.meter.stop(error)
        description = self.secrets.describe(error)
        failure = classified(error, self.model_name, description)
        could_be_graph = self.in_users_graph and isinstance(failure, InfrastructureError)
        if could_be_graph and is_graphs_fault(
            error, call.messages, worked_before=call.options in self.answered
        ):
            return error
        if self.user_created and isinstance(failure, EpisodeStopped):
            return error
        tolerated = self.optional and not isinstance(failure, InputError)
        return failure if tolerated else self.meter.stop(failure)

    def _note_request(self, call: ModelCall, run_manager: Any) -> None:
        if not self.optional:
            # LangGraph's namespace gains one part for each level of nesting.
            namespace = run_manager.metadata.get("langgraph_checkpoint_ns", "") if run_manager else ""
            self.meter.add_model(self._full_name, depth=namespace.count("|"))
        self.meter.offered_tools.update(tool_names(call.options.get("tools") or ()))

    def _note_reply(self, call: ModelCall, result: ChatResult) -> None:
        reply = result.generations[0].message
        assert isinstance(reply, AIMessage)
        if self.in_users_graph and call.options not in self.answered:
            self.answered.append(call.options)
        self.meter.add_usage(call.bill(result), reused=call.reused)
        if not self.model_name.startswith(SCRIPTED):
            self.meter.require_countable(self.model_name, call.bill(result))
        if stop := non_answer(reply, had_tools=bool(call.options.get("tools"))):
            reply.tool_calls = []  # A stream's half-written arguments can parse.
            # Stopping at the next step, not here, keeps this call's tokens in the trace.
            if not self.optional:
                self.meter.stop(EpisodeStopped(*stop))


def full_name(model: BaseChatModel) -> str:
    """`provider:model`, as `init_chat_model` takes it."""
    about = compat.traced_settings(model)
    name = about.get("ls_model_name")
    return f"{about.get('ls_provider')}:{name}" if name else type(model).__name__


def tool_names(tools: Sequence[Any]) -> Iterator[str]:
    """Yields the names of a request's tools, in any provider's format.

    A provider's built-in tool has no name, only a type.
    """
    for tool in tools:
        fields = tool if isinstance(tool, dict) else vars(tool)
        if inner := fields.get("function") or fields.get("toolSpec"):
            yield from tool_names([inner])
        elif declared := fields.get("function_declarations"):
            yield from tool_names(declared)
        elif name := fields.get("name") or fields.get("type") or next(filter(fields.get, fields), None):
            yield str(name)
