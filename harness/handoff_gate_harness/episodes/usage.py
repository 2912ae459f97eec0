"""Writes what an episode used into its record. What could not be seen is None, and never 0."""

from collections.abc import Sequence

from langchain_core.runnables import RunnableLambda
from langgraph.pregel.remote import RemoteGraph

from handoff_gate_evals.records.activity import Activity
from handoff_gate_evals.records.episode import EpisodeRecord
from handoff_gate_evals.traces.model import Trace
from handoff_gate_harness.models.meter import STRAY_CALL, Meter, token_use
from handoff_gate_harness.user_code.references import held_by

UNSEEN_CALLS = "the tool calls cannot all be seen; give the arm the address of its LangGraph server"
_SPENDING = (
    *("tokens", "input_tokens", "output_tokens", "tokens_by_role", "cost", "token_use"),
    *("cache_read_tokens", "cache_write_tokens", "paid_tokens", "paid_cost"),
)


def note_usage(record: EpisodeRecord, trace: Trace, meter: Meter, *others: Meter) -> None:
    """The record must hold the trace's counts. `others` are the meters of the judge and the user."""
    if meter.unseen_calls:  # The trace lacks these model calls, so its sums would pass for totals.
        record.iterations = (record.iterations or 0) + meter.unseen_calls
        record.generations_without_usage = (record.generations_without_usage or 0) + meter.unseen_calls
    elif STRAY_CALL in meter.holes:
        record.iterations = None
    if meter.unseen_calls or STRAY_CALL in meter.holes:
        record.tokens = record.input_tokens = record.output_tokens = record.tokens_by_role = None
    record.trace_id, record.retries, record.models_called = trace.id, meter.retries, sorted(meter.models)
    if record.tokens is not None and record.tokens <= meter.used.known_tokens:
        record.cost, record.token_use = meter.used.cost, token_use(meter, *others)
        if meter.used.tokens is not None:
            record.cache_read_tokens = sum(use.cache_read for use in meter.uses.values())
            record.cache_write_tokens = sum(use.cache_write for use in meter.uses.values())
            record.paid_tokens, record.paid_cost = meter.paid.tokens, meter.paid.cost
    record.reused_replies = meter.reused_replies
    if meter.reused_replies:
        record.seconds = None  # Nobody waited for those replies, so the latency was not measured.
        trace.tags.append("reused_replies")


def blank_the_unseen(record: EpisodeRecord, code: Sequence[object], *, is_judged_by_calls: bool) -> None:
    """Sets the record's counts to None if a user's graph may have worked out of sight, as behind HTTP."""
    has_remote_part = any(
        isinstance(part, RemoteGraph) and all(part is not each for each in code) for part in held_by(*code)
    )
    if record.iterations and not has_remote_part:
        return
    is_opaque = any(isinstance(each, RunnableLambda) for each in code) and not record.tool_calls
    if record.success and is_judged_by_calls and (has_remote_part or is_opaque):
        record.success, record.undecided = None, UNSEEN_CALLS  # It may have made a forbidden call.
    # A fault that was seen is still one. Only a count of none would claim too much.
    unknown = [name for name in Activity.model_fields if not getattr(record, name)]
    vars(record).update(dict.fromkeys([*unknown, *_SPENDING]))
