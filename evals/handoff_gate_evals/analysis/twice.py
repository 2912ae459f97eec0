"""The writes that one agent made twice, and the signs that two equal writes did not do one thing twice."""

import re
from collections import deque
from collections.abc import Hashable

from handoff_gate_evals.analysis.parts import Doubt, ToolCall
from handoff_gate_evals.analysis.turns import Turns
from handoff_gate_evals.traces.json_text import as_text
from handoff_gate_rules.tools import name_words
from handoff_gate_rules.values import leaves
from handoff_gate_rules.words import word_set

_ANSWERS = frozenset({"submit", "submit_answer"})
"""How coding agents hand in their work. They are asked to confirm it, or may try again."""
_UNDOES = re.compile(rb"cancel|delete|remove|revoke|\brm\b", re.IGNORECASE)
_WORD = re.compile(r"\b[^\W\d]+\b")
_TERM = re.compile(r"\w+(?:[-.:/]\w+)*")
"""A word, or an id such as `ORD-17`. No part of a date or a time is one."""
_OBSTACLES = word_set(
    "not cannot unable failed failure error invalid incorrect insufficient denied declined rejected refused "
    "unauthorized forbidden blocked unavailable exceeds exceeded expired must required verify already"
)
_LOOK_BACK = 50
"""How many other calls a repeated write is compared with. It keeps the work linear."""
_CREATES = re.compile("create|upload", re.IGNORECASE)
_PATH_NAMES = frozenset({"path", "filepath", "file_path", "filePath"})


def mark_own_repeats(calls: list[ToolCall], turns: Turns) -> None:
    """Links a write to the equal one that its own agent had already made in that turn, and not undone."""
    made: dict[Hashable, list[ToolCall]] = {}
    others: deque[ToolCall] = deque(maxlen=_LOOK_BACK)
    for call in calls:
        if call.fate != "done" or not call.key or call.name in _ANSWERS:
            continue
        if call.kind != "write":
            others.append(call)
        elif not call.repeats:
            tries = made.setdefault(name := (call.worker or turns.of(call), call.key), [])
            if not tries:
                tries.append(call)
                continue
            first, doubt = surest_original(call, tries)
            since = [each for each in others if each.position >= first.position]
            removals = [each for each in since if _UNDOES.search((each.key or b"")[:200])]
            if not any(_names_a_value(each, first) for each in removals):
                # An answer of its own, such as a new id, would show that there are now two.
                may_be_meant = call.result == first.result and any(_may_change(each, first) for each in since)
                may_be_meant |= any(_names_its_id(each, first, call) for each in removals)
                call.original = first
                call.doubt = "changed_since" if may_be_meant else doubt
            if call.doubt == "answers":  # Either may have been declined, so a third is compared with both.
                made[name] = [call, *tries[:_LOOK_BACK]]
            elif not call.repeats:
                made[name] = [call]


def surest_original(call: ToolCall, earlier: list[ToolCall]) -> tuple[ToolCall, Doubt | None]:
    """The first of `earlier`, unless that leaves a doubt and another does not: it may have been declined."""
    if doubt := _doubt_about(earlier[0], call):
        was_declined = _names_an_obstacle(as_text(earlier[0].result))
        for other in earlier[1:]:
            # Two equal answers may be two refusals. Two that differ, as receipts do, are two writes.
            is_another = was_declined or other.result != call.result
            if is_another and other.fate == "done" and not _doubt_about(other, call):
                return other, None
    return earlier[0], doubt


def _doubt_about(first: ToolCall, again: ToolCall) -> Doubt | None:
    """The sign, if there is one, that two writes which both seem to be done left one thing and not two."""
    if first.fate != "done" or again.fate != "done":
        return None
    has_path = isinstance(again.args, dict) and not _PATH_NAMES.isdisjoint(again.args)
    if has_path and first.key == again.key and _CREATES.search(again.name) and first.result == again.result:
        return "same_path"
    return "answers" if _may_be_turned_down(first, again) else None


def _may_be_turned_down(first: ToolCall, again: ToolCall) -> bool:
    """A tool words its successes alike, but may say no in any words, such as "Insufficient funds"."""
    if not (isinstance(first.result, str) and isinstance(again.result, str)):
        return False
    if first.result == again.result and not _names_an_obstacle(first.result):
        return False
    ours, theirs = _own_words(first), _own_words(again)
    are_unlike = 2 * len(ours & theirs) < min(len(ours), len(theirs))
    return are_unlike or not _OBSTACLES.isdisjoint(ours | theirs)


def _names_an_obstacle(answer: str) -> bool:
    return not _OBSTACLES.isdisjoint(_WORD.findall(answer[:200].lower()))


def _own_words(call: ToolCall) -> set[str]:
    """The words that an answer starts with, other than ids and those that it quotes from the call."""
    said, given = (_WORD.findall(text.lower()) for text in (call.result[:200], as_text(call.args)))
    return set(said).difference(given)


def _names_its_id(call: ToolCall, first: ToolCall, again: ToolCall) -> bool:
    """Whether a call may name the first of two equal writes. Its id is what only the first answer has."""
    first_answer, second_answer = (_TERM.findall(as_text(each.result)) for each in (first, again))
    ids = set(first_answer).difference(second_answer)
    # A bare number may as well be a quantity, unless its argument is named as an id.
    named = (value for name, value in leaves(call.args) if not value.isdecimal() or "id" in name_words(name))
    return not ids.isdisjoint(named)


def _may_change(call: ToolCall, write: ToolCall) -> bool:
    """`clear_cart` and `checkout_cart` name no product, but they share a word with `add_to_cart`."""
    shared = set(name_words(call.name)).intersection(name_words(write.name))
    return any(len(word) > 2 for word in shared) or (call.kind == "change" and _names_a_value(call, write))


def _names_a_value(call: ToolCall, write: ToolCall) -> bool:
    """Whether the call's arguments hold a value of the write, or of its result."""
    values = (value.encode() for _, value in leaves([write.args, write.result]) if len(value) > 2)
    return any(value in (call.key or b"") for value in values)
