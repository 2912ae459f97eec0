"""The protocol between the runner and a suite of tasks."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import WAITING_FOR_HUMAN

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.tools import BaseTool

    from handoff_gate_harness.models.calls import Step


@dataclass(frozen=True)
class Task:
    """Names one task of a `Suite`. Its content belongs to the `Environment` that the suite opens for it.

    Example:
        ```python
        def tasks(self, selection):
            return [Task(order, version="2") for order in selection or ["A1", "B2"]]
        ```
    """

    id: str
    """A name that no other task of the suite has, in any letter case."""
    version: str | None = None
    """Change this whenever the task's content changes, so that old and new episodes are not mixed."""
    scenario: str | None = None
    """A group of related tasks. A report also counts the groups in which every task passed."""
    split: str | None = None
    """The part of the data that the task is from, such as `dev`."""
    stratum: str | None = None
    """The task's kind or level. A delegation study divides each stratum between its two stages."""


@dataclass(frozen=True)
class Verdict:
    """A judge's answer on one episode. Only `success` ranks arms, and the rest explains it.

    Example:
        ```python
        async def judge(self, answer):
            problems = [] if self.refunds == ["A1"] else [f"The refunds were {self.refunds}."]
            return Verdict(success=not problems, failed_tests=problems)
        ```
    """

    success: bool
    """Whether the episode passed."""
    pass_percentage: float | None = None
    """The share of the task's tests that passed, from 0 to 100."""
    num_tests: int | None = None
    """How many tests the task has."""
    failed_tests: Sequence[str] = ()
    """A sentence for each test that failed. Reports show them as the reason."""
    claimed_success: bool | None = None
    """Whether the agent told the environment that it had succeeded, where it has a way to."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Any JSON that the suite wants kept in the record."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """Further named scores. Reports show each arm's mean as a diagnostic."""


class CannotTell(Exception):
    """The default judge gives no verdict, since it would be a guess. The message says why."""


@dataclass(frozen=True)
class CallMade:
    """One tool call, by any agent of an episode, as a judge sees it."""

    name: str
    args: Any
    result: Any
    """Decoded where it is JSON. None when the call got no answer."""
    failed: bool
    ran: bool = True
    """False for a call that a model asked for, but that was rejected, blocked or still waits for approval."""


def asked_for(judge: Callable[..., Any], names: Collection[str]) -> list[str]:
    """Which of `names` a judge takes after the answer. A parameter with a value of its own keeps that."""
    try:
        _, *others = inspect.signature(judge).parameters.values()
    except ValueError:  # A built-in, such as `bool`, has no signature.
        return []
    open_ones = (each.name for each in others if each.default is None or each.default is each.empty)
    return [name for name in open_ones if name in names]


class Environment(ABC):
    """One task, opened for one episode: what the user asks, the agent's tools, and the judge.

    A subclass sets `instruction` and `tools`, and defines `judge`. For several user turns, it also overrides
    `reply`.

    Example:
        ```python
        class Till(Environment):
            def __init__(self, order):
                self.order, self.refunds = order, []
                self.instruction = f"Refund order {order}."
                self.tools = [StructuredTool.from_function(self.refund, description="Refund an order.")]

            def refund(self, order: str) -> str:
                self.refunds.append(order)
                return "Refunded."

            async def judge(self, answer):
                return Verdict(success=self.refunds == [self.order])
        ```
    """

    instruction: str
    """What the user asks for."""
    tools: Sequence[BaseTool] = ()
    """The agent's tools. They are read again before each user turn, so `reply` may change them."""
    guidance: str = ""
    """How to work in this suite. It joins the system prompt, and says nothing about the task."""
    user_model: BaseChatModel | None = None
    """Set by the runner before `begin` when the suite `needs_user`. Its cost is kept apart."""
    graph_input: Mapping[str, Any] = MappingProxyType({})
    """The task as fields, for a user's graph whose state has them. `messages` come before the instruction."""
    graph_config: Mapping[str, Any] = MappingProxyType({})
    """The task's own `configurable` values and runtime context, over those of the arm."""
    judge_can_recover: bool = True
    """Whether it is worth asking the judge again after an outage."""

    @property
    def tools_may_change(self) -> bool:
        """Whether `reply` could change the tools. If so, the agent gets `call_tool` to reach new ones."""
        return type(self).reply is not Environment.reply

    async def begin(self) -> str:
        """Returns the first user message, which by default is `instruction`."""
        return self.instruction

    async def reply(self, answer: str) -> str | None:
        """Returns the user's next message after the agent's `answer`, or `None` to end the episode."""
        return None

    @abstractmethod
    async def judge(self, answer: str | None) -> Verdict:
        """Gives the verdict. It is called after every episode, whatever stopped it.

        Add the parameter `tool_calls` or `state` to be given the calls or the graph's final state.

        Args:
            answer: The agent's last reply, or `None` if it gave none.
        """

    def judge_needs(self) -> Collection[str]:
        """Which of `tool_calls`, `state` and `model` the judge is to be given."""
        return asked_for(self.judge, ("tool_calls", "state"))

    def rules_out_a_pass(self, stop_reason: str | None) -> bool:
        """Whether an episode that ended in this way fails, whatever the judge says."""
        return stop_reason == WAITING_FOR_HUMAN


class FixedTurns(Environment):
    """An environment whose user says the same things in the same order, whatever the agent answers."""

    def __init__(self, turns: Sequence[str]) -> None:
        self.instruction, *self._later_turns = turns

    @property
    def tools_may_change(self) -> bool:
        return False

    async def reply(self, answer: str) -> str | None:
        return self._later_turns.pop(0) if self._later_turns else None


class Suite(ABC):
    """A source of tasks, each with a world of its own. Write one where side effects decide the verdict.

    It is constructed with the cohort's `[suite_options]` as keyword arguments. The runner calls `check`,
    `prepare` and `tasks`, then `open` for each episode, and `close` at the end. Only `tasks` and `open` must
    be defined. Raise `InputError` for bad input, and `InfrastructureError` for a broken server.

    Example:
        ```python
        class Refunds(Suite):
            isolated = True

            def tasks(self, selection):
                return [Task(order) for order in selection or ["A1", "B2"]]

            @asynccontextmanager
            async def open(self, task):
                yield Till(task.id)
        ```
    """

    isolated: bool = False
    """Set this if its environments share nothing. Otherwise, episodes run one at a time."""
    needs_user: bool = False
    """Whether environments need a `user_model` to play the user."""
    notes: Sequence[str] = ()
    """Sentences that every report on this suite must carry."""
    warnings: Sequence[str] = ()
    """Sentences about the suite's input, which are printed before the run and also join the `notes`."""
    usual_budget: Mapping[str, int] = MappingProxyType({})
    """The limits that its tasks need, which stand in for the defaults of a cohort's `[budget]`."""
    published_tokens: Mapping[str, int] = MappingProxyType({})
    """What an episode has used in a published study, by task id. A dry run estimates the cost from it."""
    episode_megabytes: int = 0
    """The memory that one open environment takes in processes of its own."""
    judge_name: str | None = None
    """Which judge gives the verdicts, where the cohort file has a choice."""
    settles_doubts: bool = False
    """Whether its judge can decide the stored answers on which the default judge could not tell."""
    source_fingerprint: str | None = None
    """A digest of the code of a user's suite, by which a resume notices an edit."""
    is_test: bool = False
    """Whether every task must pass, so that the command fails without being given a check."""
    playback_note: str | None = None
    """Set if the suite stands in for every model and tool. It says what still runs."""
    model_steps: Sequence[Step] = ()
    """For such a suite, the steps that answer a model call in place of the run's own."""

    def fingerprints(self, task_id: str) -> dict[str, str]:
        """Digests of the user's code that bears on a task, by what a message should call each part."""
        return {"the suite": self.source_fingerprint} if self.source_fingerprint else {}

    def judges_from_storage(self, task: Task, agent_code: Sequence[object] = ()) -> bool:
        """Whether the answer and the trace are all that the judge needs, so that it can be asked later.

        `agent_code` holds the user's graph and middleware, whose live data a judge might read.
        """
        return False

    def judge_sees_shared_world(self, task: Task) -> bool:
        """Whether the judge might read what another episode wrote, as in a database."""
        return not self.isolated

    def case_of(self, task: Task) -> object:
        """What a `reset` or an `on_interrupt` function is given as the case."""
        return task

    def check(self, selection: Sequence[str], *, scripted: bool) -> None:
        """Reject what can be rejected before any slow set-up."""
        return

    def check_script(self, variant: str | None) -> None:
        """Reject a `scripted:<variant>` that does not exist, also before any slow set-up."""
        return

    def prepare(self, selection: Sequence[str], progress: Callable[[str], None]) -> None:
        """Install, download or generate what `selection` needs, naming each step to `progress`."""
        return

    @abstractmethod
    def tasks(self, selection: Sequence[str]) -> list[Task]:
        """Returns the tasks to play.

        Args:
            selection: The cohort's `tasks` list. An empty one selects them all.
        """

    @abstractmethod
    def open(self, task: Task) -> AbstractAsyncContextManager[Environment]:
        """A fresh environment that shares no state with any other."""

    def scripted_model(self, task: Task, variant: str | None) -> BaseChatModel:
        """The model behind the spec `scripted` or `scripted:<variant>`. A user's is the variant `user`."""
        raise InputError(f"The scripted model has no script for {task.id}; name a real one with --model.")

    async def close(self) -> None:
        """Stop whatever the suite started."""
        return
