"""Gives a worker's tool a key with which the other side can tell a retry from a new request."""

import json
from itertools import takewhile

from langchain_core.runnables import ensure_config

from handoff_gate._base.errors import GateError
from handoff_gate._base.mode import run_sync
from handoff_gate._worker import Worker, current_worker
from handoff_gate_rules.values import digest


def idempotency_key(*parts: object) -> str:
    """A key for the job that the calling tool works on, to pass to an API that takes one.

    It is the same across the job's retries, resumes and processes.

    Args:
        parts: What tells this write from the job's others, such as the payee. Without them, all the writes
            of a job have one key.

    Raises:
        GateError: The caller is not in a gated worker. Or there are no `parts`, and the gate has seen this
            worker make a different write with the same tool.

    Example:
        ```python
        bank.transfer(to, amount, idempotency_key=idempotency_key(to))
        ```
    """
    if (worker := current_worker()) is None:
        raise GateError("idempotency_key() works only inside a worker that a HandoffGate launched.")
    log, options, attempt = worker.log, worker.options, worker.attempt
    if "key" not in attempt.notes:
        with log.lock:
            tries = [each for each in log.history.tries_of(attempt) if each.launched and each is not attempt]
        # The retry of a job keeps its key, also if the user has typed "continue" in between.
        is_retry = (
            tries and tries[-1].tool in options.tools and not (tries[-1].succeeded or attempt.is_payload)
        )
        job = options.claim_key(attempt.job, attempt.first_wording, worker.rerun)
        new_key = [log.claims(options.ledger).scope.name, job]
        attempt.notes["key"] = tries[-1].notes.get("key", new_key) if is_retry else new_key
        run_sync(log.save(attempt))
    if not parts:
        _require_only_write(worker)
    return digest(json.dumps([*attempt.notes["key"], *map(str, parts)]), 32)


def _require_only_write(worker: Worker) -> None:
    """Raises if the calling tool has made another write under this key. The other side would drop this one.

    Making up a second key is no cure. A retry may reorder or respell its writes, and would then pay twice.
    """
    write = worker.write_of(getattr(ensure_config().get("callbacks"), "parent_run_id", None))
    if write is None:
        return
    with worker.log.lock:
        earlier = list(takewhile(lambda each: each is not write, worker.attempt.writes.values()))
    for other in earlier:
        differs = other.identity != write.identity and other.outside_text != write.outside_text
        if other.tool == write.tool and other.status in ("done", "sending") and differs:
            raise GateError(
                f"Two different calls of {write.tool} would have one idempotency key. "
                "Pass what tells them apart, as in idempotency_key(payee)."
            )
