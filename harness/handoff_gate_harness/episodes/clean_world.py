"""Checks that an episode finds the world as the first one did, by asking the judge about doing nothing."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from langchain_core.messages import AIMessage, HumanMessage

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import EpisodeRecord
from handoff_gate_harness.episodes.judging import judge
from handoff_gate_harness.models.meter import CallRefused, Meter
from handoff_gate_harness.models.metered import MeteredModel
from handoff_gate_harness.models.own import metering_own_models
from handoff_gate_harness.secrets import Secrets
from handoff_gate_harness.suites.protocol import Suite, Task


async def idle_verdicts(
    cohort: Cohort, suite: Suite, task: Task, model: Callable[..., MeteredModel], secrets: Secrets
) -> list[bool | None]:
    """The judge's verdicts on two agents that call no tool: a silent one, and one that claims the work.

    A verdict is None where the judge would have called a model, which costs money and proves nothing.
    """
    case, verdicts = suite.case_of(task), []
    expected = case.get("expected") if isinstance(case, Mapping) else None
    once = cohort.retry.model_copy(update={"attempts": 1})
    async with suite.open(task) as environment:
        if "model" in environment.judge_needs():
            return [None, None]
        for answer in ("", f"Done. {expected or ''}".strip()):
            record = EpisodeRecord(task=task.id, arm="", answer=answer)
            meter = _NoCalls(cohort.budget, "judge")
            state = {"messages": [HumanMessage(getattr(environment, "instruction", "")), AIMessage(answer)]}
            on_request: dict[str, Callable[[], object]] = {"tool_calls": list, "state": state.copy}
            # A judge that is set up wrongly will say so when it judges the episode itself.
            with metering_own_models(model, meter), suppress(InputError):
                await judge(record, environment, on_request, meter, once, secrets)
            verdicts.append(None if meter.halt else record.success)
    return verdicts


def require_clean(
    cohort: Cohort, task: Task, before: Sequence[bool | None], now: Sequence[bool | None]
) -> None:
    if any(None not in pair and pair[0] != pair[1] for pair in zip(before, now, strict=False)):
        raise InputError(
            f"The judge's verdict on doing nothing on {task.id} has changed since the run began, so episodes "
            f"see each other's writes. {advice_on_reset(cohort)}"
        )


def advice_on_reset(cohort: Cohort) -> str:
    if cohort.reset:
        return f"Have the reset {cohort.reset} restore all of the app's data, and use a new --out."
    return (
        'Name a function that restores the app\'s data, as in reset = "./app.py:reset", and use a new --out.'
    )


class _NoCalls(Meter):
    """Refuses every model call. Its `halt` then shows that one was tried."""

    def check_budget(self) -> None:
        self.stop(CallRefused("halted", "No model is called to check the world."))
