"""The two stages of a study, as a plan for the one runner."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Literal

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_cohorts.delegation import PROFILE, SOLO
from handoff_gate_evals.delegation.study import STUDY_FILE, Study
from handoff_gate_evals.display.formats import counted
from handoff_gate_evals.records.delegation import DelegationRecord
from handoff_gate_evals.records.episode import FLOOR_ARM
from handoff_gate_harness.delegation.cards import CardMaker
from handoff_gate_harness.delegation.design import Design, design
from handoff_gate_harness.delegation.members import Member, policy_fingerprints
from handoff_gate_harness.episodes.agents import Agent, Episode
from handoff_gate_harness.errors import RunStopped
from handoff_gate_harness.runs.plans import Plan, agents_of, taking_turns
from handoff_gate_harness.runs.runner import Runner
from handoff_gate_harness.suites.protocol import Suite, Task
from handoff_gate_harness.suites.selection import digest

Cards = Mapping[str | None, Mapping[str, str]]
"""By flavour, then by peer."""


def plan(cohort: Cohort, arms: Sequence[str], limit: int | None) -> Plan:
    """The plan for a cohort with a `[delegation]` table. Its conditions are the arms.

    `limit` cuts Stage 2 short. Stage 1 is played whole, since the cards rest on it.
    """
    chosen = design(cohort, arms)
    spec, plain = chosen.spec, agents_of(cohort, chosen.cohort.arms)
    for agent in plain.values():
        agent.check()
    names = [*plain, *spec.conditions]
    has_judges = any(condition.cards == "judges" for condition in spec.chosen_conditions.values())
    digests = {name: agent.fingerprints() for name, agent in plain.items()}
    digests |= {name: policy_fingerprints(c, cohort.folder) for name, c in spec.chosen_conditions.items()}
    return Plan(
        arms=[*names, FLOOR_ARM],
        models=[
            *(peer.model for peer in spec.pool),
            *(judge for judge in spec.judges if has_judges and not judge.scripted),
            *(model for agent in plain.values() for model in agent.models()),
        ],
        drive=partial(_drive, chosen, limit),
        selection=list(dict.fromkeys([*cohort.tasks, *spec.profile_tasks])) if cohort.tasks else (),
        baseline=next(name for name in (cohort.baseline, "blind", *names) if name in names),
        settings={
            "study_arms": names,
            "taxonomy": digest(chosen.taxonomy.model_dump(mode="json")),
            "earlier_stage_1": chosen.earlier
            and digest(chosen.earlier.model_dump(include={"stage_1", "pool"})),
        },
        fingerprints=lambda arm: digests.get(arm, {}),
        count=partial(_count, chosen, limit),
        compared_tasks=lambda suite, tasks: len(chosen.study(suite, tasks).stage_2[:limit]),
        may_change=["repeats"],
    )


async def _drive(design: Design, limit: int | None, runner: Runner, tasks: list[Task]) -> None:
    study, by_id = design.study(runner.suite, tasks), {task.id: task for task in tasks}
    for warning in study.warnings:
        runner.progress.note(f"warning: {warning}")
    if not study.profiled:
        if not (runner.folder / STUDY_FILE).exists():
            _store(runner, study)
        study = await _profile(design, runner, study, [by_id[task] for task in study.stage_1])
    _store(runner, study)

    stage_2 = [by_id[task] for task in study.stage_2[:limit]]
    source = design.earlier_folder or runner.folder
    maker = CardMaker(runner=runner, spec=design.spec, study=study, source=source, any_task=stage_2[0])
    flavours = dict.fromkeys(condition.cards for condition in design.spec.chosen_conditions.values())
    cards = {flavour: await maker.cards(flavour) if flavour else {} for flavour in flavours}
    runner.progress.note(f"Stage 2: {counted(len(stage_2), 'task')} under {', '.join(study.conditions)}")
    await runner.run(_stage_2(design, study, stage_2, cards))


async def _profile(design: Design, runner: Runner, study: Study, tasks: Sequence[Task]) -> Study:
    members = {name: _member(design, study, 1, name) for name in design.spec.peers}
    episodes = [Episode(task, f"{PROFILE}.{name}", 0, members[name]) for task in tasks for name in members]
    runner.progress.note(f"Stage 1: each of {len(members)} peers alone on {counted(len(tasks), 'task')}")
    await runner.run(episodes)
    judged = [record for record in map(runner.record, episodes) if record and record.success is not None]
    if missing := len(episodes) - len(judged):
        raise RunStopped(f"The cards wait for {missing} of Stage 1's episodes. {runner.last_fault}")
    return study.with_profiles(judged)


def _stage_2(design: Design, study: Study, tasks: Sequence[Task], cards: Cards) -> Iterator[Episode]:
    spec, member = design.spec, partial(_member, design, study, 2)
    plain = agents_of(design.cohort, design.cohort.arms)
    for repeat in range(design.cohort.repeats):
        # Each orchestrator has an episode number of its own, so that reports pair it with itself.
        turns: list[tuple[str, int, Agent]] = [
            (
                name,
                repeat * len(spec.orchestrators) + place,
                member(agent, repeat, name, cards[condition.cards]),
            )
            for place, agent in enumerate(spec.orchestrators)
            for name, condition in spec.chosen_conditions.items()
        ]
        turns += [(name, repeat, agent) for name, agent in plain.items()]
        turns += [(f"{SOLO}.{name}", repeat, member(name, repeat)) for name in spec.peers if spec.solo]
        yield from taking_turns(tasks, repeat, turns)


def _count(design: Design, limit: int | None, suite: Suite, tasks: list[Task]) -> int:
    study, spec, cohort = design.study(suite, tasks), design.spec, design.cohort
    turns = len(spec.conditions) * len(spec.orchestrators) + len(cohort.arms) + spec.solo * len(spec.pool)
    profiling = 0 if study.profiled else len(study.stage_1) * len(spec.pool)
    return profiling + len(study.stage_2[:limit]) * (turns * cohort.repeats + 1)


def _member(
    design: Design,
    study: Study,
    stage: Literal[1, 2],
    agent: str,
    repeat: int = 0,
    condition: str | None = None,
    cards: Mapping[str, str] | None = None,
) -> Member:
    return Member(
        role=DelegationRecord(stage=stage, agent=agent, repeat=repeat, condition=condition),
        spec=design.spec,
        study=study,
        taxonomy=design.taxonomy,
        cards=cards or {},
        folder=design.cohort.folder,
    )


def _store(runner: Runner, study: Study) -> None:
    runner.write(STUDY_FILE, study.model_dump_json(indent=2).encode())
