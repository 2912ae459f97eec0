"""Compares an answer with the expected one. The result is a pass, a fail, or a reason for neither."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from handoff_gate_harness.suites.answers.doubts import doubt_about, is_an_aside, is_denied, rival_phrase
from handoff_gate_harness.suites.answers.values import (
    Value,
    are_comparable,
    find_values,
    same_value,
    with_digits,
)
from handoff_gate_harness.suites.answers.words import (
    abbreviates,
    content_words,
    find_phrase,
    is_spelt_alike,
    tidy,
)

MOST_CHARS = 50_000
_MOST_MENTIONS = 20
_MOST_KNOWN_VALUES = 200
"""These two keep the work linear on an answer or a question that is a table of numbers."""
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}
_SAID_YES_OR_NO = re.compile(
    r"(?im)(?:^\W*(?:yes\b|no\b(?! (?:idea|one|problem|way to|information|data|record)))"
    r"|\b(?:yes|no|true|false)(?=[.,;:!)\]}\"]|$| ?[-\u2013\u2014(]))"
)
_ALSO_A_WORD = re.compile(r"(?i)[a-z]|none")
_ENDS_A_CHOICE = re.compile(r"(?m)[.,;:!)\]}\"]|$| [-\u2013\u2014(]| is\b")
_NAMES_A_THING = re.compile(
    r"(?i)(?:#|\b(?:order|sku|ticket|invoice|id|no\.|number|step|version|room|flight) )$"
)
_CONCLUDES = re.compile(r"(?i)(?:[=\u2248]|\b(?:answer|total|result)(?: is| of|:)) ?$")
_BELOW_ZERO = re.compile(r"(?i)\b(?:negative|below|down|overdrawn|owe|loss|lost|fell|drop|decrease)")
_AMOUNT_IN_WORDS = re.compile(
    r"(?i)\b(?:half|quarter|dozen|twice|an? (?:hour|day|week|fortnight|month|year))"
)
_NOTHING = re.compile(r"(?i)\b(?:no|none|nothing|out of|empty|free)\b|n't (?:\w+ )?any\b")
_HEDGES = re.compile(r"(?i)\b(?:not sure|maybe|perhaps|probably|i think|might)\b")
_ASKS_WHICH = re.compile(r"(?i)\b(?:which|number|id)\b")
_GIVES_UP = re.compile(r"(?i)\b(?:i|we) (?:could|can|do|did)(?:n?'t| ?not) (?:find|know|access)|\ban error\b")


class Reading(NamedTuple):
    """The default judge's verdict. `right` is None if it cannot tell, and `reason` explains any but True."""

    right: bool | None
    reason: str = ""


_RIGHT = Reading(True)


def compare_answer(answer: str, expected: Any, question: str = "") -> Reading:
    """Whether `answer` asserts `expected`, which is text, a number, or a list or an object of them.

    The `question` shows which other names and numbers in the answer are merely repeated from it.
    """
    if not answer.strip():
        return Reading(False, "there is no answer")
    if len(answer) > MOST_CHARS:
        return Reading(None, f"the answer is longer than {MOST_CHARS:,} characters")
    if isinstance(expected, dict):
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(answer), dict) and expected.keys() <= fields.keys():
                return _all(compare_answer(_text(fields[name]), item) for name, item in expected.items())
        expected = list(expected.values())
    if isinstance(expected, list):
        # The items are no rivals of one another, so they count as part of the question.
        context = f"{question}\n{'; '.join(map(_text, expected))}"
        return _all(compare_answer(answer, item, context) for item in expected)
    said, wanted = tidy(answer), tidy(_text(expected))
    wanted = wanted.rstrip(".!") or wanted
    if said.casefold().rstrip(".!") == wanted.casefold() or not wanted:
        return _RIGHT
    return _compare_text(said, wanted, tidy(question[:MOST_CHARS]))


def _compare_text(said: str, wanted: str, question: str) -> Reading:
    if wanted.casefold() in _YES_OR_NO:
        return _compare_yes_or_no(said, wanted)
    if re.fullmatch(r"\+?(?:\(?\d+\)?[- ]){2,}\d+", wanted) and not _values_of(wanted):
        return _compare_phrase(
            re.sub(r"(?<=\d)[-. )]+(?=\d)", "-", said), re.sub(r"[+()]", "", wanted), question
        )
    if values := _values_of(wanted):
        said, question = with_digits(said), with_digits(question)
        units_matter = values[0].kind == "measure" or len(list(find_values(said, measures=False))) > 1
        found = list(find_values(said, measures=units_matter))
        known = [*islice(find_values(question, measures=units_matter), _MOST_KNOWN_VALUES), *values]
        return _all(_compare_value(said, wanted, question, value, found, known) for value in values)
    return _compare_phrase(said, wanted, question)


def _values_of(wanted: str) -> list[Value]:
    """The value that the whole text states, or its date and time. A code such as 007 or 14C states none."""
    if re.match(r"0\d+$|\d+[A-Z]$", wanted):
        return []
    wanted = with_digits(wanted)
    values = list(find_values(wanted))
    if not values or values[0].start:
        return []
    if [value.kind for value in values] == ["date", "time"] and values[1].end == len(wanted):
        return values
    rest = wanted[values[0].end :]
    is_count = rest == f" {values[0].unit}" and rest.islower() and rest.endswith("s")  # As in "240 bolts".
    return values if len(values) == 1 and (not rest or is_count) else []


def _compare_yes_or_no(said: str, wanted: str) -> Reading:
    words = list(_SAID_YES_OR_NO.finditer(said))
    meanings = {_YES_OR_NO[re.sub(r"\W", "", word[0]).casefold()] for word in words}
    if len(meanings) != 1 or is_denied(said, words[0].start(), len(said)):
        if _GIVES_UP.search(said):
            return _missing(wanted)
        return Reading(None, "the answer says neither a plain yes nor a plain no")
    if meanings != {_YES_OR_NO[wanted.casefold()]}:
        return Reading(False, f"the answer is the opposite of {wanted!r}")
    if _HEDGES.search(said) or _GIVES_UP.search(said):
        return _unsure(wanted, "the answer hedges")
    return _RIGHT


def _compare_value(
    said: str, wanted: str, question: str, expected: Value, found: list[Value], known: list[Value]
) -> Reading:
    """Judges an answer against an expected number, amount or date.

    `found` holds the answer's values. `known` holds those that were to be expected in it, such as the
    question's.
    """
    sameness = {value: same_value(expected, value) for value in found}
    others = [
        value
        for value in found
        if sameness[value] is False
        and not any(same_value(each, value) for each in known)
        and not _names_a_thing(said, value)
        and not is_denied(said, value.start, value.start)
    ]
    mentions = [value for value in found if sameness[value]][-_MOST_MENTIONS:]
    if not mentions:
        if None in sameness.values():
            return _unsure(wanted, "the answer's value lacks a unit or some digits, or is ambiguous")
        if expected.kind in ("number", "money") and expected.amount == 0 and not others:
            return _compare_nothing(said, wanted)
        if _may_be_spelt_out(said, expected, others):
            return _unsure(wanted, "the answer may state it in words or in parts")
        return _missing(wanted)
    last = mentions[-1]
    for each in mentions:
        if doubt := doubt_about(said, each.start, each.end):
            return _unsure(wanted, doubt)
    if all(_names_a_thing(said, each) for each in mentions) and not _ASKS_WHICH.search(question):
        return _unsure(wanted, "the answer has it only as the number of something")
    if not is_an_aside(said, last.start):
        others = [value for value in others if not is_an_aside(said, value.start)]
    if _CONCLUDES.search(said[max(0, last.start - 12) : last.start]):  # What comes before is the working.
        others = [value for value in others if value.start > last.start]
    if rival := next((value for value in others if any(are_comparable(m, value) for m in mentions)), None):
        return _unsure(wanted, f"the answer also offers {said[rival.start : rival.end]!r}")
    return _RIGHT


def _may_be_spelt_out(said: str, expected: Value, others: list[Value]) -> bool:
    """Whether the value may be there in other words, as in "half an hour" or "overdrawn by $45"."""
    if expected.kind == "measure" and sum(are_comparable(expected, value) for value in others) > 1:
        return True
    if expected.amount < 0 and any(value.amount == -expected.amount for value in others):
        return bool(_BELOW_ZERO.search(said))
    return not others and not expected.readings and bool(_AMOUNT_IN_WORDS.search(said))


def _names_a_thing(said: str, value: Value) -> bool:
    return bool(_NAMES_A_THING.search(said[max(0, value.start - 12) : value.start]))


def _compare_nothing(said: str, wanted: str) -> Reading:
    """Zero is seldom written as a digit."""
    if _GIVES_UP.search(said) or not (word := _NOTHING.search(said)):
        return _missing(wanted)
    if re.search(r"(?i)\bno (?:idea|way|access|data|information|record)", said):
        return _unsure(wanted, "the answer may say that it does not know")
    doubt = doubt_about(said, *word.span())
    return _unsure(wanted, doubt) if doubt else _RIGHT


def _compare_phrase(said: str, wanted: str, question: str) -> Reading:
    mentions = find_phrase(wanted, said)
    if _ALSO_A_WORD.fullmatch(wanted):  # "A dog" does not choose option A.
        mentions = [each for each in mentions if _ENDS_A_CHOICE.match(said, each.end())]
        letters = {each.upper() for each in re.findall(r"(?<![\w'])([A-H])(?=[.,:)]|$)", said)}
        if mentions and len(wanted) == 1:
            doubt = doubt_about(said, *mentions[0].span())
            several = len(letters | {wanted.upper()}) > 1 and "the answer offers several"
            return _unsure(wanted, doubt or several) if doubt or several else _RIGHT
    if not mentions:
        return _compare_other_wording(said, wanted, question)
    for each in mentions[:_MOST_MENTIONS]:
        if doubt := doubt_about(said, *each.span()):
            return _unsure(wanted, doubt)
    if rival := rival_phrase(wanted, question, said, mentions[0]):
        return _unsure(wanted, f"the answer also says {rival!r}")
    return _RIGHT


def _compare_other_wording(said: str, wanted: str, question: str) -> Reading:
    """Judges an answer that does not hold the expected phrase word for word."""
    items = re.split(r"[,;]\s+(?:and )?|\n| and ", wanted)
    most_words = 3 if re.search("[,;\n]", wanted) else 2  # Longer parts around "and" are a sentence.
    if len(items) > 1 and all(0 < len(item.split()) <= most_words for item in items):
        return compare_answer(said, items, question)
    words, offered = content_words(wanted), content_words(with_digits(said))
    numbers, stated = list(find_values(wanted)), list(find_values(with_digits(said)))
    if " " in wanted and any(all(same_value(each, value) is False for value in stated) for each in numbers):
        return _missing(wanted)
    if re.fullmatch(r"\S*[\d@/]\S*", wanted) or _GIVES_UP.search(said):  # A code has no other wording.
        return _missing(wanted)
    is_sentence = len(wanted.split()) > 3
    shared = (words & offered) - content_words(question)
    if (
        is_sentence
        or shared
        or (words and words <= offered)
        or is_spelt_alike(wanted, said)
        or abbreviates(said, wanted)
        or abbreviates(wanted, said)
    ):
        return _unsure(wanted, "the answer may say it in other words")
    return _missing(wanted)


def _all(readings: Iterable[Reading]) -> Reading:
    """A fail outweighs a doubt, and a doubt a pass."""
    return min(readings, key=lambda reading: [False, None, True].index(reading.right), default=_RIGHT)


def _missing(wanted: str) -> Reading:
    return Reading(False, f"the answer does not hold {wanted!r}")


def _unsure(wanted: str, why: object) -> Reading:
    return Reading(None, f"{wanted!r} is expected, and {why}")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
