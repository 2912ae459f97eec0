"""What takes part in an episode."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tools import BaseTool
from langgraph.pregel.remote import RemoteGraph

from handoff_gate_cohorts.cohort import Arm
from handoff_gate_cohorts.settings import SCRIPTED, ModelSpec, Price
from handoff_gate_evals.analysis.spawns import is_spawn_tool
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import EpisodeRecord
from handoff_gate_evals.traces.model import Trace
from handoff_gate_graphs.planner import planner_agent
from handoff_gate_graphs.single import Graph, single_agent
from handoff_gate_graphs.toolbox import unpacked
from handoff_gate_harness.episodes.apps import brings_own_model, graph_reference, own_graph, run_config
from handoff_gate_harness.episodes.fixed_tools import FixedTools
from handoff_gate_harness.episodes.offered_tools import launches_worker, note_tools, tools_in, whole_pack
from handoff_gate_harness.episodes.own_prompts import OWN_PROMPTS, own_prompts
from handoff_gate_harness.episodes.served import open_served
from handoff_gate_harness.episodes.served_setup import models_and_prompts
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.models.prices import Tariff
from handoff_gate_harness.suites.playback.stand_ins import REMOTE_GRAPH
from handoff_gate_harness.suites.protocol import Environment, Suite, Task
from handoff_gate_harness.user_code.app_settings import (
    REWRITTEN,
    file_digest,
    prompt_files,
    settings_of,
    words_in,
)
from handoff_gate_harness.user_code.fingerprints import dependencies, fingerprint
from handoff_gate_harness.user_code.loading import blamed_on, load_object

_PLAIN_ARM = Arm(graph="single")


class ModelSource(Protocol):
    def __call__(
        self, spec: ModelSpec | BaseChatModel, price: Price | None = None, *, optional: bool = False
    ) -> BaseChatModel: ...


@dataclass(frozen=True)
class Kit:
    """What an agent is built from."""

    suite: Suite
    task: Task
    environment: Environment
    mcp_tools: Sequence[BaseTool]
    model: ModelSource
    meter: Meter
    resources: AsyncExitStack
    """What is entered here stays open until the episode has been judged."""
    tariff_of: Callable[[str], Tariff]
    """The prices of a model that is known only by name, as a served graph's is."""
    held_tools: dict[str, BaseTool] = field(default_factory=dict)
    """The tools that were found in a user's graph once it was built."""
    fixed_tools: FixedTools | None = None
    """Set where the environment's tools may change in the course of the conversation."""

    @property
    def tools(self) -> list[BaseTool]:
        own = self.environment.tools
        return [*(self.fixed_tools.listed(own) if self.fixed_tools else own), *self.mcp_tools]


class Agent(ABC):
    """A recipe for a graph. It must pickle, since Dask sends it to a worker."""

    @property
    def arm(self) -> Arm:
        """The settings that say how the graph is called."""
        return _PLAIN_ARM

    def spawn_tools(self, kit: Kit | None) -> Collection[str]:
        """The tools that launch workers, where their names are not well known."""
        return ()

    def fingerprints(self) -> dict[str, str]:
        """Digests of the user's code in this agent, by what a message should call each part."""
        return {}

    def users_code(self) -> list[object]:
        """The graphs and factories that the user wrote."""
        return []

    @property
    def is_users_code(self) -> bool:
        return not self.arm.is_built_in or bool(self.arm.middleware)

    @property
    def is_served(self) -> bool:
        return False

    def models(self) -> Sequence[ModelSpec]:
        """The first is the record's `model`."""
        return ()

    @abstractmethod
    def build(self, kit: Kit) -> Graph:
        """Called again when the environment changes its tools."""

    async def open(self, kit: Kit) -> Graph:
        """Returns the agent's graph. An agent that must wait for its graph overrides this and not `build`."""
        return self.build(kit)

    def describe(self, record: EpisodeRecord, trace: Trace, kit: Kit) -> None:
        """Adds to `record` what only this agent knows."""
        return


@dataclass(frozen=True, slots=True)
class Episode:
    task: Task
    arm: str
    repeat: int
    agent: Agent
    idle_verdicts: Sequence[bool | None] | None = None
    """What the judge said of doing nothing before any arm had played the task."""
    ticket: str | None = None
    """Set where its writes would be real a second time. A cluster plays it at most once for each ticket."""

    @property
    def key(self) -> tuple[str, str, int]:
        """The arm, task and repeat, which name its files."""
        return self.arm, self.task.id, self.repeat

    @property
    def is_floor(self) -> bool:
        return isinstance(self.agent, DoNothing)


class DoNothing(Agent):
    """The floor: what the judge gives for silence."""

    def build(self, kit: Kit) -> Graph:
        async def do_nothing(state: dict[str, Any]) -> dict[str, Any]:
            return {"messages": [*state["messages"], AIMessage("")]}

        return RunnableLambda(do_nothing)

    def describe(self, record: EpisodeRecord, trace: Trace, kit: Kit) -> None:
        record.mode = "floor"


@dataclass(frozen=True)
class ArmAgent(Agent):
    """An arm of a cohort file. `model` is the cohort's, for an arm that names none."""

    settings: Arm
    model: ModelSpec
    folder: Path | None = None

    @property
    def arm(self) -> Arm:
        return self.settings

    @property
    def is_served(self) -> bool:
        return self.arm.is_served or (not self.arm.is_built_in and isinstance(self._app, RemoteGraph))

    def spawn_tools(self, kit: Kit | None) -> Collection[str]:
        held = kit.held_tools if kit else {}
        return {*self.arm.spawn_tools, *(name for name, tool in held.items() if launches_worker(tool))}

    def fingerprints(self) -> dict[str, str]:
        parts, files = self._at_the_start
        return parts | {
            part: parts[part] if file_digest(path) == parts[part] else REWRITTEN
            for part, path in files.items()
        }

    @cached_property
    def _at_the_start(self) -> tuple[dict[str, str], dict[str, Path]]:
        """The digests from before any episode was played, and the files among them."""
        parts: dict[str, str] = {}
        files: dict[str, Path] = {}
        if self.arm.is_built_in and not all(spec.scripted for spec in self.models()):
            parts[OWN_PROMPTS] = own_prompts()
        for name, reference in self._references.items():
            code = dependencies(reference, self.folder)
            parts[f"the code of {name}"] = fingerprint(reference, self.folder)
            parts |= settings_of(load_object(reference, self.folder), code, name)
            files |= prompt_files(code, self.folder or Path.cwd())
        return parts | {part: file_digest(path) for part, path in files.items()}, files

    def models(self) -> Sequence[ModelSpec]:
        """The models that the harness gives this agent. A graph that brings its own is given none."""
        root = self.arm.model or self.model
        return () if self._brings_own_model() else (root, self.arm.worker_model or root)

    def check(self) -> None:
        if self._brings_own_model():
            if self.arm.model or self.arm.worker_model:
                raise InputError(f"{self.arm.graph} brings its own model; remove the model from its arm.")
        elif not self.arm.is_built_in:
            self._factory(model=None, tools=[], worker_model=None, guidance="")
        for reference in self.arm.middleware or ():
            if not callable(load_object(reference, self.folder)):
                raise InputError(
                    f"{reference} is not a factory; name a class or function that makes middleware."
                )
        self.fingerprints()

    async def open(self, kit: Kit) -> Graph:
        if self.arm.is_built_in:
            return self.build(kit)
        if self.arm.is_served:
            return await open_served(self.arm.graph, kit.meter, kit.tariff_of, kit.resources)
        with blamed_on(self.arm.graph):
            if self._brings_own_model():
                config = run_config(self.arm, kit.environment.graph_config)
                graph = await own_graph(self._app, config, kit.resources)
            else:
                graph = self.build(kit)
        if isinstance(graph, RemoteGraph):
            if kit.suite.playback_note:
                raise InputError(f"{self.arm.graph}: {REMOTE_GRAPH}")
            return await open_served(graph, kit.meter, kit.tariff_of, kit.resources)
        if not isinstance(graph, Runnable):
            raise InputError(f"{self.arm.graph} returned a {type(graph).__name__}; return a compiled graph.")
        kit.held_tools.update((tool.name, tool) for tool in tools_in(graph))
        return graph

    def build(self, kit: Kit) -> Graph:
        model, worker_model = map(kit.model, self.models())
        guidance, middleware = kit.environment.guidance, list(self._middleware(model))
        if self.arm.graph == "single":
            return single_agent(model, kit.tools, guidance=guidance, middleware=middleware)
        if self.arm.graph == "planner":
            return planner_agent(
                model,
                kit.tools,
                fixes=self.arm.fixes,
                guidance=guidance,
                worker_model=worker_model,
                middleware=middleware,
            )
        return self._factory(model=model, tools=kit.tools, worker_model=worker_model, guidance=guidance)()

    def describe(self, record: EpisodeRecord, trace: Trace, kit: Kit) -> None:
        pack = {tool.name for tool in unpacked(kit.tools)}
        if self.arm.is_built_in:
            record.mode = "planner" if self.arm.graph == "planner" else "single"
            record.fixes, record.reaches_pack = list(self.arm.fixes), True
            record.tools_offered, record.tools_unseen = whole_pack(pack), False
        else:
            spawn_tools = self.spawn_tools(kit)
            could_spawn = any(is_spawn_tool(name, spawn_tools) for name in kit.meter.offered_tools - pack)
            record.mode = "planner" if record.spawn_attempts or could_spawn else "single"
            if self.is_served:  # Its stream does not say which tools a model was offered.
                record.served_with = models_and_prompts(trace, kit.environment)
            else:
                note_tools(record, trace, kit.meter, pack, kit.held_tools, spawn_tools)
        given = self.models()
        if record.mode == "planner" and given:
            record.worker_model = given[1].name
        # Models in the order of their first call, the outermost graph's first.
        called = sorted(kit.meter.models, key=kit.meter.models.__getitem__)
        if called and not set(called) <= {spec.name for spec in given}:
            record.model, record.worker_model = called[0], ", ".join(sorted(called[1:])) or None
            record.scripted = any(name.startswith(SCRIPTED) for name in called)

    def users_code(self) -> list[object]:
        if self.arm.is_built_in or self.arm.is_served:
            return [load_object(reference, self.folder) for reference in self._references.values()]
        return [self._app]

    def words(self) -> set[str] | None:
        """Every word in the user's code of this arm. None where that code is on a server."""
        if self.is_served:
            return None
        code = [
            each for reference in self._references.values() for each in dependencies(reference, self.folder)
        ]
        return words_in(code, self.users_code())

    @cached_property
    def _references(self) -> dict[str, str]:
        """The user's code in this process, by the name that the cohort gives it."""
        if self.arm.is_built_in or self.arm.is_served:
            return {reference: reference for reference in self.arm.middleware or ()}
        return {self.arm.graph: graph_reference(self.arm.graph, self.folder)}

    def __getstate__(self) -> dict[str, Any]:
        """A Dask worker loads the user's code for itself."""
        return {name: value for name, value in vars(self).items() if name != "_app"}

    @cached_property
    def _app(self) -> Any:
        return load_object(graph_reference(self.arm.graph, self.folder), self.folder)

    def _brings_own_model(self) -> bool:
        return self.arm.is_served or (not self.arm.is_built_in and brings_own_model(self._app))

    def _middleware(self, model: BaseChatModel) -> Iterator[AgentMiddleware[Any, Any]]:
        """Made afresh for each episode, so that what it remembers stays in that episode."""
        for reference in self.arm.middleware or ():
            factory = load_object(reference, self.folder)
            with blamed_on(reference):
                made = factory(model=model) if "model" in inspect.signature(factory).parameters else factory()
            for each in made if isinstance(made, list | tuple) else [made]:
                if not isinstance(each, AgentMiddleware):
                    raise InputError(f"{reference} returned a {type(each).__name__}; return middleware.")
                yield each

    def _factory(self, model: Any, tools: Any, **offers: Any) -> Callable[[], Graph]:
        """The user's factory, ready to call with those of the `offers` that it has a parameter for."""
        factory = self._app
        try:
            signature = inspect.signature(factory)
            taken = {name: value for name, value in offers.items() if name in signature.parameters}
            signature.bind(model, tools, **taken)
        except TypeError as error:
            raise InputError(
                f"{self.arm.graph}: {error}; name a compiled graph, or a function of (model, tools)."
            ) from None
        if self.arm.worker_model and "worker_model" not in taken:
            raise InputError(f"{self.arm.graph} takes no worker_model; add that parameter.")
        return lambda: factory(model, tools, **taken)
