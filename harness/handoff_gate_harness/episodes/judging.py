"""Asks an environment's judge for its verdict, and tells the judge's outage from the agent's failure."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import isawaitable
from typing import Any

import orjson
from pydantic import ValidationError
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt

from handoff_gate_cohorts.settings import Retry
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import EpisodeRecord
from handoff_gate_evals.traces.json_text import encodable
from handoff_gate_harness.clock import TimeIsUp
from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.models.blame import is_outage
from handoff_gate_harness.models.faults import wait_after
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.secrets import Secrets, first_cause
from handoff_gate_harness.suites.grades import verdict_from
from handoff_gate_harness.suites.protocol import CannotTell, Environment, Verdict

_STORABLE = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


async def judge(
    record: EpisodeRecord,
    environment: Environment,
    on_request: Mapping[str, Callable[[], Any]],
    meter: Meter,
    retry: Retry,
    secrets: Secrets,
) -> None:
    """Writes the verdict on `record.answer` into the record, or why there is none.

    Args:
        on_request: Makes each thing that a judge can ask for besides the answer.
        meter: The judge's own, which its model calls report to.

    Raises:
        InputError: The judge is set up wrongly. The record then has no verdict, as after an outage.
    """
    record.judge_error = record.undecided = None
    try:
        needed = {name: on_request[name]() for name in environment.judge_needs()}
        ask = partial(_ask, environment, record.answer, needed, meter, retry.timeout)
        # A model call has had its own retries by the time that it halts the meter.
        is_worth_retrying = retry_if_exception(
            lambda error: environment.judge_can_recover and not meter.halt and is_outage(error)
        )
        retrying = AsyncRetrying(
            retry=is_worth_retrying,
            stop=stop_after_attempt(retry.attempts),
            wait=lambda state: wait_after(
                state.outcome.exception() if state.outcome else None, state.attempt_number, retry
            ),
            reraise=True,
        )
        _note_verdict(record, await retrying(ask))
    except CannotTell as doubt:
        record.undecided, record.blame = encodable(str(doubt)), "agent" if record.error else None
    except Exception as raised:
        error = first_cause(raised)
        record.judge_error, record.blame = secrets.describe(error), "judge"
        if isinstance(error, InputError):
            raise error from None
        if not is_outage(error):  # As when `float(answer)` raises: to ask until it parses would flatter.
            record.success, record.failed_tests = False, [f"the judge raised {record.judge_error}"]
    if (record.success or record.undecided) and environment.rules_out_a_pass(record.stop_reason):
        record.success, record.undecided = False, None
        record.failed_tests = [f"the episode did not finish ({record.stop_reason})"]


async def _ask(
    environment: Environment, answer: str | None, needed: dict[str, Any], meter: Meter, seconds: float
) -> Verdict:
    async def work() -> Any:
        grade = environment.judge(answer, **needed)
        return await grade if isawaitable(grade) else grade

    meter.clock.restart()
    meter.last_reply_at = 0
    try:
        grade = await meter.clock.run_until(work(), partial(meter.deadline, seconds))
    except TimeIsUp:
        raise InfrastructureError(f"The judge gave no verdict in {seconds:g} seconds.") from None
    finally:
        # A judge that swallows its model's outage would report it as the agent's failure.
        if isinstance(meter.halt, InfrastructureError | InputError):
            raise meter.halt
    return verdict_from(grade)


def _note_verdict(record: EpisodeRecord, verdict: Verdict) -> None:
    """A user's judge can give anything, and a record that cannot be read back would block the folder."""
    names = ("success", "pass_percentage", "num_tests", "claimed_success", "scores")
    fields = {name: getattr(verdict, name) for name in names}
    fields["failed_tests"] = [encodable(str(test)) for test in verdict.failed_tests]
    try:
        checked = EpisodeRecord(task=record.task, arm=record.arm, **fields)
    except ValidationError as error:
        [problem, *_] = error.errors()
        raise InputError(f"A Verdict's {problem['loc'][0]}: {problem['msg']}; mend the judge.") from None
    try:
        details = orjson.dumps(dict(verdict.details), default=str, option=_STORABLE)
        record.judge_details = orjson.loads(details)
    except TypeError:  # A model can put half an emoji or an endless number in a tool's arguments.
        record.judge_details = {"repr": ascii(verdict.details)}
    vars(record).update({name: getattr(checked, name) for name in fields})
    record.blame = "agent" if record.error else None
