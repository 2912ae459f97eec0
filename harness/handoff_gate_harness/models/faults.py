"""Decides what a failed model call means: try again, end the episode, or end the run."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from langchain_core.exceptions import ContextOverflowError, ModelError, ModelRefusalError
from tenacity import RetryCallState, retry_if_exception, stop_after_attempt, wait_exponential_jitter

from handoff_gate_cohorts.settings import Retry
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.errors import EpisodeStopped, InfrastructureError

_OVERFLOW = ("exceed_context_size", "context_length_exceeded", "maximum context length", "prompt is too long")
_BROKEN_REPLY = ("overloaded_error", "Unexpected response type", "null value for 'choices'")
"""Failures that arrive under the status 200."""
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
        asked = _retry_after(state.outcome.exception() if state.outcome else None)
        return backoff(state) if asked is None else min(max(asked, 0), retry.max_wait)

    return {
        "retry": retry_if_exception(_is_transient),
        "stop": stop_after_attempt(retry.attempts),
        "wait": wait,
        "before_sleep": before_sleep,
        "reraise": True,
    }


def classified(error: Exception, model: str, description: str) -> Exception:
    """The error to raise for a call that failed for good."""
    said = f"{error} {getattr(error, 'body', '')}".lower()
    if isinstance(error, ContextOverflowError) or any(words in said for words in _OVERFLOW):
        return EpisodeStopped("context_overflow", description)
    if isinstance(error, ModelRefusalError) or "content_filter" in said:
        return EpisodeStopped("agent_error", description)
    if fix := _FIXES.get(_status(error)):
        return InputError(f"Model '{model}': {fix}, then run again with the same --out. ({description})")
    return InfrastructureError(f"Model '{model}' failed: {description}")


def _is_transient(error: BaseException) -> bool:
    if status := _status(error):
        return status in (408, 429) or status >= 500
    if any(words in str(error) for words in _BROKEN_REPLY):
        return True
    if isinstance(error, ModelError):
        return error.is_retryable
    return isinstance(error, TimeoutError | ConnectionError | httpx.TransportError | json.JSONDecodeError)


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


def _retry_after(error: BaseException | None) -> float | None:
    header = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "")
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return None
