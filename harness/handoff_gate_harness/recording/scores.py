"""Puts each episode's verdict, and the fairness of its pair, beside its trace on a Langfuse server."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.run_folder import iter_records, trace_path
from handoff_gate_evals.traces.langfuse.client import Client, LangfuseError
from handoff_gate_evals.traces.langfuse.scores import BATCH, Score, missing_scores, send_scores
from handoff_gate_evals.traces.stored import read_trace
from handoff_gate_evals.transient import is_transient_status
from handoff_gate_harness.recording.receipts import Receipts
from handoff_gate_harness.recording.uploads import LangfuseServer


def send_verdicts(folder: Path, pairs: pd.DataFrame, server: LangfuseServer) -> None:
    """Goes on for as long as the server accepts scores, however many there are.

    A server that is down costs a warning. Scores that it already shows are not sent again.
    """
    with server.client(attempts=2) as impatient, server.client(attempts=8) as patient:
        scores = list(_scores(folder, pairs, Receipts(folder, server)))
        sent = 0
        try:
            while sent < len(scores):
                # The first score shows whether the server is there. One that is, is worth waiting for.
                batch = scores[sent : sent + BATCH] if sent else scores[:1]
                _send_news(patient if sent else impatient, batch)
                sent += len(batch)
        except LangfuseError as error:
            logging.getLogger("handoff_gate").warning(
                f"warning: {len(scores) - sent} scores were not delivered. {error} "
                "The same --out sends them again."
            )


def _send_news(client: Client, scores: list[Score]) -> None:
    """Older servers ignore timestamps, and keep a score that is sent on another day as a second one."""
    try:
        scores = missing_scores(client, scores)
    except LangfuseError as error:
        if error.status is None or is_transient_status(error.status):
            raise  # Any other refusal says only that this server cannot be asked.
    send_scores(client, scores)


def _start_of(trace: Path) -> str | None:
    """A time that is the same at every start of the run."""
    with suppress(InputError):  # Traces can be deleted to save room.
        return datetime.fromtimestamp(read_trace(trace).observations[0].start or 0, UTC).isoformat()
    return None


def _scores(folder: Path, pairs: pd.DataFrame, receipts: Receipts) -> Iterator[Score]:
    fairness = {}
    for pair in pairs.dropna(subset="fair").itertuples():
        reasons = [
            each for each in (pair.tool_access_reason, pair.unattended_reason) if isinstance(each, str)
        ]
        fairness[pair.arm, pair.task, pair.repeat] = bool(pair.fair), "; ".join(reasons)
    for record in iter_records(folder):
        fair, why = fairness.get((record.arm, record.task, record.repeat), (None, None))
        began = _start_of(trace_path(folder, record.arm, record.task, record.repeat))
        for name, value, comment in (
            ("strict_pass", record.success, None),
            ("pass_percentage", record.pass_percentage, None),
            ("stop_reason", record.stop_reason, record.error),
            ("fair_pair", fair, why),
        ):
            if record.trace_id and value is not None:
                yield Score(
                    record.trace_id, name, value, comment, receipts.environment(record.trace_id), began
                )
