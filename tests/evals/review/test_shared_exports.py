"""Other people's real exports, against counts that were made independently."""

import json
from collections import Counter

from handoff_gate_evals import review
from handoff_gate_evals.analysis import analyse
from handoff_gate_evals.reviews.files import FileSource

KEYS = {
    "observations": "observations",
    "traces": "traces",
    "generations": "generations",
    "generation_tokens": "tokens",
    "zero_token_generations": "generations_without_usage",
    "non_generation_tokens": "tokens_outside_generations",
    "missing_parent": "orphaned_spans",
    "delegation_calls": "spawn_attempts",
}


def counts(path):
    totals = review(path).totals
    calls = [call for found in FileSource([path]).traces() for call in analyse(found.trace()).calls]
    spans = [call.span.observation for call in calls if call.span]
    return {theirs: totals[ours] for theirs, ours in KEYS.items()} | {
        "requested_tool_calls": Counter(call.name for call in calls if call.generation),
        "tool_observations": Counter(span.name for span in spans if span.type == "TOOL"),
    }


def test_every_export_gives_its_expected_counts(shared_data):
    folder = shared_data / "langfuse" / "exports"
    expected = json.loads((folder / "expected.json").read_text())
    for figures in expected.values():
        del figures["sha256"]

    assert len(expected) == 8
    assert {name: counts(folder / name) for name in expected} == expected
