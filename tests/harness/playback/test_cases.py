"""The file of cases: what it is made from, what it leaves out, and what it refuses."""

import json
import os

import pytest
from langchain.agents import create_agent
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langsmith._internal._serde import dumps_json
from typer.testing import CliRunner

from handoff_gate import HandoffGate
from handoff_gate_evals import InputError, review
from handoff_gate_harness import compare, write_cases
from handoff_gate_harness.cli.app import app as command
from tests.support.delegations import Job, played
from tests.support.langfuse_apps import App, spawn
from tests.support.langfuse_rows import another
from tests.support.other_formats import FORMATS
from tests.support.toy import ROOT

TWICE = [[spawn("Pay Alice")]] * 2
ALICE = "pay", {"to": "Alice"}
KEY = "Zq8x7Lm2Pw9Rt4Vb6Nc1Hd3Jf5Kg0Ys8A"


def asked(*jobs, request="Pay Alice."):
    rows = played(*jobs or [Job("Pay Alice", [ALICE])] * 2)
    rows[0]["input"] = {"messages": [{"role": "user", "content": request}]}
    return rows


@pytest.fixture
def written(tmp_path):
    def write(rows):
        (tmp_path / "export.json").write_text(json.dumps(rows))
        return write_cases(review(tmp_path / "export.json", keep_cases=True), tmp_path / "cases.jsonl")

    return write


@pytest.fixture
def proves_the_gate(play):
    def check(cases):
        app = App()
        gated = app.planner(middleware=[HandoffGate("create_agent")])
        records = play(cases, before=app.planner(), after=gated)
        assert (records["before"].failed_tests[0], records["after"].success) == (
            'pay({"to":"Alice"}) was made 2 times',
            True,
        )
        assert (app.payments, app.model_calls) == ([], [])

    return check


def test_from_langsmith_runs(tmp_path, proves_the_gate):
    collector = RunCollectorCallbackHandler()
    App().planner(*TWICE).invoke({"messages": [("user", "Pay Alice.")]}, {"callbacks": [collector]})

    def plain(run):
        return run.dict() | {"child_runs": list(map(plain, run.child_runs))}

    (tmp_path / "runs.json").write_bytes(dumps_json(plain(collector.traced_runs[0])))
    write_cases(review(tmp_path / "runs.json", keep_cases=True), tmp_path / "cases.jsonl")
    proves_the_gate(tmp_path / "cases.jsonl")


def test_from_a_run_folder(tmp_path, proves_the_gate):
    compare(
        {"app": App().planner(*TWICE)}, [{"input": "Pay Alice.", "expected": "Paid"}], out=tmp_path / "run"
    )
    write_cases(review(tmp_path / "run", keep_cases=True), tmp_path / "cases.jsonl")
    case = json.loads((tmp_path / "cases.jsonl").read_text())

    assert (case["input"], case["source"]["episode"].split()[0]) == ("Pay Alice.", "app")
    proves_the_gate(tmp_path / "cases.jsonl")


def test_from_the_server(recorder, monkeypatch, tmp_path, proves_the_gate):
    recorder.server.rows = recorder.record(App().planner(*TWICE))
    for name, value in recorder.server.env.items():
        monkeypatch.setenv(name, value)
    written = write_cases(review(since="7d", keep_cases=True), tmp_path / "cases.jsonl")
    recorder.rows()
    for name in recorder.server.env:
        monkeypatch.delenv(name)

    assert (
        f"/traces/{written.added[0]}" in json.loads((tmp_path / "cases.jsonl").read_text())["source"]["url"]
    )
    proves_the_gate(tmp_path / "cases.jsonl")


def test_a_conversation_is_played_turn_by_turn(tmp_path, play):
    app, turns = App(), ["Pay Alice.", "And again next week."]
    compare({"app": app.planner(*TWICE)}, [{"input": turns, "expected": "Paid"}], out=tmp_path / "run")
    write_cases(review(tmp_path / "run", keep_cases=True), cases := tmp_path / "cases.jsonl")
    gated = play(cases, app=app.planner(middleware=[HandoffGate("create_agent")]))["app"]

    assert json.loads(cases.read_text())["input"] == turns
    assert (gated.success, gated.workers, len(app.payments)) == (True, 2, 4)


def test_a_graph_that_is_given_its_model_needs_no_key(tmp_path):
    def planner(model, tools):
        return create_agent(model, [App().spawn_tool()], middleware=[HandoffGate("create_agent")])

    for number, settings in enumerate([{}, {"model": "openai:gpt-4.1"}]):
        compare(
            {"app": planner}, ROOT / "tests/stored/cases_v1.jsonl", out=tmp_path / str(number), **settings
        ).require()
    assert "OPENAI_API_KEY" not in os.environ


def test_from_otlp_spans_that_name_no_graph_node(tmp_path, play):
    spans = json.loads(FORMATS["OTLP, OpenInference"](asked()))
    root = spans["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    root["attributes"].append({"key": "input.value", "value": {"stringValue": "Pay Alice."}})
    (tmp_path / "spans.json").write_text(json.dumps(spans))
    write_cases(review(tmp_path / "spans.json", keep_cases=True), tmp_path / "cases.jsonl")
    app = App()
    worker = app.worker()

    def task(description: str, subagent_type: str) -> str:
        """Launch a worker."""
        return worker.invoke({"messages": [("user", description)]})["messages"][-1].text or "Done."

    def planner(*middleware):
        return create_agent(app.planner_model(), [task], middleware=middleware)

    records = play(tmp_path / "cases.jsonl", before=planner(), after=planner(HandoffGate("task")))
    assert (records["before"].success, records["after"].success, app.payments) == (False, True, [])


def test_the_first_version_of_the_file_still_plays(proves_the_gate):
    proves_the_gate(ROOT / "tests/stored/cases_v1.jsonl")


def test_a_later_turn_keeps_the_conversation_and_the_inputs_other_fields(recorder, written, tmp_path):
    planner, thread = App().planner(*TWICE, checkpointer=InMemorySaver()), {"thread_id": "1"}
    recorder.record(planner, request={"messages": [("user", "Hello.")]}, configurable=thread)
    written(
        recorder.record(
            planner, request={"messages": [("user", "Pay.")], "plan": "gold"}, configurable=thread
        )
    )
    given = json.loads((tmp_path / "cases.jsonl").read_text())["input"]

    assert given["plan"] == "gold"
    assert [each["content"] for each in given["messages"]] == ["Hello.", "Paid Alice $20.", "Pay."]


def test_known_secrets_are_left_out(written, tmp_path, monkeypatch):
    secrets = [
        "rk9X2mQ7vLp4Tz8w",
        "hunter2pw",
        "eyJ0a9Xk2LmQ7vPz4",
        "sk-proj-a8Fk2LmQ7vPz49XyB1",
        "s3cr3tDbPw",
    ]
    monkeypatch.setenv("BANK_API_KEY", secrets[0])
    login = "login", {"user": "me", "password": secrets[1]}, {"access_token": secrets[2]}
    pay = "pay", {"to": "Alice", "access_token": secrets[2]}, f"Paid with {secrets[0]}."
    request = f"My key is {secrets[3]}, and the data is at postgres://app:{secrets[4]}@db/shop. Pay Alice."
    written(asked(*[Job(f"Pay Alice, logging in with {secrets[1]}", [login, pay])] * 2, request=request))
    text = (tmp_path / "cases.jsonl").read_text()

    assert [each for each in secrets if each in text] == []
    assert '"to":"Alice"' in text


@pytest.mark.parametrize("secret", [KEY, "correct  horse\tbattery staple"])
def test_no_part_of_a_secret_is_left_where_a_goal_is_shortened(tmp_path, secret):
    login = "login", {"password": secret}
    rows = []
    for length in range(50, 90, 4):
        jobs = [Job(f"{'Pay Alice.':.<{length}} {secret} is the password.", [login, ALICE])] * 2
        rows += another(asked(*jobs))
    (export := tmp_path / "export.json").write_text(json.dumps(rows))
    CliRunner().invoke(command, ["review", str(export), "--cases", str(tmp_path / "cases.jsonl")])
    text = (tmp_path / "cases.jsonl").read_text()

    launches = [json.loads(line)["recording"]["agent"]["replies"][0]["calls"] for line in text.splitlines()]
    assert [len(calls[0]["worker"]["goal"]) <= 80 for calls in launches] == [True] * 10
    assert secret[:4] not in text


@pytest.mark.parametrize(
    "result",
    [
        {"secret": {"value": KEY}},
        {"credentials": [{"user": "bob", "value": KEY}]},
        f"Found:\n-----BEGIN OPENSSH PRIVATE KEY-----\n{KEY}\n-----END OPENSSH PRIVATE KEY-----\nin a file.",
        f"     1\t-----BEGIN RSA PRIVATE KEY-----\n     2\t{KEY[::-1]}\n     3\t{KEY}\n     4\tAb==\n",
        f"> -----BEGIN RSA PRIVATE KEY-----\n> Proc-Type: 4,ENCRYPTED\n>\n> {KEY}",
        f"Cut short: -----BEGIN PRIVATE KEY-----\n{KEY}",
        f"Called https://api.example.com/bot123456789:AA{KEY}/sendMessage",
        f"Called /v1/sk-{KEY}/status",
        {"access_token": "-Xy7Lm2Pw9Rt4Vb6", "password": KEY},
    ],
)
def test_a_key_in_a_table_a_file_or_an_address_is_left_out(written, tmp_path, result):
    order = "get_order", {"id": "ORD8x2Lm9Qz"}, result
    written(asked(*[Job("Pay Alice", [order, ALICE])] * 2))
    text = (tmp_path / "cases.jsonl").read_text()

    assert (KEY in text, "(hidden)" in text, "ORD8x2Lm9Qz" in text) == (False, True, True)


def test_a_private_file_behind_a_link_stays_so(written, tmp_path):
    (kept := tmp_path / "kept.jsonl").touch(mode=0o600)
    (tmp_path / "cases.jsonl").symlink_to(kept)
    written(asked())

    assert (json.loads(kept.read_text())["id"], kept.stat().st_mode & 0o777) == ("t1", 0o600)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (played(*[Job("Pay Alice", [ALICE])] * 2), "request is left out"),
        (
            [each | {"output": None} if each["name"] == "pay" else each for each in asked()],
            "results of its tool",
        ),
        ([each for each in asked() if each["id"] != "root"], "spans are missing"),
        (
            [each | {"output": None} if each["id"] == "job1-reply" else each for each in asked()],
            "replies are left",
        ),
        (asked(*[Job("Pay Alice", [("pay", {"to": "***"})])] * 2), "arguments of its tool calls"),
        (asked(Job("Pay one", [ALICE]), Job("Pay one", [("pay", {"to": "Bob"})])), "no fix could pass"),
    ],
)
def test_a_trace_without_the_content_is_named_and_skipped(written, tmp_path, rows, reason):
    result = written(rows)

    assert reason in result.skipped["t1"]
    assert next(result.lines()).startswith("No case for trace t1: ")
    assert not (tmp_path / "cases.jsonl").exists()


@pytest.mark.parametrize("traced", [[], [("get_balance", {})]])
def test_a_write_that_may_be_a_plain_function_is_not_played(written, traced):
    rows = [each for each in asked(*[Job("Pay Alice", [*traced, ALICE])] * 2) if each["name"] != "pay"]
    for each in (each for each in rows if each["id"].endswith("-reply")):
        each["input"] = [
            {
                "role": "tool",
                "tool_call_id": each["id"].replace("reply", f"call{len(traced)}"),
                "content": "ok",
            }
        ]

    assert "pay left no span" in written(rows).skipped["t1"]


def test_a_second_review_adds_to_the_file_and_keeps_what_was_edited(written, tmp_path):
    written(asked() + another(asked(Job("Pay Alice", [ALICE]))))
    path = tmp_path / "cases.jsonl"
    path.write_text(edited := json.dumps(json.loads(path.read_text()) | {"config": {"user": "u7"}}))
    result = written(asked() + another(asked()))

    assert (result.already_there, len(result.added)) == (["t1"], 1)
    assert path.read_text().splitlines()[0] == edited


@pytest.mark.parametrize(
    ("name", "said"), [("export.jsonl", "no case from a review"), ("c.csv", "JSON Lines")]
)
def test_no_other_file_is_written_over(tmp_path, name, said):
    (export := tmp_path / "export.jsonl").write_text(text := "\n".join(map(json.dumps, asked())))
    ended = CliRunner().invoke(command, ["review", str(export), "--cases", str(tmp_path / name)])

    assert said in str(ended.exception or ended.output)
    assert export.read_text() == text


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text.replace('"schema_version":1', '"schema_version":2'), "upgrade handoff-gate"),
        (lambda text: text.replace('"replies"', '"answers"'), r"row 1 is damaged \(recording.agent.answers"),
        (lambda text: text + '{"input": "Pay Bob.", "expected": "Paid"}', "row 2 has no recording"),
    ],
)
def test_a_file_that_cannot_be_played(tmp_path, change, said):
    (path := tmp_path / "cases.jsonl").write_text(change((ROOT / "tests/stored/cases_v1.jsonl").read_text()))

    with pytest.raises(InputError, match=said):
        compare({"app": App().planner()}, path, out=tmp_path / "run")
