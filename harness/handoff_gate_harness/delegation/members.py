"""A member of the pool as an agent: alone, or delegating under a condition."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel

from handoff_gate_cohorts.delegation import Condition, DelegationSpec, PeerSpec
from handoff_gate_cohorts.settings import ModelSpec
from handoff_gate_evals.delegation.annotation import annotate
from handoff_gate_evals.delegation.study import Study
from handoff_gate_evals.delegation.tagger import Taxonomy
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.delegation import DelegationRecord
from handoff_gate_evals.records.episode import EpisodeRecord
from handoff_gate_evals.traces.model import Trace
from handoff_gate_graphs.delegation.graphs import Team, choosing_planner, orchestrator_agent
from handoff_gate_graphs.delegation.rules import Handoff
from handoff_gate_graphs.scripted import ScriptedModel
from handoff_gate_graphs.single import Graph, single_agent
from handoff_gate_harness.delegation.simulation import ScriptedPeer
from handoff_gate_harness.episodes.agents import Agent, Kit
from handoff_gate_harness.user_code.fingerprints import fingerprint
from handoff_gate_harness.user_code.loading import blamed_on, load_object


@dataclass(frozen=True, kw_only=True)
class Member(Agent):
    """An agent of a delegation study. Its `role` names the pool member, the stage and the condition."""

    role: DelegationRecord
    spec: DelegationSpec
    study: Study
    taxonomy: Taxonomy
    cards: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None

    def models(self) -> Sequence[ModelSpec]:
        return [self._peer.model]

    def fingerprints(self) -> dict[str, str]:
        condition = self.spec.chosen_conditions[self.role.condition] if self.role.condition else None
        return policy_fingerprints(condition, self.folder) if condition else {}

    def build(self, kit: Kit) -> Graph:
        guidance = kit.environment.guidance
        if self.role.condition is None:
            return single_agent(self._model(kit, self._peer), kit.tools, guidance=guidance)
        team = self._team(kit, self.spec.chosen_conditions[self.role.condition])
        if self.spec.graph == "planner":
            return choosing_planner(team, kit.tools, guidance=guidance, fixes=self.spec.fixes)
        return orchestrator_agent(team, kit.tools, guidance=guidance)

    def describe(self, record: EpisodeRecord, trace: Trace, kit: Kit) -> None:
        record.mode = self.spec.graph if self.role.condition else "single"
        record.fixes = list(self.spec.fixes) if self.role.condition else []
        record.model, record.reaches_pack = _model_name(self._peer), True
        record.delegation = annotate(self.role, trace, self.study, self.taxonomy)
        if record.reused_replies:  # Nobody waited for those replies, so the spans measure no latency.
            for delegation in record.delegation.delegations:
                delegation.seconds = None

    @property
    def _peer(self) -> PeerSpec:
        return self.spec.peers[self.role.agent]

    def _team(self, kit: Kit, condition: Condition) -> Team:
        me, can_go_on = self.role.agent, self.spec.graph == "orchestrator"
        return Team(
            models={p.name: self._model(kit, p, optional=can_go_on and p.name != me) for p in self.spec.pool},
            orchestrator=me,
            cap=self.spec.cap,
            cards={name: card for name, card in self.cards.items() if name != me},
            preload=condition.preload,
            tool=condition.tool,
            policy=partial(self._route, condition.policy) if condition.policy else None,
        )

    def _model(self, kit: Kit, peer: PeerSpec, *, optional: bool = False) -> BaseChatModel:
        if not peer.model.scripted:
            return kit.model(peer.model, peer.price, optional=optional)
        flawless = kit.suite.scripted_model(kit.task, peer.model.name.partition(":")[2] or None)
        if not isinstance(flawless, ScriptedModel):
            raise InputError("A scripted pool needs a suite that gives a ScriptedModel; name real models.")
        script = ScriptedPeer(
            flawless=flawless.script,
            strengths=peer.strengths,
            luck=f"{self.spec.seed}|{kit.task.id}|{peer.name}|{self.role.repeat}",
            taxonomy=self.taxonomy,
            suite=self.study.suite,
        )
        return kit.model(ScriptedModel(script=script, model_name=_model_name(peer)), peer.price)

    async def _route(self, policy: str, handoff: Handoff) -> str:
        choice = await call_plugin(policy, self.folder, handoff)
        if choice not in handoff.peers:
            raise InputError(f"{policy} returned {choice!r}; return one of {', '.join(handoff.peers)}.")
        return str(choice)


def policy_fingerprints(condition: Condition, folder: Path | None) -> dict[str, str]:
    return (
        {f"the code of {condition.policy}": fingerprint(condition.policy, folder)} if condition.policy else {}
    )


async def call_plugin(reference: str, folder: Path | None, argument: object) -> Any:
    """Calls a user's function, sync or async. Its bug must stop the run, not count as an agent's failure."""
    with blamed_on(reference):
        result = load_object(reference, folder)(argument)
        return await result if inspect.isawaitable(result) else result


def _model_name(peer: PeerSpec) -> str:
    return f"scripted:{peer.name}" if peer.model.scripted else peer.model.name
