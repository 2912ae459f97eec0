"""The way of a model call, from the meter to the provider."""

import asyncio
from itertools import count

from langchain_core.outputs import ChatResult

from handoff_gate_harness.models.calls import ModelCall, Send, Step
from handoff_gate_harness.models.faults import is_worth_retrying, wait_after
from handoff_gate_harness.models.providers import switch_endpoint
from handoff_gate_harness.models.replies import Replies
from handoff_gate_harness.models.throttle import Throttles

FREE_RETRIES = 10
"""How often a call that was refused because of our other calls is sent again without using up an attempt."""


def episode_steps(replies: Replies, budget: Step | None, throttles: Throttles) -> list[Step]:
    """What each model call of an episode passes, outermost first. A cluster's worker has no `budget`."""
    steps = [
        replies.answer,  # gives a stored reply, where there is one
        budget,  # holds the call back until the run can pay for it
        retry,  # sends it again after a transient fault
        throttles.send,  # waits until the server has room
    ]
    return [step for step in steps if step]


async def retry(call: ModelCall, send: Send) -> ChatResult:
    """Tries until the provider answers. A provider's trouble is not the agent's time."""
    clock, attempts, free_retries = call.meter.clock, count(1), 0
    seconds_before = clock.seconds
    while True:
        try:
            return await send()
        except Exception as error:
            if not call.user_created and switch_endpoint(call, error):
                continue
            if call.was_crowded_out and free_retries < FREE_RETRIES:
                wait = wait_after(error, 1, call.retry.model_copy(update={"first_wait": free_retries / 4}))
                free_retries += 1
            elif is_worth_retrying(error) and (attempt := next(attempts)) < call.retry.attempts:
                wait, free_retries = wait_after(error, attempt, call.retry), 0
            else:
                raise
        call.meter.add_retry()
        clock.add(min(0.0, seconds_before - clock.seconds))
        with clock.paused():
            await asyncio.sleep(wait)
