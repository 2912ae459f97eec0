"""What one party to an episode has spent, and whether it may go on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from threading import Lock
from typing import Literal

from handoff_gate_cohorts.settings import Budget
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import TokenUse
from handoff_gate_harness.clock import Clock
from handoff_gate_harness.errors import EpisodeStopped
from handoff_gate_harness.models.prices import Bill

Role = Literal["agent", "user", "judge"]
GRACE_SECONDS = 1
EMBEDDINGS = (
    "An embedding model was called, and its use cannot be metered. Those episodes have no cost, their tokens "
    "are only the chat models', and budgets do not count the embeddings."
)
STRAY_CALL = (
    "A model was called from a thread that belongs to no episode, so the episodes that were under way have "
    "no tokens and no cost. To have it metered, use a ThreadPoolExecutor in place of a bare Thread."
)
_SPENDING_LIMITS = ("tokens", "run_tokens", "cost", "run_cost")


class CallRefused(EpisodeStopped):
    """A model call that was never sent."""


@dataclass
class Tally:
    """Tokens and dollars. The `known_` sums leave out the calls that lacked usage or a price."""

    tokens: int | None = 0
    cost: float | None = 0.0
    known_tokens: int = 0
    known_cost: float = 0.0

    def add(self, bill: Bill) -> None:
        self.known_tokens += bill.tokens
        self.known_cost += bill.cost or 0
        self.tokens = None if None in (bill.use, self.tokens) else self.known_tokens
        self.cost = None if None in (bill.cost, self.cost) else self.known_cost


class Meter:
    """Every model call reports here, so budgets hold for any graph. They are checked before each call.

    A planner and its workers share one meter, and so one budget.
    """

    def __init__(self, budget: Budget, role: Role = "agent") -> None:
        self.budget, self.role = budget, role
        self.clock = Clock()
        self.used = Tally()
        """What the calls would have cost had none been reused. The episode's budgets count this."""
        self.paid = Tally()
        """What was really paid. The run's budgets count this."""
        self.halt: Exception | None = None
        """Why the episode must end. It is kept here because a graph may swallow the exception."""
        self.calls = self.calls_in_flight = self.retries = self.reused_replies = self.unseen_calls = 0
        self.last_reply_at = 0.0
        """The clock's reading when the latest call ended."""
        self.models: dict[str, int] = {}
        """Each model that was called, with the depth of the outermost graph that called it."""
        self.offered_tools: set[str] = set()
        self.holes: set[str] = set()
        """Why some use is unknown, in sentences for the report."""
        self.uses: dict[tuple[str, bool], TokenUse] = {}
        """By the model, and by whether the replies were reused."""
        self._lock = Lock()  # a user's graph may call models from threads

    def stop(self, error: Exception) -> Exception:
        """Remembers the first reason to end the episode, and returns it."""
        self.halt = self.halt or error
        return self.halt

    def deadline(self, limit: float) -> float:
        """The reading of the clock at which work is cancelled. A slow model is left to its own time-out."""
        if self.calls_in_flight:
            return inf
        # A reply that comes late gets a moment to be acted on, so that no race decides its fate.
        return limit if self.last_reply_at < limit else self.last_reply_at + GRACE_SECONDS

    def check_budget(self) -> None:
        for name, spent, limit in (
            ("tokens", self.used.known_tokens, self.budget.tokens),
            ("cost", self.used.known_cost, self.budget.cost),
            ("time", self.clock.seconds, self.budget.seconds),
        ):
            if limit is not None and spent >= limit:
                self.stop(budget_spent(name, limit))

    @contextmanager
    def call(self) -> Iterator[None]:
        """Admits one model call, or raises why not."""
        with self._lock:
            self.check_budget()
            if self.calls >= self.budget.model_calls:
                self.stop(budget_spent("model_calls", self.budget.model_calls))
            if self.halt:
                raise CallRefused("halted", str(self.halt))
            self.calls += 1
            self.calls_in_flight += 1
        try:
            yield
        finally:
            with self._lock:
                self.calls_in_flight -= 1
                self.last_reply_at = self.clock.seconds

    def add_model(self, name: str, depth: int) -> None:
        with self._lock:
            self.models[name] = min(depth, self.models.get(name, depth))

    def add_unseen_call(self) -> None:
        """A graph called a provider's client itself. The call counts, but what it used is unknown."""
        with self.call():
            self.add_usage(Bill())
            self.unseen_calls += 1
        self._refuse_limits("a provider is called without a LangChain chat model; use one")
        if self.halt:
            raise self.halt

    def add_stray_call(self) -> None:
        """A model was called from a thread that may or may not be this party's."""
        self.holes.add(STRAY_CALL)
        self.add_usage(Bill())
        self._refuse_limits("a model is called from a bare Thread; use a ThreadPoolExecutor")

    def add_embeddings(self) -> None:
        """Budgets go on counting the chat models, or no app that retrieves could have a cap."""
        with self._lock:
            self.holes.add(EMBEDDINGS)
            self.used.cost = self.paid.cost = None

    def add_retry(self) -> None:
        with self._lock:
            self.retries += 1

    def add_usage(self, bill: Bill, *, reused: bool = False) -> None:
        with self._lock:
            self.used.add(bill)
            if bill.use:
                self._add_use(bill.use.model_copy(update={"role": self.role, "reused": reused}))
            if reused:
                self.reused_replies += 1
            else:
                self.paid.add(bill)

    def _add_use(self, use: TokenUse) -> None:
        total = self.uses.setdefault((use.model, use.reused), use)
        if total is not use:
            for count in ("input", "cache_read", "cache_write", "output"):
                setattr(total, count, getattr(total, count) + getattr(use, count))
            is_listed = total.listed_cost is not None and use.listed_cost is not None
            total.listed_cost = (total.listed_cost or 0) + (use.listed_cost or 0) if is_listed else None

    def require_countable(self, model: str, bill: Bill) -> None:
        """Stops the run if a budget cannot count this reply, since it would then never be reached."""
        if bill.use is None:
            self._refuse_limits(f"'{model}' sent a reply without its usage; have its server send that")
        elif bill.cost is None:
            cause = f"'{model}' has no known price; add [prices.\"{model}\"] to the cohort file"
            self._refuse_limits(cause, ("cost", "run_cost"))

    def _refuse_limits(self, cause: str, names: tuple[str, ...] = _SPENDING_LIMITS) -> None:
        if limits := " and ".join(name for name in names if getattr(self.budget, name)):
            lift = " A cap is lifted with --max-cost inf." if self.budget.run_cost else ""
            self.stop(InputError(f"The budget {limits} cannot be kept: {cause}, or remove the budget.{lift}"))


def token_use(*meters: Meter) -> list[TokenUse] | None:
    """What the meters have counted, by model. None if that is not all that they used."""
    if any(meter.used.tokens is None or meter.holes for meter in meters):
        return None
    return [use for meter in meters for _, use in sorted(meter.uses.items())]


def budget_spent(name: str, limit: float) -> EpisodeStopped:
    return EpisodeStopped(
        f"budget_{name}", f"The episode's {name.replace('_', ' ')} budget of {limit:g} is spent."
    )
