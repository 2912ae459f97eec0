"""`handoff-gate run` as a function, for a cohort file and for graphs and cases that are objects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from handoff_gate_cohorts.cohort import Cohort, CohortError, Given
from handoff_gate_cohorts.loading import checked_cohort, load_cohort
from handoff_gate_cohorts.settings import ModelSpec
from handoff_gate_evals.comparison.checks import named_arm, parse_checks
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import FLOOR_ARM
from handoff_gate_evals.records.run_folder import MANIFEST, iter_records, read_manifest
from handoff_gate_harness.recording.uploads import langfuse_server, only_asked_uploads
from handoff_gate_harness.runs.execution import execute
from handoff_gate_harness.runs.options import RunOptions
from handoff_gate_harness.runs.plans import Plan, comparison_plan
from handoff_gate_harness.runs.result import Run
from handoff_gate_harness.suites.case_files import DATASET, names_cases
from handoff_gate_harness.suites.loading import load_suite
from handoff_gate_harness.suites.protocol import Suite
from handoff_gate_harness.terminal import hiding_secrets

_ONLY_OPTIONS = (
    *("out", "limit", "max_cost", "replay", "share_replies", "dry_run", "live", "play_again", "against"),
    *("ablate", "jobs", "progress", "fail_on"),
)
"""The options of `run` that are no keys of a cohort file."""


@hiding_secrets()
@only_asked_uploads()
def run(
    cohort: str | Path | Cohort = "starter_5",
    *,
    model: str | None = None,
    out: str | Path | None = None,
    arms: Sequence[str] = (),
    repeats: int | None = None,
    tasks: Sequence[str] = (),
    limit: int | None = None,
    max_cost: float | None = None,
    ablate: bool = False,
    replay: str | Path | None = None,
    share_replies: bool | None = None,
    dry_run: bool = False,
    live: bool = False,
    play_again: bool = False,
    against: str | Path | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    fail_on: Sequence[str] = (),
) -> Run:
    """Runs a cohort, or resumes the run that is in `out`. This is `handoff-gate run` as a function.

    Args:
        cohort: The name of a built-in cohort, the path of a cohort file, or what `load_cohort` returned.
        model: `provider:model`, or `scripted`. The default is the cohort's.
        out: The run folder. The default is a new one in `runs/`. A run that is already there is resumed,
            and can grow by tasks, repeats and arms.
        arms: Play only these arms.
        repeats: How many episodes each arm plays of each task. The default is the cohort's.
        tasks: Play these tasks in place of the cohort's.
        limit: Play only the first so many tasks.
        max_cost: Stop once the run has paid this many dollars in all. A resume keeps the cap until it is
            given another, and `math.inf` lifts it.
        ablate: Add arms that have each fix alone, and arms that leave each fix out.
        replay: An earlier run's folder. Its replies are used again for as long as the requests are the same.
        share_replies: If two arms send the same request, call the model once and give both the reply.
            The default is to do so with `ablate`.
        dry_run: Check everything and forecast the cost, but call no model. See the result's `preview`.
        live: Play the cases that a review wrote with the real models and tools, in place of their recordings.
        play_again: Also play the episodes that were cut off after a write, which may then be made twice.
        against: An earlier run's folder, with which the report and `newly_failing` compare this run.
        jobs: How many episodes play at once. The default adapts to what the model's server takes.
        scheduler: Play on the Dask cluster at this address, or on a new one if this is `"local"`.
        progress: Show on standard error how far the run has got.
        fail_on: Checks that you mean to make afterwards. A wrong one is refused before anything is paid
            for. To make them, call the result's `require`.

    Raises:
        InputError: The cohort, a file or an argument cannot be used.
        InfrastructureError: The run cannot be set up, as when a server is down.

    Example:
        ```python
        result = run("starter_5", arms=["plan", "plan_gated"], out="runs/first")
        result.report.print()
        ```
    """
    options = RunOptions(
        out=out,
        max_cost=max_cost,
        replay=replay,
        share_replies=ablate if share_replies is None else share_replies,
        dry_run=dry_run,
        play_again=play_again,
        jobs=jobs,
        scheduler=scheduler,
        progress=progress,
    )
    try:
        loaded = cohort if isinstance(cohort, Cohort) else load_cohort(cohort)
        asked = _overridden(loaded, model, repeats, tasks)
        if live and not (isinstance(asked.suite, Given) or names_cases(asked.suite)):
            raise InputError(
                f"--live is for cases that `review --cases` wrote; {asked.suite} is always live."
            )
        if live:
            asked = asked.model_copy(update={"suite_options": {**asked.suite_options, "live": True}})
        # A file is read before the arms are imported, since playback lets an app start with no key.
        is_file = names_cases(asked.suite) and not asked.suite.startswith(DATASET)
        suite = load_suite(asked) if is_file else None
        chosen, plan = _planned(asked, arms, ablate, limit)
    except CohortError as error:
        raise InputError(str(error)) from None
    _require_checked_arms(fail_on, plan, out)
    _require_earlier_run(fail_on, against, out)
    result = execute(chosen, plan, options, suite)
    if (server := langfuse_server()) and not dry_run and any(iter_records(result.folder)):
        from handoff_gate_harness.recording.scores import send_verdicts

        send_verdicts(result.folder, result.report.pairs, server)
    return replace(result, against=Path(against) if against else None)


def compare(arms: Mapping[str, Any], cases: Any, **settings: Any) -> Run:
    """Runs a comparison that is given as Python objects, with no cohort file.

    Args:
        arms: The arms by name. Each is a graph, a function that makes one, the address of a LangGraph
            server, or a dict with the keys of an arm in a cohort file.
        cases: Dicts with the columns of a file of cases, a list of `Case`, a `Suite`, or a file's path.
        **settings: Any other key of a cohort file, and any option of `run` but `scheduler`. `reset`,
            `on_interrupt` and `judge` may be functions.

    Raises:
        InputError: An arm, a case or a setting cannot be used.
        InfrastructureError: The run cannot be set up, as when a server is down.

    Example:
        ```python
        def test_both_apps_can_count(tmp_path):
            cases = [{"input": "How many bolts are in stock?", "expected": "240"}]
            compare({"single": single, "planner": planner}, cases, out=tmp_path).require("pass_rate=100%")
        ```
    """
    if not isinstance(arms, Mapping):
        raise InputError('compare(): the arms have no names; give a dict, as in {"single": graph}.')
    cases = [cases] if isinstance(cases, Mapping) else cases
    options = {name: settings.pop(name) for name in _ONLY_OPTIONS if name in settings}
    table = {"name": "comparison", "folder": Path.cwd(), **settings}
    for key in ("reset", "on_interrupt", "judge"):
        if callable(function := table.get(key)):
            table[key] = Given.of(getattr(function, "__name__", key), function)
    table["suite"] = (
        str(cases)
        if isinstance(cases, str | Path)
        else Given.of("the given cases", cases if isinstance(cases, Suite) else list(cases))
    )
    table["arms"] = {}
    for name, arm in arms.items():
        keys = dict(arm) if isinstance(arm, Mapping) else {"graph": arm}
        if not isinstance(keys.get("graph", ""), str):
            keys["graph"] = Given.of(f"the graph {name}", keys["graph"])
        table["arms"][name] = keys
    try:
        return run(checked_cohort(table, "compare()"), **options)
    except CohortError as error:
        raise InputError(str(error)) from None


def _require_earlier_run(fail_on: Sequence[str], against: str | Path | None, out: str | Path | None) -> None:
    if against:
        read_manifest(Path(against))
        if out and Path(out).resolve() == Path(against).resolve():
            raise InputError(f"--against and --out both name {out}; give a new --out.")
    elif any(check.name == "newly_failing" for check in parse_checks(fail_on)):
        raise InputError("newly_failing needs an earlier run; name its folder with --against.")


def _require_checked_arms(fail_on: Sequence[str], plan: Plan, out: str | Path | None) -> None:
    """A run that grows also has the arms that are already in its folder."""
    for arm in filter(None, (check.arm for check in parse_checks(fail_on))):
        stored = read_manifest(Path(out)).arms if out and Path(out, MANIFEST).is_file() else []
        named_arm(arm, list(dict.fromkeys([*plan.arms, *stored, FLOOR_ARM])))


def _overridden(cohort: Cohort, model: str | None, repeats: int | None, tasks: Sequence[str]) -> Cohort:
    if tasks and cohort.delegation:
        raise InputError(f"{cohort.name} divides its tasks between two stages; use --limit to run a part.")
    if repeats is not None and repeats < 1:
        raise InputError(f"--repeats is {repeats}; give 1 or more.")
    if model is not None and not model.strip():
        raise InputError("--model is empty; write provider:model, such as openai:gpt-4.1, or scripted.")
    if model is not None and cohort.delegation:
        raise InputError(f"{cohort.name} takes its models from its pool; leave out --model.")
    # Another model's base URL and key must not follow a new name to where they were never meant to go.
    spec = cohort.model if model in (None, cohort.model.name) else ModelSpec(name=str(model).strip())
    chosen = tuple(dict.fromkeys([tasks] if isinstance(tasks, str) else tasks)) or cohort.tasks
    return cohort.model_copy(update={"model": spec, "repeats": repeats or cohort.repeats, "tasks": chosen})


def _planned(cohort: Cohort, arms: Sequence[str], ablate: bool, limit: int | None) -> tuple[Cohort, Plan]:
    if limit is not None and limit < 1:
        raise InputError(f"--limit is {limit}; give 1 or more.")
    arms = [arms] if isinstance(arms, str) else arms
    if cohort.delegation:
        if ablate:
            raise InputError(f"{cohort.name} compares conditions, not fixes; leave out --ablate.")
        from handoff_gate_harness.delegation import plan

        return cohort, plan(cohort, arms, limit)
    chosen = cohort.with_arms(arms) if arms else cohort
    return chosen, comparison_plan(chosen, ablate=ablate, limit=limit, left_out=cohort.arms)
