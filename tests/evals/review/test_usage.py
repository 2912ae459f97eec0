import pytest

from handoff_gate_evals.analysis.usage import Tokens, read_tokens
from tests.support.langfuse_rows import kinds, row, turn

ANTHROPIC = {"input": 50, "output": 30, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 10}
ANTHROPIC |= {"cache_creation_ephemeral_5m_input_tokens": 10, "cache_creation_ephemeral_1h_input_tokens": 0}


def tier(name):
    keys = [f"input_{name}", f"input_{name}_cache_read", f"output_{name}", f"output_{name}_reasoning"]
    return dict(zip(keys, [60, 40, 18, 12], strict=True))


@pytest.mark.parametrize(
    "usage",
    [
        {"input": 60, "input_cache_read": 40, "output": 18, "output_reasoning": 12, "total": 130},
        {"input": 60, "input_cache_read": 40, "output": 18, "output_reasoning": 12},
        {"input": 100, "input_cache_read": 40, "output": 30, "total": 130},
        {"input": 100, "output": 30, "total": 130} | tier("priority"),
        {"input": 100, "output": 30} | tier("priority"),
        {"input": 0, "output": 0, "total": 130} | tier("flex"),
        ANTHROPIC,
        ANTHROPIC | {"total": 140},  # the server fills a missing total with the sum of every key
        {"input": 50, "input_cache_read": 40, "input_cache_creation": 10, "output": 30, "total": 130},
        {"prompt_tokens": 100, "completion_tokens": 30, "total_tokens": 130},
    ],
)
def test_each_token_counts_once(usage):
    assert read_tokens(usage) == Tokens(100, 30, 130)


@pytest.mark.parametrize("usage", [{}, {"input": 0, "output": 0, "total": 0}, {"total": -5}, None])
def test_no_usage_is_unknown_and_never_zero(reviewed, usage):
    result = reviewed([turn("g", None, usageDetails=usage)])

    assert (result.totals["tokens"], result.totals["generations_without_usage"]) == (None, 1)
    assert kinds(result) == {"telemetry_hole"}


def test_a_cache_hit_and_a_failed_call_are_free_and_no_hole(reviewed):
    cached = turn("b", None, at=2, usageDetails={"total": 100, "total_cost": 0})
    result = reviewed([turn("a", None), cached, turn("c", None, at=4, usageDetails={}, level="ERROR")])

    assert result.totals["tokens"] == 100
    assert not result.findings


def test_usage_on_an_agent_span_is_not_added(reviewed):
    totals = reviewed([row("a", None, "AGENT", usageDetails={"total": 100}), turn("g", "a")]).totals

    assert (totals["tokens"], totals["tokens_outside_generations"]) == (100, 100)


def test_a_guess_by_the_server_is_marked(reviewed):
    reported = turn("b", None, at=2, providedUsageDetails={"total": 100})
    result = reviewed([turn("a", None, providedUsageDetails={}), reported, turn("c", None, at=4)])

    assert (result.totals["tokens"], result.totals["estimated_tokens"]) == (300, 100)
    assert [(each.kind, each.observation) for each in result.findings] == [("estimated_usage", "a")]


@pytest.mark.parametrize(
    "columns",
    [{"usage": {"input": 70, "output": 30, "unit": "TOKENS"}}, {"totalTokens": 100}, {"totalUsage": "100"}],
)
def test_older_usage_columns(reviewed, columns):
    assert reviewed([row("g", None, "GENERATION", **columns)]).totals["tokens"] == 100


def test_waste_is_priced_only_when_every_call_has_a_price(reviewed, thrice):
    priced = [each | {"costDetails": {"input": 0.004, "output": 0.006, "total": 0.01}} for each in thrice]
    assert reviewed(priced).summary["savings"]["cost"] == pytest.approx(0.04)
    assert reviewed(priced).totals["wasted_cost"] == pytest.approx(0.06)

    partly = reviewed(
        [
            new if old["usageDetails"].get("total") == 1000 else old
            for old, new in zip(thrice, priced, strict=True)
        ]
    )
    assert partly.totals["wasted_cost"] is None
    assert partly.summary["at_least"]["wasted_cost"] == pytest.approx(0.04)
