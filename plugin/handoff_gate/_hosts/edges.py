"""Whether anything new has come in since a node's result. The gate does not see the graph's other nodes.

A node on a plain edge has no goal, so its input is the whole state. The gate cannot see a state's reducers
either, so it notes each value that the node's update may have left.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from handoff_gate._base.formats import KEY, capped
from handoff_gate._base.messages import Messages, messages_of
from handoff_gate._base.outputs import Output, fields_of, messages_in, other_updates
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.values import as_json, canonical, digest

_NAMES_A_JOB = re.compile(r"\W*([A-Z][a-z]+|\S+@\S+|[$\u20ac\xa3]\d[\d.,]*)\W*")
"""Any other number in a planner's message may only count its steps, or tell the time."""
_NOT_INPUT = ("messages", "remaining_steps", KEY)


def values_left(state: Any, output: Output) -> dict[str, list[str]]:
    """Digests of the possible values of each key. For "messages": the last one, and the planner's."""
    before, written = _values(state), other_updates(output)
    left = {key: [_digest(value)] for key, value in before.items()}
    for key, value in written.items():
        left[key] = [_digest(value)]
        with suppress(KeyError, TypeError):
            left[key].append(
                _digest(before[key] | value if isinstance(value, Mapping) else before[key] + value)
            )
    given = messages_of(state)
    last = [*given[-1:], *messages_in(output)[-1:]]
    left["messages"] = [_digest(last[-1].content) if last else "", _planner_mark(given[-1]) if given else ""]
    left["messages"] += [capped(given[-1].content)] if given and given[-1].type == "ai" else []
    return left


def has_changed(result: Attempt, state: Any) -> bool:
    if (left := result.notes.get("left")) is None:
        return False
    if any(_digest(value) not in left.get(key, ()) for key, value in _values(state).items()):
        return True
    last, planner, *asked = left["messages"]
    for message in reversed(messages_of(state)):
        if _digest(message.content) == last:
            return False
        is_routing = isinstance(message, AIMessage) and (
            not message.text or _planner_mark(message) == planner
        )
        if message.name != result.tool and (not is_routing or _is_another_job(message.text, asked)):
            return True
    return False


def follows_own_call(asked: Attempt, log: TurnLog, options: Options, messages: Messages) -> bool:
    """Whether the planner has used another node's tool, for more than a read, since the job's result."""
    with log.lock:
        results = [each for each in log.history.of_goal(asked) if each.succeeded]
        if not results:
            return False
        known = {each.call_key.partition("/")[2]: each for each in log.attempts()}
    has_acted = False
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            continue
        if (attempt := known.get(digest(message.tool_call_id, 6))) is results[-1]:
            return has_acted
        if attempt is None and message.name and message.status != "error":
            has_acted |= options.kind_of(message.name, None) != "read"
    return False


def _is_another_job(text: str, asked: Sequence[str]) -> bool:
    """Whether the planner has said the same as before but for a name, an address or an amount."""
    new, old = text.split()[1:], " ".join(asked).split()[1:]
    swapped = {word for pair in zip(new, old, strict=False) if pair[0] != pair[1] for word in pair}
    return len(new) == len(old) and bool(swapped) and all(map(_NAMES_A_JOB.fullmatch, swapped))


def _planner_mark(message: BaseMessage) -> str:
    """A planner is known by its name. With no name, only the same words again tell it from a critic."""
    return digest(message.name or message.text, 6) if isinstance(message, AIMessage) else ""


def _values(state: Any) -> dict[str, Any]:
    return {key: value for key, value in (fields_of(state) or {}).items() if key not in _NOT_INPUT}


def _digest(value: object) -> str:
    return digest(as_json(canonical(value)), 8)
