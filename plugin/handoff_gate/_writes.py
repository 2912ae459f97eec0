"""Guards the writes of one attempt: checks each against the turn's others, and saves it before it is sent."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from handoff_gate._base.events import logger
from handoff_gate._base.mode import sleep, waits
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate_rules.attempts import Attempt, StoppedWrite, Write
from handoff_gate_rules.values import digest
from handoff_gate_rules.writes import Draft, WriteGuard, draft_of


class Writes:
    """One attempt's way to the turn's writes.

    Args:
        log: The turn's log.
        options: The gate's options.
        attempt: The job whose worker writes, or the planner's own call.
        released: The block that the planner released with this launch, if any.
    """

    def __init__(
        self, log: TurnLog, options: Options, attempt: Attempt, released: Attempt | None = None
    ) -> None:
        self._log, self._options, self._attempt = log, options, attempt
        self._claims = log.claims(options.ledger)
        self.guard = WriteGuard(log.history, attempt, released)

    def draft(
        self, tool: str, arguments: Mapping[str, Any], call_id: str | None, key: object = None
    ) -> Draft:
        """`key` is what `WriteOnce(key=...)` gave. Without it, `writes=` may name what decides."""
        names = self._options.writes.get(tool, ())
        if key is None and any(name in arguments for name in names):
            key = {name: arguments.get(name) for name in names}
        elif key is None and names:  # All its calls would count as one write.
            logger.warning("writes= names %s, and a call of %s has none of them.", ", ".join(names), tool)
        draft = draft_of(tool, arguments, self._attempt, key)
        draft.write.call = digest(call_id, 6) if call_id else ""
        return draft

    async def begin(
        self, draft: Draft, *, replays: bool = False, is_released: bool = False
    ) -> Write | StoppedWrite:
        """Gives the attempt's new write if it may be sent, and the caller must then `end` it.

        Otherwise it gives the stop, or for `WriteOnce` (`replays`) the identical write that was made before.
        """
        log, is_checked = self._log, self._options.guards_writes and not is_released
        for wait in waits():
            write = replace(draft.write, key=log.history.next_key(draft.write))
            look = await self._claims.look(write.key, write)
            with log.lock:
                self._claims.absorb(look)
                if look.unnamed and write.key != log.history.next_key(write):
                    continue  # An earlier release has made this write, and may have made it more than once.
                if replays and (earlier := self.guard.identical(draft)):
                    return earlier
                if is_checked and (stop := self.guard.check(draft)):
                    logger.warning("A call of %s for %r repeats a write.", write.tool, self._attempt.worker)
                    if not self._options.observes:
                        return stop
                write.key = ""
                log.history.add_write(self._attempt, write)
            is_claimed = False
            try:
                is_claimed = await self._claims.claim(write.key, look, self._attempt, write)
            finally:
                write.status = "sending" if is_claimed else "failed"
            if is_claimed:
                break
            await sleep(wait)
        try:
            await log.save_write(self._attempt, write)
        except BaseException:  # The worker was cancelled, and the write will never be sent.
            await self.end(write, "failed")
            raise
        return write

    def is_own(self, write: Write) -> bool:
        return self._attempt.writes.get(write.key) is write

    async def end(self, write: Write, status: Literal["done", "unknown", "failed"]) -> None:
        write.status = status
        await self._claims.close(self._attempt, write)
        await self._log.save_write(self._attempt, write)

    async def wait_for(self, earlier: Write) -> None:
        """Waits until another worker's write has ended. Only `WriteOnce` does, to replay its result."""
        for wait in waits():
            by, _ = self._log.history.writes[earlier.key]
            if earlier.status != "sending" or by.cut_off:
                return
            await sleep(wait)
            look = await self._claims.look(earlier.key, earlier)
            with self._log.lock:
                self._claims.absorb(look)
