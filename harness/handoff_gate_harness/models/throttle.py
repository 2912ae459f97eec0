"""Learns how many calls a model's server takes at once, and holds back the rest.

The limit starts high and rises with each prompt answer until the server objects. From then on it
rises by one each round. A server objects in two ways:

- It refuses a call with a 429. The limit drops to the number of calls that it is still working on.
- It queues calls, as a local server does, so that answer after answer takes twice as long as under a light
  load. The limit drops to a load that would have kept the wait short.
"""

import asyncio
from collections import deque
from concurrent.futures import Future
from statistics import fmean
from threading import RLock

from langchain_core.outputs import ChatResult

from handoff_gate_cohorts.settings import SCRIPTED
from handoff_gate_evals.transient import is_time_out
from handoff_gate_harness.models.calls import ModelCall, Send
from handoff_gate_harness.models.faults import is_rate_limit
from handoff_gate_harness.models.prices import Tariff

FIRST_LIMIT, HIGHEST_LIMIT = 32, 100
GROWTH = 4
"""A server that has answered a full load without slowing is tried with this many times as much."""
LIGHT_LOAD = 4
SLOW_IN_A_ROW = 12
"""It takes this many slow answers in a row to tell a server that queues from one that is only erratic."""
NOTICEABLE_SECONDS = 1.0


class Throttles:
    """A run's throttles: one for each model at each server."""

    def __init__(self, jobs: int | None = None) -> None:
        self._first_limit = max(FIRST_LIMIT, jobs or 0)
        self._throttles: dict[Tariff, Throttle] = {}

    @property
    def tariffs(self) -> list[Tariff]:
        """The tariffs of the hosted models that have been called."""
        return list(self._throttles)

    async def send(self, call: ModelCall, send: Send) -> ChatResult:
        if call.name.startswith(SCRIPTED):
            return await send()
        return await self._throttles.setdefault(call.tariff, Throttle(self._first_limit)).send(call, send)

    def episodes_to_keep_busy(self) -> int:
        """A few more than the tightest server takes, since some episodes are always running a tool."""
        throttles = list(self._throttles.values())
        if found := [throttle.limit for throttle in throttles if throttle.has_backed_off]:
            return int(1.25 * min(found)) + 1
        return int(max((throttle.limit for throttle in throttles), default=FIRST_LIMIT))


class Throttle:
    """One model's limit. All episodes in the process share it, from any thread or event loop."""

    def __init__(self, first_limit: int = FIRST_LIMIT) -> None:
        self.limit = float(first_limit)
        self.has_backed_off = False
        self._highest_limit = max(first_limit, HIGHEST_LIMIT)
        self._lock = RLock()
        self._under_way = self._answers = 0
        self._busiest = 0
        """The most calls under way since the limit last fell. A burst of answers leaves few for a moment."""
        self._waiting: deque[Future[None]] = deque()
        self._light_paces: deque[float] = deque(maxlen=8)
        """The latest calls that met a light load, in seconds for each unit of `_size`."""
        self._bearable_loads: list[float] = []
        """One for each answer in the present series of slow ones."""
        self._server_queues = False

    async def send(self, call: ModelCall, send: Send) -> ChatResult:
        """Sends the call once there is a slot. Delays that others cause are not the episode's time."""
        clock = call.meter.clock
        with clock.paused():
            await self._take_slot(first_in_line=call.was_crowded_out, at_once=not call.can_wait)
        load, seconds_before, answers_before = self._under_way, clock.seconds, self._answers
        try:
            result = await send()
        except Exception as error:
            had_company = self._note_failure(error) > 0 or self._answers > answers_before
            call.was_crowded_out = had_company and is_rate_limit(error)
            raise
        else:
            # The clock has already left out any time that the event loop spent on other episodes.
            clock.add(-self._note_answer(result, load, max(0.0, clock.seconds - seconds_before)))
            return result
        finally:
            self._release_slot()

    async def _take_slot(self, *, first_in_line: bool, at_once: bool) -> None:
        with self._lock:
            if at_once or (self._under_way < int(self.limit) and not self._waiting):
                self._under_way += 1
                return
            slot: Future[None] = Future()
            self._waiting.insert(0 if first_in_line else len(self._waiting), slot)
        try:
            await asyncio.wrap_future(slot)
        except asyncio.CancelledError:
            with self._lock:
                if not slot.cancel():  # The slot was granted just before the call was cancelled.
                    self._release_slot()
            raise

    def _release_slot(self) -> None:
        with self._lock:
            self._under_way -= 1
            while self._waiting and self._under_way < int(self.limit):
                if (slot := self._waiting.popleft()).set_running_or_notify_cancel():
                    self._under_way += 1
                    slot.set_result(None)

    def _note_failure(self, error: Exception) -> int:
        """Lowers the limit if the load was the cause. Returns the number of other calls under way."""
        with self._lock:
            others = self._under_way - 1
            if is_rate_limit(error) or (others and is_time_out(error)):
                bearable = others if is_rate_limit(error) else self._under_way / 2
                self._back_off(bearable)
            return others

    def _back_off(self, bearable_load: float) -> None:
        self.limit, self.has_backed_off, self._busiest = max(1, min(self.limit, bearable_load)), True, 0

    def _note_answer(self, result: ChatResult, load: int, seconds: float) -> float:
        """Adjusts the limit. Returns how long the call lay in the server's queue, as far as that is known.

        `load` is the number of calls that were under way once this one had been sent.
        """
        size = _size(result)
        with self._lock:
            self._answers += 1
            self._busiest = max(self._busiest, self._under_way)
            if load <= LIGHT_LOAD:
                self._light_paces.append(seconds / size)
            usual = size * fmean(self._light_paces) if self._light_paces else seconds
            if seconds > max(2 * usual, usual + NOTICEABLE_SECONDS):
                # In a queue the wait grows with the load, so this load would have kept it short.
                self._bearable_loads.append(1.5 * load * usual / seconds)
            else:
                self._bearable_loads.clear()
                growth, step = (2, 1 / self.limit) if self.has_backed_off else (GROWTH, GROWTH - 1)
                if growth * self._busiest >= self.limit:  # A limit that is far from reached is untested.
                    self.limit = min(self.limit + step, self._highest_limit)
            if len(self._bearable_loads) == SLOW_IN_A_ROW:
                self._back_off(fmean(self._bearable_loads))
                self._server_queues = True
                self._bearable_loads.clear()
            return max(0.0, seconds - usual) if self._server_queues else 0


def _size(result: ChatResult) -> float:
    """The work of a call in output tokens. Input is read about 50 times as fast, and there is a set-up."""
    usage = getattr(result.generations[0].message, "usage_metadata", None)
    return 50 + (usage["output_tokens"] + usage["input_tokens"] / 50 if usage else 0)
