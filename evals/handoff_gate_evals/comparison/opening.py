"""The sentences that open a report, in plain words: what happened, and how sure that is.

They name no test and no p. `verdict.py` has the same claims with their statistics.
"""

from collections.abc import Iterable, Iterator

from handoff_gate_evals.comparison.before_after import AFTER, BEFORE
from handoff_gate_evals.comparison.comparison import Comparison
from handoff_gate_evals.comparison.contrast import direction
from handoff_gate_evals.comparison.describe import GATES, fix_names
from handoff_gate_evals.comparison.episodes import Json
from handoff_gate_evals.comparison.failures import always_crashes
from handoff_gate_evals.comparison.reasons import by_reason
from handoff_gate_evals.display.formats import counted, listed, one_line, out_of, percent, times
from handoff_gate_evals.stats.power import fewest_tasks

_NOUNS = {"duplicate_workers": "duplicate worker", "repeated_writes": "repeated write"}


def leading_change(run: Comparison, before_after: Json | None) -> Json | None:
    """The change of fixes that a report opens with: the first that adds a gate, or else the first."""
    over_time = [each for each in (before_after["changes"] if before_after else ()) if each["fixes_added"]]
    changes = [each for each in (*over_time, *run.fix_effects) if any(each["counts"].values())]
    changes = [each for each in changes if not each["crashed"]]
    return min(changes, key=lambda each: set(GATES).isdisjoint(each["fixes_added"]), default=None)


def headline(run: Comparison, before_after: Json | None, lead: Json | None) -> list[str]:
    """What happened, and then each sentence that qualifies it."""
    changes = before_after["changes"] if before_after else []
    moved = list(filter(None, map(_since_before, changes)))
    if run.contrasts:
        result, *rest = _result(run)
    elif changes:
        result, rest = "" if moved else _within_chance(changes), []
    elif run.source.is_test:
        result, rest = "Every case must pass.", []
    else:
        result, rest = "Nothing to compare.", ["A comparison takes two arms."]
    if not lead:
        return [" ".join(filter(None, [*_breakdowns(run), result, *moved])), *rest]

    first = [*_breakdowns(run), f"With {fix_names(lead['fixes_added'])}, {what_changed(lead)}"]
    if run.contrasts and not any(each["winner"] for each in run.contrasts):
        is_told = set(run.source.arms) == {lead["before"], lead["after"]}
        result = f"No arm is shown to pass more or fewer tasks than {run.baseline}." * (not is_told)
        rest = list(_gaps_in_doubt(run.contrasts))[:1]
    doubt = _doubt(lead, lead["arm"]) if lead in run.fix_effects else ""
    # Where one of its arms is the baseline, `rest` may hold the same doubt.
    return list(dict.fromkeys(filter(None, [" ".join(first), how_sure(lead), doubt, result, *moved, *rest])))


def what_changed(change: Json) -> str:
    """Tells a before and after, as in "plan went from 5 duplicate workers to 0"."""
    counts, moved, steady = change["counts"], [], []
    for name, noun in _NOUNS.items():
        if (own := counts[name]) and own["before"] != own["after"]:
            moved.append(f"{counted(own['before'], noun)} to {own['after']:,}")
        elif own and (own["before"] or (name == "duplicate_workers" and change["fixes_added"])):
            steady.append(f"had {counted(own['before'], noun)} either way")
    if (own := counts["passes"]) and own["before"] != own["after"]:
        passes = f"{own['before']:,} pass{'es' * (own['before'] != 1)}"
        moved.append(f"{passes} to {own['after']:,} of {own['pairs']:,}")
    elif own:
        steady.append(f"passed {own['after']:,} of {own['pairs']:,} either way")
    clauses = [f"went from {listed(moved)}"] * bool(moved) + steady
    if (own := counts["tokens"]) and own["before"]:
        clauses.append(f"used {_as_many(own['after'] / own['before'])} tokens")
    *first, last = clauses or ["has no figure that is known on both sides"]
    return f"{change['before']} {', '.join([*first, 'and ' * bool(first) + last])}."


def _as_many(ratio: float) -> str:
    if ratio >= 2:
        return f"{times(ratio, 1)} the"
    if abs(ratio - 1) < 0.005:
        return "as many"
    return f"{percent(abs(ratio - 1))} {'fewer' if ratio < 1 else 'more'}"


def how_sure(change: Json) -> str:
    """One sentence on which of the changed counts are beyond chance."""
    changed = {
        name.replace("_", " "): own["is_shown"]
        for name, own in change["counts"].items()
        if own and own["before"] != own["after"]
    }
    is_over_time = (change["baseline"], change["arm"]) == (BEFORE, AFTER)
    sides = "after against before" if is_over_time else f"{change['after']} against {change['before']}"
    start = f"That is {sides} on {counted(change['tasks'], 'task')}"
    shown, open_ = ([name for name, is_shown in changed.items() if is_shown == wanted] for wanted in (1, 0))
    if shown:
        rest = f", and that in {listed(open_)} is not shown to be" * bool(open_)
        return f"{start}: the change in {listed(shown)} is beyond chance{rest}."
    if change["tasks"] < fewest_tasks(change["comparisons"]):
        return f"{start}, too few to show that it holds in general."
    return f"{start}, and no change is shown to be beyond chance."


def passes(run: Comparison) -> str:
    """Who passed how many. With many different scores it names only the leader and the baseline."""
    scores: dict[str, list[str]] = {}
    judged = [arm for arm in run.source.arms if run.arms[arm]["judged"]]
    for arm in judged:
        scores.setdefault(out_of(run.arms[arm]["strict_passes"], run.arms[arm]["judged"]), []).append(arm)
    if len(scores) <= 4:
        told = "; ".join(f"{listed(arms)} {score}" for score, arms in scores.items())
        return told and f"{'Episodes passed' if run.has_repeats else 'Passed'}: {told}."
    score, leaders = max(scores.items(), key=lambda each: run.arms[each[1][0]]["tgc"])
    others = [f", and {run.baseline} {own}" for own, arms in scores.items() if run.baseline in arms]
    return f"{listed(leaders)} passed the most, {score}{''.join(others) * (run.baseline not in leaders)}."


def _breakdowns(run: Comparison) -> Iterator[str]:
    """An arm or a judge that raises every time is what the reader must hear of first."""
    for arm in run.source.arms:
        episodes = run.by_arm[arm]
        if always_crashes(episodes):
            errors = episodes.loc[episodes["is_agent_error"], "error"].mode()
            yield f"{arm} crashed in every episode{f' ({one_line(errors[0], 160)})' if len(errors) else ''}."
        elif episodes["is_judge_error"].all():
            usual = one_line(episodes["judge_error"].mode()[0], 160)
            yield f"The judge raised on every episode of {arm} ({usual})."


def _since_before(change: Json) -> str:
    """How an arm's passes have moved since the earlier run, or why that is not known. Empty if level."""
    arm = change["after"]
    if change["winner"]:
        return f"{arm} got {'better' if change['winner'] == AFTER else 'worse'}."
    if change["crashed"]:
        which = "later" if AFTER in change["crashed"] else "earlier"
        return f"Before and after cannot be compared for {arm}, which always crashed in the {which} run."
    if not change["pairs"]:
        return f"Before and after cannot be compared for {arm}, since the runs share no task and repeat."
    if not change["success"]["pairs"]:
        return f"No pair of {arm} has a verdict both before and after."
    return _doubt(change, arm)


def _within_chance(changes: list[Json]) -> str:
    """Gives the counts where they differ, since "no change" would mislead after 3 passes have become 0."""
    differing = [
        f"{each['after']} passed {test['passes']} of {test['pairs']}, "
        f"against {test['baseline_passes']} before."
        for each in changes
        if (test := each["success"])["passes"] != test["baseline_passes"]
    ]
    return " ".join([*differing, "That may be chance."]) if differing else "No change in success is shown."


def _result(run: Comparison) -> list[str]:
    beaten: dict[str, list[str]] = {}
    for each in run.contrasts:
        if winner := each["winner"]:
            beaten.setdefault(winner, []).append(each["baseline" if winner == each["arm"] else "arm"])
    if beaten:
        result = " ".join(f"{winner} beats {listed(losers)}." for winner, losers in beaten.items())
        return [result, *_missing_verdicts(run, beaten)]
    if all(each["crashed"] for each in run.contrasts):
        return ["No winner.", "An arm that never ran to its end cannot be compared."]
    if doubt := next(_gaps_in_doubt(run.contrasts), None):
        return ["No winner.", doubt]
    if not (tasks := max(each["success"]["tasks"] for each in run.contrasts)):
        return ["No winner.", "Only the judge's verdicts rank arms, and no pair has both."]
    if tasks >= (fewest := fewest_tasks(len(run.contrasts))):
        return ["No winner.", "No gap in passes is beyond chance, which does not make the arms equal."]
    few = counted(tasks, "judged task" if tasks < run.episodes["task"].nunique() else "task")
    why = f"{few} can never name a winner, however often repeated. It takes at least {fewest}."
    return ["No winner.", why]


def _gaps_in_doubt(contrasts: list[Json]) -> Iterator[str]:
    return filter(None, (_doubt(each, each["arm"]) for each in contrasts))


def _doubt(contrast: Json, arm: str) -> str:
    """Why a gap that is beyond chance over all judged pairs names no winner. Empty for any other gap."""
    side = direction(contrast["success"])
    if not side or contrast["crashed"] or contrast["winner"]:
        return ""
    gap = f"{arm} passed {'more' if side > 0 else 'fewer'} than {contrast['baseline']}, but"
    if direction(contrast["fair_success"]) != side:
        return f"{gap} that may be chance without the unfair pairs: {by_reason(contrast['unfair'])}."
    return f"{gap} that may be chance with time-outs and missing verdicts as failures."


def _missing_verdicts(run: Comparison, winners: Iterable[str]) -> Iterator[str]:
    """A win holds with every other missing verdict as a failure, but an outage says nothing of an agent."""
    for winner in winners:
        episodes, judged = run.arms[winner]["episodes"], run.by_arm[winner]["success_with_timeouts"].count()
        if judged < episodes:
            yield (
                f"That leaves out {episodes - judged:,} of {counted(episodes, 'episode')} of {winner}, "
                "which an outage left without a verdict."
            )
