"""The short quotes of goals and calls in a review, without their secrets."""

from functools import lru_cache
from sys import intern

from handoff_gate_evals.analysis import Spawn, ToolCall
from handoff_gate_evals.analysis.messages import main_text
from handoff_gate_evals.display.formats import clip, one_line, without_secrets
from handoff_gate_evals.secrets.hiding import exported_secrets, hider_for, safe_text
from handoff_gate_evals.traces.json_text import as_text, decoded

_LONGEST = 200
_SEARCHED_CHARS = 1000
"""Secrets are hidden in far more text than is shown, since part of one would not be recognised."""


def goal_of(spawn: Spawn, limit: int = _LONGEST) -> str:
    return start_of(main_text(spawn.goal), limit)


def start_of(text: str, limit: int) -> str:
    """The start of a text on one line, in at most 200 characters."""
    return clip(_safe_line(text[:_SEARCHED_CHARS]), limit)


def written(call: ToolCall) -> str:
    return _safe_call(call.name, as_text(call.args))


def forget_quotes() -> None:
    """The environment may have gained a secret since the last review in this process."""
    for remembered in (exported_secrets, _safe_line, _safe_call):
        remembered.cache_clear()


@lru_cache(maxsize=256)  # A review shows each goal several times.
def _safe_line(text: str) -> str:
    return one_line(safe_text(text), _LONGEST)


@lru_cache(maxsize=256)  # A finding shows one write several times.
def _safe_call(tool: str, arguments: str) -> str:
    """Credentials are left out, and hidden where another argument repeats them."""
    credentials = []
    if isinstance(args := decoded(arguments), dict):
        kept = without_secrets(args)
        arguments = as_text(kept)
        credentials = [as_text({name: value}) for name, value in args.items() if name not in kept]
    shown = arguments[:_SEARCHED_CHARS]
    return intern(one_line(f"{tool}({hider_for(shown, *credentials)(shown)})", _LONGEST))
