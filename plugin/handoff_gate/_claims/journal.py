"""Keeps a turn's attempts on the app's own checkpointer, as they happen.

Each turn has one empty checkpoint in a namespace of the gate's own, and each entry is a pending write of
it. So the graph's checkpoints stay as they are, and deleting a thread deletes its journals too.
"""

import asyncio
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint

from handoff_gate._base.events import logger
from handoff_gate._base.formats import KEY, Stored
from handoff_gate._base.mode import awaiting_loop, blocking, is_sync, running_loop

WRONG_MODE = (NotImplementedError, asyncio.InvalidStateError)
"""What a checkpointer raises if it is only sync or only async, and a gated function is the other."""
_METADATA = {"source": "update", "step": -1, "parents": {}}
_LONGEST_WAIT = 1
"""Seconds. The checkpointer may need the very thread or loop that is waiting for the worker."""


class Journal:
    """One turn's entries, in the order in which they were made.

    Args:
        saver: The checkpointer.
        thread: The thread's id.
        namespace: Where the journals of one kind of planner are kept.
        turn_id: The id of the turn's checkpoint. With None, `read` gives the newest turn in the namespace.
    """

    def __init__(
        self, saver: BaseCheckpointSaver[Any], thread: str, namespace: str, turn_id: str | None
    ) -> None:
        self.saver = saver
        self.is_broken = False
        """Whether the checkpointer has failed us. The graph's state must then hold the attempts."""
        self._names = {"thread_id": thread, "checkpoint_ns": namespace}
        self._config: RunnableConfig = {"configurable": {**self._names, "checkpoint_id": turn_id}}
        self.turn_id = turn_id
        self._loop: asyncio.AbstractEventLoop | None = None
        self._overdue: Future[None] | None = None
        self._exists = self._is_out_of_reach = False
        self._seen: set[str] = set()
        self._numbers = count()

    def bind(self) -> None:
        """Notes the planner's event loop. A checkpointer may be tied to it while a worker runs on another."""
        self._loop = awaiting_loop()

    async def read(self) -> list[Stored]:
        """The entries that this journal has neither written nor read before."""
        self.bind()
        saved: CheckpointTuple | None = None
        try:
            saved = await self._call("get_tuple", self._config)
        except WRONG_MODE as error:  # Any other fault stops the run: the turn may have done work.
            self._give_up(error)
            self._is_out_of_reach = True  # A sync call to an async checkpointer could wait for good.
        if saved is None or self.turn_id not in (None, saved.checkpoint["id"]):
            return []
        self._exists = True
        writes = [(str(name), entry) for name, _, entry in saved.pending_writes or ()]
        entries = [entry for name, entry in writes if name not in self._seen]
        self._seen.update(name for name, _ in writes)
        self._numbers = count(max([next(self._numbers), *(entry["n"] + 1 for entry in entries)]))
        return sorted(entries, key=lambda entry: entry["n"])

    def can_hold(self, value: object) -> bool:
        with suppress(Exception):  # The serialiser raises errors of many kinds.
            return bool(self.saver.serde.dumps_typed(value))
        return False

    async def append(self, entries: list[Stored]) -> None:
        """Never raises, because that could lose a worker's result."""
        if self._is_out_of_reach:
            return
        name, writes = str(uuid4()), [(KEY, {"n": next(self._numbers), **entry}) for entry in entries]
        self._seen.add(name)
        if self._loop and self._loop.is_closed():  # A gated coroutine may have a new loop for each call.
            self.bind()
        if self._loop is None or (running_loop() is self._loop and not is_sync()):
            await self._put(writes, name)
        else:
            await self._wait_for(asyncio.run_coroutine_threadsafe(self._put(writes, name), self._loop))

    async def _put(self, writes: list[tuple[str, Stored]], name: str) -> None:
        try:
            if not self._exists:
                checkpoint = {**empty_checkpoint(), "id": self.turn_id}
                await self._call("put", {"configurable": dict(self._names)}, checkpoint, dict(_METADATA), {})
            self._exists = True
            await self._call("put_writes", self._config, writes, name)
        except Exception as error:
            self._give_up(error)

    async def _call(self, method: str, *arguments: object) -> Any:
        """Uses the checkpointer as the planner does, whether its worker is async or not."""
        if self._loop:
            return await getattr(self.saver, f"a{method}")(*arguments)
        # On its own event loop, an async checkpointer's sync method would wait for good.
        # The loop's threads may all be running nodes that wait for this very save.
        return await blocking(partial(getattr(self.saver, method), *arguments), on_own_thread=True)

    async def _wait_for(self, saving: Future[None]) -> None:
        """The entry is being saved on the planner's loop. Blocking code on that loop cannot wait for it."""
        if running_loop() is self._loop or (self._overdue and not self._overdue.done()):
            return
        if is_sync():
            wait([saving], _LONGEST_WAIT)
        else:
            await asyncio.wait([asyncio.wrap_future(saving)], timeout=_LONGEST_WAIT)
        self._overdue = None if saving.done() else saving

    def _give_up(self, error: Exception) -> None:
        if not self.is_broken:
            logger.warning(
                "The checkpointer did not keep the gate's journal, so a crash may repeat a job: %r", error
            )
        self.is_broken = True
