"""A review quotes goals, arguments and results, but none of the secrets in them."""

import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handoff_gate_evals.display.timeline import MAX_TEXT
from handoff_gate_evals.secrets.hiding import safe_text
from tests.support.command import COMMAND
from tests.support.delegations import Job, played

KEY, PASSWORD = "Ab3De6Gh9Jk2Mn5Pq8St1Vw4Yz7Bc0Ef", "Gx5Tn8Wq3Kd7"
QUOTED = [
    f"The key is sk-proj-{KEY}.",
    f"My password is {PASSWORD}.",
    f"**Password:** {PASSWORD}",
    f"Password: zz9&{PASSWORD}",
    f"<login><password>{PASSWORD}</password></login>",
    f"postgresql://billing:{PASSWORD}@db/pay",
    f"billing:{PASSWORD}@tcp(db:3306)/pay",
    f"curl -u billing:{PASSWORD} pay.example",
    f"https://pay.example/v1?api_key={KEY}",
    "HTTP 200 " + json.dumps({"body": json.dumps({"password": PASSWORD})}),
    "HTTP 200 " + json.dumps({"log": f"Your key:\nsk-proj-{KEY}"}),
    f"https://pay.example/verify/eyJhbGciOiJI.{KEY}.{KEY}",
    {"headers": {"Authorization": f"Bearer {KEY}"}},
    {"login": {"user": "bob", "password": PASSWORD}},
    [{"name": "DB_PASSWORD", "value": PASSWORD}],
    {"name": f"postgresql://billing:{PASSWORD}@db/pay"},
    {"tasks": [f"mysql --password={PASSWORD}"]},
]


@pytest.mark.parametrize("quoted", QUOTED)
def test_a_secret_is_hidden_however_it_is_quoted(quoted):
    shown = safe_text(quoted if isinstance(quoted, str) else json.dumps(quoted))
    assert (KEY in shown, PASSWORD in shown, "(hidden)" in shown) == (False, False, True)


@pytest.mark.parametrize(
    "text",
    [
        "Reset the password for Ann, and refund order ORD-8x2Lm9Qz.",
        '{"status": "failed", "authorization": "failed", "password": "required"}',
        "See task-8f3a9c1e5b2d4e8f at http://shop:8080/users, or ask bob1@shop.example.",
        "https://shop.example,2026-05-01T10:15:00,ann@shop.example",
        "**Pass:** billing, <pass>LH1234</pass>, docker run -u 1000:1000, changed password 2024-05-01",
        "A key file begins with -----BEGIN PRIVATE KEY-----, as in commit 8f3a9c1e5b2d4e8f.",
        '**Key:** SHOP-1234, <Key>logs/8f3a9c1e5b2d4e8f.gz</Key>, {"key": "SHOP-1234"}',
        '[{"key": "all/AnnualReport2025.pdf"}, {"key": "20260104T101500Z.tar"}, {"key": "a/8f3a9c1e5b2d"}]',
        "[" * 1000 + "]" * 1000,
        "\\" * 5000 + '"',
    ],
    ids=[
        "prose",
        "outcomes",
        "ids",
        "row",
        "near a name",
        "no key",
        "other keys",
        "files",
        "deep",
        "escapes",
    ],
)
def test_other_text_stays_as_it_is(text):
    assert safe_text(text) == text


@given(st.text(max_size=30), st.text(max_size=30))
def test_a_key_is_hidden_whatever_stands_around_it(before, after):
    assert KEY not in safe_text(f"{before} ghp_{KEY} {after}")


def test_neither_the_findings_nor_the_page_show_any_part_of_one(reviewed, tmp_path):
    rows = []
    for number, quoted in enumerate(QUOTED):
        # The goals are of such lengths that a cut would fall inside the secret.
        job = Job(
            f"{'Pay Alice.':.<{45 + number}} {quoted}", [("pay", {"note": quoted}, quoted)], str(quoted)
        )
        rows += played(job, job, trace=str(number))
    result = reviewed(rows)
    result.write_html(page := tmp_path / "page.html")

    assert result.totals["duplicate_workers"] == len(QUOTED)
    for shown in (json.dumps(result.summary), page.read_text()):
        assert (KEY[:5] in shown, PASSWORD[:5] in shown, "Pay Alice" in shown) == (False, False, True)


def shown_by(result, tmp_path):
    result.write_html(page := tmp_path / "page.html")
    return json.dumps(result.summary) + page.read_text()


@pytest.mark.parametrize(
    "data", [{"credentials": {"value": PASSWORD}}, {"command": ["mysql", "--password", PASSWORD]}]
)
def test_json_that_is_too_long_to_search_whole_is_still_read_as_data(reviewed, tmp_path, data):
    long = data | {"script": "echo hi; " * 600}
    job = Job("Add it", [("create_job", {"spec": long}, long)])
    shown = shown_by(reviewed(played(job, job)), tmp_path)
    assert (PASSWORD in shown, "echo hi" in shown) == (False, True)


def test_a_password_is_hidden_where_the_same_call_repeats_it(reviewed, tmp_path):
    arguments = {"note": f"Log in with {PASSWORD}", "text": "Welcome. " * 600, "password": PASSWORD}
    job = Job("Add Bob", [("create_user", arguments, f"Bob logs in with {PASSWORD}")])
    shown = shown_by(reviewed(played(job, job)), tmp_path)
    assert (PASSWORD in shown, "Log in with (hidden)" in shown) == (False, True)


def test_a_password_is_hidden_where_one_argument_names_another(reviewed, tmp_path):
    job = Job("Set it", [("set_variable", {"name": "DB_PASSWORD", "value": PASSWORD}, "It is set.")])
    shown = shown_by(reviewed(played(job, job)), tmp_path)
    assert (PASSWORD in shown, "DB_PASSWORD" in shown) == (False, True)


@pytest.mark.parametrize("shown_length", [200, MAX_TEXT])
def test_a_key_that_lies_across_the_end_of_a_quote_is_hidden(reviewed, tmp_path, shown_length):
    job = Job(f"{'Pay Alice.':.<{shown_length - 15}} ghp_{KEY}")
    shown = shown_by(reviewed(played(job, job, Job("Pay Bob", result=job.goal))), tmp_path)
    assert (KEY[:5] in shown, "Pay Alice" in shown) == (False, True)


def test_a_secret_that_is_exported_after_a_first_review_is_hidden(reviewed, tmp_path, monkeypatch):
    rows = played(*[Job(f"Pay Alice {PASSWORD}")] * 2)
    assert PASSWORD in shown_by(reviewed(rows), tmp_path)
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    assert PASSWORD not in shown_by(reviewed(rows), tmp_path)


def test_a_secret_of_the_environment_is_hidden_where_nothing_else_gives_it_away(tmp_path):
    (export := tmp_path / "export.json").write_text(json.dumps(played(*[Job(f"Pay Alice {PASSWORD}")] * 2)))
    env = os.environ | {"DB_PASSWORD": PASSWORD}
    shown = subprocess.run([COMMAND, "review", export], env=env, capture_output=True, text=True, check=True)
    assert (PASSWORD in shown.stdout, "Pay Alice (hidden)" in shown.stdout) == (False, True)
