"""What makes a worker a duplicate, a write a repeat, and advice safe."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate import _goals, _outcome
from handoff_gate_evals.analysis import rules
from handoff_gate_evals.reviews.advice import NEEDS_A_GOAL
from handoff_gate_evals.traces.json_text import decoded
from tests.support.delegations import LOGIN_AND_READ, Job, played, score_recorded, score_rewordings
from tests.support.langfuse_rows import another, kinds, row, tool, turn
from tests.support.shared_cases import GOALS, RESULTS

ALICE, BOB = ("pay", {"to": "Alice", "dollars": 20}), ("pay", {"to": "Bob", "dollars": 5})


def figures(result):
    return tuple(
        result.totals[name] for name in ("duplicate_workers", "possible_duplicates", "repeated_writes")
    )


@pytest.mark.parametrize(("one", "other", "likeness"), [(a, b, likeness) for a, b, _, likeness in GOALS])
def test_the_same_goal_is_what_the_gate_takes_for_it(one, other, likeness):
    assert (rules.spelling(one) == rules.spelling(other)) is (likeness == "same")


@pytest.mark.parametrize(("text", "is_failure"), RESULTS)
def test_a_failure_is_what_the_gate_takes_for_one(text, is_failure):
    assert rules.is_failure(decoded(text)) is is_failure


def test_the_gate_picks_an_agent_by_the_same_arguments_and_fails_on_the_same_statuses():
    assert rules.AGENT_ARGUMENTS == _goals.AGENT_ARGUMENTS
    assert all(rules.is_failure({"status": status}) for status in _outcome.FAILURE_STATUSES)


WORDS = [
    "pay",
    "Ann",
    "Ann's",
    "$20",
    "-20",
    "1,200",
    "1.5",
    "a.b@c.io",
    "./x",
    "/a/B",
    "aBxQ",
    "10:30",
    "re-run",
]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=3), st.data())
def test_the_gate_agrees_on_any_two_spellings(words, data):
    def spelled():
        cases, marks = (
            st.sampled_from([str, str.lower, str.upper]),
            ["{}", "{},", "{}.", '"{}"', "({})", "{}:"],
        )
        return {
            "goal": " ".join(data.draw(st.sampled_from(marks)).format(data.draw(cases)(w)) for w in words)
        }

    one, other = spelled(), spelled()
    assert (rules.spelling(one) == rules.spelling(other)) is (
        _goals.Goal(one).spelling == _goals.Goal(other).spelling
    )


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (Job("Pay Alice $20."), Job("pay  Alice $20"), (1, 0, 0)),
        (Job("Pay Alice", [ALICE]), Job("Send her the money", [ALICE]), (1, 0, 1)),
        (Job("Pay Alice", [ALICE]), Job("Send her the money", [(*ALICE, "Error: paid before")]), (1, 0, 0)),
        (Job("Pay Alice", [ALICE]), Job("Settle the other debt", [BOB]), (0, 0, 0)),
        (Job("Pay Alice"), Job("Pay Bob"), (0, 0, 0)),
        (Job("Study Oslo", [ALICE]), Job("Study Rome", [ALICE]), (0, 1, 1)),
        (Job("Find the figures"), Job("Find the figures", worker="auditor"), (0, 0, 0)),
        (Job("Study the costs", message=0), Job("Study the risks", message=0), (0, 0, 0)),
        (Job("Pay Alice", result=""), Job("Pay Alice"), (0, 0, 0)),
        (Job("Pay Alice", result='{"ok": false}'), Job("Pay Alice"), (0, 0, 0)),
        (Job("Pay Alice", [ALICE], "Error: timeout"), Job("Pay Alice", [ALICE]), (0, 0, 1)),
        (Job("Pay Alice", [(*ALICE, "Error: busy")]), Job("Try again", [ALICE]), (0, 1, 0)),
        (Job("Study the costs", LOGIN_AND_READ), Job("Study the risks", LOGIN_AND_READ), (0, 1, 0)),
        (Job("Study the costs", [("warm_up", {})]), Job("Study the risks", [("warm_up", {})]), (0, 1, 1)),
        (Job("Pay Alice", [ALICE]), Job("Settle everything", [ALICE, BOB]), (0, 1, 1)),
        (Job("Pay Alice", [ALICE]), Job("Pay Alice", [ALICE], worker="auditor"), (0, 1, 1)),
        (Job("Pay her", [("pay", {"to": "***"})]), Job("Pay him", [("pay", {"to": "***"})]), (0, 1, None)),
    ],
)
def test_duplicates_possible_duplicates_and_repeated_writes(reviewed, first, second, expected):
    assert figures(reviewed(played(first, second))) == expected


def test_follow_up_and_a_new_login_change_nothing(reviewed):
    first, second = ([("pay", {"to": "Alice", "access_token": token})] for token in ("hunter1", "hunter2"))
    rows = played(Job("Pay Alice", first), Job("Send her the money", second), Job("Pay Alice"))
    [*_, last] = (each for each in rows if each["id"].startswith("plan"))
    last["output"]["tool_calls"][0]["args"]["follow_up"] = "Once more."
    result = reviewed(rows)

    assert figures(result) == (2, 0, 1)
    assert "hunter" not in json.dumps(result.summary)


def test_a_finding_shows_both_goals_and_the_evidence(reviewed):
    finding = reviewed(played(Job("Pay Alice", [ALICE]), Job("Send her the money", [ALICE]))).findings[0]

    why = 'both called pay({"to":"Alice","dollars":20})'
    assert finding.message.endswith(f'"Pay Alice", then "Send her the money": {why}.')
    assert finding.evidence == (
        {"first_observation": "job0", "observation": "job1"}
        | {"first": "Pay Alice", "again": "Send her the money", "why": why},
    )


def twice(name, **metadata):
    rows = [row("root")]
    for n in range(2):
        span = tool(f"c{n}", "root", name, "ok", at=4 * n + 2)
        span["metadata"] |= metadata
        rows += [turn(f"g{n}", "root", (f"c{n}", name, {"id": 7}), at=4 * n), span]
    return rows


@pytest.mark.parametrize(
    ("name", "is_write"),
    [
        *(
            (name, False)
            for name in ("get_post", "bank__show_balance", "WebSearch", "mcp__send__list_drafts")
        ),
        *((name, False) for name in ("log_in", "signIn", "final_answer", "check_stock", "visit_webpage")),
        *(
            (name, True)
            for name in ("pay", "mark_as_read", "get_or_create_user", "addToList", "check_in", "revoke_auth")
        ),
    ],
)
def test_one_agent_that_repeats_a_write(reviewed, name, is_write):
    assert kinds(reviewed(twice(name))) == ({"repeated_write"} if is_write else set())


def test_a_mark_overrides_a_name_and_an_option_overrides_both(reviewed):
    assert figures(reviewed(twice("balance", readOnlyHint=True)))[2] == 0
    assert figures(reviewed(twice("get_ticket", readOnlyHint=False)))[2] == 1
    assert figures(reviewed(twice("balance", readOnlyHint=True), write_tools="balance"))[2] == 1
    assert figures(reviewed(twice("pay"), read_tools="pay"))[2] == 0


def test_savings_are_those_of_the_gate_that_is_suggested(reviewed):
    beside = played(Job("Pay Alice", [ALICE], message=0), Job("Send her the money", [ALICE], message=0))
    result = reviewed(beside)

    assert (result.totals["duplicate_workers"], result.summary["savings"]["tokens"]) == (1, 0)
    assert "HandoffGate" not in result.findings[0].fix
    assert 'WriteOnce("pay")' in result.findings[0].fix


def test_no_gate_is_suggested_where_one_goal_did_distinct_work(reviewed, capsys):
    distinct = played(Job("Pay the next one", [ALICE]), Job("Pay the next one", [BOB]))
    result = reviewed(distinct)
    assert (result.findings[0].fix, result.summary["savings"]["workers"]) == (NEEDS_A_GOAL, 0)

    reviewed(distinct + another(played(*[Job("Pay Alice", [ALICE])] * 3))).print()
    assert "HandoffGate" not in capsys.readouterr().out


def test_recorded_planners(shared_data, tmp_path):
    score = score_recorded(shared_data / "delegations", tmp_path)

    assert (score["repeats"], score["found"] >= 10, score["false"] <= 1) == (12, True, True), score


def test_rewordings(shared_data, tmp_path):
    score = score_rewordings(shared_data / "delegations", tmp_path)

    assert (score["found"] >= 23, score["false"], score["possible, and no repeat"]) == (True, 0, 0), score
