"""Compares two goals: the same job, plainly another job, or unclear.

The two mistakes are not equal. Taking a rewording for another job repeats a side effect, while taking
another job for unclear costs the planner one turn. So "different" needs positive evidence, a swap of one
name, number or id for another, and everything else is "unclear".
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

from handoff_gate_rules.values import leaves
from handoff_gate_rules.words import CURRENCIES, FUNCTION_WORDS, Kind, Word, word_digests, word_set, words_of

Likeness = Literal["same", "different", "unclear"]

AGENT_ARGUMENTS = word_set(
    "subagent_type subagent subagent_name coworker co_worker agent agent_name agent_type agent_id "
    "worker worker_name worker_type specialist"
)
"""The arguments that pick an agent. They belong to the worker, and not to its goal."""

# Models change these freely from call to call, so another word in one of them is no other job.
_REMARKS = word_set(
    "note notes memo comment reason context priority urgency model timeout request_id idempotency_key "
    "attempt retry retries max_turns max_steps tools tool_names allowed_tools toolsets skills"
)
# Beside a longer brief, these only name the job for a display, or count its tries.
_LABELS = word_set(".label .title .description .summary .display_name .task_name .attempt .retry")
_COUNTER = re.compile(r"\b(attempt|retry|try) #?\d+\b")
_BRACKET = re.compile(r"[(\[]\w?|\w?[)\]]")
_FORMULA = re.compile(r"(?i)[)\]] ?([+*/%^&|x]|and |or )|([+*/%^&|]| x| and| or) ?[(\[]|[(\[][^][()]*[(\[]")
"""Brackets that nest or touch an operator are no punctuation: "(1 + 2) * 3" is not "1 + (2 * 3)"."""
MOST_MARKS = 200
"""In a goal with more names and numbers than this, one that is swapped proves nothing."""
# A name after one of these usually says how or where a job is done, and not which job it is.
_BEFORE_A_MEANS = frozenset({"via", "through", "using", "use", "with", "on", "in", "at", "by", "the"})
# German gives every noun a capital, so a word after one of these is no name.
_GERMAN_ARTICLES = word_set("der die das den dem des ein eine einen einem einer")
_PLACE_IN_LIST = re.compile(r"\.\d+")
_NO_WORD = Word("", "", (), None)


class _Mark(NamedTuple):
    """A name, date, number or id in a goal, with the words on either side of it."""

    kind: Kind
    value: str
    pieces: tuple[str, ...]
    before: str
    after: str = ""
    is_lone: bool = False


class Goal:
    """The arguments of a spawn, without the one that picks the agent.

    Attributes:
        spelling: Equal for the same goal, whatever its spacing, punctuation and the case of ordinary words.
            The brackets of a formula count.
        brief: The same without a display label or a counter such as "attempt 2".
        words: Its words, each in its plain form.
        pieces: Each word, and each part of an id.
        marks: Its names, dates, numbers and ids.
    """

    def __init__(self, arguments: Mapping[str, object]) -> None:
        self.words: list[str] = []
        self.pieces: set[str] = set()
        self.marks: list[_Mark] = []
        fields, brackets = [], []
        for path, text in leaves(dict(arguments)):
            words, starts = words_of(text)
            if words:
                brackets += (
                    _BRACKET.findall(text) if ("(" in text or "[" in text) and _FORMULA.search(text) else []
                )
                fields.append((path, " ".join([word.spelling for word in words])))
                self.words += [word.plain for word in words]
                self.pieces.update(*[word.pieces for word in words])
                self.marks += _marks(words, starts) if len(words) > 1 else _lone_mark(path, words[0])
        self.pieces.update(self.words)
        self.spelling = "\n".join(sorted(f"{path}={text}" for path, text in fields))
        self.spelling += "".join(brackets).casefold()
        longest = max((text for _, text in fields), key=len, default="")
        unlabelled = [text for path, text in fields if path not in _LABELS or text == longest]
        self.brief = " ".join(_COUNTER.sub("", " | ".join(unlabelled)).split())

    @cached_property
    def content_words(self) -> frozenset[str]:
        """The words and numbers that say what the job is, without "the", "to" and the like."""
        return frozenset(word for word in self.words if word[0].isalnum()) - FUNCTION_WORDS - CURRENCIES

    @cached_property
    def digests(self) -> frozenset[str]:
        return word_digests(self.words)

    @property
    def gist(self) -> frozenset[str] | None:
        """For a goal with an amount of money, its words but the verb: "Pay Ann $20" is "Send $20 to Ann"."""
        if not any(mark.kind == "amount" for mark in self.marks):
            return None
        return self.content_words - {self.words[0]} | {mark.value for mark in self.marks}

    def lacks(self, mark: _Mark) -> bool:
        """Whether the mark is absent here in any spelling, shortened or not."""
        if mark.value in self.pieces:
            return False
        if mark.kind == "id":
            return not self.pieces.issuperset(mark.pieces)
        if mark.kind != "name":
            return True
        names = [other.value for other in self.marks if other.kind == "name"]
        is_initials = len(mark.value) > 1 and mark.value in "".join(name[0] for name in names)
        return not is_initials and not any(_shortens(mark.value, name) for name in names)


def split_worker(tool: str, arguments: Mapping[str, object]) -> tuple[str, dict[str, object]]:
    """The worker that a call asks for, such as "task/researcher", and the arguments that are its goal."""
    if AGENT_ARGUMENTS.isdisjoint(arguments):
        return tool, dict(arguments)
    picked = {name: value for name, value in arguments.items() if name in AGENT_ARGUMENTS and value}
    agents = [" ".join(str(picked[name]).casefold().split()) for name in sorted(picked)]
    return "/".join([tool, *agents]), {name: arguments[name] for name in arguments if name not in picked}


def compare(new: Goal, old: Goal, request: Goal) -> Likeness:
    """How `new` stands to `old`. `request` is what the user asked for, which names the jobs there are."""
    if new.spelling == old.spelling:
        return "same"
    if new.brief == old.brief:
        return "unclear"
    if _swaps_a_mark(new, old, request) or _swaps_requested_words(new, old, request):
        return "different"
    return "unclear"


def share_of_words(new: Goal, old: Goal) -> float:
    """The share of the new goal's content words that the old one has too."""
    if new.brief == old.brief or not new.content_words:
        return 1.0
    return len(new.content_words & old.content_words) / len(new.content_words)


def _swaps_a_mark(new: Goal, old: Goal, request: Goal) -> bool:
    """Each goal has a mark that the other lacks, and one plainly stands in for the other."""
    if len(new.marks) > MOST_MARKS or len(old.marks) > MOST_MARKS:
        return False
    for ours in new.marks:
        if old.lacks(ours):
            for theirs in old.marks:
                if (
                    ours.kind == theirs.kind
                    and new.lacks(theirs)
                    and _stands_in(ours, theirs, new, old, request)
                ):
                    return True
    return False


def _stands_in(ours: _Mark, theirs: _Mark, new: Goal, old: Goal, request: Goal) -> bool:
    """Two marks may also be two details of one job, as in "pay Ann via Venmo" and "pay Ann for Dinner"."""
    if ours.kind == "amount" or (ours.kind == "id" and _shape(ours.value) == _shape(theirs.value)):
        return True
    if (ours.before and ours.before == theirs.before) or (ours.after and ours.after == theirs.after):
        return True
    kept = {mark.value for mark in new.marks if mark.kind == ours.kind and not old.lacks(mark)}
    if {ours.value, theirs.value} <= request.pieces and not kept & request.pieces:
        return True
    if ours.is_lone != theirs.is_lone:  # A goal of one word, such as "retry", names nobody.
        return False
    return ours.kind == "name" and not kept and not {ours.before, theirs.before} & _BEFORE_A_MEANS


def _swaps_requested_words(new: Goal, old: Goal, request: Goal) -> bool:
    """The goals differ in one or two words, all of them the user's: "gym" and "magazine"."""
    ours, theirs = list(new.words), list(old.words)
    if ours[:1] != theirs[:1]:  # The first word is the verb, and a request may hold two verbs for one job.
        return False
    for _ in range(2):  # This drops the words that the two share at the end, and then those at the start.
        while ours and theirs and ours[-1] == theirs[-1]:
            del ours[-1], theirs[-1]
        ours, theirs = ours[::-1], theirs[::-1]
    if not (0 < len(ours) <= 2 and 0 < len(theirs) <= 2) or set(ours) & set(theirs):
        return False
    exchanged = {*ours, *theirs}
    if all("-" in word.strip("-") and not re.search(r"\d", word) for word in exchanged):
        return True  # These are names in the style of "search-api".
    return exchanged <= request.pieces and not exchanged & (FUNCTION_WORDS | CURRENCIES)


def _lone_mark(path: str, word: Word) -> list[_Mark]:
    """A lone value, as in {"to": "ann"}, is named by its field. The items of a list share its name."""
    field = _PLACE_IN_LIST.sub("", path)
    if field.rpartition(".")[2] in _REMARKS:
        return []
    kind = word.kind or word.kind_by_capital or "name"
    return [_Mark(kind, word.plain, word.pieces, before=field, is_lone=True)]


def _marks(words: list[Word], sentence_starts: set[int]) -> list[_Mark]:
    marks, around = [], [_NO_WORD, *words, _NO_WORD]
    is_heading = any(word.shows_a_heading and n not in sentence_starts for n, word in enumerate(words))
    for place, word in enumerate(words):
        before, after, kind = around[place], around[place + 2], word.kind
        if not (kind or is_heading or place in sentence_starts or before.plain in _GERMAN_ARTICLES):
            kind = word.kind_by_capital
        if kind == "number" and (before.is_currency or after.is_currency):
            kind = "amount"
        if kind:
            marks.append(_Mark(kind, word.plain, word.pieces, before.plain, after.plain))
    return marks


def _shape(identifier: str) -> str:
    """Equal for ids of one kind, such as "INV-17" and "INV-18", or two mail addresses."""
    return re.sub(r"[^\W_]+", "x", identifier) + ("0" if re.search(r"\d", identifier) else "")


def _shortens(one: str, other: str) -> bool:
    return min(len(one), len(other)) >= 3 and (one.startswith(other) or other.startswith(one))
