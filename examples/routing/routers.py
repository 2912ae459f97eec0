"""Routers to start from. Run one with `handoff-gate route data --router routers:careful` in this folder."""

from typing import TypedDict

from langchain_core.language_models import BaseChatModel
from langgraph.graph import START, StateGraph

from handoff_gate_evals import RoutingChoice, RoutingObservation


def careful(observation: RoutingObservation) -> RoutingChoice:
    """Word overlap that does not ask a rejected agent again until the state has changed."""
    if any("final" in artifact for artifact in observation.state.available_artifacts):
        return RoutingChoice(action="STOP", confidence=0.95)
    memory = observation.execution_memory
    changed_at = max((done.step for done in memory.completed_contributions), default=0)
    rejected = {call.agent_id for call in memory.rejected_actions if call.step > changed_at}
    wanted = _words(*observation.state.facts)
    overlaps = {
        card.agent_id: len(wanted & _words(card.role_goal, *card.use_when))
        for card in observation.agent_profiles
        if card.agent_id not in rejected
    }
    best = max(overlaps, key=overlaps.__getitem__)
    return RoutingChoice(action=best, confidence=overlaps[best] / max(sum(overlaps.values()), 1))


async def terse(observation: RoutingObservation, model: BaseChatModel) -> str:
    """A prompt of one's own, on the model that `--model` names."""
    roles = "\n".join(f"{card.agent_id}: {card.role_goal}" for card in observation.agent_profiles)
    facts = " ".join(observation.state.facts)
    reply = await model.ainvoke(f"{facts}\n{roles}\nWho acts next? Answer with an id alone, or STOP.")
    return reply.text.strip()


class State(TypedDict, total=False):
    observation: RoutingObservation
    action: str
    confidence: float | None


def decide(state: State) -> State:
    choice = careful(state["observation"])
    return {"action": choice.action, "confidence": choice.confidence}


graph = StateGraph(State).add_node(decide).add_edge(START, "decide").compile()


def _words(*texts: str) -> set[str]:
    return {word.strip(".,") for word in " ".join(texts).lower().split() if len(word) > 3}
