"""Judges what was done: the tool calls that a case expects, and those that it forbids."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

from handoff_gate_evals.display.formats import counted, one_line
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.secrets import excerpt
from handoff_gate_harness.suites.protocol import CallMade

MOST_TIMES = 100
_KEYS = {"expected_calls": ("name", "args", "times"), "forbidden_calls": ("name", "args")}
_TOOL_NAME = re.compile(r"[\w.:/-]+")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?")


@dataclass(frozen=True)
class CallPattern:
    """A call to the tool `name` that has at least the arguments `args`."""

    name: str
    args: Mapping[str, Any] = field(default_factory=dict)
    times: int = 1

    def matches(self, use: CallMade) -> bool:
        return use.name.casefold() == self.name.casefold() and (not self.args or _holds(use.args, self.args))


def read_calls(given: Any, where: str, column: str) -> list[CallPattern]:
    """Reads a list of calls, one call, or tool names with commas between. A call is an object or a name."""
    if isinstance(given, str):
        given = [name.strip() for name in re.split(r"[,;\n]", given) if name.strip()]
    items = given if isinstance(given, list | tuple) else [given] if given else []
    return [
        item if isinstance(item, CallPattern) else _read_call(item, where, _KEYS[column]) for item in items
    ]


def unmet_calls(
    expected: Sequence[CallPattern], forbidden: Sequence[CallPattern], uses: Sequence[CallMade]
) -> list[str]:
    """A sentence for each call that is missing, extra, different or forbidden. None means a pass."""
    done = [use for use in uses if use.ran and not use.failed]
    wanted = [call for call in expected for _ in range(call.times)]
    place_of = _assign(wanted, done)
    spare = [use for number, use in enumerate(done) if number not in place_of]
    filled = set(place_of.values())
    missing = {id(call): call for place, call in enumerate(wanted) if place not in filled}
    unmet = [_why_missing(call, spare, uses) for call in missing.values()]
    for call in expected:
        if extra := [use for use in spare if call.matches(use)]:
            spare = [use for use in spare if not call.matches(use)]
            were = f"{counted(len(extra), 'time')} more than the {call.times} expected"
            unmet.append(f"extra call: {_shown(extra[-1])} succeeded {were}")
    started = [use for use in uses if use.ran and any(call.matches(use) for call in forbidden)]
    return unmet + list(dict.fromkeys(f"forbidden call: {_shown(use)}" for use in started))


def _read_call(item: Any, where: str, keys: Sequence[str]) -> CallPattern:
    item = {"name": item} if isinstance(item, str) else item
    name = item.get("name") if isinstance(item, Mapping) else None
    if isinstance(item, Mapping) and (unknown := [key for key in item if key not in keys]):
        raise InputError(f"{where} has the key '{one_line(str(unknown[0]), 40)}'; use {', '.join(keys)}.")
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name.strip()):
        raise InputError(
            f"{where} holds {one_line(repr(name or item), 60)}, which names no tool; "
            'write a name, or a call such as {"name": "refund", "args": {"order": "A7"}}.'
        )
    args, times = item.get("args", {}), item.get("times", 1)
    if not isinstance(args, Mapping):
        raise InputError(f'{where}: the args of {name} are no object; write one, as in {{"order": "A7"}}.')
    if not re.fullmatch(r"\d{1,3}(\.0)?", str(times)) or float(times) > MOST_TIMES:
        raise InputError(f"{where}: times is {times!r:.40}; give a whole number from 0 to {MOST_TIMES}.")
    return CallPattern(normalize("NFKC", name).strip().rstrip("."), args, int(float(times)))


def _assign(wanted: Sequence[CallPattern], done: Sequence[CallMade]) -> dict[int, int]:
    """Gives as many places in `wanted` as possible a call of their own, and returns each call's place.

    Taking the first that fits would not do: `refund` of anything might take the only refund of A7.
    """
    fitting = [[number for number, use in enumerate(done) if call.matches(use)] for call in wanted]
    place_of: dict[int, int] = {}

    def fill(place: int, tried: set[int]) -> bool:
        for number in sorted(fitting[place], key=place_of.__contains__):
            if number not in tried:
                tried.add(number)
                if number not in place_of or fill(place_of[number], tried):
                    place_of[number] = place
                    return True
        return False

    for place in range(len(wanted)):
        fill(place, set())
    return place_of


def _why_missing(call: CallPattern, spare: Sequence[CallMade], uses: Sequence[CallMade]) -> str:
    same = [use for use in uses if call.matches(use)]
    if made := sum(use.ran and not use.failed for use in same):
        return f"missing call: {_shown(call)} succeeded only {counted(made, 'time')}"
    if same and same[-1].ran:
        return f"missing call: {_shown(call)} failed ({excerpt(str(same[-1].result), 120)})"
    if same:
        return f"missing call: {_shown(call)} was asked for, but never ran"
    if other := next((use for use in spare if CallPattern(call.name).matches(use)), None):
        return f"different call: expected {_shown(call)}, and got {_shown(other)}"
    return f"missing call: {_shown(call)}"


def _holds(actual: Any, wanted: Any) -> bool:
    """An object may have more keys, at any depth. A number or a bool equals its text, as tools convert."""
    if isinstance(wanted, Mapping):
        return isinstance(actual, Mapping) and all(_holds(actual.get(key), wanted[key]) for key in wanted)
    if isinstance(wanted, list | tuple):
        return isinstance(actual, list) and len(actual) == len(wanted) and all(map(_holds, actual, wanted))
    if isinstance(actual, bool) or isinstance(wanted, bool):
        return str(actual).lower() == str(wanted).lower()
    if isinstance(actual, str) != isinstance(wanted, str):
        text, number = (actual, wanted) if isinstance(actual, str) else (wanted, actual)
        return bool(_NUMBER.fullmatch(text)) and json.loads(text) == number
    return bool(actual == wanted)


def _shown(call: CallPattern | CallMade) -> str:
    return f"{call.name}({excerpt(', '.join(_arguments(call.args)), 200)})"


def _arguments(args: Any) -> Iterator[str]:
    if isinstance(args, Mapping):
        yield from (f"{key}={json.dumps(args[key], ensure_ascii=False, default=str)}" for key in args)
    elif args is not None:
        yield str(args)
