"""Which user turn a call belongs to. The gate remembers a job for one turn, and so does the review."""

from collections.abc import Hashable
from itertools import islice

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.calls import agent_after
from handoff_gate_evals.analysis.parts import Generation, Spawn, ToolCall
from handoff_gate_evals.analysis.tree import Node, is_agent
from handoff_gate_evals.traces.json_text import as_text


class Turns:
    """Tells which run of the app, and which user turn in it, a call belongs to."""

    def __init__(self, nodes: list[Node], generations: list[Generation], calls: list[ToolCall]) -> None:
        self._generations = generations
        self._numbers: dict[Generation, int] = {}
        self._first_runs: dict[Node | None, Node | None] = {}
        """An agent that takes over after a handoff continues the run of the one before."""
        for call in calls:
            if not call.generation and call.is_handoff and (agent := agent_after(nodes, call.node)):
                self._first_runs[agent] = self._run(call)

    def of(self, call: ToolCall) -> Hashable:
        if (asker := call.generation) and asker not in self._numbers:
            self._number_turns_of(asker.worker)
        return self._run(call), self._numbers[asker] if asker else 0

    def _number_turns_of(self, worker: Spawn | None) -> None:
        """It reads every prompt of the agent, and most agents are never asked about."""
        number, before = 0, None
        for generation in worker.generations if worker else self._generations:
            if generation.worker is worker:
                number += _starts_turn(generation, before) if before else 0
                self._numbers[generation], before = number, generation

    def _run(self, call: ToolCall) -> Node | None:
        run, above = None, call.node.parent
        while above:
            # With no request to go by, each run of the outermost agent is a turn.
            if not call.generation and is_agent(above):
                run = above
            seen = above.observation
            if not seen.parent_id or seen.metadata.get("is_langchain_root") in (True, "true"):
                break
            above = above.parent
        return self._first_runs.get(run, run) or above


def _starts_turn(generation: Generation, before: Generation) -> bool:
    """The user speaks after a reply. A reminder that follows a tool's result starts nothing."""
    if not generation.calls and not generation.is_blind:  # It may be a guardrail's, with a prompt of its own.
        return False
    replied = not before.calls and not before.is_blind and before.observation.level != "ERROR"
    latest = list(islice(messages.newest_first(generation.observation.input), 2))
    if not latest:
        return replied
    if messages.role(latest[0]) != "user":
        return False
    if replied or len(latest) < 2:
        return replied
    # Some frameworks hand a tool's result back as a message from the user.
    answers_a_call = any(call.name in as_text(latest[1]) for call in before.calls)
    return messages.role(latest[1]) == "assistant" and not answers_a_call
