"""The model that a graph is given. Retries happen inside one call, so no tool ever runs again for them."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatResult
from langchain_core.runnables import Runnable, RunnableBinding
from pydantic import Field
from tenacity import AsyncRetrying, RetryCallState, Retrying

from handoff_gate_cohorts.settings import Price, Retry
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.errors import EpisodeStopped
from handoff_gate_harness.models.faults import classified, retry_policy
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.secrets import Secrets

_OUT_OF_TOKENS = {"length", "max_tokens", "max_output_tokens", "MAX_TOKENS", "model_context_window_exceeded"}


class MeteredModel(BaseChatModel):
    inner: BaseChatModel = Field(repr=False)
    model_name: str
    meter: Meter = Field(repr=False)
    retry: Retry = Field(repr=False)
    secrets: Secrets = Field(repr=False)
    price: Price | None = None
    optional: bool = False
    """Whether the episode can go on when this model fails, as it can without a peer."""

    @property
    def _llm_type(self) -> str:
        return self.inner._llm_type

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[LanguageModelInput, AIMessage]:
        self.meter.offered_tools.update(getattr(tool, "name", "") for tool in tools)
        bound = self.inner.bind_tools(tools, **kwargs)  # the provider formats them; we make the call
        return self.bind(**bound.kwargs) if isinstance(bound, RunnableBinding) else self

    # The inner model's `_generate_with_cache` streams where it is set to, and leaves tracing to this one.
    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        def attempt() -> ChatResult:
            return _answered(self.inner._generate_with_cache(messages, stop, **kwargs))

        with self._admitted(run_manager):
            result = Retrying(**self._policy())(attempt)
        return self._accounted(result, kwargs)

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        async def attempt() -> ChatResult:
            async with asyncio.timeout(self.retry.timeout):  # a client's own does not cover a slow stream
                return _answered(await self.inner._agenerate_with_cache(messages, stop, **kwargs))

        with self._admitted(run_manager):
            result: ChatResult = await AsyncRetrying(**self._policy())(attempt)
        return self._accounted(result, kwargs)

    @contextmanager
    def _admitted(self, run_manager: Any) -> Iterator[None]:
        # LangGraph's namespace gains one part for each level of nesting; the last is the model's own node.
        namespace = run_manager.metadata.get("langgraph_checkpoint_ns", "") if run_manager else ""
        with self.meter.call(agent=namespace.rpartition("|")[0]):
            try:
                yield
            except Exception as error:
                failure = classified(error, self.model_name, self.secrets.describe(error))
                tolerated = self.optional and not isinstance(failure, InputError)
                raise (failure if tolerated else self.meter.stop(failure)) from None

    def _policy(self) -> dict[str, Any]:
        counted_until = time.monotonic()

        def before_sleep(state: RetryCallState) -> None:
            nonlocal counted_until
            resumes_at = time.monotonic() + state.upcoming_sleep
            self.meter.add_retry(resumes_at - counted_until)
            counted_until = resumes_at

        return retry_policy(self.retry, before_sleep)

    def _accounted(self, result: ChatResult, request: dict[str, Any]) -> ChatResult:
        reply = result.generations[0].message
        assert isinstance(reply, AIMessage)
        self.meter.add_usage(reply.usage_metadata, self.price)
        about = reply.response_metadata
        endings = {about.get("finish_reason"), about.get("stop_reason")}
        endings.add((about.get("incomplete_details") or {}).get("reason"))  # OpenAI's Responses API
        # Stopping at the next step, not here, keeps this call's tokens in the trace.
        if request.get("tools") and endings & _OUT_OF_TOKENS:
            reply.tool_calls = []  # a stream's half-written arguments can parse
            self.meter.stop(EpisodeStopped("cut_off_tool_call", "The reply hit the model's output limit."))
        elif reply.invalid_tool_calls and not reply.tool_calls:
            self.meter.stop(EpisodeStopped("invalid_tool_call", "A tool call's arguments were not JSON."))
        return result


def _answered(result: ChatResult) -> ChatResult:
    if not result.generations:
        raise ConnectionError("The reply held no message.")
    return result
