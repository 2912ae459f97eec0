"""Signs that spans were lost, where no orphan gives it away."""

from typing import Any

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.parts import Generation, Spawn, ToolCall
from handoff_gate_evals.analysis.tree import Node
from handoff_gate_evals.traces.json_text import decoded


def lost_requests(generations: list[Generation], calls: list[ToolCall]) -> list[tuple[Node, str]]:
    """The tool calls that an agent's last prompt shows and that no recorded model call made.

    Each comes with the model call whose prompt shows it. A resumed run starts with such calls in its prompt,
    so those of the first prompt count only if the run began with a message from the user.
    """
    known = {call.id for call in calls if call.generation}
    if None in known:
        return []
    first: dict[Spawn | None, Generation] = {}
    last: dict[Spawn | None, Generation] = {}
    for generation in generations:
        if generation.is_blind:
            return []
        first.setdefault(generation.worker, generation)
        last[generation.worker] = generation
    lost: list[tuple[Node, str]] = []
    for worker, generation in last.items():
        prompt = messages.listed(generation.observation.input)
        answered = [
            identity
            for each in prompt
            if isinstance(each, dict) and isinstance(identity := each.get("tool_call_id"), str)
        ]
        if answered and known.issuperset(answered):
            continue
        missing = [
            request
            for request in _requests_of_turn(prompt)
            if request.id
            and request.id not in known
            and not request.name.startswith("transfer_")  # Libraries make these up.
        ]
        if missing and not _began_with_a_request(first[worker]):
            known |= {each.id for each in _requests_of_turn(messages.listed(first[worker].observation.input))}
        lost += [(generation.node, request.name) for request in missing if request.id not in known]
        known |= {request.id for request in missing}
    return lost


def _requests_of_turn(prompt: list[Any]) -> list[messages.Request]:
    """The calls since the user last spoke. Exports give a result any role, so its place marks it as one."""
    asked: list[messages.Request] = []
    unanswered = 0
    for message in (each for each in prompt if isinstance(each, dict)):
        if calls := messages.requests(message):
            asked += calls
            unanswered = len(calls)
        elif unanswered:
            unanswered = max(unanswered - max(len(messages.answers_in_parts(message)), 1), 0)
        elif messages.role(message) == "user":
            asked = []
    return asked


def _began_with_a_request(first: Generation) -> bool:
    root = [first.node, *first.node.ancestors()][-1]
    given = root.observation.input if root is not first.node else None
    if isinstance(given, str):  # It may also be the answer to a pause, which is in no prompt.
        prompt = messages.newest_first(first.observation.input)
        return any(messages.role(each) == "user" and messages.said(each) == given.strip() for each in prompt)
    latest = (messages.listed(given) or [None])[-1]
    if isinstance(latest, dict):
        return messages.role(latest) == "user"
    return isinstance(latest, list) and latest[:1] in (["user"], ["human"])


def lost_turns(nodes: list[Node], generations: list[Generation]) -> list[Node]:
    """A model step with a reply and no model call, or an agent whose final answer no recorded call gave."""
    lost = [
        node
        for node in nodes
        if not node.model_calls and node.observation.name in ("model", "agent") and _last_reply(node)
    ]
    last_turns = {each.node.parent.parent: each for each in generations if each.node.parent}
    for agent, turn in last_turns.items():
        if not agent or not turn.calls or any(call.is_handoff for call in turn.calls):
            continue
        later_steps = (node for node in agent.children if node.index > turn.node.index)
        if not any(node.model_calls and node.observation.name != "tools" for node in later_steps):
            reply = _last_reply(agent)
            lost += [agent] if reply and not reply.get("tool_calls") else []
    return lost


def _last_reply(node: Node) -> dict[str, Any] | None:
    """The message that a span's output ends with, unless middleware made it up.

    Such a message has no usage. An export that keeps only each message's role and text cannot show that.
    """
    output = decoded(node.observation.output)
    if isinstance(output, list) and output and isinstance(output[0], dict):  # It is a list of commands.
        output = output[0].get("update")
    latest = next(messages.newest_first(output), {})
    return latest if latest.get("usage_metadata") or latest.get("role") == "assistant" else None
