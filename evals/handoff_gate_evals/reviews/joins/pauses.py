"""A pause for a human splits one turn into several traces. The later ones need the earlier ones' calls."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from handoff_gate_evals.analysis import Analysis, Generation, Node, ToolCall, ToolRoles, analyse
from handoff_gate_evals.analysis.analyse import CallsByWorker
from handoff_gate_evals.reviews.files import Found
from handoff_gate_evals.reviews.trace_review import TraceReview
from handoff_gate_evals.traces.model import Observation


@dataclass(slots=True)
class Pauses:
    """The calls that workers made before a pause, and the traces that go on after one."""

    earlier_calls: CallsByWorker = field(default_factory=dict)
    resumed: list[tuple[TraceReview, Found]] = field(default_factory=list)

    def note(self, review: TraceReview, analysis: Analysis, found: Found) -> None:
        if analysis.paused or analysis.resumed:
            self.earlier_calls |= {
                spawn.call.id: list(map(_detach, spawn.calls)) for spawn in analysis.spawns
            }
        if analysis.resumed and any(spawn.calls for spawn in analysis.spawns):
            self.resumed.append((review, found))

    def merge(self, later: "Pauses") -> None:
        self.earlier_calls |= later.earlier_calls
        self.resumed += later.resumed

    def apply(self, found: Found, tools: ToolRoles) -> Analysis:
        """Analyses a trace again, now that the calls from before every pause are known."""
        return analyse(found.trace(), tools, self.earlier_calls)


def _detach(call: ToolCall) -> ToolCall:
    """Copies a call without its links to its trace, which would otherwise stay in memory."""
    node = Node(Observation(id=call.node.observation.id))
    asker = Generation(node, node.observation, None) if call.generation else None
    return replace(call, node=node, generation=asker, span=None, result=None, worker=None, original=None)
