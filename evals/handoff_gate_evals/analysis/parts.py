"""Model calls, tool calls and spawn attempts. They link to each other, so they share a file."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from handoff_gate_evals.analysis.endings import reports_failure
from handoff_gate_evals.analysis.tree import Node
from handoff_gate_evals.analysis.usage import NO_TOKENS, Tokens, is_cache_hit, read_tokens
from handoff_gate_evals.traces.json_text import as_text, decoded
from handoff_gate_evals.traces.model import Observation
from handoff_gate_rules.attempts import FOLLOW_UP
from handoff_gate_rules.goals import split_worker
from handoff_gate_rules.results import Ending
from handoff_gate_rules.tools import ToolKind

Role = Literal["single", "planner", "worker", "peer"]
Outcome = Literal["worker", "gate_return", "refusal", "unknown", "paused"]
Evidence = Literal["same_goal", "same_write", "gate_return", "nothing_new"]
Fate = Literal["unsent", "done", "failed", "unknown", "stopped"]
"""What came of a call that is no read. One that raised has an unknown outcome, and a gate stops a write."""
Doubt = Literal["changed_since", "answers", "same_path"]

PEER_TOOL = "call_model"
HANDOFF_PREFIX = "transfer_to_"
OVER_TOOL_NAMES = re.compile(
    r"tools?[_ ](\S+ )?(is |are )?(unavailable|not (available|registered|found))"
    r"|(unknown|unregistered|unavailable) tools?",
    re.IGNORECASE,
)
_UNKNOWN_TOOL = re.compile(r"No tool named '|Error: \S+ is not a valid tool")
_PLACEHOLDER = re.compile(r"\[(HIDDEN|REDACTED|MASKED)([:_ ][^\]]{0,80})?\]")
_QUESTION = re.compile(
    r"ask_?(a_)?(clarifying_?|user_?|followup_)?question|ask_?(the_)?(human|user)|ask_(for_)?clarification"
    r"|human(_assistance|_input)?|request_(human|user)_input",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class ToolRoles:
    """What the user says about tools, by name, where their shape or name would mislead."""

    spawns: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()


class _Part(Struct, eq=False):
    def __repr__(self) -> str:
        """Its fields link to the whole trace, which is too much to print."""
        return object.__repr__(self)


class Generation(_Part):
    """One model call."""

    node: Node
    observation: Observation
    tokens: Tokens | None
    """None is a telemetry hole. A call that failed, or that a cache answered, has zeros."""
    role: Role = "single"
    worker: "Spawn | None" = None
    """The innermost spawn whose worker made this call."""
    calls: "list[ToolCall]" = field(default_factory=list)
    wasted: bool = False
    """A planner's turn spent on spawn attempts for work that had already succeeded."""
    is_summed: bool = False
    """Whether it is an agent's span, which stands for all of that agent's model calls."""
    is_blind: bool = False
    """Whether the trace leaves out what the model answered."""

    @classmethod
    def of(cls, node: Node) -> "Generation":
        seen = node.observation
        tokens = NO_TOKENS if is_cache_hit(seen.usage) else read_tokens(seen.usage)
        if seen.level == "ERROR":
            return cls(node, seen, tokens or NO_TOKENS)
        return cls(node, seen, tokens, is_blind=seen.output is None)


class ToolCall(_Part):
    """What a model asked for, joined to the span that ran and the answer that came back."""

    name: str
    id: str | None
    args: Any
    node: Node
    """Where it shows best: its span, or else the model call that asked for it."""
    generation: Generation | None = None
    """None when the trace holds the span but not the request."""
    span: Node | None = None
    """None when it was blocked, named no tool, or tools are not traced."""
    result: Any = None
    """Decoded where it is JSON. None when the trace holds no answer."""
    is_error: bool = False
    """The tool raised, or answered with an error status."""
    worker: "Spawn | None" = None
    """The innermost spawn whose worker made this call."""
    kind: ToolKind | Literal["delegation"] = "unknown"
    """What a second call would do. A delegation launches a worker or hands off."""
    fate: Fate = "unsent"
    key: bytes | None = None
    """For a call that is no read, its tool and arguments. None where the trace hides them."""
    original: "ToolCall | None" = None
    """The earlier call that it was, or would have been, a second run of."""
    doubt: Doubt | None = None
    """Why this write and its `original` may not be one thing done twice."""
    gate_would_stop: bool = False
    """Whether a gate with its default options would have kept it from being sent."""
    is_handoff: bool = False
    """Whether it is named like a handoff."""

    def __post_init__(self) -> None:
        # tau's tool of this name passes the conversation to a person.
        self.is_handoff = self.name.startswith(HANDOFF_PREFIX) and self.name != "transfer_to_human_agents"

    @property
    def repeats(self) -> "ToolCall | None":
        """For a write that was done twice, the first."""
        first = None if self.doubt else self.original
        return first if first and self.kind == "write" and self.fate == first.fate == "done" else None

    @property
    def may_repeat(self) -> "ToolCall | None":
        """The first, where the tool may not act, a call may not have gone through, or both are wanted."""
        return self.original if self.fate == "done" and not self.repeats else None

    @property
    def position(self) -> int:
        """The place in the tree where it was asked for."""
        return (self.generation.node if self.generation else self.node).index

    @property
    def failed(self) -> bool:
        return self.is_error or reports_failure(self.result)

    @property
    def has_raised(self) -> bool:
        """Whether the tool gave no answer of its own."""
        seen = self.span.observation if self.span else None
        return bool(seen and seen.level == "ERROR" and seen.output is None)

    @property
    def is_question(self) -> bool:
        return bool(_QUESTION.fullmatch(self.name))

    @property
    def is_unknown_tool(self) -> bool:
        return not self.span and isinstance(self.result, str) and bool(_UNKNOWN_TOOL.match(self.result))

    @property
    def placeholder(self) -> str | None:
        """The first redaction placeholder in the arguments."""
        found = _PLACEHOLDER.search(as_text(self.args))
        return found[0] if found else None


class Spawn(_Part):
    """One attempt to launch a worker. Where no tool call launched it, `call` is made from its span."""

    call: ToolCall
    event: Node | None = None
    """The gate's span for this attempt."""
    outcome: Outcome = "unknown"
    roots: list[Node] = field(default_factory=list)
    """The spans that hold the worker's own work."""
    is_graph_node: bool = False
    """Whether a graph's edge launched it, and no tool call."""
    caller: "Spawn | None" = None
    """The spawn whose worker made this attempt."""
    generations: list[Generation] = field(default_factory=list)
    """The worker's model calls, with those of any workers under it."""
    calls: list[ToolCall] = field(default_factory=list)
    """Their tool calls."""
    ending: Ending = "succeeded"
    """What the call's result says of how the worker ended."""
    succeeded: bool | None = False
    """None when a worker ran and the trace leaves out its result."""
    repeats: "Spawn | None" = None
    """The earlier spawn that succeeded at the same job."""
    evidence: Evidence | None = None
    """What shows that it repeats that job."""
    may_repeat: "Spawn | None" = None
    """An earlier spawn whose job this may be, where nothing shows either way."""
    gate_would: Literal["launch", "return", "hold"] = "launch"
    """What a gate with its default options would have done with this worker. A refusal counts as a hold."""

    # The rest is worked out from the call.
    worker: str = ""
    """The tool, with the agent that its arguments pick: "task/researcher"."""
    goal: Any = None
    """The other arguments. `follow_up` is the planner's word to the gate, and no part of the job."""
    is_peer: bool = False
    sees_goal: bool = False
    """False where the trace leaves out or masks the arguments. A handoff has none to show."""

    def __post_init__(self) -> None:
        self.worker, self.goal = self.call.name, (args := self.call.args)
        self.is_peer = self.call.name == PEER_TOOL
        self.sees_goal = self.call.is_handoff or (args is not None and not is_masked(args))
        if isinstance(args, dict):
            self.worker, self.goal = split_worker(self.call.name, self.arguments)
            self.goal.pop(FOLLOW_UP, None)

    @property
    def arguments(self) -> dict[str, Any]:
        """The call's arguments as the gate's rules take them. A peer's `name` picks the agent."""
        args = self.call.args
        if not isinstance(args, dict):
            return {} if args is None else {"goal": args}
        if self.is_peer:
            return {"agent" if name == "name" else name: value for name, value in args.items()}
        return args

    @property
    def writes(self) -> list[ToolCall]:
        """The writes that the worker, and those under it, made or tried."""
        return [call for call in self.calls if call.kind == "write" and call.fate != "unsent"]

    @property
    def node(self) -> Node:
        """Where the attempt shows best."""
        return self.call.span or self.event or self.call.node

    @property
    def reason(self) -> str | None:
        """The gate's word for its decision, or for how the worker ended."""
        return self.gate_says("reason") if self.is_gated else None

    @property
    def is_gated(self) -> bool:
        """Whether a gate decided on this attempt. One that only observed does not count."""
        return self.event is not None and self.gate_says("observed") not in ("true", "True")

    def gate_says(self, key: str) -> str | None:
        return event_field(self.event, key) if self.event else None

    @property
    def is_duplicate(self) -> bool:
        return self.outcome == "worker" and self.repeats is not None

    @property
    def is_possible_duplicate(self) -> bool:
        return self.outcome == "worker" and self.may_repeat is not None

    @property
    def lacked_tools(self) -> bool:
        """Whether it was refused over tool names."""
        if self.outcome != "refusal":
            return False
        return self.reason == "tools_unavailable" or bool(OVER_TOOL_NAMES.search(as_text(self.call.result)))

    @property
    def used_no_tool(self) -> bool:
        """Whether a worker reported success with no tool call. A peer is given no tools."""
        if not self.succeeded or self.is_peer:
            return False
        result = self.call.result
        if isinstance(result, dict) and type(result.get("tool_calls")) is int:
            return bool(result["tool_calls"] == 0)  # The worker's own count leaves out searching for tools.
        if not self.generations or [each for each in self.generations if each.calls or each.is_blind]:
            return False
        return not any(map(_holds_tool, self.roots))  # Its request may be masked, or come before a pause.


def _holds_tool(node: Node) -> bool:
    return any(child.observation.type == "TOOL" or _holds_tool(child) for child in node.children)


def event_field(event: Node, key: str) -> str | None:
    """The gate writes its decision both as metadata and as output, so that either will do."""
    value = event.observation.metadata.get(key)
    if not value and isinstance(output := decoded(event.observation.output), dict):
        value = output.get(key)
    return as_text(value) if value else None


def is_masked(value: object) -> bool:
    """Two values that were both hidden from the trace are not known to be equal."""
    if isinstance(value, dict):
        for item in value.values():
            if isinstance(item, str) and item and _is_mask(item):
                return True
    return isinstance(value, str) and _is_mask(value)


def _is_mask(text: str) -> bool:
    return not text.strip("*") or text.strip("<>[]_").lower() in ("redacted", "masked")
