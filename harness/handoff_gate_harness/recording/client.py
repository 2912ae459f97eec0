"""A Langfuse client whose spans never leave the process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import httpx
from langfuse import Langfuse
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from handoff_gate_harness import compat

PUBLIC_KEY = "handoff-gate-local"
"""The SDK records nothing without keys. These open nothing."""

_SWITCHES = {
    "LANGFUSE_TRACING_ENABLED": "true",
    "LANGFUSE_MEDIA_UPLOAD_ENABLED": "false",  # media would bypass the exporter
    "OTEL_SDK_DISABLED": "false",
}


class Collector(SpanProcessor):
    """Keeps the finished spans of the traces that are being recorded. It has no queue to overflow."""

    def __init__(self) -> None:
        self.spans: dict[int, list[ReadableSpan]] = {}

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (spans := self.spans.get(span.context.trace_id)) is not None:
            spans.append(span)


class _OnlyCollecting(TracerProvider):
    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        """The SDK's own processor prepares spans for export, which is wasted work here."""
        if isinstance(span_processor, Collector):
            super().add_span_processor(span_processor)


@cache
def collector() -> Collector:
    """Starts the client. The SDK allows one for each key in a process."""
    spans = Collector()
    with switched_on():
        limits = SpanLimits(max_span_attributes=1024, max_span_attribute_length=SpanLimits.UNSET)
        provider = _OnlyCollecting(sampler=ALWAYS_ON, span_limits=limits)
        provider.add_span_processor(spans)
        Langfuse(
            public_key=PUBLIC_KEY,
            secret_key=PUBLIC_KEY,
            base_url="http://127.0.0.1:9",
            httpx_client=httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(403))),
            tracer_provider=provider,
            span_exporter=InMemorySpanExporter(),
            should_export_span=lambda span: False,
        )
    return spans


@contextmanager
def switched_on() -> Iterator[None]:
    """Counts come from the trace, so a shell that turns tracing off must not empty the run folder."""
    before = {name: os.environ.get(name) for name in _SWITCHES}
    os.environ.update(_SWITCHES)
    try:
        with compat.langfuse_client_listed(PUBLIC_KEY):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
