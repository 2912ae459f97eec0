"""A chat model, or a user's function or graph, as an agent that the runner can play."""

import hashlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Any

from langchain_core.exceptions import ModelError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable, RunnableLambda

from handoff_gate_cohorts.settings import SCRIPTED, ModelSpec
from handoff_gate_evals.display.formats import plain
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.routing.observation import RoutingObservation
from handoff_gate_evals.routing.rounds import Reply
from handoff_gate_graphs.routing import ANSWER_FORMAT, choose, read_answer
from handoff_gate_graphs.single import Graph
from handoff_gate_harness.episodes.agents import Agent, Kit
from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.event_loop import call_in_thread
from handoff_gate_harness.routing.routers import Router
from handoff_gate_harness.secrets import Secrets, excerpt
from handoff_gate_harness.user_code.loading import load_object

MOST_ACTION_CHARS = 200
"""A malformed answer is cut to this, since it shows in every later observation of its workflow."""


@dataclass(frozen=True)
class RouterAgent(Agent):
    router: Router
    own: Any
    """The user's function or graph. None for the chat router."""
    model: ModelSpec | None

    def models(self) -> Sequence[ModelSpec]:
        return [self.model] if self.model else []

    def build(self, kit: Kit) -> Graph:
        model = kit.model(self.model) if self.model else None

        async def route(state: dict[str, Any]) -> dict[str, Any]:
            observation = RoutingObservation.model_validate_json(state["messages"][-1].text)
            try:
                reply = _as_reply(await self._ask(observation, model))
            except (InfrastructureError, ModelError):  # the second is from a model of the router's own
                raise
            except (Exception, SystemExit) as error:
                # A future cannot carry StopIteration, so it arrives wrapped.
                cause = error.__cause__ if isinstance(error.__cause__, StopIteration) else error
                reply = Reply(error=plain(Secrets().describe(cause)))
            return {"messages": [AIMessage(reply.model_dump_json())]}

        return RunnableLambda(route)

    def source_digest(self) -> str | None:
        """A digest of a user's router, so that answers from before an edit are not taken for new ones."""
        source = self.router.source
        written: Any = sys.modules.get(source.partition(":")[0]) if isinstance(source, str) else self.own
        try:
            return hashlib.sha256(inspect.getsource(written).encode()).hexdigest()[:16] if self.own else None
        except (OSError, TypeError):
            return None

    async def _ask(self, observation: RoutingObservation, model: BaseChatModel | None) -> Any:
        if self.own is None:
            assert model is not None
            switches = self.router.switches
            shown = observation.model_dump(mode="json", exclude_none=True)
            return await choose(model, shown, structured="prompt" in switches, full_cards="cards" in switches)
        if isinstance(self.own, Runnable):
            request = HumanMessage(f"{observation.model_dump_json(exclude_none=True)}\n\n{ANSWER_FORMAT}")
            return await self.own.ainvoke({"observation": observation, "messages": [request]})
        return await call_in_thread(self.own, observation, **({"model": model} if model else {}))


def router_agents(router: Router, models: Sequence[ModelSpec]) -> list[RouterAgent]:
    """One for each model, if the router takes one."""
    own = None if router.is_chat else _loaded(router)
    if router.is_chat:
        models = models or [ModelSpec(name=SCRIPTED)]
    elif not _takes_model(router.name, own, models):
        return [RouterAgent(router, own, None)]
    return [RouterAgent(router.on(spec.name, len(models) > 1), own, spec) for spec in models]


def _loaded(router: Router) -> Any:
    own = load_object(router.source) if isinstance(router.source, str) else router.source
    if isinstance(own, BaseChatModel) or not (isinstance(own, Runnable) or callable(own)):
        raise InputError(
            f"Router '{router.name}' is a {type(own).__name__}; give a function or a compiled graph."
        )
    return own


def _takes_model(name: str, own: Any, models: Sequence[ModelSpec]) -> bool:
    """Whether a user's router wants a model.

    A function that cannot be called is refused here, since it would otherwise raise on every case.
    """
    if isinstance(own, Runnable):
        return False
    try:
        signature = inspect.signature(own)
    except ValueError:  # some compiled functions have none
        return False
    takes_model = bool(models) and "model" in signature.parameters
    try:
        signature.bind(None, **({"model": None} if takes_model else {}))
    except TypeError as error:
        raise InputError(
            f"Router '{name}': {error}; give a function of (observation), "
            "or one of (observation, model) together with --model."
        ) from None
    if takes_model and any(spec.scripted for spec in models):
        raise InputError(f"The scripted model has no script for '{name}'; name a real one with --model.")
    return takes_model


def _as_reply(answer: Any) -> Reply:
    """Whatever a router returned. What is not an action stays visible, as the text of a malformed one."""
    if isinstance(answer, Mapping) and "action" not in answer:  # the state of a chat agent
        answer = answer.get("structured_response") or (answer.get("messages") or [answer])[-1]
    if isinstance(answer, BaseMessage):
        answer = read_answer(answer.text)
    if isinstance(answer, Mapping):
        action, confidence = answer.get("action", answer), answer.get("confidence")
    else:
        action, confidence = getattr(answer, "action", answer), getattr(answer, "confidence", None)
    valid = isinstance(confidence, Real) and not isinstance(confidence, bool) and 0 <= float(confidence) <= 1
    text = plain(action.value if isinstance(action, Enum) else action)
    return Reply(
        action=text if len(text) <= MOST_ACTION_CHARS else excerpt(text, MOST_ACTION_CHARS),
        confidence=float(confidence) if valid and confidence is not None else None,
        invalid_confidence=confidence is not None and not valid,
    )
