"""Gives a worker's tool a key with which the other side can tell a retry from a new request."""

import json
from collections.abc import Sequence

from langchain_core.runnables import ensure_config

from handoff_gate._base.errors import GateError
from handoff_gate._base.mode import run_sync
from handoff_gate._worker import current_worker
from handoff_gate_rules.attempts import Attempt, Write
from handoff_gate_rules.values import digest


def idempotency_key(*parts: object) -> str:
    """A key for the job that the calling tool works on, to pass to an API that takes one.

    It is the same across the job's retries, resumes and processes.

    Args:
        parts: What tells this write from the job's others, such as the payee. Without them, the gate tells
            apart the calls of a tool that it guards as a write, by their arguments outside free text.

    Example:
        ```python
        bank.transfer(to, amount, idempotency_key=idempotency_key(to))
        ```
    """
    if (worker := current_worker()) is None:
        raise GateError("idempotency_key() works only inside a worker that a HandoffGate launched.")
    log, options, attempt = worker.log, worker.options, worker.attempt
    with log.lock:
        tries = [each for each in log.history.tries_of(attempt) if each.launched and each is not attempt]
    if "key" not in attempt.notes:
        # The retry of a job keeps its key, also if the user has typed "continue" in between.
        is_retry = (
            tries and tries[-1].tool in options.tools and not (tries[-1].succeeded or attempt.is_payload)
        )
        job = options.claim_key(attempt.job, attempt.first_wording, worker.rerun)
        new_key = [log.claims(options.ledger).scope.name, job]
        attempt.notes["key"] = tries[-1].notes.get("key", new_key) if is_retry else new_key
        run_sync(log.save(attempt))
    calling_tool = getattr(ensure_config().get("callbacks"), "parent_run_id", None)
    if not parts and (write := worker.write_of(calling_tool)):
        with log.lock:
            earlier = [each for each in tries if each.notes.get("key") == attempt.notes["key"]]
            parts = () if _is_first_write(write, attempt, earlier) else (write.outside_text,)
    return digest(json.dumps([*attempt.notes["key"], *map(str, parts)]), 32)


def _is_first_write(write: Write, attempt: Attempt, earlier_tries: Sequence[Attempt]) -> bool:
    """Whether this is the job's first write with its tool, or a retry of that write.

    A model that retries may spell the arguments anew. So where each earlier try got no further than one
    write, which may or may not have gone through, the retry's first write is taken for that one.
    """
    *before, own = (
        [each for each in one_try.writes.values() if each.tool == write.tool]
        for one_try in (*earlier_tries, attempt)
    )
    earlier = [each for writes in before for each in writes]
    got_no_further = all(len({each.outside_text for each in writes}) <= 1 for writes in before)
    is_unsettled = got_no_further and all(each.status != "done" for each in earlier)
    has_met_it = any(stop.tool == write.tool for stop in attempt.stopped)  # It came first, and was stopped.
    first = earlier[0] if earlier and (has_met_it or not is_unsettled) else own[0]
    return write.outside_text == first.outside_text
