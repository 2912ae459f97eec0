import sys

import pytest

from handoff_gate_evals.delegation.regression import regress
from handoff_gate_evals.delegation.tallies import tally
from tests.support.delegation import CONDITIONS, ELEVEN, at_random, simulate


def episodes(vendors=ELEVEN, conditions=CONDITIONS):
    def chance(peer, skill):
        return 0.8 if peer.endswith("1") else 0.4

    return tally(*simulate(vendors, chance, at_random, tasks=30, conditions=conditions))


@pytest.mark.full
def test_in_a_balanced_design_each_coefficient_is_the_difference_of_means():
    frame = episodes()
    frame.loc[frame["condition"] == "aware-c2", "passes"] = 1
    means, found = frame.groupby("condition")["passes"].mean(), regress(frame)["coefficients"]
    for name in CONDITIONS[1:]:
        assert found[name]["estimate"] == pytest.approx(means[name] - means["blind"], abs=1e-9)
    assert [name for name in found if found[name]["p"] < 0.001] == ["aware-c2"]


def test_without_the_extra_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "statsmodels.regression.mixed_linear_model", None)
    assert "handoff-gate[regression]" in regress(episodes())["reason"]


def test_a_design_that_cannot_be_fitted_says_why():
    frame = episodes()
    assert "two orchestrators" in regress(frame[frame["agent"] == "a1"])["reason"]
    assert "needs blind" in regress(frame[frame["condition"] != "blind"])["reason"]
    assert "does not vary" in regress(frame.assign(passes=1))["reason"]
