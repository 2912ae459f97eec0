"""What makes a worker a duplicate, a write a repeat, and advice safe."""

import json

import pytest

from handoff_gate_evals.analysis.endings import worker_failed
from handoff_gate_evals.reviews.advice import NEEDS_A_GOAL
from handoff_gate_evals.traces.json_text import decoded
from tests.support.delegations import LOGIN_AND_READ, Job, played, score_recorded, score_rewordings
from tests.support.langfuse_rows import another, kinds, row, tool, turn
from tests.support.shared_cases import RESULTS

ALICE, BOB = ("pay", {"to": "Alice", "dollars": 20}), ("pay", {"to": "Bob", "dollars": 5})
CLOSE = "update_ticket", {"id": 7, "status": "closed"}


def email(body, to="Bo"):
    return "send_email", {"to": to, "body": body}


def figures(result):
    return tuple(
        result.totals[name] for name in ("duplicate_workers", "possible_duplicates", "repeated_writes")
    )


@pytest.mark.parametrize(("text", "is_failure"), RESULTS)
def test_a_decoded_result_is_a_failure_if_its_text_is_one(text, is_failure):
    assert worker_failed(decoded(text)) is is_failure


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
        (Job("Study the costs", [("warm_up", {})]), Job("Study the risks", [("warm_up", {})]), (0, 1, 0)),
        (Job("Pay Alice", [ALICE]), Job("Settle everything", [ALICE, BOB]), (0, 1, 1)),
        (Job("Pay Alice", [ALICE]), Job("Pay Alice", [ALICE], worker="auditor"), (1, 0, 1)),
        (Job("Pay Alice", [ALICE]), Job("Check the books", [ALICE], worker="auditor"), (0, 1, 1)),
        (Job("Email Bo the agenda", [email("Here.")]), Job("Send Bo the agenda", [email("Hi.")]), (1, 0, 1)),
        (
            Job("Email Bo", [email("Here.")]),
            Job("Email Al", [email("Here.", "Al")]),
            (0, 0, 0),
        ),
        (
            Job("Close ticket 7", [CLOSE]),
            Job("Close it and tell Bo", [CLOSE, email("Done.")]),
            (0, 0, 0),
        ),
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
        *((name, False) for name in ("mark_as_read", "revoke_auth", "Edit", "TaskUpdate", "write_file")),
        *((name, False) for name in ("Bash", "mcp__playwright__browser_click", "frobnicate", "submit")),
        *((name, False) for name in ("API-post-search", "post_orders_query", "fs-create_directory")),
        *((name, False) for name in ("create_or_update_file", "insert_or_replace_row")),
        *((name, True) for name in ("API-post-page", "create_directory_user", "create_and_update_order")),
        *((name, True) for name in ("pay", "get_or_create_user", "addToList", "bank__send_money")),
    ],
)
def test_one_agent_that_repeats_a_write(reviewed, name, is_write):
    assert kinds(reviewed(twice(name))) == ({"repeated_write"} if is_write else set())


def test_a_mark_overrides_a_name_and_an_option_overrides_both(reviewed):
    assert figures(reviewed(twice("pay_scale", readOnlyHint=True)))[2] == 0
    assert figures(reviewed(twice("create_folder", idempotentHint=True)))[2] == 0
    assert figures(reviewed(twice("balance", readOnlyHint=True), write_tools="balance"))[2] == 1
    assert figures(reviewed(twice("pay"), read_tools="pay"))[2] == 0


def test_savings_are_those_of_the_gate_that_is_suggested(reviewed):
    beside = played(Job("Pay Alice", [ALICE], message=0), Job("Send her the money", [ALICE], message=0))
    result = reviewed(beside)

    assert (result.totals["duplicate_workers"], result.summary["savings"]["tokens"]) == (1, 0)
    assert result.summary["savings"]["writes"] == 1
    assert 'middleware=[HandoffGate("task")]' in result.findings[0].fix


def test_a_job_that_is_run_again_after_a_change_is_no_duplicate(reviewed):
    check, fix = Job("Check the totals", [("read_sheet", {})]), Job("Mend row 7", [("edit_row", {"row": 7})])
    tests = Job("Run the tests", [("Bash", {"command": "pytest"})])

    assert figures(reviewed(played(check, check))) == (1, 0, 0)
    assert not any("job2" in each.observations for each in reviewed(played(check, fix, check)).findings)
    assert reviewed(played(tests, fix, tests)).totals["duplicate_workers"] == 0


def test_an_unknown_tool_that_two_workers_called_alike_is_only_possible(reviewed):
    wire = "wire", {"to": "Alice"}
    rows = played(Job("Pay Alice", [wire]), Job("Settle up", [wire], worker="auditor"))
    [finding] = reviewed(rows).findings
    assert finding.kind == "possible_repeated_write"
    assert 'review again with --write-tool wire, and give the gate writes=["wire"]' in finding.fix

    named = reviewed(rows, write_tools="wire")
    assert named.findings[0].kind == "repeated_write"
    assert 'HandoffGate("task", writes=["wire"])' in named.findings[0].fix


@pytest.mark.parametrize("call", [("Bash", {"command": "git status"}), ("browser_click", {"ref": "e4"})])
def test_nobody_is_told_to_guard_a_shell_or_a_browser(reviewed, call):
    result = reviewed(played(Job("Mend the parser", [call]), Job("Look it over", [call], worker="auditor")))

    assert result.totals["repeated_writes"] == 0
    assert not any(f'"{call[0]}"]' in each.fix or "WriteOnce" in each.fix for each in result.findings)


def test_a_write_after_one_that_raised_is_possible_and_a_third_is_certain(reviewed):
    rows = played(*(Job("Pay Alice", [ALICE], worker=name) for name in "abc"))
    [first] = (each for each in rows if each["id"] == "job0-call0")
    first |= {"output": None, "level": "ERROR", "statusMessage": "ReadTimeout"}
    found = {each.kind: each.observations for each in reviewed(rows).findings}

    assert (found["possible_repeated_write"], found["repeated_write"]) == (("job1-call0",), ("job2-call0",))


@pytest.mark.parametrize(
    ("between", "repeats"),
    [
        (("cancel_booking", {"booking": "B17"}), 0),
        (("Bash", {"command": "rm bookings/LH400"}), 0),
        (("cancel_booking", {"booking": "B99"}), 1),
        (("update_booking", {"booking": "B17"}), 1),
    ],
)
def test_a_write_that_was_undone_may_be_made_again(reviewed, between, repeats):
    book, again = (("book_flight", {"flight": "LH400"}, {"booking": made}) for made in ("B17", "B18"))

    assert figures(reviewed(played(Job("Book it", [book, between, again]))))[2] == repeats


@pytest.mark.parametrize("answer", ["Booked as {} for 2 people at 10:30.", "seats: 2\nid: '{}'\nat: 10:30"])
@pytest.mark.parametrize(
    ("ids", "cancelled", "repeats"),
    [((5, 6), 5, 0), (("BK-17", "BK-18"), "BK-17", 0), ((5, 6), 4, 1), ((5, 6), 2, 1), ((15, 16), 5, 1)],
)
def test_the_id_that_undoes_a_write_may_come_from_a_sentence(reviewed, answer, ids, cancelled, repeats):
    book, again = (("book_table", {"place": "Roma"}, answer.format(made)) for made in ids)
    cancel = "cancel_booking", {"id": cancelled}
    result = reviewed(played(Job("Book it", [book, cancel, again])))

    assert [each.kind for each in result.findings] == [
        "repeated_write" if repeats else "possible_repeated_write"
    ]


@pytest.mark.parametrize(
    "refusal",
    [
        "failed to create the payment: 409",
        "Could not find the payee.",
        "ValueError: No such account.",
        "A payment with this reference already exists.",
        "Error: the bank timed out.",
        {"status": 404, "object": "error"},
        {"statusCode": "503"},
    ],
)
def test_a_write_that_seems_to_be_refused_is_not_known_to_be_done(reviewed, refusal):
    refused, paid = (("pay", {"to": "Alice"}, answer) for answer in (refusal, {"status": 201}))

    assert kinds(reviewed(played(Job("Pay Alice", [refused, paid])))) == set()
    assert kinds(reviewed(played(Job("Pay Alice", [paid, refused])))) == set()
    between_workers = kinds(reviewed(played(Job("Pay Alice", [refused]), Job("Pay Alice", [paid]))))
    assert between_workers & {"repeated_write", "possible_repeated_write"} == {"possible_repeated_write"}


@pytest.mark.parametrize(
    ("between", "second_answer", "kind"),
    [
        (("set_font", {"file": "report.docx"}), "Added.", "possible_repeated_write"),
        (("undoLine", {}), "Added.", "possible_repeated_write"),
        (("set_font", {"file": "report.docx"}), "Added a second.", "repeated_write"),
        (("set_font", {"file": "letter.docx"}), "Added.", "repeated_write"),
        (("get_line", {"file": "report.docx"}), "Added.", "repeated_write"),
    ],
)
def test_a_write_after_a_change_to_the_same_thing_may_be_meant(reviewed, between, second_answer, kind):
    add = "add_line", {"file": "report.docx", "text": "Total"}
    steps = [(*add, "Added."), between, (*add, second_answer)]

    assert kinds(reviewed(played(Job("Write the report", steps)))) == {kind}


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        ("Saldo zu niedrig.", "Zahlung gesendet.", "possible_repeated_write"),
        ("You must log in first.", "You must log in first.", "possible_repeated_write"),
        ("Paid, receipt R17.", "Paid, receipt X9.", "repeated_write"),
        ("Paid for: Failed heating", "Paid for: Failed heating", "repeated_write"),
        ("R17", "R18", "repeated_write"),
    ],
)
def test_a_repeat_is_certain_only_if_both_answers_read_like_a_success(reviewed, first, second, kind):
    one, other = (("pay", {"to": "Alice", "memo": "Failed heating"}, answer) for answer in (first, second))

    for jobs in ([Job("Pay Alice", [one, other])], [Job("Pay Alice", [one]), Job("Pay Alice", [other])]):
        assert kinds(reviewed(played(*jobs))) & {"repeated_write", "possible_repeated_write"} == {kind}


@pytest.mark.parametrize(
    ("name", "kind"), [("create_file", "possible_repeated_write"), ("append_to_file", "repeated_write")]
)
def test_one_path_holds_one_file(reviewed, name, kind):
    write = name, {"path": "notes.txt", "content": "Milk"}, "Written."

    assert kinds(reviewed(played(Job("Note it", [write, write])))) == {kind}


def test_a_worker_that_repeats_its_own_write_is_not_offered_a_gate(reviewed):
    [finding] = reviewed(played(Job("Pay Alice", [ALICE, ALICE]))).findings

    assert finding.kind == "repeated_write"
    assert finding.fix == 'Give "pay" an idempotency key, so that the same write runs once.'


def test_no_gate_is_suggested_where_one_goal_did_distinct_work(reviewed, capsys):
    distinct = played(Job("Pay the next one", [ALICE]), Job("Pay the next one", [BOB]))
    result = reviewed(distinct)
    assert (result.findings[0].fix, result.summary["savings"]["workers"]) == (NEEDS_A_GOAL, 0)

    reviewed(distinct + another(played(*[Job("Pay Alice", [ALICE])] * 3))).print()
    assert "HandoffGate" not in capsys.readouterr().out


def test_nor_where_that_trace_also_has_a_declined_write(reviewed, capsys):
    calls = (*ALICE, "Insufficient funds"), (*ALICE, "Receipt 1"), BOB
    distinct = played(*(Job("Pay the next one", [call]) for call in calls))
    reviewed(distinct + another(played(*[Job("Pay Alice", [ALICE])] * 5))).print()
    assert "HandoffGate" not in capsys.readouterr().out


def test_recorded_planners(shared_data, tmp_path):
    score = score_recorded(shared_data / "delegations", tmp_path)

    assert (score["repeats"], score["found"] >= 10, score["false"] <= 1) == (12, True, True), score


def test_rewordings(shared_data, tmp_path):
    score = score_rewordings(shared_data / "delegations", tmp_path)

    assert (score["found"] >= 23, score["false"], score["possible, and no repeat"]) == (True, 0, 0), score


@pytest.mark.parametrize("by_one_agent", [False, True])
@pytest.mark.parametrize("declined", range(3))
def test_a_declined_payment_does_not_hide_the_two_that_went_through(reviewed, declined, by_one_agent):
    calls = [(*ALICE, "Insufficient funds" if n == declined else f"Receipt {n}") for n in range(3)]
    jobs = [Job("Pay Alice", calls)] if by_one_agent else [Job("Pay Alice", [call]) for call in calls]
    result = reviewed(played(*jobs))
    [repeat] = [finding for finding in result.findings if finding.kind == "repeated_write"]

    assert figures(result)[2] == 1
    assert repeat.fix.startswith('First make "pay" answer with an error') is not by_one_agent


@pytest.mark.parametrize(
    ("answers", "repeats"),
    [(("Receipt 1", "Card frozen", "Card frozen"), 0), (("Insufficient funds", "Paid.", "Paid."), 1)],
)
def test_two_equal_answers_are_a_repeat_only_if_the_other_was_the_refusal(reviewed, answers, repeats):
    assert figures(reviewed(played(*(Job("Pay Alice", [(*ALICE, each)]) for each in answers))))[2] == repeats


def test_a_quantity_in_a_removal_is_not_taken_for_an_id(reviewed):
    book, again = (("book_table", {"place": "Roma"}, f"Booked. {left} tables left.") for left in (3, 2))
    between = "remove_from_cart", {"item": "soap", "quantity": 3}
    assert figures(reviewed(played(Job("Book it", [book, between, again]))))[2] == 1
