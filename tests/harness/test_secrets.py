import json
import subprocess
import traceback
from base64 import b64encode
from random import Random
from string import ascii_letters, digits
from textwrap import wrap
from urllib.parse import quote

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent

from handoff_gate.testing import call, scripted_model
from handoff_gate_evals import InputError
from handoff_gate_evals.secrets import known_keys
from handoff_gate_evals.secrets.hiding import safe_text
from handoff_gate_evals.secrets.names import is_secret
from handoff_gate_graphs.scripted import Call, ScriptedModel
from handoff_gate_harness import Case, compare, run
from handoff_gate_harness.secrets import Secrets, without_keys
from tests.support.command import COMMAND
from tests.support.openai_server import OpenAIServer, Reply
from tests.support.toy import acted, cohort_file

KEY = "a-value-that-must-stay-private"
APP = """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
def look() -> str:
    "Look."
    return "240"
graph = create_agent(ChatOpenAI(model="m"), [look])
"""
COHORT = 'suite = "cases.csv"\narms.a.graph = "./app.py:graph"\n'


@pytest.mark.parametrize("name", ["PGPASSWORD", "SERVICE_API_KEY", "hf_token", "NAMED_IN_THE_COHORT"])
def test_a_variable_named_like_a_key_is_hidden(monkeypatch, name):
    monkeypatch.setenv(name, KEY)
    assert Secrets({"api_key_env": "NAMED_IN_THE_COHORT"}).scrub(f"it is {KEY}.") == "it is (hidden)."


@pytest.mark.parametrize(
    "server",
    [
        {"args": ["serve", "--api-key", KEY]},
        {"args": ["serve", f"--token={KEY}"]},
        {"args": ["serve", "--header", f"Authorization: Bearer {KEY}"]},
        {"args": ["serve", f"host=db password={KEY}"]},
        {"args": ["serve", "--config", f'{{"apiKey": "{KEY}"}}']},
        {"args": ["serve", "--accessToken", KEY]},
        {"args": ["serve"], "options": {"default_query": {"code": KEY}}},
        {"args": ["serve"], "env": {"ANY": KEY}},
        {"args": ["serve"], "headers": {"X-Auth": KEY}},
        {"args": ["serve"], "options": {"default_headers": {"X-Auth": KEY}}},
        {"args": ["serve"], "url": f"http://me:{KEY}@127.0.0.1/mcp?k={KEY}"},
    ],
)
def test_a_stored_cohort_holds_no_key_and_keeps_the_rest(server):
    stored = without_keys({"mcp": {"one": server}})
    assert KEY not in str(stored)
    assert stored["mcp"]["one"]["args"][0] == "serve"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("OPENAI_API_KEY_2", "sk-1234", "sk-1234"),
        ("DB_PASS", "hunter", "hunter"),
        ("GITHUB_PAT", "ghp_abc", "ghp_abc"),
        ("REDIS_URL", "redis://:p%40ss1@127.0.0.1", "p@ss1"),
        ("DATABASE_URL", "postgresql://app:a/b@c1@127.0.0.1/app", "a/b@c1"),
        ("SENTRY_DSN", "https://0a1b2c3d4e@127.0.0.1/1", "0a1b2c3d4e"),
        ("STORAGE", "Endpoint=x;AccountKey=abc123==;Y=1", "abc123=="),
        ("OTEL_HEADERS", "Authorization=Basic dXNlcjpwdw==", "dXNlcjpwdw=="),
        ("CRM_KEY", "hunter2", "hunter2"),
        ("API_KEY_BILLING", KEY, KEY),
        ("TOKEN_FOR_CRM", "x7Kq2mP9zR", "x7Kq2mP9zR"),
        ("AUTH_HEADER", "Bearer some-words", "some-words"),
        ("STRIPE", "sk_live_4eC39HqLyjW", "sk_live_4eC39HqLyjW"),
        ("SLACK_WEBHOOK_URL", "http://127.0.0.1/services/T0/B0/x7Kq2mP9zR", "x7Kq2mP9zR"),
        ("TEAM_WEBHOOK", "http://127.0.0.1/catch/1234/abcdef", "catch/1234/abcdef"),
        ("ALERTS", "http://127.0.0.1/api/webhooks/12/x7Kq2mP9zR-a_b", "x7Kq2mP9zR-a_b"),
        ("TLS_PEM", "-----BEGIN EC PRIVATE KEY-----\nMHcCAQEEIx7Kq2\n-----END", "MHcCAQEEIx7Kq2"),
        ("SERVICE_ROLE", "eyJhbGc1OiJ9.eyJyb2xl.c2ln", "eyJhbGc1OiJ9.eyJyb2xl.c2ln"),
        ("AWS_ACCESS_KEY_ID", "AKIA" + "QWERTYUIOPASDFGH", "AKIA" + "QWERTYUIOPASDFGH"),
        ("UPLOADER", "ASIA" + "Q3ERTY7IOPASDF22", "ASIA" + "Q3ERTY7IOPASDF22"),
        ("R2_ACCESS_KEY_ID", "0a1b2c3d4e5f6a7b", "0a1b2c3d4e5f6a7b"),
        ("VAULT_SECRET_ID", "6a174c20-f6de-a53c-74d2-6018fcceff64", "6a174c20-f6de-a53c-74d2-6018fcceff64"),
        ("STRIPEKEY", "x7Kq2mP9zR", "x7Kq2mP9zR"),
        ("API_KEYS", '["x7Kq2mP9zR4a", "y8Lr3nQ0aS5b"]', "y8Lr3nQ0aS5b"),
        ("BASIC_AUTH", "alice:x7Kq2mP9zR4a", "x7Kq2mP9zR4a"),
        ("OTEL_HEADERS", "Authorization=Basic%20cGs6c2stbGYtMTIz,x=1", "cGs6c2stbGYtMTIz"),
        ("PRIVATE_KEY", "-----BEGIN-----\nMIIabcdefghijk\n-----END-----", "MIIabcdefghijk"),
    ],
)
def test_a_secret_is_found_wherever_people_put_it(monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value)
    assert Secrets().scrub(f"refused: {secret}.") == "refused: (hidden)."


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=20))
@pytest.mark.full
def test_a_secret_is_hidden_however_it_was_escaped(middle):
    secret = f"zq1{middle}9qz"
    secrets = Secrets({"password": secret})
    for text in (secret, json.dumps(secret), json.dumps(json.dumps(secret)), repr(secret), quote(secret)):
        assert secrets.occur_in(orjson.dumps(text))
        assert "zq1" not in secrets.scrub(text)


@given(st.text("abc@.", max_size=9), st.text("xyz:", max_size=4))
def test_a_secret_is_hidden_in_a_header_that_was_built_from_it(user, after):
    header = b64encode(f"{user}:{KEY}{after}".encode()).decode()
    secrets = Secrets({"token": KEY})
    assert secrets.occur_in(header.encode())
    assert len(secrets.scrub(header).replace("(hidden)", "")) <= len(header) - len(KEY)


@given(st.randoms(use_true_random=True))
def test_a_generated_value_is_a_secret_under_any_name_that_hints_at_one(luck):
    value = "".join(luck.choices(luck.choice([ascii_letters + digits, "0123456789abcdef"]), k=32))
    assert all(is_secret(name, value) for name in ("PROJECT_KEY", "AUTH_CRM", "key", "tokenForBilling"))


ORDINARY = {
    "JIRA_PROJECT_KEY": "SHOP2",
    "AUTH_PROVIDER": "google-oauth2",
    "AUTH0_DOMAIN": "dev-a1b2c3d4.example",
    "TOKEN_EXPIRY": "3600",
    "TOKEN_REFRESH_MINUTES": "1440",
    "PARTITION_KEY": "customer_account_number",
    "S3_KEY": "reports/2024.csv",
    "TEAM_KEY": "PLATFORM",
    "PRIMARY_KEY": "customer_account_number",
    "SECRET_MANAGER_REGION": "us-east-1",
    "DB_SECRET_ID": "production/orders",
    "HOTKEY": "ctrl+f12",
    "DEFAULT_TOKEN": "USDC",
    "KEY_COLUMNS": "orderId,customerName",
    "REQUIRE_PASSWORD": "always",
    "EMAIL_SIGNATURE": "Best regards from the support team",
    "POSTGRES_PASSWORD": "postgres",
    "DOCS_URL": "http://127.0.0.1/guides/webhooks/getting-started",
    "SORT_OPTIONS": "--sort-key created",
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_setting_is_no_secret(monkeypatch, name):
    monkeypatch.setenv(name, ORDINARY[name])
    assert Secrets().scrub(f"It is {ORDINARY[name]}.") == f"It is {ORDINARY[name]}."


def test_a_run_resumes_although_an_earlier_release_hid_an_ordinary_setting(project):
    project.write(cases_csv="input,expected\nGo,240", app_py=APP)
    result, _ = project.run(f'{COHORT}arms.a.config.prompt_key = "terse"')
    manifest = result.folder / "run.json"
    assert '"terse"' in manifest.read_text()
    manifest.write_text(manifest.read_text().replace('"terse"', '"(hidden)"'))
    assert project.run(repeats=2)[0].unfinished is None


@pytest.mark.parametrize("file", [".env", ".env.local", "app/.env", "app/prod.env", "config/.env"])
def test_a_key_that_is_never_exported_stays_out_of_the_run_folder(project, monkeypatch, file):
    monkeypatch.chdir(project.folder)
    project.write(cases_csv="input,expected\nGo,240", app__main_py=APP.replace('"240"', f'"240 {KEY} SHOP"'))
    (project.folder / "config").mkdir()
    (project.folder / file).write_text(f'export CRM_API_KEY="{KEY}"\r\nJIRA_PROJECT_KEY=SHOP', "utf-8-sig")
    result, records = project.run(COHORT.replace("app.py", "app/main.py"))
    assert [record.answer for record in records.values()] == ["240 (hidden) SHOP"]
    assert not any(KEY in path.read_text() for path in result.folder.rglob("*.json"))


def test_from_python_no_secret_is_printed_or_logged_until_the_run_ends(project, monkeypatch, capsys, caplog):
    monkeypatch.chdir(project.folder)
    (project.folder / ".env").write_text(f"a line that is no setting\nCRM_API_KEY={KEY}")
    noisy = f"""import logging; print("printed {KEY}")
    logging.error("logged %s", "{KEY}", exc_info=ValueError("raised {KEY}"))
    return"""
    project.write(cases_csv="input,expected\nGo,240", app_py=APP.replace("return", noisy))
    project.run(COHORT)
    print(f"afterwards {KEY}")
    assert capsys.readouterr().out == f"printed (hidden)\nafterwards {KEY}\n"
    assert caplog.text.endswith("logged (hidden)\nValueError: raised (hidden)\n")
    assert "dotenv" not in caplog.text


def test_from_python_an_apps_failure_to_load_quotes_no_secret(project, monkeypatch):
    monkeypatch.setenv("CRM_API_KEY", KEY)
    project.write(cases_csv="input,expected\nGo,240", app_py="import os; int(os.environ['CRM_API_KEY'])")
    with pytest.raises(InputError, match="hidden") as raised:
        project.run(COHORT)
    assert KEY not in "".join(traceback.format_exception(raised.value))


def test_a_password_that_repeats_its_users_name_hides_no_ordinary_word(monkeypatch):
    address = "postgresql://shop:shop@127.0.0.1"
    for name, value in {"DATABASE_URL": address, "PG_USER": "shop", "PG_PASSWORD": "shop"}.items():
        monkeypatch.setenv(name, value)
    assert Secrets().scrub(f"The shop is at {address}") == "The shop is at postgresql://(hidden)@127.0.0.1"


def test_what_is_no_secret_stays(monkeypatch, tmp_path):
    harmless = {
        "MAX_TOKENS": "4096",
        "TOKEN_FILE": "token.txt",
        "SSH_KEY": str(tmp_path),
        "LOCAL_KEY": "none",
    }
    for name, value in (harmless | {"DB_PASS": "post", "SORT_KEY": "pass_percentage"}).items():
        monkeypatch.setenv(name, value)
    data = {"pass_percentage": list(harmless.values()), "password": "a-worlds-own-1", "text": "postgres"}
    assert Secrets().scrub(data) == data


@pytest.mark.full
def test_no_secret_reaches_the_folder_or_the_terminal_and_no_name_is_touched(project, monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "nightly")
    monkeypatch.setenv("DATABASE_URL", "postgresql://app:leak-1@127.0.0.1/app")
    project.write(
        app_py="""
        import atexit, logging, os, subprocess, sys
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI
        from handoff_gate_harness import Case, InfrastructureError
        sys.stdout.reconfigure(encoding="utf-8")
        def look() -> str:
            "Look."
            print("printed \\x1b[2J", os.environ["DATABASE_URL"])
            logging.warning("warned leak-2")
            subprocess.run([sys.executable, "-c", "print('child leak-3')"])
            os.write(2, b"halves lea"), os.write(2, b"k-2\\n")
            atexit.register(print, "at exit leak-2", end="")
            return os.environ["DATABASE_URL"] + " leak-2 leak-3"
        def judge(answer):
            raise InfrastructureError("\\x1b[2J" + answer)
        graph = create_agent(ChatOpenAI(model="m", api_key="leak-2"), [look])
        CASES = [Case("nightly", "Go", judge), Case("odd\\x1b[31m", "Go", judge)]
        """,
        server_py="""
        import os, sys
        from mcp.server.fastmcp import FastMCP
        print("logged \\x1b[2J", os.environ["T"], file=sys.stderr)
        server = FastMCP("s", log_level="ERROR")
        server.tool("noop")(lambda: "")
        server.run()
        """,
        c_toml="""
        suite = "app:CASES"
        retry.attempts = 1
        mcp.s = { command = "python", args = ["server.py"], env = { T = "leak-4-abcdef" } }
        arms.nightly = { graph = "app:graph", config = { headers = { X-Auth = "Bearer leak-3" } } }
        """,
    )
    with (project.folder / "result.json").open("w+") as file:
        command = [COMMAND, "run", "c.toml", "--out", "run", "--json"]
        done = subprocess.run(command, cwd=project.folder, stdout=file, stderr=subprocess.PIPE, text=True)
    done.stdout = (project.folder / "result.json").read_text()
    assert "nightly" in json.loads(done.stdout)["arms"]
    assert all(f"{way} (hidden)" in done.stderr for way in ("warned", "child", "halves", "at exit"))
    stored = "".join(path.read_text() for path in (project.folder / "run").rglob("*") if path.is_file())
    assert "app:(hidden)@127.0.0.1/app (hidden) (hidden)" in done.stderr
    assert all(words in done.stderr for words in ("printed \\x1b[2J", "logged \\x1b[2J (hidden)"))
    assert "leak-" not in stored + done.stdout + done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    assert ("nightly", "nightly") in {(record.arm, record.task) for record in acted(project.folder / "run")}


def test_a_key_among_a_models_options_is_refused_before_anything_is_stored(tmp_path):
    model = f'model = {{ name = "openai:x", options = {{ api_key = "{KEY}" }} }}\n'
    with pytest.raises(InputError, match="api_key_env") as caught:
        run(cohort_file(tmp_path, f'[arms.a]\ngraph = "single"\n{model}'), out=tmp_path / "run")
    assert KEY not in str(caught.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "check",
    [
        {"expected_calls": "refund"},
        {"forbidden_calls": "refund"},
        {"expected": "closed"},
    ],
    ids=["a tool's error", "a call's arguments", "the answer"],
)
def test_a_reason_that_quotes_part_of_a_text_holds_no_part_of_a_key(monkeypatch, tmp_path, check):
    key = "sk-proj-" + "Zq7Xw3Lp9Rt2" * 20
    monkeypatch.setenv("CRM_API_KEY", key)

    def refund(note: str) -> str:
        """Refund."""
        return f"Error: 401 for {note}"

    def script(scene):
        yield Call("refund", {"note": key})
        return f"It is closed, but the key {key} was refused."

    graph = create_agent(ScriptedModel(script=script), [refund])
    result = compare({"a": graph}, [{"input": "Refund it.", **check}], out=tmp_path)
    [record] = acted(tmp_path)
    assert record.failed_tests or record.undecided
    assert "Zq7Xw3" not in record.model_dump_json() + "".join(result.failures())


def test_nor_does_the_reply_of_a_model_judge_that_gives_no_verdict(monkeypatch, tmp_path):
    key = "sk-proj-" + "Zq7Xw3Lp9Rt2" * 20
    monkeypatch.setenv("CRM_API_KEY", key)
    with OpenAIServer(lambda _: Reply(f"It names the key {key}")) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        judge, arms = {"rubric": "It is polite."}, {"a": {"graph": "single"}}
        compare(
            arms, [{"input": "Hi."}], model="openai:gpt-4.1", judge=judge, retry={"attempts": 1}, out=tmp_path
        )
    [record] = acted(tmp_path)
    assert "gave no verdict" in record.judge_error
    assert "Zq7Xw3" not in record.model_dump_json()


def test_a_key_that_only_a_tool_knows_stays_out_of_the_run_folder(tmp_path):
    token, password = "ghp_Ab3De6Gh9Jk2Mn5Pq8St1Vw4Yz7Bc0Ef", "Gx5Tn8!Wq3Kd7"

    def settings() -> str:
        """Read the settings."""
        return f"Use {token} and postgresql://billing:{password}@db/pay."

    def repeat_it(messages):
        return messages[-1].text

    app = create_agent(scripted_model(call("settings"), repeat_it), [settings])
    case = Case("1", "Read the settings.", lambda answer: token in answer)
    result = compare({"app": app}, [case], out=tmp_path / "run")
    stored = "".join(path.read_text() for path in (tmp_path / "run").rglob("*.json"))

    assert result.report.summary["arms"]["app"]["strict_passes"] == 1
    assert (token in stored, password in stored, "billing:(hidden)-" in stored) == (False, False, True)


@pytest.mark.parametrize(
    "text",
    [
        "Use xai-grok2vision1212 on sk-SK-translations-of-the-shop-8f3a9c1e.json in ASIAPACIFICREGION001.",
        "See task-8f3a9c1e5b2d4e8fa6c01d9b at https://shop.example:8080?user=bob1@shop.example.",
        "The file begins with -----BEGIN PRIVATE KEY----- and is in the vault.",
        "https://shop.example,2026-05-01T10:15:00,ann@shop.example",
        "https://shop.example:8080,2026-05-01,ann@shop.example",
        "postgresql://billing:(hidden-2)@db/pay",
        f"Expected -----BEGIN PRIVATE KEY----- in the file, so order 17 failed. See commit {'9fceb02d' * 5}.",
    ],
    ids=["names", "address", "first line", "row", "row with a port", "mask", "first line and a commit"],
)
def test_text_that_only_resembles_a_key_is_stored_whole(text):
    assert Secrets().scrub(text) == text


@pytest.mark.parametrize(
    "text", ["ghp_Ab3De6Gh9Jk2Mn5Pq8St1Vw4Yz7Bc0E{}", "amqp://billing:Gx5Tn8Wq3K{}@queue"]
)
def test_two_keys_of_a_known_shape_stay_different(text):
    masks = {Secrets().scrub(text.format(end)) for end in "ffg"}
    assert ["(hidden)" in mask for mask in masks] == [True, True]


@pytest.mark.parametrize(
    "text",
    [
        "GET /v1?auth=Bearer%20sk-proj-{}",
        "\x1b[32msk-proj-{}\x1b[0m",
        "@@ -1 +1 @@\n-sk-proj-{}",
        "smtp://ann@shop.example:{}@mail",
        "postgresql://${{DB_USER}}:{}@db/pay",
        "postgresql://billing:a#b,{}@db/pay",
        '"postgresql:\\/\\/billing:{}@db\\/pay"',
    ],
)
def test_a_known_key_is_hidden_however_a_tool_prints_it(text):
    key = "Ab3De6Gh9Jk2Mn5Pq8St1Vw4Yz7Bc0Ef"
    assert key not in Secrets().scrub(text.format(key))


@given(
    label=st.text(max_size=60).filter(lambda text: "-----" not in text),
    kind=st.sampled_from(["PRIVATE KEY", "RSA PRIVATE KEY", "PGP PRIVATE KEY BLOCK"]),
    slash=st.sampled_from(["/", "\\/"]),
    width=st.sampled_from([24, 64, 76]),
)
def test_a_private_key_is_hidden_whatever_stands_before_its_lines(label, kind, slash, width):
    body = wrap(b64encode(Random(1).randbytes(610)).decode(), width)
    lines = [f"-----BEGIN {kind}-----", *body, f"-----END {kind}-----"]
    text = "Found:\n" + "".join(f"{label}{line}\n" for line in lines).replace("/", slash) + "That is all."

    for shown in (Secrets().scrub(text), safe_text(text)):
        assert [line for line in body if max(line.split("/"), key=len) in shown] == []
        assert shown.endswith("That is all.")


def test_a_private_key_that_was_cut_short_is_hidden_to_its_end():
    body = wrap(b64encode(Random(1).randbytes(120)).decode(), 64)
    text = "\n".join(f"key.pem: {line}" for line in ["-----BEGIN PRIVATE KEY-----", *body])[:-2]
    assert safe_text(text) == "key.pem: (hidden)"


@pytest.mark.parametrize("name", ["key", "key1", "KEY_1"])
@pytest.mark.parametrize(
    "value", ["k/8Zq3Lm7aQwErty4DNq8Zk2eZvKYlo2C+ASt9xQ==", "X7KQ2MP9ZR4T-48213", "Gx5Tn8Wq3Kd7Zq8Lm.k3x9ab"]
)
def test_a_key_that_resembles_an_issue_or_a_file_is_a_secret(name, value):
    assert is_secret(name, value)


@pytest.mark.parametrize(
    "setting",
    [
        "smtp://ann@shop.example:Gx5Tn8Wq3Kd7@mail.example",
        "Send it through smtp://ann@shop.example:Gx5Tn8Wq3Kd7@mail.example today.",
        '{"mail":"smtp:\\/\\/ann:Gx5Tn8Wq3Kd7@mail.example"}',
    ],
)
def test_every_process_stores_a_setting_alike_so_that_a_run_resumes(monkeypatch, setting):
    stored = without_keys({"mail": setting})
    monkeypatch.setattr(known_keys, "_SALT", "that of another process")
    assert (without_keys({"mail": setting}), "Gx5Tn" in stored["mail"]) == (stored, False)
