"""Sets a run up, cheapest check first, and takes it down whatever happens."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from secrets import token_hex
from typing import Any

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_cohorts.settings import SCRIPTED
from handoff_gate_evals.display.formats import counted, dollars
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.run_folder import MANIFEST, Manifest, read_manifest, record_path
from handoff_gate_harness.episodes.mcp_tools import check_mcp_servers
from handoff_gate_harness.episodes.player import Player, judge_spec, user_spec
from handoff_gate_harness.episodes.served import open_served
from handoff_gate_harness.errors import InfrastructureError, RunStopped
from handoff_gate_harness.event_loop import finish, until_idle
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.models.prices import LIBRARY, Tariff
from handoff_gate_harness.recording.uplink import Uplink
from handoff_gate_harness.recording.uploads import langfuse_server
from handoff_gate_harness.runs.case_checks import check_cases
from handoff_gate_harness.runs.changed_code import require_same_code
from handoff_gate_harness.runs.forecast import Forecast
from handoff_gate_harness.runs.growth import merge_manifests, reprice, require_same, with_prices
from handoff_gate_harness.runs.options import RunOptions
from handoff_gate_harness.runs.plans import Plan
from handoff_gate_harness.runs.preview import preview
from handoff_gate_harness.runs.progress import Progress
from handoff_gate_harness.runs.result import Run
from handoff_gate_harness.runs.reuse import ReplySources
from handoff_gate_harness.runs.runner import Runner
from handoff_gate_harness.runs.schedule import plays_one_at_a_time
from handoff_gate_harness.runs.side_effects import why_held_back
from handoff_gate_harness.runs.spending import MAX_COST, with_usual_budget
from handoff_gate_harness.runs.store import Store, open_store
from handoff_gate_harness.secrets import without_keys
from handoff_gate_harness.suites.cases import CaseSuite
from handoff_gate_harness.suites.loading import load_suite
from handoff_gate_harness.suites.playback.stand_ins import REMOTE_GRAPH
from handoff_gate_harness.suites.protocol import Suite, Task

_PACKAGES = ("handoff-gate", "langchain", "langchain-core", "langchain-openai", "langfuse", "langgraph")


def execute(cohort: Cohort, plan: Plan, options: RunOptions, suite: Suite | None = None) -> Run:
    """Checks a run, prepares its tasks, and plays the episodes that its folder still lacks.

    `suite` stands in for the one that the cohort names, in this process only.
    """
    if options.scheduler:
        import_module("handoff_gate_harness.runs.cluster")  # Says at once if Dask is missing.
    suite = suite or load_suite(cohort)
    if suite.playback_note:
        _require_playable(plan)
    folder = Path(options.out) if options.out else _new_folder(cohort.name)
    replayed = ReplySources(folder, options).replayed_manifest
    stored = read_manifest(folder) if (folder / MANIFEST).is_file() else None
    cap = options.max_cost or (stored.cohort.get(MAX_COST) if stored else None)
    cohort = with_usual_budget(cohort, suite, stored, cap)
    player = _checked_player(cohort, suite, plan, options)
    plays_one_at_a_time(cohort, suite, options)  # This refuses a --jobs that a reset cannot bear.
    settings = without_keys(cohort.model_dump(mode="json")) | {**plan.settings, MAX_COST: cap}

    with ExitStack() as stack:
        store = stack.enter_context(open_store(folder))
        require_same(store, settings, plan)
        server = None if options.dry_run else langfuse_server()
        uplink = stack.enter_context(Uplink(folder, server)) if server else None
        is_simulated = player.is_scripted and not cohort.arms  # A scripted pool has prices, but pays nothing.
        bar = stack.enter_context(Progress(options.progress, in_dollars=not is_simulated))
        if replayed and replayed.cohort["model"] != settings["model"]:
            was = replayed.cohort["model"]["name"]
            bar.note(f"note: {options.replay} had other settings for its model ({was}); they must match.")
        if cap and not options.max_cost:
            bar.note(f"note: The run is still capped at {dollars(cap)} in all; change that with --max-cost.")
        if cohort.mcp:
            finish(check_mcp_servers(cohort))
        return _Start(player, plan, options, settings, store, bar, uplink).carry_out()


@dataclass
class _Start:
    """One start of a run, from the moment that it holds its folder."""

    player: Player
    plan: Plan
    options: RunOptions
    settings: dict[str, Any]
    """What the manifest stores of the cohort and the plan."""
    store: Store
    bar: Progress
    uplink: Uplink | None

    def carry_out(self) -> Run:
        player, plan, store = self.player, self.plan, self.store
        try:
            tasks, notes = self._prepare()
            if self.options.dry_run:
                finish(_check_graphs(player, plan, tasks[0]))
                found = preview(player, plan, tasks, store, self.options)
                return Run(store.folder, "It was a dry run.", found)
            finish(_check_servers(player, plan))
            manifest = self._manifest(tasks, notes)
        except BaseException:
            finish(player.suite.close())
            raise

        try:
            finish(self._play(tasks, manifest))
        except (RunStopped, InfrastructureError) as stop:
            if not store.manifest:
                raise InfrastructureError(str(stop)) from None
            return Run(store.folder, str(stop))
        except (KeyboardInterrupt, InputError):
            if store.manifest:
                self.bar.note(f"Stopped. What has finished is kept; resume with --out {store.folder}")
            raise
        return Run(store.folder, None, own_checks=_own_checks(player.suite, plan))

    def _prepare(self) -> tuple[list[Task], list[str]]:
        """Sets the suite up, and refuses a folder whose tasks or code were different.

        Returns the tasks to play, and the notes that the run's report must carry.
        """
        player, plan, store = self.player, self.plan, self.store
        player.suite.prepare(plan.selection, self.bar.note)
        tasks = _checked_tasks(player, plan.selection, store, self.options)[: plan.limit]
        self.settings["task_versions"] = {task.id: task.version or "" for task in tasks}
        require_same(store, self.settings, plan)
        notes = require_same_code(store.folder, player.task_fingerprints, cache(plan.fingerprints))
        for warning in (warnings := _warnings(player, plan, tasks)):
            self.bar.note(f"warning: {warning}")
        return tasks, [*player.suite.notes, *plan.notes, *notes, *warnings]

    def _manifest(self, tasks: list[Task], notes: list[str]) -> Manifest:
        cohort, suite, plan, store = self.player.cohort, self.player.suite, self.plan, self.store
        asked = Manifest(
            run_id=f"{cohort.name}-{token_hex(6)}",
            name=cohort.name,
            suite=cohort.suite,
            baseline=plan.baseline,
            arms=list(plan.arms),
            ablation_of=plan.ablation_of,
            planned_episodes=plan.count(suite, tasks),
            scripted=any(spec.scripted for spec in plan.models),
            is_test=suite.is_test,
            cohort=self.settings,
            versions={"python": python_version(), **{name: version(name) for name in (LIBRARY, *_PACKAGES)}},
            notes=list(dict.fromkeys(notes)),
        )
        if store.manifest is None:
            return asked
        if plan.episodes:
            planned = {record_path(store.folder, *episode.key) for episode in plan.episodes(tasks)}
            asked.planned_episodes = len(planned.union(store.folder.glob("episodes/[!.]*.json")))
        return merge_manifests(store.manifest, asked)

    async def _play(self, tasks: list[Task], manifest: Manifest) -> None:
        """Stores the manifest, plays the episodes and closes the suite. `RunStopped` means some are left."""
        player, plan, store, options = self.player, self.plan, self.store, self.options
        async with AsyncExitStack() as resources:
            resources.push_async_callback(player.suite.close)
            remote = None
            if scheduler := options.scheduler:
                from handoff_gate_harness.runs.cluster import Assignment, cluster

                assignment = Assignment(manifest.run_id, player.cohort, player.models, plan.selection)
                remote = await resources.enter_async_context(cluster(scheduler, options.jobs, assignment))
            tariffs = reprice(store, player.cohort.prices) if "prices" in plan.may_change else []
            store.begin(with_prices(manifest, [*tariffs, *map(player.tariff, player.models)]))
            runner = Runner(player, store, options, self.bar, self.uplink, remote)
            resources.callback(self._conclude, runner)
            count, planned = plan.count(player.suite, tasks), plan.episodes(tasks) if plan.episodes else None
            self.bar.begin(count, Forecast(store, planned, count), runner.budget.paid)
            resources.callback(asyncio.create_task(_load_report_code()).cancel)
            await plan.drive(runner, tasks)
            if runner.held_back:
                raise RunStopped(why_held_back(runner.held_back))
            if runner.faults:
                raise RunStopped(f"{runner.faults} of the episodes could not run. {runner.last_fault}")

    def _conclude(self, runner: Runner) -> None:
        """States the prices of the models that graphs brought along, and what reuse has saved."""
        store, called = self.store, [*runner.throttles.tariffs, *self.player.served_tariffs]
        if store.manifest and not store.failure:
            store.save_manifest(with_prices(store.manifest, called))
        if runner.reused_replies:
            paid, spent = runner.replies - runner.reused_replies, store.spending()
            money = f" and {dollars(spent.cost)}" if spent.cost else ""
            self.bar.note(
                f"Paid for {paid:,} of {runner.replies:,} model calls; the rest reused a reply. "
                f"This run has really used {counted(spent.tokens, 'token')}{money}."
            )
        elif self.options.replay and runner.replies:
            self.bar.note(
                f"note: No request was the same as in {self.options.replay}, so every call was paid for. "
                "A prompt that holds the time or a random id differs in every run."
            )


async def _load_report_code() -> None:
    """The report's libraries take half a second to load, and a run mostly waits for a model or a server.

    A thread would not do: Python can fail an import that races with a tool's import of the same library.
    """
    await until_idle()
    import_module("handoff_gate_evals.comparison.html")


def _require_playable(plan: Plan) -> None:
    for arm, agent in plan.agents.items():
        if agent.is_served:
            raise InputError(f"Arm {arm}: {REMOTE_GRAPH}")
        if agent.arm.is_built_in:
            raise InputError(f"Arm {arm} is built in, and lacks the recorded tools; name your own graph.")


def _own_checks(suite: Suite, plan: Plan) -> list[str]:
    """Among several arms, the baseline is the app before its fix, and is expected to fail."""
    arms = list(plan.agents) if suite.is_test else []
    return [f"pass_rate=100%:{arm}" for arm in arms if arm != plan.baseline or len(arms) == 1]


def _checked_player(cohort: Cohort, suite: Suite, plan: Plan, options: RunOptions) -> Player:
    """Every check that needs no slow set-up: models, keys, scripts and prices."""
    models = [*plan.models, *([user_spec(cohort)] if suite.needs_user else [])]
    if cohort.judge and (cohort.judge.rubric or cohort.judge.model):
        models.append(judge_spec(cohort))
    player = Player(cohort, suite, models)
    try:
        suite.check(plan.selection, scripted=any(spec.scripted for spec in plan.models))
    except InputError:
        if not _may_lack_model(player, options):
            raise
        suite.check(plan.selection, scripted=False)
        player.lacks_model = True
    for variant in {spec.variant for spec in plan.models if spec.scripted}:
        suite.check_script(variant)
    _check_prices(player)
    return player


def _may_lack_model(player: Player, options: RunOptions) -> bool:
    """A dry run goes on where the default model has no script, to check all the rest."""
    return options.dry_run and player.cohort.model.name == SCRIPTED


async def _check_graphs(player: Player, plan: Plan, task: Task) -> None:
    try:
        for episode in {each.arm: each for each in (plan.episodes([task]) if plan.episodes else ())}.values():
            await player.check(task, episode.agent)
    finally:
        await player.suite.close()


async def _check_servers(player: Player, plan: Plan) -> None:
    """A server that is down, or lacks its graph, stops the run before another arm is paid for."""
    for agent in plan.agents.values():
        if agent.arm.is_served:
            async with AsyncExitStack() as resources:
                await open_served(agent.arm.graph, Meter(player.cohort.budget), Tariff, resources)


def _warnings(player: Player, plan: Plan, tasks: Sequence[Task]) -> list[str]:
    suite, agents = player.suite, plan.agents
    cases = [suite.cases[task.id] for task in tasks] if isinstance(suite, CaseSuite) and agents else []
    return [*suite.warnings, *check_cases(cases, agents, has_mcp=bool(player.cohort.mcp))]


def _new_folder(name: str) -> Path:
    folder = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}")
    return Path(f"{folder}-{token_hex(2)}") if folder.exists() else folder


def _check_prices(player: Player) -> None:
    cohort = player.cohort
    if cohort.budget.cost or cohort.budget.run_cost:
        priced = (
            {peer.model.name for peer in cohort.delegation.pool if peer.price} if cohort.delegation else ()
        )
        for spec in player.models:
            if not (spec.scripted or spec.name in priced or player.tariff(spec).price()):
                raise InputError(
                    f"{spec.name} has no known price, which --max-cost and cost budgets need; "
                    f'add [prices."{spec.name}"] to the cohort file.'
                )


def _checked_tasks(player: Player, selection: Sequence[str], store: Store, options: RunOptions) -> list[Task]:
    tasks = list(player.suite.tasks(selection))
    if not tasks:
        raise InputError(f"Suite {player.cohort.suite} has no task to run; check `tasks` in the cohort file.")
    if odd := [task for task in tasks if not (isinstance(task, Task) and isinstance(task.id, str))]:
        raise InputError(f"Suite {player.cohort.suite} lists {odd[0]!r:.80}; list a Task whose id is a str.")
    if repeated := [id for id, count in Counter(task.id for task in tasks).items() if count > 1]:
        raise InputError(
            f"Suite {player.cohort.suite} lists task '{repeated[0]}' twice; give each its own id."
        )
    store.require_distinct_files([task.id for task in tasks])
    for spec in {spec.name: spec for spec in player.models if spec.scripted}.values():
        try:
            player.model(tasks[0], Meter(player.cohort.budget), spec)  # refuses a script that does not exist
        except InputError:
            if spec.variant or not _may_lack_model(player, options):
                raise
            player.lacks_model = True
    return tasks
