"""What a run shows on standard error while it works."""

import time
from collections.abc import Callable
from typing import Self

from rich import progress as rich
from rich.console import Console

from handoff_gate_evals.display.formats import counted, dollars, plain
from handoff_gate_evals.records.episode import EpisodeRecord
from handoff_gate_harness.runs.forecast import Forecast
from handoff_gate_harness.runs.spending import Amount
from handoff_gate_harness.terminal import console

SECONDS_BETWEEN_LINES = 60


class Progress:
    """A bar on a terminal; in a log, a line now and then."""

    def __init__(self, shown: bool, *, in_dollars: bool = True) -> None:
        self._in_dollars = in_dollars
        self._console = console(stderr=True) if shown else Console(quiet=True)
        self._bar = rich.Progress(
            rich.SpinnerColumn(),
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(bar_width=12),
            rich.MofNCompleteColumn(),
            rich.TimeRemainingColumn(),
            rich.RenderableColumn(self),
            console=self._console,
            transient=True,
            redirect_stdout=False,  # That would lead users' prints past the guard on secrets.
            redirect_stderr=False,
            refresh_per_second=4,
            disable=not (shown and self._console.is_terminal),
        )
        self._task = self._bar.add_task("Setting up", total=None)
        self._done, self._total = 0, 0
        self._last_line = time.monotonic()
        self._forecast: Forecast | None = None
        self._spent: Callable[[], Amount] = Amount

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, message: str) -> None:
        self._console.print(plain(message), soft_wrap=True)

    def begin(self, total: int, forecast: Forecast, spent: Callable[[], Amount]) -> None:
        self._total, self._forecast, self._spent = total, forecast, spent
        self._bar.update(self._task, description="Episodes", total=total)

    def advance(self, played: EpisodeRecord | None = None, paid: float = 0) -> None:
        """Counts an episode. One that an earlier start has finished comes with no record."""
        if played and self._forecast:
            self._forecast.add(played, paid)
        self._done += 1
        done, total = self._done, self._total
        if not self._bar.disable:
            self._bar.advance(self._task)
        elif total and (done == total or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            self.note(
                f"[{'#' * (20 * done // total):<20}] {done}/{total} episodes {self.__rich__()}".rstrip()
            )

    def __rich__(self) -> str:
        """What has been spent and the likely total. Rich asks for it each time that it draws the bar."""
        spent, forecast = self._spent(), self._forecast
        if not (forecast and spent.tokens):
            return ""
        if not (spent.cost and self._in_dollars):
            return f"({counted(spent.tokens, 'token')})"
        rest = forecast.rest()
        likely = f", likely {dollars(max(spent.cost, forecast.spent + rest))} in all" if rest else ""
        return f"({'at least ' * bool(forecast.unpriced)}{dollars(spent.cost)} spent{likely})"
