"""What one episode has spent, and whether it may go on."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from langchain_core.messages import UsageMetadata

from handoff_gate_cohorts.settings import Budget, Price
from handoff_gate_graphs.errors import AgentBudgetSpent
from handoff_gate_harness.errors import EpisodeStopped


class CallRefused(EpisodeStopped):
    """A model call that was never sent."""


class AgentStopped(CallRefused, AgentBudgetSpent):
    """Ends the episode, unless a planner takes it as the failure of one worker."""


class Meter:
    """Sits at the model, so it holds for any graph. Budgets are checked before each call."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.halt: Exception | None = None
        """Why the episode must end. It is kept here because a graph may swallow the exception."""
        self.retries = 0
        self.calls_in_flight = 0
        self.offered_tools: set[str] = set()
        self.known_tokens = 0
        self.known_cost = 0.0
        self._cost_is_whole = True
        self._started = time.monotonic()
        self._lost_seconds = 0.0
        self._calls: Counter[str] = Counter()
        self._first_call_at: dict[str, float] = {}
        self._lock = Lock()  # a user's graph may call models from threads

    @property
    def cost(self) -> float | None:
        return self.known_cost if self._cost_is_whole else None

    @property
    def seconds(self) -> float:
        """Time used, less what failed attempts took: a provider's trouble is not the agent's."""
        return time.monotonic() - self._started - self._lost_seconds

    def start(self) -> None:
        """Opening the task is not the agent's time."""
        self._started = time.monotonic()

    def stop(self, error: Exception) -> Exception:
        """Remembers the first reason to end the episode, and returns it."""
        self.halt = self.halt or error
        return self.halt

    def check_episode(self) -> None:
        for name, spent, limit in (
            ("tokens", self.known_tokens, self.budget.tokens),
            ("cost", self.known_cost, self.budget.cost),
            ("time", self.seconds, self.budget.seconds),
        ):
            if limit is not None and spent >= limit:
                self.stop(
                    EpisodeStopped(f"budget_{name}", f"The episode's {name} budget of {limit} is spent.")
                )

    @contextmanager
    def call(self, agent: str) -> Iterator[None]:
        """Admits one model call by `agent`, or raises why not."""
        with self._lock:
            self.check_episode()
            if self.halt:
                raise CallRefused("halted", str(self.halt))
            self._check_agent(agent)
            self._calls[agent] += 1
            self.calls_in_flight += 1
        try:
            yield
        finally:
            with self._lock:
                self.calls_in_flight -= 1

    def add_retry(self, seconds: float) -> None:
        with self._lock:
            self.retries += 1
            self._lost_seconds += seconds

    def add_usage(self, usage: UsageMetadata | None, price: Price | None) -> None:
        with self._lock:
            self.known_tokens += usage["total_tokens"] if usage else 0
            if usage and usage["total_tokens"] and price:
                self.known_cost += _dollars(usage, price)
            else:
                self._cost_is_whole = False

    def _check_agent(self, agent: str) -> None:
        if self._calls[agent] >= (calls := self.budget.model_calls):
            raise AgentStopped("budget_model_calls", f"The agent used its {calls} model calls.")
        used = self.seconds - self._first_call_at.setdefault(agent, self.seconds)
        if (seconds := self.budget.agent_seconds) and used >= seconds:
            raise AgentStopped("budget_time", f"The agent used its {seconds:g} seconds.")


def _dollars(usage: UsageMetadata, price: Price) -> float:
    cached = usage.get("input_token_details", {}).get("cache_read") or 0
    cached_price = price.input if price.cached_input is None else price.cached_input
    fresh = usage["input_tokens"] - cached
    return (fresh * price.input + cached * cached_price + usage["output_tokens"] * price.output) / 1e6
