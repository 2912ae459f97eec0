"""What a run is to do, and the plan for a comparison of arms."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from handoff_gate_cohorts.ablation import ablated
from handoff_gate_cohorts.cohort import Arm, Cohort
from handoff_gate_cohorts.settings import ModelSpec
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import FLOOR_ARM
from handoff_gate_evals.stats.power import too_few_tasks
from handoff_gate_harness.episodes.agents import Agent, ArmAgent, DoNothing, Episode
from handoff_gate_harness.suites.protocol import Suite, Task

if TYPE_CHECKING:
    from handoff_gate_harness.runs.runner import Runner


@dataclass(frozen=True)
class Plan:
    arms: Sequence[str]
    """In the order in which reports list them."""
    models: Sequence[ModelSpec]
    """Every model that may be called, so that a missing key shows before any set-up."""
    drive: Callable[[Runner, list[Task]], Awaitable[None]]
    """Hands episodes to `Runner.run`, in as many stages as it likes. A resumed run calls it afresh."""
    count: Callable[[Suite, list[Task]], int]
    """How many episodes the tasks make."""
    episodes: Callable[[list[Task]], Iterator[Episode]] | None = None
    """Those episodes, where they are known before any has been played."""
    compared_tasks: Callable[[Suite, list[Task]], int] = lambda _, tasks: len(tasks)
    """On how many of the tasks the arms meet."""
    limit: int | None = None
    """Only the first so many of the selected tasks are handed to the plan."""
    may_change: Collection[str] = ()
    """The settings that may differ from those of the run that is already in the folder."""
    selection: Sequence[str] = ()
    """The tasks to prepare, as a cohort file lists them."""
    baseline: str | None = None
    notes: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Stored with the cohort. A resumed run must have the same."""
    ablation_of: str | None = None
    fingerprints: Callable[[str], Mapping[str, str]] = lambda _: {}
    """The `Agent.fingerprints` of any arm that the folder may hold, even one that this start leaves out."""
    agents: Mapping[str, ArmAgent] = field(default_factory=dict)
    """The arms of a comparison that this start plays."""


def comparison_plan(
    cohort: Cohort,
    *,
    ablate: bool = False,
    limit: int | None = None,
    left_out: Mapping[str, Arm] | None = None,
) -> Plan:
    """Plans a run in which every arm plays every task.

    `left_out` may hold arms of the cohort file that `--arms` has not chosen.
    """
    if not cohort.arms:
        raise InputError(f'{cohort.name} has no arm to run; add one, such as [arms.simple] graph = "single".')
    extended, source = ablated(cohort) if ablate else (cohort, None)
    agents = agents_of(cohort, extended.arms)
    known = agents_of(cohort, left_out or {}) | agents
    for agent in agents.values():
        agent.check()

    episodes = partial(comparison_episodes, agents, repeats=cohort.repeats)

    async def drive(runner: Runner, tasks: list[Task]) -> None:
        # The report says so too. This is for someone who can still save the money.
        if not cohort.model.scripted and (warning := too_few_tasks(len(tasks), len(cohort.arms) - 1)):
            runner.progress.note(f"note: {warning}")
        if any(map(runner.suite.judge_sees_shared_world, tasks)):
            # Every floor is played before any arm has written, since later episodes are checked against it.
            await runner.run(each for each in episodes(tasks) if each.arm == FLOOR_ARM)
            await runner.run(each for each in episodes(tasks) if each.arm != FLOOR_ARM)
        else:
            await runner.run(episodes(tasks))

    return Plan(
        arms=[*agents, FLOOR_ARM],
        models=[spec for agent in agents.values() for spec in agent.models()],
        drive=drive,
        baseline=cohort.baseline or next(iter(cohort.arms)),
        settings={"ablate": ablate},
        count=lambda _, tasks: len(tasks) * (len(agents) * cohort.repeats + 1),
        episodes=episodes,
        limit=limit,
        may_change=("tasks", "task_versions", "repeats", "arms", "baseline", "ablate", "prices"),
        ablation_of=source,
        selection=cohort.tasks,
        fingerprints=lambda arm: known[arm].fingerprints() if arm in known else {},
        agents=agents,
    )


def comparison_episodes(agents: Mapping[str, Agent], tasks: list[Task], repeats: int) -> Iterator[Episode]:
    for repeat in range(repeats):
        yield from taking_turns(tasks, repeat, [(arm, repeat, agent) for arm, agent in agents.items()])


def agents_of(cohort: Cohort, arms: Mapping[str, Arm]) -> dict[str, ArmAgent]:
    return {name: ArmAgent(arm, cohort.model, cohort.folder) for name, arm in arms.items()}


def taking_turns(
    tasks: Sequence[Task], repeat: int, turns: list[tuple[str, int, Agent]]
) -> Iterator[Episode]:
    """All arms on one task before the next, so that a partial run has pairs and drift hits every arm.

    Each of `turns` is an arm, its episode's number and its agent. They take turns to go first, since a
    provider's prompt cache favours the later ones.
    """
    for place, task in enumerate(tasks):
        if repeat == 0:
            yield Episode(task, FLOOR_ARM, 0, DoNothing())
        first = (place + repeat) % len(turns)
        yield from (Episode(task, *turn) for turn in turns[first:] + turns[:first])
