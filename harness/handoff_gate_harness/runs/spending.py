"""Holds a run to `run_tokens` and `run_cost`, however many episodes are under way.

A run passes its budget by about one model call, even in parallel. An episode starts only if the budget would
cover those under way, each at the dearest so far. A call is sent only if the budget would cover it and the
calls under way, though the oldest episode may use whatever is left. Once nothing is, episodes are cut off at
their next call. Only judges go on, since their episodes have been paid for.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from threading import RLock
from typing import Any, NamedTuple

from langchain_core.outputs import ChatResult

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_cohorts.loading import BUILT_IN
from handoff_gate_cohorts.settings import RUN_LIMITS, Budget
from handoff_gate_evals.records.episode import TokenUse, with_one_time_limit
from handoff_gate_evals.records.run_folder import Manifest
from handoff_gate_harness.errors import RunStopped
from handoff_gate_harness.models.calls import ModelCall, Send
from handoff_gate_harness.models.prices import Tariff, dollars
from handoff_gate_harness.runs.store import Spending, Store
from handoff_gate_harness.suites.protocol import Suite

MAX_COST = "max_cost"
"""The stored setting in which `--max-cost` outlasts its start. `inf` lifts the cap, and is stored as null."""
CHARS_PER_TOKEN = 4
POLL_SECONDS = 0.05


class Amount(NamedTuple):
    tokens: int = 0
    cost: float = 0


@dataclass(eq=False)
class Account:
    """One episode under way."""

    paid: Amount = field(default_factory=Amount)
    calls_under_way: list[Amount] = field(default_factory=list)
    """An estimate for each."""


class RunBudget:
    def __init__(self, budget: Budget, store: Store) -> None:
        self._budget, self._store = budget, store
        self._limits = {"run_tokens": budget.run_tokens or inf, "run_cost": budget.run_cost or inf}
        self._is_limited = bool(budget.run_tokens or budget.run_cost)
        self._spent = store.spending()
        self._open: list[Account] = []
        self._dearest_call: Amount | None = None
        self._dearest_episode: Amount | None = None
        self._lock = RLock()  # A user's graph may call models from threads.

    def check(self) -> None:
        """Raises if nothing is left."""
        for (name, limit), spent in zip(self._limits.items(), self.paid(), strict=True):
            if spent >= limit:
                where = "with --max-cost" if name == "run_cost" else "in the cohort file"
                raise RunStopped(f"The budget {name} = {limit:g} is spent; raise it {where}.")

    def covers_another_episode(self) -> bool:
        if not (self._is_limited and self._open):
            return True
        if self._dearest_episode:
            return self._covers([self._dearest_episode] * len(self._open))
        if self._dearest_call:
            calls = self._budget.model_calls * len(self._open)
            return self._covers([Amount(self._dearest_call.tokens * calls, self._dearest_call.cost * calls)])
        return False

    def open(self) -> Account:
        with self._lock:
            self._open.append(account := Account())
            return account

    def close(self, account: Account, *, is_typical: bool) -> None:
        """Adds a finished episode's spending to the run's.

        `is_typical` says that later episodes may cost as much: this one was not the floor, and was played in
        full.
        """
        with self._lock:
            self._open.remove(account)
            if is_typical:
                self._dearest_episode = _larger(self._dearest_episode, account.paid)
            self.spend(account.paid)

    def spend(self, paid: Amount) -> None:
        if paid.tokens:
            self._spent = Spending(tokens=self._spent.tokens + paid.tokens, cost=self._spent.cost + paid.cost)
            self._store.save_spending(self._spent)

    async def send(self, account: Account, call: ModelCall, send: Send) -> ChatResult:
        """Sends the call once the budget covers it."""
        estimate = self._estimate(call) if self._is_limited else Amount()
        while not self._reserve(account, call, estimate):
            with call.meter.clock.paused():
                await asyncio.sleep(POLL_SECONDS)
        paid = Amount()
        try:
            result = await send()
            paid = Amount(call.bill(result).tokens, call.bill(result).cost or 0)
            return result
        finally:
            with self._lock:
                account.calls_under_way.remove(estimate)
                account.paid = _sum([account.paid, paid])
                if paid.tokens:
                    self._dearest_call = _larger(self._dearest_call, paid)

    def _reserve(self, account: Account, call: ModelCall, estimate: Amount) -> bool:
        with self._lock:
            if account not in self._open:
                raise RunStopped("The episode is over.")  # Its thread has outlived it.
            if self._is_limited and call.meter.role != "judge":
                self.check()
                under_way = [each for other in self._open for each in other.calls_under_way]
                may_pass = account is self._open[0] or not call.can_wait
                if not (may_pass or self._covers([*under_way, estimate])):
                    return False
            account.calls_under_way.append(estimate)
            return True

    def _estimate(self, call: ModelCall) -> Amount:
        """By the length of its prompt with no cache, and never less than the dearest call so far."""
        chars = sum(len(message.text) for message in call.messages) + len(str(call.options))
        use = TokenUse(model=call.name, input=chars // CHARS_PER_TOKEN, output=0)
        cost = dollars(use, call.tariff.price()) or 0
        return _larger(self._dearest_call, Amount(use.input, cost))

    def paid(self) -> Amount:
        """Over all the run's starts, with the episodes under way."""
        return _sum([Amount(self._spent.tokens, self._spent.cost), *(each.paid for each in self._open)])

    def _covers(self, expected: list[Amount]) -> bool:
        total = _sum([self.paid(), *expected])
        return total.tokens < self._limits["run_tokens"] and total.cost < self._limits["run_cost"]


def with_usual_budget(cohort: Cohort, suite: Suite, stored: Manifest | None, cap: float | None) -> Cohort:
    """Settles the limits that the cohort file did not choose: the suite's, a built-in cohort's, and `cap`.

    A `stored` run that began under other usual limits keeps them, so that it can be resumed after an upgrade.
    """
    limits: dict[str, Any] = {
        name: limit
        for name, limit in suite.usual_budget.items()
        if name not in cohort.budget.model_fields_set
    }
    if cohort.folder == BUILT_IN.resolve():
        limits |= cohort.budget.model_dump(exclude_unset=True, exclude=RUN_LIMITS)
        if "cost" in limits and not Tariff(cohort.model.name).price():
            limits["cost"] = None  # A built-in cohort cannot be given a price.
    if stored:
        then = stored.cohort["budget"]
        # Up to 0.2, a file that gave only `agent_seconds` was also held to the default of `seconds`.
        kept = [*limits, "seconds"] if then.get("agent_seconds") == cohort.budget.seconds else limits
        limits = {name: with_one_time_limit(then).get(name) for name in kept}
    limits["run_cost"] = None if cap == inf else cap or cohort.budget.run_cost
    return cohort.model_copy(update={"budget": cohort.budget.model_copy(update=limits)})


def _sum(amounts: Iterable[Amount]) -> Amount:
    return Amount(*map(sum, zip(*amounts, strict=True)))


def _larger(one: Amount | None, other: Amount) -> Amount:
    return Amount(max(one.tokens, other.tokens), max(one.cost, other.cost)) if one else other
