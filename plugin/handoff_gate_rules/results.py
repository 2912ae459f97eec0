"""Tells how a worker or a tool ended, by what it answered.

Anything that is not a known form of failure is a success, because a wrong retry pays twice.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, cast

from handoff_gate_rules.values import json_object

Ending = Literal["succeeded", "pending", "failed", "cut_short", "invalid_call"]
"""
- `"pending"`: the work has begun and goes on elsewhere.
- `"cut_short"`: a failure after which some of the work may be done, such as a time-out.
- `"invalid_call"`: a failure before any work could start.
"""

ENDINGS_BY_STATUS: Mapping[str, Ending] = {
    **dict.fromkeys(("error", "failed", "failure"), "failed"),
    **dict.fromkeys(("incomplete", "partial", "timeout", "timed_out"), "cut_short"),
    **dict.fromkeys(("running", "pending", "in_progress", "queued"), "pending"),
}

# LangChain, LangGraph, deepagents, deer-flow, CrewAI and the OpenAI Agents SDK report failures in words.
_ENDINGS_BY_TEXT: Mapping[Ending, str] = {
    "invalid_call": (
        r"We cannot invoke subagent (?s:.*) because it does not exist|You are a subagent and cannot delegate"
        r"|Error invoking tool '|Error: \S+ is not a valid tool|Unknown async subagent type|No tool named "
    ),
    "cut_short": r"Task (polling )?timed out\b|Task cancelled by user\.",
    "failed": (
        r"Model call limits exceeded: |(Tool|'[^']+' tool) call limit reached: "
        r"|Model call failed after \d+ attempts? with |Sorry, need more steps to process this request\."
        r"|An error occurred while running the tool|I encountered an error while trying to use the tool"
        r"|Failed to launch async subagent|Task failed\b|API Error\b|ERROR\b(?!-)|error:"
        # "Error" heads a message in "Error: ..." and "Error reading x". In "Error rate is low" it is a noun.
        r"|Error(?![\w-]| +[^\W\d])|Error (code|message):"
        r"|Error (could|cannot|unable|failed|invalid|no|not|occurred)\b"
        r"|Error (?!(handling|logging|tracking|reporting|monitoring)\b[^:]*$)"
        r"(\w+ing|in|on|at|from|with|while|when)\b(?![^:.\n]*\b(is|are|was|were|has|have|fixed)\b)"
    ),
}
_ENDING_IN_WORDS = re.compile("|".join(f"(?P<{name}>{start})" for name, start in _ENDINGS_BY_TEXT.items()))
# Only a first sentence about one thing counts. "3 orders are still pending" is a finished report, and so is
# "No job is still running".
_SUBJECT = r"(?!no\b|none\b|nothing\b)([^.!?\n]|\.(?=\w)){0,100}"
_GOES_ON = re.compile(
    rf"({_SUBJECT}(\bis|['\u2019]s) )?still (running|pending|processing|in progress|queued)\b"
    rf"|({_SUBJECT}(\bis|\bhas|['\u2019]s) ?)?n[o'\u2019]t "
    r"(yet (finished|done|completed?|ready)|(finished|done|completed?|ready) yet)\b",
    re.IGNORECASE,
)
# A tool that passes on a service's answer has more ways to say no. They are no proof that nothing was
# written, since "Failed to send the receipt" may follow a payment.
_REFUSAL = re.compile(
    r"(failed|unable) to |(could ?n[o']t|can ?not|can't) |[\w.]+(error|exception): |.{0,200}already exists",
    re.IGNORECASE,
)
_HTTP_STATUS_NAMES = ("status", "status_code", "statusCode")
_HTTP_ERROR = re.compile(r"[45]\d\d")
_TIMED_OUT = re.compile(r"time[ds]?[ _-]?out|deadline exceeded", re.IGNORECASE)
_FENCE = re.compile(r"```(?:json)?\s*(\{.*\})\s*```", re.DOTALL | re.IGNORECASE)
# LangChain turns a result that is not JSON into text with `str`: a dict that holds a date, say, or a model.
_PRINTED_OBJECT = re.compile(r"\{'\w+': |(?P<name>\w+\()?\w+=")
_PRINTED_PART = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\[\]|\{\}|[\w.]+|[][(){}:=]""")
_TELLING = frozenset({"status", "error", "isError", "is_error", "success", "ok"})
_DEER_FLOWS_OPENING = "Task Succeeded. Result: "
"""deer-flow says so of every worker that answers."""
_NO_VALUE = ("", "none", "null", "false", "0", "[]", "{}")


def is_failure(ending: Ending) -> bool:
    return ending not in ("succeeded", "pending")


def ending_of(text: str, *, is_error: bool = False) -> Ending:
    """How an answer ended. An empty one has failed. `is_error` says that it is marked as an error."""
    text = text.strip()
    fields = _fields(text)
    ending = _ending(text, fields, is_error) if text else "failed"
    says_it_goes_on = not fields and _GOES_ON.match(text.removeprefix(_DEER_FLOWS_OPENING))
    return "pending" if ending == "succeeded" and says_it_goes_on else ending


def _ending(text: str, fields: Mapping[str, Any], is_error: bool) -> Ending:
    said = _ENDING_IN_WORDS.match(text)
    ending = cast(Ending, said.lastgroup) if said else ending_of_fields(fields)
    if is_error and not is_failure(ending):
        ending = "failed"
    return "cut_short" if ending == "failed" and mentions_a_timeout(text) else ending


def ending_of_fields(result: Mapping[str, Any]) -> Ending:
    """Reads a result's `status`, its `error` or `isError`, and its `success` or `ok`."""
    if _TELLING.isdisjoint(result):
        return "succeeded"
    # An enum counts by its value.
    spelt = {n: str(getattr(result[n], "value", result[n])).strip().lower() for n in _TELLING if n in result}
    ending = ENDINGS_BY_STATUS.get(spelt.get("status", "").replace(" ", "_").replace("-", "_"), "succeeded")
    has_error = spelt.get("error", "") not in _NO_VALUE or "true" in (
        spelt.get("isError"),
        spelt.get("is_error"),
    )
    has_failed = has_error or "false" in (spelt.get("success"), spelt.get("ok"))
    return "failed" if has_failed and not is_failure(ending) else ending


def status_of_answer(
    answer: str | Mapping[str, Any], *, is_error: bool = False
) -> Literal["done", "unknown", "failed"]:
    """Whether a tool has written, by its answer. Unlike a worker, it may well write and say nothing."""
    text = answer.strip() if isinstance(answer, str) else ""
    fields = _fields(text) if isinstance(answer, str) else answer
    ending = _ending(text, fields, is_error)
    if ending == "cut_short":
        return "unknown"
    if is_failure(ending):
        return "failed"
    has_http_error = fields and any(
        _HTTP_ERROR.fullmatch(str(fields.get(name))) for name in _HTTP_STATUS_NAMES
    )
    return "unknown" if has_http_error or _REFUSAL.match(text) else "done"


def mentions_a_timeout(failure: str) -> bool:
    """Whether a failure's text, or the name of an exception, says that an answer did not come in time."""
    return bool(_TIMED_OUT.search(failure, 0, 500))


def _fields(text: str) -> Mapping[str, Any]:
    text = text.removeprefix(_DEER_FLOWS_OPENING)
    if text.count("```") == 2 and (text.startswith("```") or text.endswith("```")):
        fenced = _FENCE.search(text)
        text = fenced[1] if fenced else text
    return json_object(text) or _printed_fields(text)


def _printed_fields(text: str) -> dict[str, str]:
    """The outermost fields of `{'status': 'failed'}`, `status='failed'` or `Result(status='failed')`."""
    if not (start := _PRINTED_OBJECT.match(text)):
        return {}
    outermost = 1 if text.startswith("{") or start["name"] else 0
    parts, fields, depth = _PRINTED_PART.findall(text), dict[str, str](), 0
    for place, part in enumerate(parts):
        if part in ("(", "[", "{"):
            depth += 1
        elif part in (")", "]", "}"):
            depth -= 1
        elif part in (":", "=") and depth == outermost and (value := parts[place + 1 : place + 4]):
            is_enum = value[1:2] == [":"] and "." in value[0]  # It is printed as <Status.FAILED: 'failed'>.
            fields.setdefault(parts[place - 1].strip("'"), value[-1 if is_enum else 0].strip("'\""))
    return fields
