"""A suite's reference answers as a script."""

from collections.abc import Sequence
from dataclasses import dataclass

from handoff_gate_evals.errors import InputError
from handoff_gate_graphs.playbook import Playbook
from handoff_gate_graphs.scripted import Call, Steps

SIMULATION_NOTE = (
    "On this suite the scripted model replays the reference answers: its episodes are a simulation "
    "that exercises the harness and the judge."
)


@dataclass(frozen=True)
class Turn:
    """A user message, the calls that answer it, and what the agent then says."""

    message: str
    calls: Sequence[Call] = ()
    reply: str = "Done."


def replay(turns: Sequence[Turn]) -> Playbook:
    """A script that plays `turns`, one call at a time."""

    def solve(request: str) -> Steps:
        # A worker is handed one turn's text, so start at the turn that the request quotes most fully.
        quoted = [len(turn.message) if turn.message in request else 0 for turn in turns]
        for turn in turns[quoted.index(max(quoted)) :]:
            for call in turn.calls:  # noqa: UP028 - `yield from` would send each result to the list
                yield call
            yield turn.reply
        return turns[-1].reply

    return Playbook(solve=solve, tools=list(dict.fromkeys(c.name for turn in turns for c in turn.calls)))


def check_variant(variant: str | None) -> None:
    if variant is not None:
        raise InputError(f"This suite has no script named {variant!r}; use the model `scripted`.")
