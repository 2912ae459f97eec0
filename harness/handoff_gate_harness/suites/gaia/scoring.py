"""GAIA's official scoring rule, in which the reference's form decides how answers are compared."""

import re
import string

_MARKER = re.compile(r"FINAL ANSWER[*_]*:(?:\*\*|__)?", re.IGNORECASE)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def final_answer(reply: str) -> str:
    """The text after the last `FINAL ANSWER:`, or all of a reply without one, less any Markdown bold."""
    return _MARKER.split(reply)[-1].strip().removeprefix("**").removesuffix("**").strip()


def is_correct(answer: str, reference: str) -> bool:
    if _number(reference) is not None:
        return _same_item(answer, reference)
    expected = re.split("[,;]", reference)
    if len(expected) > 1:
        given = re.split("[,;]", answer)
        return len(given) == len(expected) and all(map(_same_item, given, expected))
    return _squeezed(answer).translate(_NO_PUNCTUATION) == _squeezed(reference).translate(_NO_PUNCTUATION)


def _same_item(answer: str, reference: str) -> bool:
    if (number := _number(reference)) is not None:
        return _number(re.sub("[$%,]", "", answer)) == number
    return _squeezed(answer) == _squeezed(reference)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _squeezed(text: str) -> str:
    return re.sub(r"\s", "", text).lower()
