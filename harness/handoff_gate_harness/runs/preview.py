"""What `--dry-run` says: the episodes to play, what they cost, where data goes, and what they could show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from langchain_core.language_models import BaseChatModel

from handoff_gate_cohorts.settings import SCRIPTED, ModelSpec
from handoff_gate_evals.display import formats
from handoff_gate_evals.display.formats import counted, listed
from handoff_gate_evals.records.episode import FLOOR_ARM, TokenUse
from handoff_gate_evals.records.run_folder import iter_records
from handoff_gate_evals.stats.power import fewest_tasks, smallest_difference
from handoff_gate_harness.episodes.agents import Agent, Episode
from handoff_gate_harness.episodes.player import Player
from handoff_gate_harness.models.metered import full_name
from handoff_gate_harness.models.prices import Tariff, dollars
from handoff_gate_harness.models.providers import server_address
from handoff_gate_harness.recording.uploads import langfuse_server, langsmith_address
from handoff_gate_harness.runs.forecast import ANY_ARM, Forecast
from handoff_gate_harness.runs.options import RunOptions
from handoff_gate_harness.runs.plans import Plan
from handoff_gate_harness.runs.store import Store
from handoff_gate_harness.secrets import without_keys
from handoff_gate_harness.suites.protocol import Task
from handoff_gate_harness.user_code.references import held_by

MOST_ARMS_NAMED = 6
ASSUMED_OUTPUT_SHARE = 0.05
"""Published counts do not say how many tokens were output. An agent mostly reads its growing history."""
_OWN_SERVER = "its provider's own server"
_NO_MODEL = "No model is named; give --model to have its key and its price checked too."


@dataclass(frozen=True)
class Preview:
    tasks: int
    episodes: int
    """Those still to play, with the floor's."""
    episodes_by_arm: dict[str, int]
    finished_episodes: int
    likely_cost: float | None
    """Dollars. None when there is nothing to go by."""
    likely_cost_reason: str
    max_cost: float | None
    """Dollars, if every episode used up its budget. None when nothing bounds them."""
    max_cost_reason: str
    smallest_difference: float | None
    """As a share of the tasks. None when so few could name no winner."""
    fewest_tasks: int
    destinations: list[str]
    """Everywhere that the run would send or store its data."""
    playback: str | None = None
    """For cases that are played back, what is stood in for and what still runs."""

    def __str__(self) -> str:
        arms = ", ".join(f"{arm} {count:,}" for arm, count in self.episodes_by_arm.items())
        if len(self.episodes_by_arm) > MOST_ARMS_NAMED:
            arms = counted(len(self.episodes_by_arm), "arm")
        stored = f" The folder already holds {self.finished_episodes:,}." if self.finished_episodes else ""
        playback = f"{self.playback}\n" if self.playback else ""
        if self.smallest_difference is None:
            shown = f"none. It takes at least {self.fewest_tasks} tasks to name a winner."
        else:
            shown = (
                f"{100 * self.smallest_difference:.3g} points of pass rate, and only if one arm wins every "
                "task on which the two differ."
            )
        return (
            f"Dry run: everything loaded, and no model was called.\n"
            f"{playback}"
            f"To play: {counted(self.episodes, 'episode')} on {counted(self.tasks, 'task')}"
            f"{f' ({arms})' if arms else ''}.{stored}\n"
            f"The likely cost: {_money(self.likely_cost)}. {self.likely_cost_reason}\n"
            f"The most that they can cost: {_money(self.max_cost)}. {self.max_cost_reason}\n"
            f"The smallest difference that {counted(self.tasks, 'task')} could show: {shown}\n"
            + "\n  ".join(["Data goes to:", *self.destinations])
        )


def _money(amount: float | None) -> str:
    return "unknown" if amount is None else formats.dollars(amount) if amount else "$0.00"


def preview(player: Player, plan: Plan, tasks: list[Task], store: Store, options: RunOptions) -> Preview:
    planned = list(plan.episodes(tasks)) if plan.episodes else None
    forecast = Forecast(store, planned, plan.count(player.suite, tasks))
    if options.replay and not forecast.examples:
        forecast.learn(iter_records(Path(options.replay)))
    done, left = forecast.finished, forecast.left
    missing = [each for each in planned or () if each.arm != FLOOR_ARM and each.key not in done]
    agents = {episode.arm: episode.agent for episode in missing}
    groups = [(left[arm], agent.models()) for arm, agent in agents.items()] or [(left[ANY_ARM], plan.models)]
    most, most_reason = _max_cost(player, groups, forecast.spent)
    likely, likely_reason = (most, most_reason) if most == 0 else _likely_cost(player, forecast, missing)
    if likely and (cap := player.cohort.budget.run_cost) and forecast.spent + likely > cap:
        likely_reason += " The run's cost cap would stop it before the end."
    if unpriced := _unpriced_own_models(player, agents):
        most_reason += f" A call to {listed(unpriced)} would stop the run, for want of a price in [prices]."
    comparisons = max(len(player.cohort.arms if plan.episodes else plan.arms[:-1]) - 1, 1)
    compared = plan.compared_tasks(player.suite, tasks)
    return Preview(
        tasks=compared,
        episodes=left.total(),
        episodes_by_arm={arm: left[arm] for arm in plan.arms if left[arm]},
        finished_episodes=len(done),
        likely_cost=likely,
        likely_cost_reason=likely_reason,
        max_cost=most,
        max_cost_reason=most_reason,
        smallest_difference=smallest_difference(compared, comparisons),
        fewest_tasks=fewest_tasks(comparisons),
        destinations=list(dict.fromkeys(_destinations(player, agents, store, options))),
        playback=player.suite.playback_note,
    )


def _own_models(agents: Mapping[str, Agent]) -> list[tuple[str, BaseChatModel]]:
    """The models that users' graphs hold, by name. A graph may never call one, or make others as it runs."""
    held = held_by(*(code for agent in agents.values() for code in agent.users_code()))
    models = [(full_name(each), each) for each in held if isinstance(each, BaseChatModel)]
    # A scripted model sends nothing anywhere, and costs nothing.
    return [(name, model) for name, model in models if not name.startswith(f"{SCRIPTED}:")]


def _unpriced_own_models(player: Player, agents: Mapping[str, Agent]) -> list[str]:
    """The app's own models that have no price, so that a limit in dollars could not count them."""
    cohort = player.cohort
    if player.suite.playback_note or not (cohort.budget.cost or cohort.budget.run_cost):
        return []
    tariffs = (Tariff.of(name, cohort.prices, each) for name, each in _own_models(agents))
    return sorted({tariff.model for tariff in tariffs if not tariff.price()})


def _destinations(
    player: Player, agents: Mapping[str, Agent], store: Store, options: RunOptions
) -> Iterator[str]:
    cohort = player.cohort
    yield f"the folder {store.folder}"
    models = [(spec.name, player.hosted_model(spec)) for spec in player.models if not spec.scripted]
    for name, model in () if player.suite.playback_note else [*models, *_own_models(agents)]:
        yield f"the model {name}, at {without_keys(server_address(model) or _OWN_SERVER)}"
    for name, server in without_keys(cohort.model_dump(mode="json"))["mcp"].items():
        yield f"the MCP server {name}, at {server.get('url') or 'a process on this machine'}"
    if langfuse := langfuse_server():
        yield f"Langfuse, at {langfuse.address}, in the environment {langfuse.environment}"
    if langsmith := langsmith_address():
        yield f"LangSmith, at {without_keys(langsmith)}"
    if options.scheduler:
        yield f"the Dask cluster {options.scheduler}"
    for name, arm in cohort.arms.items():
        if not arm.is_built_in:
            yield f"the arm {name}, which is {without_keys(arm.graph)}, and whatever else that calls"


def _likely_cost(player: Player, forecast: Forecast, missing: list[Episode]) -> tuple[float | None, str]:
    if (rest := forecast.rest()) is not None:
        return rest, f"That goes by {counted(forecast.examples, 'episode')} already played."
    published = [player.suite.published_tokens.get(episode.task.id, 0) for episode in missing]
    if forecast.unpriced and not player.lacks_model:
        return None, "Some episodes that were played have no known cost."
    if not (published and all(published)):
        return None, "Play a few tasks with --limit and --out, then make the dry run with the same --out."
    source = f"A published study used about {sum(published):,} tokens for so many episodes."
    total = 0.0
    for tokens, episode in zip(published, missing, strict=True):
        if not (prices := [player.tariff(spec).price() for spec in episode.agent.models()]) or None in prices:
            return None, source
        output = round(tokens * ASSUMED_OUTPUT_SHARE)
        use = TokenUse(model=episode.arm, input=tokens - output, output=output)
        total += max(dollars(use, price) or 0 for price in prices)
    return total, f"{source} This takes {ASSUMED_OUTPUT_SHARE:.0%} of them as output, and none as cached."


def _max_cost(
    player: Player, groups: list[tuple[int, Sequence[ModelSpec]]], spent: float
) -> tuple[float | None, str]:
    """The most that the run could cost, with a sentence that explains the figure.

    `groups` holds how many episodes are to be played with each set of models.
    """
    budget, models = player.cohort.budget, [spec for _, specs in groups for spec in specs]
    if not any(count for count, _ in groups):
        return 0, "No model has anything left to do."
    if player.suite.playback_note:
        return 0, "Playback calls no model."
    if player.lacks_model:
        return None, _NO_MODEL
    if all(specs and all(spec.scripted for spec in specs) for _, specs in groups):
        return 0, "The scripted model is free."
    bounds: dict[str, float] = {}
    each = [_episode_bound(player, specs) for _, specs in groups]
    if all(each):
        total = sum(count * bound[0] for (count, _), bound in zip(groups, each, strict=True) if bound)
        limits = listed(sorted({bound[1] for bound in each if bound}))
        apart = player.suite.needs_user or player.cohort.judge
        bounds[f"each episode's {limits}{', with judges and simulated users on top' * bool(apart)}"] = total
    if budget.run_cost:
        bounds["the run's cost cap"] = max(0, budget.run_cost - spent)
    if budget.run_tokens and all(specs for _, specs in groups) and (rate := _highest_rate(player, models)):
        bounds["run_tokens at the highest price"] = budget.run_tokens * rate
    if not bounds:
        unpriced = sorted({spec.name for spec in models if not player.tariff(spec).price()})
        cause = f"{listed(unpriced)} has no price" if unpriced else "no limit on its tokens is known"
        cause = cause if all(specs for _, specs in groups) else "a graph brings its own model"
        return None, f"Nothing bounds it, since {cause}; cap the run with --max-cost."
    tightest = min(bounds, key=bounds.__getitem__)
    if "model_calls" in tightest:
        advice = "Real episodes cost far less; give --max-cost for a tight bound."
    else:
        advice = "A call that is under way when a budget runs out is still paid for."
    return bounds[tightest], f"That follows from {tightest}. {advice}"


def _episode_bound(player: Player, models: Sequence[ModelSpec]) -> tuple[float, str] | None:
    """The most that one episode can cost, and the limit that says so."""
    budget, bounds = player.cohort.budget, []
    if budget.cost:
        bounds.append((budget.cost, "cost"))
    if (rate := _highest_rate(player, models)) == 0:
        bounds.append((0, "price of zero"))
    elif budget.tokens and rate:
        bounds.append((budget.tokens * rate, "tokens at the highest price"))
    calls = [_dearest_call(player, spec) for spec in models]
    if calls and None not in calls:
        dearest = max(call or 0 for call in calls)
        bounds.append((budget.model_calls * dearest, "model_calls with a full context window"))
    return min(bounds, default=None)


def _highest_rate(player: Player, models: Sequence[ModelSpec]) -> float | None:
    """Dollars for one token."""
    prices = [player.tariff(spec).price() for spec in models if not spec.scripted]
    if not models or None in prices:
        return None
    rates = (rate or 0 for price in prices if price for rate in price.model_dump().values())
    return max(rates, default=0) / 1e6


def _dearest_call(player: Player, spec: ModelSpec) -> float | None:
    if spec.scripted:
        return 0
    limits, tariff = player.hosted_model(spec).profile or {}, player.tariff(spec)
    if not (limits.get("max_input_tokens") and limits.get("max_output_tokens")):
        return None
    prompt = limits["max_input_tokens"]
    use = TokenUse(model=spec.name, input=prompt, cache_write=prompt, output=limits["max_output_tokens"])
    use.listed_cost = tariff.listed_cost(use, tariff.asked_tier)
    return dollars(use, tariff.given)
