"""What to do after a report. It is always a step that can settle something, with what it would cost."""

import shlex
from typing import NamedTuple

from handoff_gate_evals.comparison.ablation import fewest_tasks_to_ablate
from handoff_gate_evals.comparison.before_after import BEFORE
from handoff_gate_evals.comparison.comparison import Comparison
from handoff_gate_evals.comparison.contrast import ASSUMED_GAP, direction
from handoff_gate_evals.comparison.episodes import Json
from handoff_gate_evals.comparison.failures import always_crashes
from handoff_gate_evals.display.formats import about, counted, dollars, listed
from handoff_gate_evals.records.episode import HOW_TO_SETTLE
from handoff_gate_evals.stats.power import tasks_needed

APPWORLD_COHORTS = ("starter_5", "plan_fit_5", "idle_worker")
"""The built-in cohorts that `--tasks` can point at AppWorld's own splits. The first is the default."""
_OPEN_APPWORLD_TASKS = 147
"""Its splits train and dev hold so many. Its rules forbid tuning on the others."""
_MOST_GROWTH = 10
"""A gap that would take more than this many times the tasks is too small to be worth chasing."""
_LARGE_GAP = f"a gap of {100 * ASSUMED_GAP:.0f} points"


class NextStep(NamedTuple):
    text: str
    command: str = ""


def next_step(run: Comparison, before_after: Json | None) -> NextStep:
    changes = before_after["changes"] if before_after else []
    compared = [each for each in (*run.fix_effects, *run.contrasts, *changes) if not each["crashed"]]
    if obstacle := _obstacle(run, compared):
        return NextStep(obstacle)
    if run.source.is_test:
        return NextStep(_after_a_test(run))
    if run.episodes["scripted"].any():
        return _with_a_real_model(run, compared)
    if worse := [each["after"] for each in changes if each["winner"] == BEFORE]:
        return NextStep(f"Find out why {listed(worse)} got worse. Start with the tasks that passed before.")
    has_winner = any(each["winner"] for each in compared)
    # A winner must also win on the fair pairs, so more tasks cannot settle a comparison that has none.
    can_settle = [each for each in compared if len(each["unfair"]) < each["pairs"]]
    if step := _ablation(run) or (not has_winner and _more_tasks(run, can_settle)):
        return step
    if any(each["unfair"] for each in compared):
        return NextStep("Remove the causes of the unfair pairs, and run again.")
    if any(each["success"]["pairs"] < each["pairs"] for each in compared):
        return NextStep("Get the missing verdicts, and report again.")
    if any(direction(each["success"]) and not each["winner"] for each in compared):
        return NextStep("Give the episodes that timed out more time, since the gap rests on them.")
    if not has_winner:
        return NextStep("Choose by cost or simplicity, since no gap in passes is within reach of more tasks.")
    return NextStep("To catch a later loss, run this in CI with --fail-on significant_loss.")


def _obstacle(run: Comparison, compared: list[Json]) -> str:
    """What must be mended before any number of tasks could decide."""
    if run.source.unfinished:
        return f"Finish the run: give the same command, with --out {shlex.quote(str(run.source.path))}."
    if crashed := [arm for arm in run.source.arms if always_crashes(run.by_arm[arm])]:
        return f"Mend {crashed[0]}, and run again."
    if run.source.is_test:
        return ""
    if not compared:
        return "Add a second arm, or name an earlier result before this one, to have something to compare."
    if any(each["success"]["pairs"] for each in compared):
        return ""
    is_undecided = any(arm["undecided"] for arm in run.arms.values())
    return HOW_TO_SETTLE if is_undecided else "Get a verdict for both arms on the same tasks."


def _after_a_test(run: Comparison) -> str:
    """Among several arms, the baseline is the app before its fix, and may fail."""
    fixed = [contrast["arm"] for contrast in run.contrasts] or run.source.arms
    if failing := [arm for arm in fixed if run.arms[arm]["strict_passes"] != run.arms[arm]["episodes"]]:
        return f"Mend {listed(failing)}, and run again. The review of each case's trace suggests a fix."
    return "Run these cases in CI, so that no incident comes back."


def _with_a_real_model(run: Comparison, compared: list[Json]) -> NextStep:
    """A script's gaps were planted, so they say nothing of how many tasks a real model needs."""
    if run.source.study_records is not None:
        return NextStep("Put real models in the pool. --dry-run then says the most that the study can cost.")
    if run.source.suite != "appworld":
        return NextStep(
            "Run it on a real model, with --model. --dry-run first says the most that it can cost."
        )
    tasks = min(_tasks_for_a_large_gap(compared), _OPEN_APPWORLD_TASKS)
    gate = 'To gate your own planner, give it middleware=[HandoffGate("its_spawn_tool")].'
    sentences = [
        *[gate] * any(arm["gate_returns"] for arm in run.arms.values()),
        f"To see what a real model does, play {tasks} tasks, at best enough to find {_LARGE_GAP}.",
        *[f"The script would use about {amount} on so many." for amount in _amounts(run, tasks)[:1]],
        "This command gives a model's price, and without --dry-run plays them:",
    ]
    return NextStep(" ".join(sentences), f"{_on_appworld(run, tasks, 'openai:gpt-4.1')} --dry-run")


def _tasks_for_a_large_gap(compared: list[Json]) -> int:
    return int(about(tasks_needed(ASSUMED_GAP, ASSUMED_GAP, max(each["comparisons"] for each in compared))))


def _more_tasks(run: Comparison, compared: list[Json]) -> NextStep | None:
    """Advises how many more tasks would settle the comparison that is nearest to being settled.

    A comparison that shows a gap comes before one that shows none.
    """
    if not (unsettled := [each for each in compared if each["tasks_needed"]]):
        return None
    nearest = min(unsettled, key=lambda each: (not each["success"]["difference"], each["tasks_needed"]))
    have, gap = nearest["success"]["tasks"], "the gap" if nearest["success"]["difference"] else _LARGE_GAP
    tasks, enough = max(int(about(nearest["tasks_needed"])), have + 1), _tasks_for_a_large_gap([nearest])
    if tasks > _MOST_GROWTH * max(have, enough):
        if have >= enough:
            return None
        tasks, gap = enough, _LARGE_GAP
    need = (
        f"Showing {gap} between {nearest['arm']} and {nearest['baseline']} would take about {tasks:,} tasks."
    )
    source = run.source
    if source.suite == "appworld" and source.name in APPWORLD_COHORTS and tasks <= _OPEN_APPWORLD_TASKS:
        model = source.cohort.get("model", {}).get("name", "MODEL")
        command = f"{_on_appworld(run, tasks, model)} --arms {shlex.quote(','.join(source.arms))}"
        return NextStep(need + _cost(run, tasks), command)
    can_grow = not source.is_scorecard and source.study_records is None
    how = f", and run again with --out {shlex.quote(str(source.path))}" * can_grow
    played = run.episodes["task"].nunique()
    if played > have:
        need += f" Get the verdicts that are missing on {counted(played - have, 'task')}."
    if played < tasks:
        need += f" Add {tasks - played:,} more{how}.{_cost(run, tasks - played)}"
    return NextStep(need)


def _ablation(run: Comparison) -> NextStep | None:
    """Advises an ablation, if the fixes changed something and there are enough tasks to say which."""
    fixes = max((len(run.arms[arm]["fixes"] or ()) for arm in run.source.arms), default=0)
    changed = any(own and own["is_shown"] for each in run.fix_effects for own in each["counts"].values())
    tasks = run.episodes["task"].nunique()
    if run.ablation or fixes < 2 or not changed or tasks < fewest_tasks_to_ablate(fixes):
        return None
    added = 2 * fixes  # Each fix alone, and each left out.
    cost = _cost(run, tasks * added / len(run.source.arms))
    return NextStep(f"Find which fix did it: run again with --ablate, which adds up to {added} arms.{cost}")


def _on_appworld(run: Comparison, tasks: int, model: str) -> str:
    cohort = run.source.name if run.source.name in APPWORLD_COHORTS else "COHORT.toml"
    start = "handoff-gate run" if cohort == APPWORLD_COHORTS[0] else f"handoff-gate run {cohort}"
    return f"{start} --model {shlex.quote(model)} --tasks train,dev --limit {tasks}"


def _cost(run: Comparison, tasks: float) -> str:
    """A further sentence on what so many more tasks would use."""
    amounts = _amounts(run, tasks)
    can_price = len(amounts) < 2 and not run.source.is_scorecard
    told = f" At this run's rate that is about {' and '.join(amounts)}{'; --dry-run prices it' * can_price}."
    return told * bool(amounts)


def _amounts(run: Comparison, tasks: float) -> list[str]:
    """The tokens and the dollars of so many tasks under all the cohort's arms and repeats, where known."""
    arms = [run.arms[arm] for arm in run.source.arms]
    share = tasks / run.episodes["task"].nunique()

    def spent(key: str) -> float | None:
        is_known = all(arm[key] is not None for arm in arms)
        return about(share * sum(arm[key] * arm["episodes"] for arm in arms)) if is_known else None

    tokens, cost = spent("mean_tokens"), spent("mean_cost")
    return [counted(int(tokens or 0), "token")] * bool(tokens) + [dollars(cost)] * bool(cost)
