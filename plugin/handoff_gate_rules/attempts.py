"""What the gate knows of one call for a worker: what was asked, how it ended, and what the worker wrote."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from handoff_gate_rules.goals import Goal, split_worker
from handoff_gate_rules.values import as_json, canonical, digest, json_object

FOLLOW_UP = "follow_up"
"""The argument with which the planner answers a block. The gate adds it to a tool, and takes it off again."""
_EMPTY_FOLLOW_UPS = ("", "none", "null", "false", "no", "n/a")

Content = str | list[str | dict[Any, Any]]

Kind = Literal["launch", "return", "refusal", "stop"]
LaunchReason = Literal["succeeded", "handed_off", "failed", "rejected", "raised", "cancelled"]
ReturnReason = Literal["duplicate", "recovered"]
BlockReason = Literal[
    "possible_duplicate",
    "may_have_acted",
    "outcome_unknown",
    "too_many_failures",
    "too_many_jobs",
    "worker_cap",
]
StopReason = Literal["finished", "too_many_replays", "repeated_write"]
OtherRefusal = Literal["twin_failed", "tools_unavailable", "invalid_call", "declined", "gate_error"]
Reason = Literal[LaunchReason, ReturnReason, BlockReason, OtherRefusal, StopReason]
"""How an attempt ended, as its event reports it."""

State = Literal[Reason, "asked", "twin", "running", "paused", "died", "withdrawn", "own_call"]
"""
- `"asked"`: nothing has been decided yet.
- `"twin"`: it waits for the result of an equal call in its message.
- `"running"` and `"paused"`: its worker has not ended.
- `"died"`: it was running in a process that is gone.
- `"withdrawn"`: it did not happen after all.
- `"own_call"`: it is no call for a worker. The planner itself has changed or written something.
"""

_KINDS: Mapping[str, Kind] = {
    **dict.fromkeys(get_args(LaunchReason), "launch"),
    **dict.fromkeys(get_args(ReturnReason), "return"),
    **dict.fromkeys(get_args(StopReason), "stop"),
}
_LAUNCHES = frozenset({"running", "died", *get_args(LaunchReason)})
_BLOCKS = frozenset({"duplicate", *get_args(BlockReason)})


def kind_of_event(reason: State) -> Kind:
    return _KINDS.get(reason, "refusal")


@dataclass(kw_only=True, eq=False)
class Write:
    """A call of a tool that must not act twice. It holds digests, and none of the call's arguments."""

    key: str = ""
    """Names it within the turn: its identity, and a number among the writes that have the same."""
    tool: str
    identity: str
    """A digest of all its arguments, or of those that the app has named."""
    outside_text: str = ""
    """A digest of its arguments without their free text."""
    echoes: list[str] = field(default_factory=list)
    """Digests of the words of its job's goal that it holds outside free text."""
    text_echoes: list[str] = field(default_factory=list)
    """The same for its free text."""
    call: str = ""
    """A digest of the tool call's id."""
    status: Literal["sending", "done", "unknown", "failed"] = "sending"
    content: str | None = None
    """The tool's answer. Only `WriteOnce` keeps it."""


@dataclass(kw_only=True, eq=False)
class StoppedWrite:
    tool: str
    outside_text: str
    earlier: str
    """The key of the write that it would have repeated."""
    is_identical: bool
    """Whether both the goals and the arguments were the same."""
    identity: str = ""
    is_resent: bool = False
    """Whether it is a variant of a write that the worker had just been told not to send."""


@dataclass(kw_only=True, eq=False)
class Attempt:
    """One call for a worker. It starts as what the planner asked, and is filled in as the call goes on."""

    key: str
    """Names it within the turn, as "message/call". A further try of the same call adds "~" and a number."""
    tool: str
    goal: str = ""
    """The call's arguments as JSON, without `follow_up`."""
    fingerprint: str = ""
    """Equal for the same worker and the same goal."""
    job: str = ""
    """What `job=` gave for the call."""
    follow_up: str = ""
    """A digest of what the planner said in `follow_up`, or "" if it said nothing."""
    is_payload: bool = False
    """Whether code made the call, so that only an equal one is the same job and nobody can answer a block."""

    reason: State = "asked"
    content: Content | None = None
    """The worker's answer, or None if it is not at hand."""
    answers: str = ""
    """The fingerprint of the blocked call that this one's `follow_up` has released."""
    origin: str = ""
    """The fingerprint of the failed attempt that this one retries in other words."""
    is_twin: bool = False
    """Whether it gets the result of an equal call in its message."""
    is_lost: bool = False
    """Whether the gate has kept back work that, as far as it knows, was never done."""
    is_pending: bool = False
    """Whether its work is still going on: the worker said so, or its thread has outlived its turn."""

    is_watched: bool = False
    """Whether the gate saw all that the worker did. Otherwise the job is unseen."""
    has_changed: bool = False
    """Whether the worker called a tool that is not a read."""
    acted: list[str] = field(default_factory=list)
    """For a worker that did not finish, the tool calls that make it unsafe to run again."""
    writes: dict[str, Write] = field(default_factory=dict)
    stopped: list[StoppedWrite] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    """What the gate's host keeps beside the rules, such as where a node sent the graph next."""

    is_inherited: bool = False
    """Whether it belongs to the turn before this one, which was cut off."""

    # The rest holds only in this process, and is never stored.
    position: int = 0
    has_new_input: bool = False
    """For a call with no goal, whether anything has come in since its worker's last result."""
    follows_other_work: bool = False
    """Whether the host knows of work since the job's last result that the turn's attempts do not show."""
    is_undelivered: bool = False
    """Whether it succeeded and this conversation never got the result."""
    output: Any = None
    """All that the worker returned, for as long as another try of the call may need it."""

    def __post_init__(self) -> None:
        self.step = self.key.partition("/")[0]
        """Shared by the attempts of one planner message."""

    @classmethod
    def of_call(cls, key: str, tool: str, arguments: Mapping[str, Any], job: str = "") -> "Attempt":
        """The attempt for a tool call that a planner has made."""
        goal = as_json({name: value for name, value in arguments.items() if name != FOLLOW_UP})
        said = " ".join(str(arguments.get(FOLLOW_UP)).lower().split())
        attempt = cls(key=key, tool=tool, goal=goal, job=job)
        attempt.follow_up = "" if said in _EMPTY_FOLLOW_UPS else digest(said, 6)
        attempt.worker, attempt.words = worker, words = _read_goal(tool, goal)
        attempt.fingerprint = digest(f"{worker}\n{words.spelling}" if words else f"{tool}\n{goal}")
        return attempt

    @classmethod
    def of_payload(cls, key: str, tool: str, arguments: Mapping[str, Any], job: str = "") -> "Attempt":
        """The attempt for a call that code has made, such as a `Send`."""
        fingerprint = digest(as_json([tool, canonical(arguments)]))
        return cls(
            key=key, tool=tool, goal=as_json(arguments), fingerprint=fingerprint, job=job, is_payload=True
        )

    def as_try(self, key: str) -> "Attempt":
        """A copy of what was asked, for one try of the call. It need not read the goal again."""
        attempt = copy(self)
        attempt.key, attempt.acted, attempt.writes, attempt.stopped, attempt.notes = key, [], {}, [], {}
        return attempt

    def is_same_job(self, other: "Attempt") -> bool:
        """For two attempts with one key from `job=`, or with none: whether they surely ask for one thing."""
        return bool(self.job) or self.fingerprint == other.fingerprint or self.goal == other.goal

    @cached_property
    def worker(self) -> str:
        """The tool, and the agent if an argument picks one, as in "task/researcher"."""
        return split_worker(self.tool, json_object(self.goal) or {})[0]

    @cached_property
    def words(self) -> Goal | None:
        """The goal, read word by word. It is None if the arguments were lost or cut."""
        return _read_goal(self.tool, self.goal)[1]

    @property
    def call_key(self) -> str:
        """Shared by all the tries of one call."""
        return self.key.partition("~")[0]

    @property
    def job_or_goal(self) -> str:
        return self.job or self.fingerprint

    @property
    def first_wording(self) -> str:
        """The fingerprint under which this attempt's job was first tried."""
        return self.origin or self.fingerprint

    @property
    def launched(self) -> bool:
        return self.reason in _LAUNCHES

    @property
    def succeeded(self) -> bool:
        return self.reason in ("succeeded", "handed_off", "recovered")

    @property
    def failed(self) -> bool:
        return self.reason in ("failed", "rejected", "raised", "invalid_call", "declined")

    @property
    def cut_off(self) -> bool:
        return self.reason in ("cancelled", "died")

    @property
    def held(self) -> bool:
        return self.reason in ("possible_duplicate", "may_have_acted")

    @property
    def blocked(self) -> bool:
        return self.reason in _BLOCKS

    @property
    def has_told_of_stops(self) -> bool:
        """Whether the planner has read that writes were stopped. A worker that raised gave no answer."""
        return bool(self.stopped) and not (self.reason == "raised" or self.cut_off)

    @property
    def only_read(self) -> bool:
        return self.is_watched and not self.has_changed


def _read_goal(tool: str, goal: str) -> tuple[str, Goal | None]:
    """An attempt's `worker` and `words`."""
    if (arguments := json_object(goal)) is None:
        return tool, None
    worker, rest = split_worker(tool, arguments)
    return worker, Goal(rest)
