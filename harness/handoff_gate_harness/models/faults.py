"""Decides what a failed model call means: try again, end the episode, or end the run."""

import json
from collections.abc import Callable
from typing import Any

import httpx
from langchain_core.exceptions import (
    ContextOverflowError,
    ModelConnectionError,
    ModelError,
    ModelRefusalError,
)
from tenacity import RetryCallState, retry_if_exception, stop_after_attempt, wait_exponential_jitter

from handoff_gate_cohorts.settings import Retry
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.retry_after import seconds_to_wait
from handoff_gate_harness.errors import EpisodeStopped, InfrastructureError

_OVERFLOW = ("exceed_context_size", "context_length_exceeded", "maximum context length", "prompt is too long")
_UNDER_200 = (
    *("overloaded_error", "api_error", "timeout_error", "rate_limit_error"),  # in Anthropic's streams
    *("server_error", "rate_limit_exceeded"),  # in a failed reply of OpenAI's Responses API
    *("unexpected response type", "null value for 'choices'"),  # a reply that is not the protocol's
)
"""Transient failures that no HTTP status tells of."""
_FIXES = {
    401: "the key was refused; correct it",
    402: "the account has no credit left; add some",
    403: "the key may not use it; grant it access",
    404: "the provider does not know it; correct its name or base URL",
}


def retry_policy(retry: Retry, before_sleep: Callable[[RetryCallState], None]) -> dict[str, Any]:
    """Arguments for tenacity's `Retrying` and `AsyncRetrying`."""
    backoff = wait_exponential_jitter(retry.first_wait, retry.max_wait, jitter=retry.first_wait)

    def wait(state: RetryCallState) -> float:
        response = getattr(state.outcome and state.outcome.exception(), "response", None)
        asked = seconds_to_wait(getattr(response, "headers", {}).get("retry-after"))
        return backoff(state) if asked is None else min(asked, retry.max_wait)

    return {
        "retry": retry_if_exception(_is_transient),
        "stop": stop_after_attempt(retry.attempts),
        "wait": wait,
        "before_sleep": before_sleep,
        "reraise": True,
    }


def classified(error: Exception, model: str, description: str) -> Exception:
    """The error to raise for a call that failed for good."""
    said = _said(error)
    if isinstance(error, ContextOverflowError) or any(words in said for words in _OVERFLOW):
        return EpisodeStopped("context_overflow", description)
    if isinstance(error, ModelRefusalError) or "content_filter" in said:
        return EpisodeStopped("agent_error", description)
    if fix := _FIXES.get(_status(error)):
        return InputError(f"Model '{model}': {fix}, then run again with the same --out. ({description})")
    hint = " Check its base URL and the network." if isinstance(error, ModelConnectionError) else ""
    return InfrastructureError(f"Model '{model}' failed: {description}{hint}")


def _is_transient(error: BaseException) -> bool:
    if status := _status(error):
        return status in (408, 429) or status >= 500
    if any(words in _said(error) for words in _UNDER_200):
        return True
    if isinstance(error, ModelError):
        return error.is_retryable
    return isinstance(error, TimeoutError | ConnectionError | httpx.TransportError | json.JSONDecodeError)


def _said(error: BaseException) -> str:
    return f"{error} {getattr(error, 'body', '')}".lower()


def _status(error: BaseException) -> int:
    # OpenAI sends this as a 429, and Anthropic as a 400.
    if getattr(error, "code", None) == "insufficient_quota" or "credit balance is too low" in str(error):
        return 402
    if error.args and isinstance(body := error.args[0], dict):  # gateways put an error inside a 200
        return body["code"] if type(body.get("code")) is int else 502
    status = getattr(error, "status_code", None) or getattr(
        getattr(error, "response", None), "status_code", 0
    )
    return status if isinstance(status, int) and status >= 400 else 0
