"""Lets `same_job=` settle a call that the rules would hold as a possible duplicate."""

import re
from collections.abc import Sequence

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig

from handoff_gate._base import wording
from handoff_gate._base.events import logger
from handoff_gate._base.formats import text_of
from handoff_gate._base.judging import WorkerResult, call_of
from handoff_gate._base.messages import without_follow_up
from handoff_gate._base.mode import either
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.launches import Decision, Hold, Return


async def ask_same_job(call: GatedCall, hold: Decision) -> Decision:
    """Any other decision stands, and so does the hold if `same_job=` cannot tell, or fails."""
    same_job = call.options.same_job
    if same_job is None or not isinstance(hold, Hold) or hold.otherwise is None:
        return hold
    finished = hold.doubts
    try:
        if isinstance(same_job, BaseChatModel):
            answers = await _ask_model(same_job, call.asked, finished)
        else:
            answers = [same_job(without_follow_up(call.tool_call), _as_result(job)) for job in finished]
    except Exception:
        logger.exception("same_job= failed on a call of %s, which is therefore held", call.asked.tool)
        return hold
    same = [job for job, answer in zip(finished, answers, strict=True) if answer]
    if not same:
        return hold if None in answers else hold.otherwise
    with call.log.lock:  # A result that may be out of date is never handed back as current.
        job = same[-1]
        is_stale = not job.is_watched and call.log.history.has_changed_since(job, call.asked)
    return hold if is_stale or job.is_pending or job.is_inherited else Return(job, can_rerun=True)


def _as_result(job: Attempt) -> WorkerResult:
    return WorkerResult(call=call_of(job), text=text_of(wording.result_of(job)))


async def _ask_model(model: BaseChatModel, asked: Attempt, finished: Sequence[Attempt]) -> list[bool | None]:
    question = wording.same_job_question(asked.goal, finished)
    unseen: RunnableConfig = {"callbacks": []}  # The reply must not reach the app's streams.
    reply = await either(model.invoke, model.ainvoke)(question, unseen)
    word = re.sub(r"^\W+|\W+$", "", reply.text).upper()
    if word == "NEW":
        return [False] * len(finished)
    return [word == str(number) or None for number in range(1, len(finished) + 1)]
