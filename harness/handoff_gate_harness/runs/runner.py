"""The one runner: plays what is not yet finished, several at once, and stores each result as it arrives."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from secrets import token_hex

from langchain_core.language_models import BaseChatModel

from handoff_gate_cohorts.settings import ModelSpec
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import FLOOR_ARM, EpisodeRecord
from handoff_gate_evals.records.run_folder import iter_records, replies_path, trace_path
from handoff_gate_evals.traces.model import Trace
from handoff_gate_evals.traces.stored import read_trace
from handoff_gate_harness.episodes.agents import Episode
from handoff_gate_harness.episodes.clean_world import advice_on_reset
from handoff_gate_harness.episodes.player import Played, Player
from handoff_gate_harness.episodes.tool_calls import direct_tool_uses, first_write
from handoff_gate_harness.episodes.usage import UNSEEN_CALLS
from handoff_gate_harness.errors import InfrastructureError, RunStopped
from handoff_gate_harness.models.calls import Step
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.models.replies import Replies
from handoff_gate_harness.models.steps import episode_steps
from handoff_gate_harness.models.throttle import Throttles
from handoff_gate_harness.recording.uplink import Uplink
from handoff_gate_harness.runs.changed_code import ServedSetups
from handoff_gate_harness.runs.options import RunOptions
from handoff_gate_harness.runs.progress import Progress
from handoff_gate_harness.runs.reuse import ReplySources
from handoff_gate_harness.runs.schedule import Schedule, machine_room, plays_one_at_a_time, shares_users_code
from handoff_gate_harness.runs.side_effects import WriteMark, has_shared_world, met_other_data
from handoff_gate_harness.runs.spending import POLL_SECONDS, Account, Amount, RunBudget
from handoff_gate_harness.runs.store import Store
from handoff_gate_harness.suites.protocol import Task

MAX_FAULTS_IN_A_ROW = 5
MOST_SCRIPTS_AT_ONCE = 4
"""A script never waits for a server, so more would only compete for the processor."""


@dataclass(frozen=True)
class Remote:
    """A way to play episodes in other processes."""

    play: Callable[[Episode, Replies], Awaitable[Played]]
    slots: int


class Runner:
    def __init__(
        self,
        player: Player,
        store: Store,
        options: RunOptions,
        progress: Progress,
        uplink: Uplink | None,
        remote: Remote | None,
    ) -> None:
        """The `store` must have begun its run."""
        assert store.manifest
        self.cohort, self.suite, self.secrets = player.cohort, player.suite, player.secrets
        self.folder, self.progress = store.folder, progress
        self.throttles = Throttles(options.jobs)
        self.faults = self.replies = self.reused_replies = 0
        self.last_fault = ""
        self.held_back: list[str] = []
        """The episodes that were cut off after a write and are not played again, each with that tool."""
        self._player, self._store, self._options, self._manifest = player, store, options, store.manifest
        self._uplink, self._remote = uplink, remote
        self.budget = RunBudget(self.cohort.budget, store)
        self._sources = ReplySources(store.folder, options)
        self._machine_room = machine_room(self.cohort, self.suite)
        self._shares_users_code = shares_users_code(self.cohort)
        self._one_at_a_time = plays_one_at_a_time(self.cohort, self.suite, options)
        has_server = any(not arm.is_built_in for arm in self.cohort.arms.values())
        self._served = ServedSetups(iter_records(self.folder) if has_server else ())
        self._has_said_parallel = bool(self.cohort.isolated or self.cohort.reset)
        self._faults_in_a_row = 0
        self._started = time.monotonic()
        self._stop: Exception | None = None

    async def run(self, episodes: Iterable[Episode]) -> None:
        """Raises when no more may start. Those under way are paid for, so they end and are stored first."""
        schedule = Schedule(self._unfinished(episodes), self._group_of)
        playing: dict[asyncio.Task[None], Episode] = {}
        try:
            while True:
                while episode := self._next(schedule, len(playing)):
                    playing[asyncio.create_task(self._settle(episode, self.budget.open()))] = episode
                if not playing:
                    break
                # The time-out lets a limit that has risen take effect.
                ended, _ = await asyncio.wait(playing, timeout=POLL_SECONDS, return_when="FIRST_COMPLETED")
                for task in ended:
                    schedule.finish(playing.pop(task))
                    self._note_ending(task)
        finally:
            for task in playing:
                task.cancel()
            await asyncio.gather(*playing, return_exceptions=True)
        if self._stop:
            raise self._stop

    def record(self, episode: Episode) -> EpisodeRecord | None:
        return self._store.record(*episode.key)

    def trace(self, episode: Episode) -> Trace:
        return read_trace(self._trace_path(episode))

    def write(self, relative: str | Path, data: bytes) -> None:
        self._store.write(self.folder / relative, data)

    def model(self, spec: ModelSpec, task: Task) -> BaseChatModel:
        """A model with the run's retries, for a call outside any episode. Pass its use to `budget.spend`."""
        self._check_limits()
        return self._player.model(task, Meter(self.cohort.budget), spec)

    def _unfinished(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        """Earlier faults go last: some always recur, and must not use up a budget first."""
        faulted = []
        for episode in episodes:
            if (record := self.record(episode)) is None:
                yield episode
            elif not record.is_settled or (
                self.suite.settles_doubts and record.undecided not in (None, UNSEEN_CALLS)
            ):
                faulted.append(episode)
            else:
                self._send(episode)  # An earlier start may not have delivered all of it.
                self.progress.advance()
        yield from faulted

    def _group_of(self, episode: Episode) -> Hashable | None:
        """Arms that share replies take turns, so that each finds the replies of those before it stored."""
        if self._shares_users_code:
            return episode.task.id
        return (episode.task.id, episode.repeat) if self._options.share_replies else None

    def _room(self) -> int:
        """How many episodes may be under way now."""
        if self._one_at_a_time:
            return 1
        if self._remote:
            return self._remote.slots
        if self._options.jobs:
            return self._options.jobs
        if self._player.is_scripted and not self.throttles.tariffs:
            return min(os.cpu_count() or 1, MOST_SCRIPTS_AT_ONCE, self._machine_room)
        return min(self.throttles.episodes_to_keep_busy(), self._machine_room)

    def _next(self, schedule: Schedule, under_way: int) -> Episode | None:
        """The episode to start now, if any may."""
        if self._stop or under_way >= self._room() or not self.budget.covers_another_episode():
            return None
        try:
            if episode := schedule.take():
                self._check_limits()
        except (RunStopped, InputError) as stop:
            self._stop = stop
            return None
        if episode and under_way and self._shares_users_code and not self._has_said_parallel:
            self._has_said_parallel = True
            self.progress.note(
                "note: Different tasks run in parallel; the episodes of one task never overlap. "
                "If they share data, name a `reset` in the cohort file."
            )
        return episode

    def _note_ending(self, task: asyncio.Task[None]) -> None:
        try:
            task.result()
        except (RunStopped, InputError, InfrastructureError) as stop:
            self._stop = self._stop or stop

    async def _settle(self, episode: Episode, account: Account) -> None:
        """Plays the episode and stores it. One that lacks only its verdict is just judged again."""
        played, replies, judges_only = None, Replies([], self.secrets), False
        try:
            record = self.record(episode)
            trace = self.trace(episode) if record and self._trace_path(episode).exists() else None
            judges_only = bool(record and trace and self._player.can_judge_again(episode, record, trace))
            is_shared = has_shared_world(self.cohort, self.suite, episode)
            mark = WriteMark(self.folder, episode)
            if (
                is_shared
                and not (judges_only or self._options.play_again)
                and (tool := mark.tool() or (trace and first_write(trace, episode.agent.spawn_tools(None))))
            ):
                self.held_back.append(f"{episode.arm} on {episode.task.id} ({tool})")
                return
            if not episode.is_floor or self.cohort.judge:
                replies = Replies(self._sources.known(episode, self._manifest.arms), self.secrets)
            steps = episode_steps(replies, partial(self.budget.send, account), self.throttles)
            if record and trace and judges_only:
                played = await self._player.judge_again(episode, record, trace, steps)
            else:
                played = await self._play(episode, replies, steps, mark if is_shared else None)
                if self._remote or episode.agent.is_served:  # Those calls did not pass the budget's step.
                    account.paid = Amount(played.tokens, played.cost)
                self._require_comparable(episode, played, is_shared=is_shared)
            self._keep(episode, played, None if judges_only else replies, mark)
        finally:
            if played is None and account.paid.tokens and not judges_only:
                with suppress(RunStopped):  # The next start answers from these, and does not pay again.
                    self._keep_replies(episode, replies.dump(interrupted=True))
            is_typical = bool(played) and not (judges_only or episode.is_floor)
            self.budget.close(account, is_typical=is_typical)

    async def _play(
        self, episode: Episode, replies: Replies, steps: Sequence[Step], mark: WriteMark | None
    ) -> Played:
        if self.suite.judge_sees_shared_world(episode.task) and not episode.is_floor:
            floor = self._store.record(FLOOR_ARM, episode.task.id, 0)
            episode = replace(episode, idle_verdicts=floor.idle_verdicts if floor else None)
        if self._remote is None:
            return await self._player.play(episode, self._manifest.run_id, steps, mark.set if mark else None)
        if mark:
            mark.set("whatever it did on the cluster")  # A worker tells us nothing until the episode ends.
            episode = replace(episode, ticket=token_hex(16))
        return await self._remote.play(episode, replies)

    def _require_comparable(self, episode: Episode, played: Played, *, is_shared: bool) -> None:
        """Stops the run, without this episode, if it met another app or other data than those before it."""
        if not (is_shared or episode.agent.is_served):
            return
        record = EpisodeRecord.model_validate_json(played.record_json)
        self._served.require_same(record)
        if not (is_shared and record.tool_calls and record.is_settled):
            return
        for arm in (arm for arm in self._manifest.arms if arm != FLOOR_ARM):
            earlier = self._store.record(arm, record.task, 0)
            path = trace_path(self.folder, arm, record.task, 0)
            if earlier and earlier.is_settled and earlier.success != record.success and path.exists():
                self._store.write(self._trace_path(episode), played.trace_json)
                if tool := met_other_data(*map(direct_tool_uses, (read_trace(path), self.trace(episode)))):
                    raise InputError(
                        f"On {record.task}, {tool} answered {record.arm} otherwise than it had {arm}, which "
                        "then wrote, so episodes seem to see each other's writes. "
                        f"{advice_on_reset(self.cohort)} If they cannot, set isolated = true."
                    )

    def _keep(self, episode: Episode, played: Played, replies: Replies | None, mark: WriteMark) -> None:
        # Neither the floor nor a fault that recurs says that a server has gone down.
        counts_toward_outage = not episode.is_floor and self.record(episode) is None
        if replies:
            self._keep_replies(episode, replies.dump())
            self.replies += len(replies.kept)
            self.reused_replies += sum(not reply.paid for reply in replies.kept)
        self._store.save(*episode.key, played.record_json, played.trace_json)
        mark.remove()
        self._send(episode)
        for note in (each for each in played.notes if each not in self._manifest.notes):
            self._manifest = self._manifest.model_copy(update={"notes": [*self._manifest.notes, note]})
            self._store.save_manifest(self._manifest)
            self.progress.note(f"warning: {note}")
        if played.bad_input:
            raise InputError(played.bad_input)
        if played.fault:
            self.faults, self.last_fault = self.faults + 1, played.fault
            if self.faults <= MAX_FAULTS_IN_A_ROW:  # An outage hits every episode that is under way.
                self.progress.note(
                    f"warning: {episode.arm} on {episode.task.id} has no verdict. {played.fault}"
                )
        if counts_toward_outage:
            self._faults_in_a_row = self._faults_in_a_row + 1 if played.fault else 0
        self.progress.advance(self.record(episode), played.cost)

    def _keep_replies(self, episode: Episode, data: bytes | None) -> None:
        path = replies_path(self.folder, *episode.key)
        if data:
            self._store.write(path, data)
        else:
            path.unlink(missing_ok=True)

    def _send(self, episode: Episode) -> None:
        if self._uplink:
            self._uplink.send(self._trace_path(episode))

    def _check_limits(self) -> None:
        if self._store.failure:
            raise self._store.failure
        if self._faults_in_a_row >= MAX_FAULTS_IN_A_ROW:
            raise RunStopped(f"{self._faults_in_a_row} episodes in a row could not run. {self.last_fault}")
        self.budget.check()
        limit = self.cohort.budget.run_seconds
        if limit is not None and time.monotonic() - self._started >= limit:
            raise RunStopped(f"The budget run_seconds = {limit:g} is spent; raise it in the cohort file.")

    def _trace_path(self, episode: Episode) -> Path:
        return trace_path(self.folder, *episode.key)
