"""Copies stored traces to the Langfuse server named by LANGFUSE_*, without ever holding up an episode."""

import logging
import os
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, Self

import orjson
from langfuse import LangfuseOtelSpanAttributes as Key
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext

from handoff_gate_evals.analysis.messages import as_text
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.langfuse.client import KEY_VARIABLES, Client
from handoff_gate_evals.trace import Observation, Trace
from handoff_gate_evals.trace_file import read_trace

LAST_WAIT_SECONDS = 30
"""How long a finished run waits for a slow server."""
REQUEST_CHARS = 1_000_000
_SCOPE, _RESOURCE = InstrumentationScope("langfuse-sdk"), Resource({"service.name": "handoff-gate"})

# One warning with a count stands in for the exporter's many.
logging.getLogger("opentelemetry.exporter").addHandler(logging.NullHandler())


def server_is_set_up() -> bool:
    switched_off = os.environ.get("LANGFUSE_TRACING_ENABLED", "").lower() == "false"
    return not switched_off and all(os.environ.get(name, "").strip() for name in KEY_VARIABLES)


def request_seconds() -> int:
    given = os.environ.get("LANGFUSE_TIMEOUT", "")
    return int(given) if given.isdecimal() else 5


class Uplink:
    """The queue holds paths, so a slow server costs no memory and drops nothing."""

    def __init__(self) -> None:
        with Client.from_env() as client:
            self.address = client.address
        keys = ":".join(os.environ[name].strip() for name in KEY_VARIABLES)
        self._exporter = OTLPSpanExporter(
            endpoint=f"{self.address}/api/public/otel/v1/traces",
            headers={
                "Authorization": f"Basic {b64encode(keys.encode()).decode()}",
                "x-langfuse-ingestion-version": "4",
            },
            timeout=request_seconds(),
            compression=Compression.Gzip,
        )
        self._paths: SimpleQueue[Path | None] = SimpleQueue()
        self._queued = self._delivered = 0
        self._ending, self._given_up = Event(), Event()
        self._thread = Thread(target=self._deliver, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def send(self, path: Path, spans: int) -> None:
        self._queued += spans
        self._paths.put(path)

    def __exit__(self, error: object, *_: object) -> None:
        self._ending.set()
        self._paths.put(None)
        self._thread.join(1 if error else LAST_WAIT_SECONDS)
        self._given_up.set()
        if lost := self._queued - self._delivered:
            logging.getLogger("handoff_gate").warning(
                f"warning: {lost} of {self._queued} spans were not delivered to {self.address}; check "
                "LANGFUSE_BASE_URL and the keys. The run folder has them all."
            )

    def _deliver(self) -> None:
        while path := self._paths.get():
            with suppress(InputError):  # a trace that was deleted meanwhile counts as not delivered
                for batch in _batches(read_trace(path)):
                    if self._given_up.is_set():
                        return
                    if self._exporter.export(batch) is SpanExportResult.SUCCESS:
                        self._delivered += len(batch)
                    elif self._ending.is_set():
                        return


def _batches(trace: Trace) -> Iterator[list[ReadableSpan]]:
    batch: list[ReadableSpan] = []
    size = 0
    for observation in trace.observations:
        attributes = _attributes(trace, observation)
        batch.append(_span(trace, observation, attributes))
        size += sum(map(len, attributes.values()))
        if size > REQUEST_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _span(trace: Trace, observation: Observation, attributes: dict[str, Any]) -> ReadableSpan:
    def context(span_id: str) -> SpanContext:
        return SpanContext(int(trace.id, 16), int(span_id, 16), is_remote=False)

    return ReadableSpan(
        observation.name,
        context(observation.id),
        context(observation.parent_id) if observation.parent_id else None,
        _RESOURCE,
        attributes,
        start_time=round((observation.start or 0) * 1e9),
        end_time=round((observation.end or 0) * 1e9),
        instrumentation_scope=_SCOPE,
    )


def _attributes(trace: Trace, observation: Observation) -> dict[str, Any]:
    values = {
        Key.TRACE_NAME: trace.name,
        Key.TRACE_SESSION_ID: trace.session_id,
        Key.ENVIRONMENT: os.environ.get("LANGFUSE_TRACING_ENVIRONMENT"),
        Key.OBSERVATION_TYPE: observation.type.lower(),
        Key.OBSERVATION_LEVEL: observation.level,
        Key.OBSERVATION_STATUS_MESSAGE: observation.status_message,
        Key.OBSERVATION_MODEL: observation.model,
        Key.OBSERVATION_USAGE_DETAILS: observation.usage,
        Key.OBSERVATION_INPUT: observation.input,
        Key.OBSERVATION_OUTPUT: observation.output,
    }
    return {
        **{key: as_text(value) for key, value in values.items() if value is not None},
        **{
            f"{Key.OBSERVATION_METADATA}.{k}": orjson.dumps(v).decode()
            for k, v in observation.metadata.items()
        },
        Key.TRACE_TAGS: trace.tags,
    }
