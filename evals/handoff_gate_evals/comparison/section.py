"""What a study of another kind adds to a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from handoff_gate_evals.display import Table
from handoff_gate_evals.findings import Finding


@dataclass(frozen=True)
class Section:
    summary: dict[str, Any]
    """Merged into the top level of the report's JSON."""
    sentences: Sequence[str]
    tables: Sequence[Table]
    """For the terminal."""
    html: Callable[[], Markup]
    findings: Sequence[Finding] = ()
