"""Plays episodes in this process: opens the task, lets the agent act, judges, and counts."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import wait
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn

import orjson
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_cohorts.settings import SCRIPTED, ModelSpec, Price, Retry
from handoff_gate_evals.analysis.counting import count
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import INFRASTRUCTURE_ERROR, EpisodeRecord
from handoff_gate_evals.secrets.names import HIDDEN
from handoff_gate_evals.traces.model import Trace
from handoff_gate_evals.traces.stored import dump_trace
from handoff_gate_graphs.scripted import ScriptedModel
from handoff_gate_harness.episodes.agents import Agent, Episode, Kit
from handoff_gate_harness.episodes.apps import Ports
from handoff_gate_harness.episodes.clean_world import idle_verdicts, require_clean
from handoff_gate_harness.episodes.conversation import Conversation
from handoff_gate_harness.episodes.hooks import Hooks
from handoff_gate_harness.episodes.judging import judge
from handoff_gate_harness.episodes.mcp_tools import mcp_tools
from handoff_gate_harness.episodes.tool_calls import (
    CallWatcher,
    first_write,
    may_write,
    tool_uses,
)
from handoff_gate_harness.episodes.usage import blank_the_unseen, note_usage
from handoff_gate_harness.errors import EpisodeStopped, InfrastructureError, RunStopped
from handoff_gate_harness.event_loop import running_jobs
from handoff_gate_harness.models.calls import Step
from handoff_gate_harness.models.meter import Meter, token_use
from handoff_gate_harness.models.metered import MeteredModel, full_name
from handoff_gate_harness.models.own import IN_EPISODE, metering_own_models
from handoff_gate_harness.models.prices import Tariff
from handoff_gate_harness.models.providers import open_model
from handoff_gate_harness.models.replies import model_identity
from handoff_gate_harness.models.sending import with_whole_streams
from handoff_gate_harness.recording.recording import Recorder
from handoff_gate_harness.secrets import Secrets, first_cause
from handoff_gate_harness.suites.cases import CaseSuite
from handoff_gate_harness.suites.protocol import Environment, Suite, Task
from handoff_gate_harness.user_code.app_settings import REWRITTEN

ATTEMPTS_FOR_A_LATER_JUDGE = 4
SECONDS_FOR_LATE_WRITES = 60
"""How long a tool's thread is waited for after its episode has been cut off."""


@dataclass(frozen=True)
class Played:
    """An episode as it is stored, and what it spent as far as that is known."""

    record_json: bytes
    trace_json: bytes
    tokens: int
    cost: float
    fault: str | None
    """Why the episode has no verdict, if it has none."""
    bad_input: str | None = None
    """What the user must mend before any other episode can be judged."""
    notes: Sequence[str] = ()
    """Sentences that the run's report must carry because of this episode."""


class Player:
    """Plays the episodes of one cohort. It stores nothing: that is the runner's job."""

    def __init__(self, cohort: Cohort, suite: Suite, models: list[ModelSpec]) -> None:
        """Opens the hosted `models`, which fails at once on an unknown name or a missing key."""
        self.cohort, self.suite, self.models = cohort, suite, models
        cases = suite.cases.values() if isinstance(suite, CaseSuite) else ()
        configs = [dict(case.config) for case in cases if case.config]  # LangGraph copies these into spans.
        self.secrets = Secrets(
            cohort.model_dump(mode="json")
            | {"models": [spec.model_dump() for spec in models], "cases": configs}
        )
        self.hooks = Hooks(cohort)
        self.served_tariffs: set[Tariff] = set()
        """Of the models that served graphs have called."""
        self.is_scripted = bool(models) and all(spec.scripted for spec in models)
        self.lacks_model = False
        """Set in a dry run that has been given no model. Its graphs are built on one that is never called."""
        self._hosted: dict[str, BaseChatModel] = {}
        for spec in models:
            if not spec.scripted:
                self.hosted_model(spec)

    def model(
        self,
        task: Task,
        meter: Meter,
        spec: ModelSpec | BaseChatModel,
        price: Price | None = None,
        **model_fields: Any,
    ) -> MeteredModel:
        """Wraps a model so that its calls count against `meter`.

        `model_fields` are further fields of the `MeteredModel`, such as `steps` and `optional`.
        """
        if isinstance(spec, BaseChatModel) and model_fields.get("user_created"):
            inner, name = with_whole_streams(spec), full_name(spec)
            self.secrets.add_keys_of(spec)
        elif isinstance(spec, BaseChatModel):
            inner, name = spec, getattr(spec, "model_name", type(spec).__name__)
        elif spec.scripted and self.lacks_model:
            inner, name = ScriptedModel(script=_no_script), spec.name
        elif spec.scripted:
            inner, name = self.suite.scripted_model(task, spec.variant), spec.name
        else:
            inner, name = self.hosted_model(spec), spec.name
        return MeteredModel(
            inner=inner,
            name=inner.get_name(),
            model_name=name,
            profile=inner.profile,  # middleware reads the context window from it
            meter=meter,
            retry=self._retry_for_judge(task) if meter.role == "judge" else self.cohort.retry,
            secrets=self.secrets,
            identity=spec.model_dump_json() if isinstance(spec, ModelSpec) else model_identity(spec),
            tariff=Tariff.of(name, {name: price} if price else self.cohort.prices, inner),
            **model_fields,
        )

    async def play(
        self,
        episode: Episode,
        run_id: str,
        steps: Sequence[Step],
        on_write: Callable[[str], None] | None = None,
    ) -> Played:
        """Plays one episode: the agent acts, the judge decides, and the record is completed.

        A fault goes into the record. Only `InputError` and `RunStopped` are raised, and they end the run.
        `on_write` is given the name of each tool that may change something, before it runs.
        """
        IN_EPISODE.set(True)  # Each episode is played in a task of its own.
        record, agent, task = self._blank_record(episode), episode.agent, episode.task
        meter, user_meter = Meter(self.cohort.budget), Meter(self.cohort.budget.only_for_run(), "user")
        judge_meter = Meter(self.cohort.budget.only_for_run(), "judge")
        model = partial(self.model, task, steps=self.suite.model_steps or steps)
        tags = [f"cohort:{self.cohort.name}", f"arm:{record.arm}", f"task:{record.task}"]
        recorder = Recorder(
            f"{record.arm}/{record.task}", run_id, [*tags, f"repeat:{record.repeat}"], meter.stop
        )
        kit = bad_input = None
        with recorder:
            try:
                # The floor calls no tool and no user, so it starts no server and pays no model.
                acts = not episode.is_floor
                async with (
                    self._restored_world(episode, record),
                    self.suite.open(task) as environment,
                    mcp_tools(self.cohort, acts) as tools,
                    AsyncExitStack() as resources,
                ):
                    if self.suite.needs_user and acts:
                        environment.user_model = model(user_meter, user_spec(self.cohort))
                    given = partial(model, meter, in_users_graph=agent.is_users_code)
                    kit = Kit(self.suite, task, environment, tools, given, meter, resources, self._tariff_of)
                    with metering_own_models(model, meter) if acts else nullcontext():
                        state = await self._act(agent, kit, record, recorder, on_write)
                    bad_input = await self._judge(
                        task, record, environment, recorder.so_far, state, judge_meter, model
                    )
            except Exception as error:
                self._note_fault(record, first_cause(error))

        meters = [meter, user_meter, judge_meter]
        trace_json = self._complete_record(record, episode, recorder.trace, kit, meters)
        return self._played(record, trace_json, meters, bad_input)

    def _complete_record(
        self, record: EpisodeRecord, episode: Episode, trace: Trace, kit: Kit | None, meters: list[Meter]
    ) -> bytes:
        """Adds what the trace and the meters show to the record. Returns the trace as it is to be stored.

        `kit` is None if the task could not be opened. `meters` are the agent's, the user's and the judge's.
        """
        agent, (meter, user_meter, judge_meter) = episode.agent, meters
        vars(record).update(count(trace, agent.spawn_tools(kit)))
        note_usage(record, trace, meter, user_meter, judge_meter)
        if not agent.arm.is_built_in:
            by_calls = bool(kit and "tool_calls" in kit.environment.judge_needs())
            blank_the_unseen(record, agent.users_code(), is_judged_by_calls=by_calls)
        record.user_cost = user_meter.used.cost if self.suite.needs_user else None
        record.fingerprints = self._fingerprints(episode)
        # This comes first, since `describe` keeps cut pieces of the trace's text.
        trace_json = self._stored_trace(trace)
        if kit:
            agent.describe(record, trace, kit)
        return trace_json

    async def check(self, task: Task, agent: Agent) -> None:
        """Opens the task and builds the agent's graph, but does not run it. No model can be called."""
        meter = Meter(self.cohort.budget)
        meter.stop(InputError("A graph calls a model while it is being built, which a dry run forbids."))
        model = partial(self.model, task)
        async with self.suite.open(task) as environment, AsyncExitStack() as resources:
            kit = Kit(self.suite, task, environment, [], partial(model, meter), meter, resources, Tariff)
            with metering_own_models(model, meter):
                graph = await agent.open(kit)
            Ports(graph, agent.arm, environment.graph_input).input([HumanMessage("")], with_fields=True)

    @asynccontextmanager
    async def _restored_world(self, episode: Episode, record: EpisodeRecord) -> AsyncIterator[None]:
        """Runs the cohort's reset. The floor then notes how the judge finds the world; an arm checks it."""
        task, is_floor = episode.task, episode.is_floor
        async with AsyncExitStack() as resources:
            await self.hooks.reset(self.suite.case_of(task), resources)
            if self.suite.judge_sees_shared_world(task) and (
                is_floor or any(each is not None for each in episode.idle_verdicts or ())
            ):
                now = await idle_verdicts(
                    self.cohort, self.suite, task, partial(self.model, task), self.secrets
                )
                require_clean(self.cohort, task, episode.idle_verdicts or (), now)
                record.idle_verdicts = now if is_floor else None
            yield

    def _tariff_of(self, name: str) -> Tariff:
        self.served_tariffs.add(tariff := Tariff.of(name, self.cohort.prices))
        return tariff

    async def _act(
        self,
        agent: Agent,
        kit: Kit,
        record: EpisodeRecord,
        recorder: Recorder,
        on_write: Callable[[str], None] | None,
    ) -> Any:
        """Lets the agent play, notes how that ended, and returns its graph's last state."""

        def on_call(name: str) -> None:
            tool = kit.held_tools.get(name) or next((each for each in kit.tools if each.name == name), None)
            if on_write and may_write(name, spawn_tools(), tool.metadata if tool else None):
                on_write(name)

        spawn_tools, watcher = cache(partial(agent.spawn_tools, kit)), CallWatcher(on_call)
        judge_reads_calls = "tool_calls" in kit.environment.judge_needs()
        handlers = [watcher] if on_write or judge_reads_calls else []
        conversation = Conversation(agent, kit, recorder, self.secrets, handlers, self.hooks)
        is_world_reused = self.cohort.reset or self.suite.judge_sees_shared_world(kit.task)
        kit.meter.clock.restart()
        try:
            with running_jobs() as jobs:
                await conversation.hold()
            record.stop_reason = "finished"
        except EpisodeStopped as stop:
            if stop is not kit.meter.halt:  # It comes from the simulated user's model, not the agent's.
                raise
            record.stop_reason, record.error, record.blame = stop.reason, str(stop), "agent"
        finally:
            seconds = round(kit.meter.clock.seconds, 3)
            if jobs and is_world_reused and not _is_being_cancelled():
                # A thread cannot be stopped, and what it still writes would count for the next episode.
                await asyncio.to_thread(wait, jobs.copy(), SECONDS_FOR_LATE_WRITES)
            if handlers:
                tools = {*kit.held_tools, *(tool.name for tool in kit.tools if isinstance(tool, BaseTool))}
                recorder.root.metadata |= watcher.seen(tools, conversation.state)
        record.seconds, record.answer = seconds, conversation.answer
        return conversation.state

    def can_judge_again(self, episode: Episode, record: EpisodeRecord, trace: Trace) -> bool:
        """Whether a stored episode that lacks only its verdict can have one without being played again."""
        then, now = record.fingerprints or {}, episode.agent.fingerprints()
        return (
            record.stop_reason != INFRASTRUCTURE_ERROR
            and self.suite.judges_from_storage(episode.task, episode.agent.users_code())
            # What the episode wrote has since been reset, or written over.
            and not (
                self.suite.judge_sees_shared_world(episode.task) and (self.cohort.reset or first_write(trace))
            )
            and HIDDEN.encode() not in dump_trace(trace)  # The judge must see what the agent really said.
            and bool(then or not episode.agent.users_code())
            and all(then.get(part, digest) in (digest, REWRITTEN) for part, digest in now.items())
        )

    def tariff(self, spec: ModelSpec) -> Tariff:
        model = None if spec.scripted else self.hosted_model(spec)
        return Tariff.of(spec.name, self.cohort.prices, model)

    async def judge_again(
        self, episode: Episode, record: EpisodeRecord, trace: Trace, steps: Sequence[Step]
    ) -> Played:
        meter = Meter(self.cohort.budget.only_for_run(), "judge")
        record.fingerprints = self._fingerprints(episode)
        async with self.suite.open(episode.task) as environment:
            model = partial(self.model, episode.task, steps=steps)
            bad_input = await self._judge(
                episode.task, record, environment, lambda: trace, None, meter, model
            )
        if record.token_use is not None and (uses := token_use(meter)):
            record.token_use = [use for use in record.token_use if use.role != "judge"] + uses
        return self._played(record, dump_trace(trace), [meter], bad_input)

    async def _judge(
        self,
        task: Task,
        record: EpisodeRecord,
        environment: Environment,
        trace: Callable[[], Trace],
        state: Any,
        meter: Meter,
        model: Callable[..., MeteredModel],
    ) -> str | None:
        """Returns what is wrong with the judge, if anything. The episode is paid for, and must be kept."""
        on_request = {
            "tool_calls": lambda: tool_uses(trace()),
            "trace": trace,
            "state": lambda: state,
            "model": lambda: model(meter, judge_spec(self.cohort), in_users_graph=True),
        }
        record.judge = self.suite.judge_name
        try:
            with metering_own_models(model, meter):
                await judge(record, environment, on_request, meter, self._retry_for_judge(task), self.secrets)
        except InputError as error:
            return self.secrets.scrub(str(error))
        finally:
            if meter.calls:
                record.judge_tokens, record.judge_cost = meter.used.tokens, meter.used.cost
        return None

    def _retry_for_judge(self, task: Task) -> Retry:
        """A judge that a resume can ask for nothing is not waited for as long, unless the cohort says so."""
        retry = self.cohort.retry
        if "attempts" in retry.model_fields_set or not self.suite.judges_from_storage(task):
            return retry
        return retry.model_copy(update={"attempts": ATTEMPTS_FOR_A_LATER_JUDGE})

    def _stored_trace(self, trace: Trace) -> bytes:
        """Takes the secrets out of the trace's free text. The names of roles and tools are not free text."""
        self.secrets.read_environment()
        if not self.secrets.occur_in(stored := dump_trace(trace)):
            return stored
        names = {"system", "user", "assistant", "tool", "text", "function"}
        names |= {observation.name for observation in trace.observations}
        for observation in trace.observations:
            for part in ("input", "output", "metadata", "status_message"):
                setattr(observation, part, self.secrets.scrub(getattr(observation, part), names))
        return dump_trace(trace)

    def _played(
        self, record: EpisodeRecord, trace_json: bytes, meters: list[Meter], bad_input: str | None
    ) -> Played:
        for text in ("answer", "error", "judge_error", "undecided", "failed_tests", "judge_details"):
            setattr(record, text, self.secrets.scrub(getattr(record, text)))
        return Played(
            record_json=orjson.dumps(record.model_dump(), default=str, option=_RECORD_STYLE),
            trace_json=trace_json,
            tokens=sum(meter.paid.known_tokens for meter in meters),
            cost=sum(meter.paid.known_cost for meter in meters),
            fault=None if record.is_settled else _fault(record),
            bad_input=bad_input,
            notes=sorted({hole for meter in meters for hole in meter.holes}),
        )

    def _fingerprints(self, episode: Episode) -> dict[str, str] | None:
        return self.task_fingerprints(episode.task.id) | episode.agent.fingerprints() or None

    def task_fingerprints(self, task_id: str) -> dict[str, str]:
        """Digests of the user's code that bears on a task, whichever arm plays it."""
        return self.suite.fingerprints(task_id) | self.hooks.fingerprints

    def hosted_model(self, spec: ModelSpec) -> BaseChatModel:
        if (key := spec.model_dump_json()) not in self._hosted:
            self._hosted[key] = open_model(spec, self.cohort.retry.timeout)
        return self._hosted[key]

    def _blank_record(self, episode: Episode) -> EpisodeRecord:
        task, models = episode.task, episode.agent.models()
        return EpisodeRecord(
            task=task.id,
            arm=episode.arm,
            repeat=episode.repeat,
            suite=self.cohort.suite,
            task_version=task.version,
            scenario=task.scenario,
            split=task.split,
            stratum=task.stratum,
            model=models[0].name if models else None,
            scripted=any(spec.scripted for spec in models) if models else None,
            budget=self.cohort.budget.for_episode(),
        )

    def _note_fault(self, record: EpisodeRecord, error: BaseException) -> None:
        if isinstance(error, RunStopped):
            raise error
        if isinstance(error, InputError):
            raise InputError(self.secrets.scrub(str(error))) from None
        if record.success is None:  # A fault while closing takes nothing from a judged episode.
            record.stop_reason, record.blame = INFRASTRUCTURE_ERROR, "infrastructure"
            record.error = self.secrets.describe(error).removeprefix(f"{InfrastructureError.__name__}: ")


_RECORD_STYLE = orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _no_script(scene: object) -> NoReturn:
    raise InputError("No model is named; give one with --model.")


def user_spec(cohort: Cohort) -> ModelSpec:
    spec = cohort.user_model or cohort.model
    return ModelSpec(name=f"{SCRIPTED}:user") if spec.scripted else spec


def judge_spec(cohort: Cohort) -> ModelSpec:
    return (cohort.judge and cohort.judge.model) or cohort.model


def _fault(record: EpisodeRecord) -> str | None:
    return f"Its judge failed: {record.judge_error}" if record.judge_error else record.error
