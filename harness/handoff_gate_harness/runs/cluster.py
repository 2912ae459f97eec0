"""Plays episodes on a Dask cluster. Each worker has a suite of its own, and sends back bytes to store."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

from handoff_gate_cohorts.cohort import Cohort
from handoff_gate_cohorts.settings import ModelSpec
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.episodes.agents import Episode
from handoff_gate_harness.episodes.player import Played, Player
from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.models.replies import KeptReply, Replies, StoredReplies
from handoff_gate_harness.models.steps import episode_steps
from handoff_gate_harness.models.throttle import Throttles
from handoff_gate_harness.recording.uploads import langsmith_address, only_asked_uploads
from handoff_gate_harness.runs.runner import Remote
from handoff_gate_harness.secrets import Secrets
from handoff_gate_harness.suites.loading import load_suite
from handoff_gate_harness.terminal import hiding_secrets

try:
    import distributed
except ImportError:
    raise InputError("--scheduler needs Dask; install handoff-gate with its dask extra.") from None

LOCAL = "local"
CONNECT_SECONDS = 10
WORKER_WAIT_SECONDS = 120
IDLE_SECONDS = 120
"""After this long with no episode a worker closes its suite, in case the command was killed."""


@dataclass(frozen=True)
class Assignment:
    """What a worker needs to set itself up. Keys come from its own environment."""

    run_id: str
    cohort: Cohort
    models: list[ModelSpec]
    selection: Sequence[str]
    to_langsmith: bool = field(default_factory=lambda: bool(langsmith_address()))


@asynccontextmanager
async def cluster(scheduler: str, jobs: int | None, assignment: Assignment) -> AsyncIterator[Remote]:
    """Connects to a Dask cluster, which plays `jobs` episodes at once, or one for each worker thread."""
    async with AsyncExitStack() as stack:
        client = await _connect(scheduler, jobs, stack)
        stack.push_async_callback(_dismiss, client, assignment.run_id)

        async def play(episode: Episode, replies: Replies) -> Played:
            known = StoredReplies(replies=list(replies.known.values()))
            future = client.submit(_play_on_worker, assignment, episode, known, pure=False)
            try:
                outcome: tuple[Played, list[KeptReply]] = await future
            except InputError:
                raise
            except Exception as error:
                raise InfrastructureError(f"The Dask cluster failed: {Secrets().describe(error)}") from None
            finally:
                future.release()  # or Dask would play it again when the worker that holds it dies
            played, replies.kept = outcome
            return played

        yield Remote(play, jobs or sum((await client.nthreads()).values()))


async def _connect(scheduler: str, jobs: int | None, stack: AsyncExitStack) -> Any:
    dask: Any = distributed
    try:
        address = scheduler
        if scheduler == LOCAL:
            address = await stack.enter_async_context(
                dask.LocalCluster(
                    n_workers=jobs or 2,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    memory_limit=None,
                    silence_logs=logging.CRITICAL,
                    asynchronous=True,
                )
            )
        client = dask.Client(address, timeout=CONNECT_SECONDS, asynchronous=True, set_as_default=False)
        await stack.enter_async_context(client)
        await client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
        if scheduler == LOCAL:
            await client.run(_ignore_ctrl_c)
    except ValueError as error:
        raise InputError(f"--scheduler {scheduler}: {error}; give tcp://host:port, or {LOCAL}.") from None
    except OSError as error:
        cause = Secrets().describe(error)
        raise InfrastructureError(f"No Dask worker can be had at {scheduler} ({cause}); start one.") from None
    return client


def _ignore_ctrl_c() -> None:
    """A terminal sends it to our own workers too. The command stops them, with no traceback from each."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


async def _dismiss(client: Any, run_id: str) -> None:
    with suppress(Exception):  # a worker that is out of reach closes its suite when it has been idle
        await asyncio.wait_for(client.run(_close_worker, run_id), CONNECT_SECONDS)


class _WorkerState:
    """One worker's player for one run."""

    def __init__(self, assignment: Assignment) -> None:
        self.context, self.scope = copy_context(), ExitStack()
        """The scope lasts as long as the run does on this worker, and holds in the context."""
        self.scope.enter_context(hiding_secrets())
        self.context.run(self.scope.enter_context, only_asked_uploads(to_langsmith=assignment.to_langsmith))
        setting_up = asyncio.to_thread(self._set_up, assignment)
        self.player = asyncio.create_task(setting_up, context=self.context.copy())
        self.episodes: set[asyncio.Task[Any]] = set()
        self.throttles = Throttles()
        self.closing: asyncio.Task[None] | None = None

    @staticmethod
    def _set_up(assignment: Assignment) -> Player:
        player = Player(assignment.cohort, load_suite(assignment.cohort), assignment.models)
        player.suite.prepare(assignment.selection, logging.getLogger("handoff_gate").info)
        player.suite.tasks(assignment.selection)
        return player


_workers: dict[str, _WorkerState] = {}


async def _play_on_worker(
    assignment: Assignment, episode: Episode, known: StoredReplies
) -> tuple[Played, list[KeptReply]]:
    run_id = assignment.run_id

    async def play(worker: _WorkerState) -> tuple[Played, list[KeptReply]]:
        player = await worker.player
        if episode.ticket:
            await _use_ticket(episode)
        replies = Replies(known.replies, player.secrets)
        played = await player.play(episode, run_id, episode_steps(replies, None, worker.throttles))
        return played, replies.without_secrets()

    worker = _workers[run_id] = _workers.get(run_id) or _WorkerState(assignment)
    if worker.closing:
        worker.closing.cancel()
    worker.episodes.add(playing := asyncio.create_task(play(worker), context=worker.context.copy()))
    try:
        return await playing
    finally:
        worker.episodes.discard(playing)
        if not worker.episodes:
            worker.closing = asyncio.create_task(_close_worker(run_id, after=IDLE_SECONDS))


async def _use_ticket(episode: Episode) -> None:
    """Dask gives the task of a worker that has died to another, and the episode may have written by then."""
    dask: Any = distributed
    has_begun = dask.Event(episode.ticket)
    if await has_begun.is_set():
        raise InfrastructureError(f"A worker died while {episode.arm} played {episode.task.id}.")
    await has_begun.set()


async def _close_worker(run_id: str, after: float = 0) -> None:
    await asyncio.sleep(after)
    if worker := _workers.pop(run_id, None):
        for playing in worker.episodes:
            playing.cancel()
        await asyncio.gather(*worker.episodes, return_exceptions=True)
        with suppress(Exception):  # it may never have been set up
            await (await worker.player).suite.close()
        worker.context.run(worker.scope.close)
