"""What may change between two starts of one run: more tasks, repeats and arms, and other prices."""

from collections.abc import Collection, Iterator, Mapping
from datetime import date
from typing import Any

from handoff_gate_cohorts.settings import RUN_LIMITS, Price
from handoff_gate_evals.analysis.usage import cached_input, read_tokens, written_input
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import EpisodeRecord, TokenUse, with_one_time_limit
from handoff_gate_evals.records.run_folder import Manifest, iter_records, trace_path
from handoff_gate_evals.traces.stored import read_trace
from handoff_gate_harness.models.prices import LIBRARY, Tariff, dollars
from handoff_gate_harness.runs.plans import Plan
from handoff_gate_harness.runs.spending import MAX_COST
from handoff_gate_harness.runs.store import Spending, Store
from handoff_gate_harness.secrets import could_have_been, without_keys

_NO_BEARING_ON_RESULTS = {
    "name",
    "description",
    "retry",
    "isolated",
    MAX_COST,
    *(f"budget.{limit}" for limit in RUN_LIMITS),
}


def require_same(store: Store, settings: dict[str, Any], plan: Plan) -> None:
    """Refuses settings under which the stored episodes would have gone differently."""
    if store.manifest is None:
        return
    stored = without_keys(store.manifest.cohort)  # An earlier release may have hidden less.
    stored["budget"] = with_one_time_limit(stored["budget"])
    free = _NO_BEARING_ON_RESULTS | set(plan.may_change)
    if "prices" in free and settings["budget"]["cost"]:  # Prices have decided where episodes stopped.
        free.remove("prices")
        free |= {f"prices.{model}" for model in settings["prices"] if model not in stored["prices"]}
    judge = settings.get("judge") or {}
    if stored.get("judge") is None and not (judge.get("function") or judge.get("rubric")):
        free.add("judge")  # A model alone decides only the answers that have no verdict yet.
    for table in {"arms", "task_versions"} & free & set(settings):  # Entries may come and go, but not change.
        free.remove(table)
        free |= {f"{table}.{key}" for key in stored.get(table, {}).keys() ^ settings[table].keys()}
    changes = [
        change for key in settings for change in _differences(key, stored.get(key), settings[key], free)
    ]
    if "arms" in plan.may_change:
        changes += _clashing_arms(store.manifest, settings["arms"], plan)
    if changes:
        listed = "; ".join(changes[:5]) + (f"; and {len(changes) - 5} more" if changes[5:] else "")
        raise InputError(
            f"{store.folder} holds a different run: {listed}. Undo that, or use a new --out. "
            f"With --replay {store.folder} that pays only for the model calls that differ."
        )


def merge_manifests(stored: Manifest, asked: Manifest) -> Manifest:
    """Returns the manifest of a folder that holds the `stored` run, and is to hold the `asked` one too."""
    then, now = stored.cohort, asked.cohort
    cohort = then | now | {key: then.get(key, {}) | now[key] for key in ("arms", "task_versions")}
    cohort["tasks"] = (
        list(dict.fromkeys(then["tasks"] + now["tasks"])) if then["tasks"] and now["tasks"] else []
    )
    cohort["repeats"] = max(then["repeats"], now["repeats"])
    if then.get("ablate"):
        cohort["ablate"] = True
    has_every_arm = set(stored.arms) <= set(asked.arms)
    changed = {
        "cohort": cohort,
        "arms": asked.arms if has_every_arm else list(dict.fromkeys(stored.arms + asked.arms)),
        "baseline": asked.baseline if stored.baseline in asked.arms else stored.baseline,
        "ablation_of": stored.ablation_of or asked.ablation_of,
        "planned_episodes": max(stored.planned_episodes or 0, asked.planned_episodes or 0) or None,
        "scripted": stored.scripted or asked.scripted,
        "versions": asked.versions | stored.versions,
        "notes": list(dict.fromkeys(stored.notes + asked.notes)),
    }
    return stored.model_copy(update=changed)


def with_prices(manifest: Manifest, tariffs: Collection[Tariff]) -> Manifest:
    """States each model's price and its source, with the day on which that price was first used."""
    prices = dict(manifest.prices)
    for tariff in tariffs:
        stated = {key: value for key, value in prices.get(tariff.model, {}).items() if key != "date"}
        if (price := tariff.described()) is None:
            prices.pop(tariff.model, None)
        elif price != stated:
            prices[tariff.model] = price | {"date": date.today().isoformat()}
    return manifest.model_copy(update={"prices": prices})


def reprice(store: Store, prices: Mapping[str, Price]) -> list[Tariff]:
    """Works the stored episodes' dollars out again from their tokens, if the prices are new.

    Returns the tariffs of the models that those episodes used.
    """
    stored = store.manifest
    if stored is None:
        return []
    before = {model: Price(**price) for model, price in stored.cohort["prices"].items()}
    if before == prices and (LIBRARY in stored.versions or stored.scripted):
        return []
    models: set[str] = set()
    for record in iter_records(store.folder):
        if not (uses := record.token_use or _uses_in_trace(store, record)):
            continue
        models |= {use.model for use in uses}
        paid_before = _paid(record, uses)
        for field, role in (("cost", "agent"), ("user_cost", "user"), ("judge_cost", "judge")):
            if own := [use for use in uses if use.role == role]:
                setattr(record, field, _cost(own, prices))
        record.paid_cost = _cost([use for use in uses if use.role == "agent" and not use.reused], prices)
        record.token_use = uses
        store.save_record(record)
        spent = store.spending()
        change = _paid(record, uses) - paid_before
        store.save_spending(Spending(tokens=spent.tokens, cost=max(0, spent.cost + change)))
    return [Tariff.of(model, prices) for model in sorted(models)]


def _cost(uses: list[TokenUse], prices: Mapping[str, Price]) -> float | None:
    costs = [dollars(use, Tariff.of(use.model, prices).given) for use in uses]
    return None if None in costs else sum(cost or 0 for cost in costs)


def _paid(record: EpisodeRecord, uses: list[TokenUse]) -> float:
    """The record's part of the run's spending."""
    paying = {use.role for use in uses if not use.reused}
    agent = record.paid_cost if record.reused_replies else record.cost
    costs = {"agent": agent, "user": record.user_cost, "judge": record.judge_cost}
    return sum(cost or 0 for role, cost in costs.items() if role in paying)


def _uses_in_trace(store: Store, record: EpisodeRecord) -> list[TokenUse] | None:
    """Records of release 0.1 have no `token_use`. Their traces name each model as its server did."""
    path = trace_path(store.folder, record.arm, record.task, record.repeat)
    if not (record.tokens and record.models_called is None and path.exists()):
        return None
    given = sorted(filter(None, {record.model, record.worker_model}), key=len, reverse=True)
    uses = []
    for call in (each for each in read_trace(path).observations if each.type == "GENERATION"):
        tokens, called = read_tokens(call.usage), call.model or ""
        model = next((name for name in given if called.startswith((name, name.split(":", 1)[-1]))), None)
        if not model or not tokens or tokens.input is None or tokens.output is None:
            return None
        use = TokenUse(model=model, input=tokens.input, output=tokens.output)
        use.cache_read, use.cache_write = cached_input(call.usage), written_input(call.usage)
        use.listed_cost = Tariff(model).listed_cost(use)
        uses.append(use)
    return uses if sum(use.input + use.output for use in uses) == record.tokens else None


def _clashing_arms(stored: Manifest, own_arms: Collection[str], plan: Plan) -> Iterator[str]:
    """An ablation's arms are not among the settings, so their names are checked apart."""
    if stored.ablation_of and plan.ablation_of and stored.ablation_of != plan.ablation_of:
        yield f"--ablate took {stored.ablation_of} apart and would now take {plan.ablation_of}"
    names = {arm.casefold(): arm for arm in stored.arms}
    for arm in plan.arms:
        earlier = names.get(arm.casefold())
        if earlier and (earlier != arm or (arm in stored.cohort["arms"]) != (arm in own_arms)):
            yield f"the name {arm} was another arm's"


def _differences(name: str, was: Any, now: Any, free: Collection[str]) -> Iterator[str]:
    if name in free:
        return
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from _differences(f"{name}.{key}", was.get(key), now.get(key), free)
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for place, (old, new) in enumerate(zip(was, now, strict=True)):
            yield from _differences(f"{name}.{place}", old, new, free)
    elif not could_have_been(was, now):
        yield f"{name} was {_shown(was)} and is now {_shown(now)}"


def _shown(value: Any) -> str:
    return "absent" if value is None else "present" if isinstance(value, dict) else f"{value!r:.200}"
