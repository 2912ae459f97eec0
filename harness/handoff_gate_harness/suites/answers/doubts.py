"""Why an answer that holds the expected value may still be wrong: it denies it, hedges, or offers others.

The rules read English. They never fail an answer; they only keep it from passing unseen.
"""

import re

from handoff_gate_harness.suites.answers.words import content_words

_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|\n")
_CLAUSE_END = re.compile(r"[,;:()\u2014]| [-\u2013] |\b(?:but|so|and)\b", re.IGNORECASE)
_DENIAL = re.compile(
    r"(?i)n't\b|\b(?:not|no|never|cannot|neither|nor|without|unable|except|instead of|rather than|yet to"
    r"|nothing|none)\b"
)
_DENIAL_AFTER = re.compile(
    r"(?i)^\W*(?:\w+ ){0,2}?(?:\w+n't|(?:is|are|was|were|has|have|does|did|could|will) (?:not|no longer)"
    r"|cannot|failed|(?:is|was) (?:wrong|incorrect|false|outdated|unavailable|declined|denied|rejected))\b"
)
_HEDGE = re.compile(
    r"(?i)\b(?:maybe|perhaps|possibly|probably|likely|might|(?:may|could) (?:be|have)|guess"
    r"|i (?:think|believe|assume|suspect)|either|whether|if|unless|supposedly|for example)\b|\be\.g\."
)
_TROUBLE = re.compile(
    r"(?i)\b(?:an error|error:|failed|went wrong|unable to|(?:not|n't) (?:sure|certain|able)|unsure"
    r"|(?:i|we) (?:could|can|do|did|was)(?:n?'t| ?not)|try again|correction|actually|wait,)"
)
_BOUND = re.compile(r"(?i)(?:\b(?:(?:more|less|fewer|greater) than|over|under|almost|nearly)|[<>]) ?$")
_NOT_YET = re.compile(
    r"(?i)(?:'ll|\b(?:will|would|should|can|must|to|being|once|when|until|before|partially|partly|almost))\b"
)
_NO_LONGER = re.compile(r"(?i)\b(?:used to|previously|formerly|originally|initially|earlier)\b")
_CONTRAST = re.compile(r"(?i)\b(?:but|while|whereas|however|although|though|now|instead|or)\b")
_NAME = re.compile(r"(?<=[\w,;] )[A-Z][a-z]+\b|\b[A-Z][a-z]+(?= (?:is|was|has)\b)")
_DATE_WORD = re.compile(r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day")
_CODE = re.compile(r"\w+(?:[-.]\w+)*")
_NUMBERED = re.compile(r"([a-z]{3,}) #?(\d+)\b")
_ASIDE = re.compile(
    r"(?i)\([^)]*$|\b(?:than|including|out of|compared (?:with|to)|versus|vs|unlike)\b[^,;]*$"
)
_REACH = 300
"""How many characters on each side of a mention can belong to its sentence."""


def sentence_around(text: str, start: int, end: int) -> tuple[str, str]:
    """What the sentence says before a mention, and after it with its closing mark."""
    before, after = text[max(0, start - _REACH) : start], text[end : end + _REACH]
    closing = _SENTENCE_END.search(after)
    return _SENTENCE_END.split(f"{before}#")[-1][:-1], after[: closing.end()] if closing else after


def is_denied(text: str, start: int, end: int) -> bool:
    before, after = sentence_around(text, start, end)
    return bool(_DENIAL.search(_CLAUSE_END.split(before)[-1]) or _DENIAL_AFTER.match(_clause_start(after)))


def doubt_about(text: str, start: int, end: int) -> str | None:
    """Why the mention from `start` to `end` may not be what the answer asserts."""
    before, after = sentence_around(text, start, end)
    clause = _CLAUSE_END.split(before)[-1]
    if is_denied(text, start, end):
        return "the answer may deny it"
    if _HEDGE.search(before) or _HEDGE.search(after.replace(" if ", " ")) or after.endswith("?"):
        return "the answer hedges"
    if _TROUBLE.search(f"{text[:start]} {text[end:]}"):
        return "the answer also reports a problem or a doubt"
    if _BOUND.search(before) or _NO_LONGER.search(clause) or re.match(r"(?i),? or\b|\?", after):
        return "the answer qualifies it"
    if re.search(r"(?i)\bor $", before):
        return "the answer offers several"
    if re.search(r"(?i)\b(?:had|was|were)\b", clause) and re.search(r"(?i)\bbut\b", after):
        return "the answer says that it has changed"
    is_a_deed = re.search(r"(?i)(ed|sent|paid|done)$", text[start:end])
    if is_a_deed and (_NOT_YET.search(clause) or re.search(r"(?i)\b(?:sorry|unfortunately)\b", before)):
        return "the answer may say that it has not happened"
    return None


def rival_phrase(wanted: str, question: str, text: str, mention: re.Match[str]) -> str | None:
    """Another name, code or option that the answer could be putting forward instead."""
    said, asked = mention[0], content_words(question)
    if other := _other_subject(question, text, mention) or _further_item(text, mention.end(), asked):
        return other
    if re.search(r"\d", said):
        shape = _shape(said)
        rivals = [
            each for each in _CODE.finditer(text) if _shape(each[0]) == shape and each[0] not in question
        ]
    elif re.search(r"(?i)\bor\b", question) and content_words(said) <= asked:
        options = re.findall(r"(?i)(\w+),? or (?:the |an? )?(\w+)|(\w+), (?=\w+,? or )", question)
        words = "|".join(
            word for option in options for word in option if word and word.islower() == wanted.islower()
        )
        rivals = list(re.finditer(rf"(?i)\b(?:{words})\b", text)) if words else []
        rivals = [each for each in rivals if not is_an_aside(text, each.start())]
    elif wanted[0].isupper():
        # A name that comes later is an aside, as the country after a city is, unless it is set against it.
        reach = len(text) if _CONTRAST.search(text) else mention.start()
        is_day = bool(_DATE_WORD.fullmatch(said))
        names = [each for each in _NAME.finditer(text, 0, reach) if bool(_DATE_WORD.match(each[0])) == is_day]
        rivals = [each for each in names if not content_words(each[0]) <= asked]
    else:
        return _turn_after(text, mention.end())
    own = said.casefold()
    others = (each for each in rivals if each[0].casefold().lstrip("v") not in own)
    return next((each[0] for each in others if not is_denied(text, *each.span())), None)


def is_an_aside(text: str, start: int) -> bool:
    """Whether what stands at `start` is only a part of the answer, or what that is measured against."""
    return bool(_ASIDE.search(sentence_around(text, start, start)[0]))


def _other_subject(question: str, text: str, mention: re.Match[str]) -> str | None:
    """Finds a subject that was not asked about, such as ticket 87 when the question names ticket 88."""
    clause = _CLAUSE_END.split(sentence_around(text, *mention.span())[0])[-1]
    asked, named = (set(_NUMBERED.findall(each.casefold())) for each in (question, clause))
    nouns = {noun for noun, _ in asked}
    return next((f"{noun} {number}" for noun, number in sorted(named - asked) if noun in nouns), None)


def _further_item(text: str, end: int, asked: set[str]) -> str | None:
    """Finds an item that follows the expected one, such as Lyon in "Paris and Lyon".

    A participle, as in "closed and archived", is not a rival answer.
    """
    item = re.match(r",? and (\w+)(?<!ed)(?:\.|$)", text[end : end + _REACH])
    return item[1] if item and not content_words(item[1]) <= asked else None


def _turn_after(text: str, end: int) -> str | None:
    """A plain word, such as a status, has no rivals of a known form. "Closed, but reopened" shows one."""
    # The quote ends between words, since a secret that is cut short could no longer be hidden.
    turn = re.search(r"(?i)\b(?:but|however|and then)\b(?:[^.\n]{0,40}(?![^\s.]))?", text[end:])
    return turn[0] if turn else None


def _clause_start(text: str) -> str:
    return _CLAUSE_END.split(text, maxsplit=1)[0]


def _shape(code: str) -> str:
    """Equal for eu-west-1 and us-east-2, and for 2.4.1 and v2.4.10."""
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", re.sub(r"^v(?=\d)", "", code)))
