"""One episode's trace."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from secrets import token_hex
from typing import Any, Self

from langfuse import LangfuseOtelSpanAttributes
from opentelemetry.sdk.trace import ReadableSpan

from handoff_gate_evals.traces.json_text import encodable
from handoff_gate_evals.traces.langfuse.spans import observation_from_span
from handoff_gate_evals.traces.model import Observation, Trace
from handoff_gate_harness.recording.client import collector
from handoff_gate_harness.recording.handler import NEVER_SENT, LeanHandler
from handoff_gate_harness.recording.resumed_spans import join_resumed_spans


class Recorder:
    """Give `handler` to a graph as its callback. `trace` is whole once the `with` block has ended."""

    def __init__(self, name: str, session: str, tags: list[str], on_fault: Callable[[Exception], object]):
        self._spans = collector().spans
        self.root = Observation(id=token_hex(8), name="episode", start=time.time())
        self.trace = Trace(id=token_hex(16), name=name, session_id=session, tags=tags)
        self.handler = LeanHandler(self.trace.id, self.root.id, on_fault)
        self._resumed_at: list[float] = []
        self._rejected: list[str] = []

    def __enter__(self) -> Self:
        self._spans[int(self.trace.id, 16)] = []
        return self

    def __exit__(self, *_: object) -> None:
        self.root.end = time.time()
        self.so_far()
        del self._spans[int(self.trace.id, 16)]

    def note_resume(self, rejected: list[str]) -> None:
        """Says that the graph's next run goes on after a pause, and is no new turn.

        `rejected` holds the ids of the interrupts that were answered with a no.
        """
        self._rejected += rejected
        self._resumed_at.append(time.time())

    def so_far(self) -> Trace:
        """Returns the trace with the spans that have ended by now."""
        spans = list(self._spans[int(self.trace.id, 16)])
        self.trace.observations = [self.root, *(_observation(s) for s in spans if _was_sent(s))]
        return join_resumed_spans(self.trace, self._resumed_at, self._rejected)


def _was_sent(span: ReadableSpan) -> bool:
    return (span.attributes or {}).get(LangfuseOtelSpanAttributes.OBSERVATION_STATUS_MESSAGE) != NEVER_SENT


def _observation(span: ReadableSpan) -> Observation:
    assert span.context
    return observation_from_span(
        span_id=span.context.span_id,
        parent_id=span.parent and span.parent.span_id,
        name=encodable(span.name),
        start_ns=span.start_time,
        end_ns=span.end_time,
        attributes={key: _storable(value) for key, value in (span.attributes or {}).items()},
    )


def _storable(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if "\\ud" in value:
        with suppress(ValueError, RecursionError):
            value = json.dumps(json.loads(value), ensure_ascii=False)
    return encodable(value)
