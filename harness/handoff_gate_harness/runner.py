"""The one runner: plays what is not yet finished, several at once, and stores each result as it arrives."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from langchain_core.language_models import BaseChatModel

from handoff_gate_cohorts.settings import ModelSpec
from handoff_gate_evals.record import INFRASTRUCTURE_ERROR, EpisodeRecord
from handoff_gate_evals.run_folder import iter_records, trace_path
from handoff_gate_evals.trace import Trace
from handoff_gate_evals.trace_file import read_trace
from handoff_gate_harness.agents import DoNothing, Episode
from handoff_gate_harness.errors import RunStopped
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.player import Played, Player
from handoff_gate_harness.progress import Progress
from handoff_gate_harness.store import Store
from handoff_gate_harness.suite import Task

if TYPE_CHECKING:
    from handoff_gate_harness.recording.uplink import Uplink

MAX_FAULTS_IN_A_ROW = 5
Play = Callable[[Episode], Awaitable[Played]]


class Runner:
    def __init__(
        self, player: Player, store: Store, play: Play, jobs: int, progress: Progress, uplink: "Uplink | None"
    ) -> None:
        self.cohort, self.suite, self.folder, self.progress = (
            player.cohort,
            player.suite,
            store.folder,
            progress,
        )
        self.faults = 0
        self.last_fault = ""
        self._player, self._store, self._play, self._jobs, self._uplink = player, store, play, jobs, uplink
        self._faults_in_a_row = 0
        self._started = time.monotonic()
        self._tokens, self._cost = 0, 0.0
        for record in iter_records(store.folder):
            self._tokens += record.tokens or 0
            self._cost += (record.cost or 0) + (record.user_cost or 0)

    async def run(self, episodes: Iterable[Episode]) -> None:
        """Raises `RunStopped` when no more may start; those under way end and are stored first."""
        waiting = self._unfinished(episodes)
        jobs = [asyncio.create_task(self._work(waiting)) for _ in range(self._jobs)]
        try:
            stops = await asyncio.gather(*jobs)
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)
        if stop := next(filter(None, stops), None):
            raise stop

    def record(self, episode: Episode) -> EpisodeRecord | None:
        return self._store.record(episode.arm, episode.task.id, episode.repeat)

    def trace(self, episode: Episode) -> Trace:
        return read_trace(self._trace_path(episode))

    def write(self, relative: str | Path, data: bytes) -> None:
        self._store.write(self.folder / relative, self._player.secrets.scrub(data))

    def model(self, spec: ModelSpec, task: Task) -> BaseChatModel:
        """A model with the run's retries, for a call outside any episode."""
        return self._player.model(task, Meter(self.cohort.budget), spec)

    def _unfinished(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        for episode in episodes:
            if (record := self.record(episode)) and record.stop_reason != INFRASTRUCTURE_ERROR:
                self.progress.advance()
            else:
                yield episode

    async def _work(self, waiting: Iterator[Episode]) -> RunStopped | None:
        try:
            for episode in waiting:
                self._check_limits()
                self._keep(episode, await self._play(episode))
        except RunStopped as stop:
            return stop
        return None

    def _keep(self, episode: Episode, played: Played) -> None:
        self._store.save(episode.arm, episode.task.id, episode.repeat, played.record_json, played.trace_json)
        if self._uplink:
            self._uplink.send(self._trace_path(episode), played.spans)
        self._tokens += played.tokens
        self._cost += played.cost
        if played.fault:
            self.faults, self.last_fault = self.faults + 1, played.fault
            self._faults_in_a_row += 1
            self.progress.note(f"warning: {episode.arm} on {episode.task.id} has no verdict. {played.fault}")
        elif not isinstance(episode.agent, DoNothing):  # the floor passes while every model is down
            self._faults_in_a_row = 0
        self.progress.advance()

    def _check_limits(self) -> None:
        if self._store.failure:
            raise self._store.failure
        if self._faults_in_a_row >= MAX_FAULTS_IN_A_ROW:
            raise RunStopped(f"{self._faults_in_a_row} episodes in a row could not run. {self.last_fault}")
        budget = self.cohort.budget
        for name, spent, limit in (
            ("run_tokens", self._tokens, budget.run_tokens),
            ("run_cost", self._cost, budget.run_cost),
            ("run_seconds", time.monotonic() - self._started, budget.run_seconds),
        ):
            if limit is not None and spent >= limit:
                raise RunStopped(f"The budget {name} = {limit:g} is spent; raise it in the cohort file.")

    def _trace_path(self, episode: Episode) -> Path:
        return trace_path(self.folder, episode.arm, episode.task.id, episode.repeat)
