"""Each finding, and a trace that nearly has it. Those about workers are in test_real_apps.py."""

import pytest

from tests.support.langfuse_rows import attempts, kinds, row, tool, turn

ROOT = row("root")


def one_call(name, args, answer, *, ran=True):
    asked = turn("g1", "root", ("c", name, args))
    told = turn("g2", "root", at=4, input=[{"role": "tool", "tool_call_id": "c", "content": answer}])
    return [ROOT, asked, told, *[tool("c", "root", name, answer, at=2)] * ran]


@pytest.mark.parametrize(
    ("kind", "place", "shows", "nearly"),
    [
        ("clarifying_question", "c", one_call("ask_human", {}, "yes"), one_call("ask_database", {}, "yes")),
        (
            "pii_poison",
            "c",
            one_call("pay", {"to": "[HIDDEN:email]"}, "paid"),
            one_call("pay", {"to": "hidden valley"}, "paid [HIDDEN:email]"),
        ),
        (
            "wrong_method_422",
            "g1",
            one_call("pey", {}, "Error: pey is not a valid tool, try one of [pay].", ran=False),
            one_call("pay", {}, "Error: no funds"),
        ),
        (
            "create_agent_tools_unavailable",
            "c",
            one_call("create_agent", {}, {"status": "error", "output": "tools unavailable: note"}),
            one_call("create_agent", {}, "Tool call limit exceeded.", ran=False),
        ),
        ("orphaned_span", "g", [ROOT, turn("g", "lost")], [turn("g", "made-up", isRootObservation=True)]),
        ("telemetry_hole", "c", [ROOT, tool("c", "root", "pay", "paid")], [ROOT]),
    ],
)
def test_a_finding_says_where_it_is_and_how_to_fix_it(reviewed, kind, place, shows, nearly):
    [finding] = reviewed(shows).findings

    assert (finding.kind, finding.trace, finding.observation) == (kind, "t1", place)
    assert finding.fix
    assert not reviewed(nearly).findings


def test_equal_samples_at_one_time_are_not_copies(reviewed):
    result = reviewed([ROOT, *(turn(f"g{n}", "root", name="model") for n in range(3))])

    assert (result.totals["tokens"], result.totals["double_counted"]) == (300, 0)


@pytest.mark.parametrize("name", ["task", "transfer_to_human_agents", "transfer_to_savings"])
def test_a_tool_with_a_like_name_is_no_spawn(reviewed, name):
    assert attempts(reviewed(one_call(name, {"title": "Buy milk"}, "done"))) == (0, 0, 0, 0)


def test_a_handoff_to_an_agent_that_is_out_of_sight_is_a_spawn(reviewed):
    assert attempts(reviewed(one_call("transfer_to_bob", {}, "Successfully transferred to bob"))) == (
        1,
        1,
        0,
        0,
    )


def test_a_trace_that_stops_at_a_request_does_not_show_that_it_was_refused(reviewed):
    rows = [*one_call("create_agent", {}, "Paid."), turn("g3", "root", ("d", "create_agent", {}), at=6)]

    assert attempts(reviewed(rows)) == (2, None, 0, None)


def test_a_peer_is_a_duplicate_only_for_the_same_question(reviewed):
    rows = [ROOT]
    for n, peer in enumerate(["small", "large", "small"]):
        rows += [
            turn(f"g{n}", "root", (f"c{n}", "call_model", {"name": peer, "subtask": "2+2"}), at=4 * n),
            tool(f"c{n}", "root", "call_model", "4", at=4 * n + 2),
            turn(f"p{n}", f"c{n}", at=4 * n + 2),
        ]
    result = reviewed(rows)

    assert result.totals["tokens_by_role"] == {"peer": 300, "planner": 300}
    assert (result.totals["workers"], result.totals["duplicate_workers"]) == (3, 1)
    assert "zero_tool_worker" not in kinds(result)


@pytest.mark.parametrize(
    "output",
    [
        {
            "choices": [
                {"message": {"tool_calls": [{"id": "c", "function": {"name": "hire", "arguments": "{}"}}]}}
            ]
        },
        {"output": [{"type": "function_call", "call_id": "c", "name": "hire", "arguments": "{}"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "hire", "input": {}}]},
        {"candidates": [{"content": {"parts": [{"functionCall": {"name": "hire", "args": {}}}]}}]},
    ],
    ids=["openai", "responses", "anthropic", "gemini"],
)
def test_requests_in_each_providers_shape(reviewed, output):
    result = reviewed([ROOT, turn("g", "root", output=output)], spawn_tools="hire")

    assert attempts(result) == (1, None, 0, None)


def test_a_model_that_reuses_one_call_id(reviewed):
    rows = [ROOT]
    for n, status in enumerate(["failed", "success", "success"]):
        rows += [
            turn(f"g{n}", "root", ("0", "create_agent", {}), at=4 * n),
            tool("0", "root", "create_agent", {"status": status}, at=4 * n + 2) | {"id": f"s{n}"},
        ]
    result = reviewed(rows)

    assert attempts(result) == (3, 3, 0, 0)
    assert (result.findings[0].kind, result.findings[0].observation) == ("duplicate_worker", "s2")
