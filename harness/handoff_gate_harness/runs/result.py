"""What a run returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from handoff_gate_evals.display.formats import one_line
from handoff_gate_evals.records.episode import FLOOR_ARM, HOW_TO_SETTLE
from handoff_gate_evals.records.run_folder import iter_records
from handoff_gate_harness.runs.preview import Preview

if TYPE_CHECKING:
    from handoff_gate_evals.comparison.report import Report

MOST_EPISODES = 10


@dataclass(frozen=True)
class Run:
    """What `run` and `compare` return: a run folder, with its report.

    Example:
        ```python
        result = run("starter_5")
        result.report.print()
        result.require("duplicate_worker:plan_gated")
        ```
    """

    folder: Path
    """The folder that holds every episode's record and trace."""
    unfinished: str | None
    """Why episodes are left to run, or None. Running again with `out=folder` resumes."""
    preview: Preview | None = None
    """What a dry run found. It writes nothing to the folder."""
    against: Path | None = None
    """An earlier run, which the report sets beside this one."""
    own_checks: Sequence[str] = ()
    """What the command checks if it is given no `--fail-on`."""

    @cached_property
    def report(self) -> "Report":
        """What `handoff-gate report` gives for the folder."""
        from handoff_gate_evals.comparison.report import report  # late, so that it delays no server's start

        return report(*filter(None, [self.against, self.folder]))

    def failures(self) -> list[str]:
        """Returns lines of text that name the first episodes that did not pass, each with its reason."""
        lines = []
        failed = [each for each in iter_records(self.folder) if each.arm != FLOOR_ARM and not each.success]
        for record in failed[:MOST_EPISODES]:
            reasons = [record.error, record.judge_error, record.undecided, *record.failed_tests]
            why = "; ".join(filter(None, reasons)) or "the judge said no"
            lines.append(f"  {record.arm} on {record.task}: {one_line(why, 400)}")
            if record.answer:
                lines.append(f"    It answered: {one_line(record.answer, 160)}")
        if failed[MOST_EPISODES:]:
            lines.append(f"  {len(failed) - MOST_EPISODES} more did not pass.")
        if any(record.undecided for record in failed):
            lines.append(f"Some answers have no verdict. {HOW_TO_SETTLE}")
        return lines

    def require(self, *checks: str) -> None:
        """Raises unless the run passes some checks. Use it as the last line of a test.

        Args:
            *checks: Names that `--fail-on` takes. The default is `pass_rate=100%`.

        Raises:
            AssertionError: A check failed or could not be made, or the run is unfinished. The message gives
                each failed case with the judge's reason.
        """
        __tracebackhide__ = True  # pytest then shows the test's own line.
        if self.unfinished:
            raise AssertionError(f"The run in {self.folder} is unfinished. {self.unfinished}")
        if unmet := [each for each in self.report.check(checks or ["pass_rate=100%"]) if not each.passed]:
            self.report.write_html(page := self.folder / "report.html")
            lines = [
                f"{check} {'could not be checked' if passed is None else 'failed'}: {message}"
                for check, passed, message in unmet
            ]
            raise AssertionError("\n".join([*lines, *self.failures(), f"Transcripts: {page}"]))
