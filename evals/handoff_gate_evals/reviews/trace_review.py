"""What a review keeps of one trace: its figures and its findings."""

from sys import intern
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from handoff_gate_evals.analysis import Analysis, Spawn
from handoff_gate_evals.display.formats import one_line
from handoff_gate_evals.display.outcomes import outcome_of
from handoff_gate_evals.records.episode import EpisodeRecord
from handoff_gate_evals.reviews.counts import Counts, counts_of
from handoff_gate_evals.reviews.findings import Problem, problems
from handoff_gate_evals.reviews.quotes import goal_of
from handoff_gate_evals.traces.times import DAY, iso

Rank = tuple[int, int, int, int, int, str]


class AttemptLine(Struct, gc=False):
    """What the page says of a spawn attempt in a trace that it does not draw."""

    observation: str
    goal: str
    outcome: str
    tone: str


class TraceReview(Struct, kw_only=True, gc=False):
    """The review of one trace. It is small, so that a large review can keep one for every trace."""

    id: str
    name: str | None
    session_id: str | None
    environment: str | None
    project_id: str | None
    start: float | None
    tags: list[str]
    arm: str | None
    task: str | None
    repeat: int | None
    counts: Counts
    findings: list[Problem]
    attempts: tuple[AttemptLine, ...]

    @property
    def start_time(self) -> str | None:
        """ISO 8601. None also where a spreadsheet kept only the time of day."""
        return iso(self.start) if self.start and self.start > 2 * DAY else None

    @property
    def is_incident(self) -> bool:
        return bool(self.counts.duplicate_workers or self.counts.repeated_writes)

    @property
    def label(self) -> str:
        if self.arm:
            return f"{self.arm} / {self.task}" + (f" / {self.repeat}" if self.repeat else "")
        return self.name or ""

    def locate(self, problem: Problem) -> dict[str, Any]:
        """The fields of a `TraceFinding`."""
        found: dict[str, Any] = {
            "kind": problem.kind,
            "message": problem.message,
            "fix": problem.fix,
            "trace": self.id,
            "observation": problem.observations[0],
            "observations": list(problem.observations),
        }
        if problem.cause:
            found["cause"] = problem.cause
        if problem.evidence:
            found["evidence"] = [asdict(each) for each in problem.evidence]
        return found | {"arm": self.arm, "task": self.task, "repeat": self.repeat} if self.arm else found

    def rank(self) -> Rank:
        """The worst sorts first."""
        counts = self.counts
        harm = -counts.duplicate_workers, -counts.repeated_writes, -counts.wasted_tokens
        return *harm, -len(self.findings), -counts.tokens, self.id

    def as_dict(self) -> dict[str, Any]:
        figures = self.counts.as_dict()
        del figures["traces"]
        return {
            "id": self.id,
            "name": self.name,
            "session_id": self.session_id,
            "start_time": self.start_time,
            "tags": self.tags,
            "arm": self.arm,
            "task": self.task,
            "repeat": self.repeat,
            **figures,
            "findings": list({finding.kind: None for finding in self.findings}),
        }


def review_of(analysis: Analysis, episode: EpisodeRecord | None = None) -> TraceReview:
    trace, counts, roots = analysis.trace, counts_of(analysis), analysis.tree.roots
    return TraceReview(
        id=trace.id,
        name=trace.name or (roots[0].observation.name if roots else None),
        session_id=trace.session_id,
        environment=trace.environment,
        project_id=trace.project_id,
        start=min(filter(None, (root.observation.start for root in roots)), default=None),
        attempts=tuple(map(_attempt_line, analysis.spawns)),
        tags=trace.tags,
        counts=counts,
        findings=problems(analysis, counts),
        arm=episode.arm if episode else None,
        task=episode.task if episode else None,
        repeat=episode.repeat if episode else None,
    )


def _attempt_line(spawn: Spawn) -> AttemptLine:
    goal = goal_of(spawn, 120) or one_line(spawn.worker, 80)
    return AttemptLine(spawn.node.observation.id, intern(goal), *outcome_of(spawn))
