"""A review quotes goals, arguments and results, but none of the secrets in them."""

import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
        "**Pass:** billing, <pass>LH1234</pass>, docker run -u 1000:1000, changed password 2024-05-01",
        "A key file begins with -----BEGIN PRIVATE KEY-----, as in commit 8f3a9c1e5b2d4e8f.",
        "[" * 1000 + "]" * 1000,
        "\\" * 5000 + '"',
    ],
    ids=["prose", "outcomes", "ids", "near a name", "no key", "deep", "escapes"],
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


def test_a_secret_of_the_environment_is_hidden_where_nothing_else_gives_it_away(tmp_path):
    (export := tmp_path / "export.json").write_text(json.dumps(played(*[Job(f"Pay Alice {PASSWORD}")] * 2)))
    env = os.environ | {"DB_PASSWORD": PASSWORD}
    shown = subprocess.run([COMMAND, "review", export], env=env, capture_output=True, text=True, check=True)
    assert (PASSWORD in shown.stdout, "Pay Alice (hidden)" in shown.stdout) == (False, True)
