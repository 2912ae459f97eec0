"""Three questions about text: is it the same goal, is it a failure, and is it the name of a read?

The gate answers the first two as well. This package may not import it, so one table of cases in the tests
holds both to the same answers.
"""

import re
import unicodedata
from functools import lru_cache
from typing import Any

from handoff_gate_evals.traces.json_text import decoded

AGENT_ARGUMENTS = frozenset(
    {"subagent_type", "subagent", "subagent_name", "coworker", "co_worker", "agent", "agent_name"}
    | {"agent_type", "agent_id", "worker", "worker_name", "worker_type", "specialist"}
)
"""The arguments that pick an agent. They belong to the worker, and not to its goal."""

_STANDS_ALONE = re.compile(r"([\u3040-\u30ff\u3400-\u9fff$\xa2-\xa5\u20a0-\u20bf])")
# A long dash before a number, and the dash of a grade or a blood group, are signs and no punctuation.
_MINUS = re.compile(r"\u2013(?=[\d$\u20ac\xa3])|(?:(?<=\b[A-Z])|(?<=\bAB))-(?!\w)")
_BETWEEN_WORDS = re.compile(
    r"""(?=[^\w\s])(?:                          # Looking for punctuation first is much faster.
        [;!"`()\[\]\u2018\u201c\u201d\xab\xbb\u2013\u2014\u3001\u3002](?!=)
      | (?<!\d), | ,(?!\d)                      # A comma counts only inside a number.
      | [:?'\u2019]+(?![\w/\\]) | (?<!\w)[:?'\u2019]+
      | (?<=[^\s.])\.+(?![\w/.]) | (?<!\S)(?:\.|\.{3,})(?!\S)
      | -+(?=\s|$)(?!\s*[\d$\u20ac\xa3])        # A dash before a number is its sign.
    )""",
    re.VERBOSE,
)
_ORDINARY_WORD = re.compile(r"[^\W\d_]+(?:[-'][^\W\d_]+)*")
_NAME_OR_NUMBER = re.compile(r"(?<=[a-z,] )[A-Z][a-z]\w*|\d+(?:[.,]\d+)*")
_NUMBER_OR_WORD = re.compile(r"\d+(?:[.,]\d+)*|\w+")

_FAILING_STATUSES = ("error", "failed", "failure", "incomplete", "partial", "timeout")
_FAILURE_TEXT = re.compile(
    r"(Error|ERROR)\b(?!-)|error:|No tool named |We cannot invoke subagent |Failed to launch async subagent "
    r"|(Model|Tool|'[^']+' tool) call limits? |Model call failed after |Sorry, need more steps "
    # What the OpenAI Agents SDK and CrewAI hand back when a tool raises.
    r"|An error occurred while running the tool|I encountered an error while trying to use the tool"
)
_FENCED = re.compile(r"```(?:json)?\s*(\{.*\})\s*```", re.DOTALL | re.IGNORECASE)
_PRINTED = re.compile(r"\{(?='\w+': )|\w+\((?=\w+=)|(?=\w+=)")
_QUOTED = re.compile(r"""(?:<[\w.]+: )?(?:'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)")""")
_BRACKETED = re.compile(r"[(\[{]([^()\[\]{}]*)[)\]}]")
_MOST_NESTING = 20

_READ_VERBS = frozenset(
    "get list read show search find fetch lookup look query retrieve view describe inspect browse check "  # noqa: SIM905
    "count load grep glob ls cat scrape crawl preview peek exists whoami visit calculate calculator compute "
    "login logon logout signin authenticate auth think".split()
)
_WRITE_VERBS = frozenset(
    "add append approve buy cancel clear create delete edit insert mark move pay publish put refund remove "  # noqa: SIM905
    "rename replace reset save send set submit transfer update upload upsert write "
    "assign grant invite notify register reply reserve revoke withdraw".split()
)
# An agent's way to answer, or to keep its own plan, changes nothing outside it.
_OWN_BOOKKEEPING = ("final_answer", "final_result", "write_todos", "todo_write")


def spelling(arguments: Any) -> str:
    """Equal for the same goal, whatever its spacing, punctuation and the case of ordinary words."""
    fields = [f"{path}={spelled}" for path, text in leaves(arguments) if (spelled := _spelled(text))]
    return "\n".join(sorted(fields))


def leaves(value: Any) -> list[tuple[str, str]]:
    """Each value in nested arguments as text, with the path to it."""
    found, pending = [], [("", value)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, str):
            found.append((path, value))
        elif isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                pending.append((f"{path}.{name}", item))
        elif value is not None:
            found.append(
                (path, str(int(value) if isinstance(value, float) and value.is_integer() else value))
            )
    return found


def _spelled(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    if "-" in text or "\u2013" in text:
        text = _MINUS.sub("\u2212", text)
    text = _BETWEEN_WORDS.sub(" ", " ".join(_STANDS_ALONE.split(text))).replace("\u2019", "'")
    words = [word if word.isascii() and word.islower() else _folded(word) for word in text.split()]
    return " ".join(words)


def _folded(word: str) -> str:
    """An ordinary word loses its case. An id keeps it, even one of letters alone, such as "aBxQ"."""
    has_usual_case = word.istitle() or word.isupper() or word[1:].islower()
    return word.casefold() if has_usual_case and (word.isalpha() or _ORDINARY_WORD.fullmatch(word)) else word


def swaps_a_detail(one: Any, other: Any) -> bool:
    """Whether each goal has a name, or each a number, that the other lacks: Bob for Alice, or 18 for 17."""
    ours, theirs = _prose(one), _prose(other)
    return bool((missing := _details_missing(ours, theirs)) and missing & _details_missing(theirs, ours))


def differs_only_in_details(one: Any, other: Any) -> bool:
    """Whether two goals are one sentence with other names or numbers in it."""
    ours, theirs = _prose(one), _prose(other)
    is_one_sentence = ours.count(" ") == theirs.count(" ") and (
        _NAME_OR_NUMBER.sub("#", ours) == _NAME_OR_NUMBER.sub("#", theirs)
    )
    return is_one_sentence and swaps_a_detail(ours, theirs)


def _prose(goal: Any) -> str:
    if isinstance(goal, dict) and len(goal) == 1:
        [goal] = goal.values()
    return goal if isinstance(goal, str) else "\n".join([text for _, text in sorted(leaves(goal))])


def _details_missing(text: str, other: str) -> set[str]:
    """The kinds of detail, of "name" and "number", of which the text has one that the other lacks."""
    if not (details := _NAME_OR_NUMBER.findall(text)):
        return set()
    others = {word.replace(",", "") for word in _NUMBER_OR_WORD.findall(other.casefold())}
    return {
        "number" if each[0].isdigit() else "name"
        for each in details
        if each.casefold().replace(",", "") not in others
    }


def is_failure(result: Any) -> bool:
    """Whether a worker's result is empty, or reports a failure."""
    return (isinstance(result, str) and not result.strip()) or reports_failure(result)


def reports_failure(result: Any) -> bool:
    """Whether a result is an error message, or has a failing `status`, an `error`, or a false `success`."""
    if isinstance(result, str):
        if _FAILURE_TEXT.match(text := result.strip()):
            return True
        result = _fields(text)
    if not result or not isinstance(result, dict):
        return False
    for name in ("status", "error", "success", "ok"):
        if name in result and _is_failing(name, str(result[name]).strip().lower()):
            return True
    return False


def _is_failing(field: str, value: str) -> bool:
    if field == "error":
        return value not in ("", "none", "null", "false", "0", "[]", "{}")
    return value in _FAILING_STATUSES if field == "status" else value == "false"


def _fields(text: str) -> Any:
    """The outermost fields of JSON, fenced or not, or of an object as Python prints it."""
    if "```" in (text[:3], text[-3:]) and text.count("```") == 2 and (fenced := _FENCED.search(text)):
        text = fenced[1]
    if not (start := _PRINTED.match(text)):
        return decoded(text)
    # Each quoted text becomes one word and each bracket a placeholder, which leaves plain pairs.
    text = _QUOTED.sub(
        lambda found: re.sub(r"\W", "_", (found[1] or found[2] or "none").strip()), text[start.end() :]
    )
    for _ in range(_MOST_NESTING):
        text = _BRACKETED.sub(lambda found: "some" if found[1] else "none", text)
    return dict(reversed(re.findall(r"\b(\w+)(?:: |=)([\w.]+)", text)))


@lru_cache(maxsize=1024)
def is_named_like_a_read(tool: str) -> bool:
    """The first verb decides, as in `bank_get_balance` or `mark_read`, unless "and" adds a write."""
    name = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", tool.rpartition("__")[2])).lower()
    words = re.sub(r"(?<![a-z])(log|sign|check)_(in|on|out)(?![a-z])", r"\1\2", name).split("_")
    first_verb = next((word for word in words if word in _READ_VERBS or word in _WRITE_VERBS), None)
    also_writes = not {"and", "or"}.isdisjoint(words) and not _WRITE_VERBS.isdisjoint(words)
    return name.removesuffix("_tool") in _OWN_BOOKKEEPING or (first_verb in _READ_VERBS and not also_writes)
