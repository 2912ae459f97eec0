"""The ablation of a real run: AppWorld's engine and judge, the real gate, and the scripted model."""

import json

import pytest

from tests.support.command import handoff_gate


@pytest.mark.full
def test_on_starter_5_the_gate_alone_removes_duplicates_and_covers_for_the_cap(tmp_path):
    arms = ("--arms", "plan,plan_gated", "--jobs", "2")
    done = handoff_gate("run", "starter_5", "--ablate", *arms, "--out", tmp_path / "run", "--json")
    assert done.returncode == 0, done.stderr
    fixes = {row["fix"]: row for row in json.loads(done.stdout)["ablation"]["fixes"]}
    alone, left_out = (fixes["gate"][key]["duplicate_workers"] for key in ("alone", "left_out"))
    assert alone["baseline"] > alone["arm"] == left_out["arm"] == 0
    for pair in (["gate", "worker_cap"], ["note_tools", "soft_drop"]):
        assert [fixes[fix]["label"] for fix in pair] == ["redundant", "redundant"]
        assert [fixes[fix]["covered_by"] for fix in pair] == [pair[1:], pair[:1]]
    assert fixes["unattended"]["label"] == "needed"
