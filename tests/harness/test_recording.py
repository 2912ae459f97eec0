"""What Langfuse's handler leaves in the run folder, and on a server."""

import json
import os
import subprocess
import sys
from itertools import cycle
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessageChunk, ChatMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.outputs import Generation, LLMResult
from langfuse.langchain import CallbackHandler

from handoff_gate_evals.analysis import analyse
from handoff_gate_evals.records.run_folder import trace_path
from handoff_gate_evals.traces.stored import read_trace
from handoff_gate_harness import run
from handoff_gate_harness.recording import uplink
from handoff_gate_harness.recording.handler import LeanHandler
from handoff_gate_harness.recording.recording import Recorder
from tests.support.command import handoff_gate
from tests.support.langfuse_server import Fault, LangfuseServer
from tests.support.openai_server import OpenAIServer, Reply
from tests.support.toy import IMPORTABLE, PLANNERS, SIMPLE, acted, cohort_file


def test_workers_nest_under_their_planner_and_count_once(tmp_path):
    folder = run(
        cohort_file(tmp_path, PLANNERS, 'tasks = ["t1"]'), out=tmp_path / "run", arms=["plan"]
    ).folder
    [record], analysis = acted(folder), analyse(read_trace(trace_path(folder, "plan", "t1", 0)))
    lines = [[node.observation.name for node in each.node.ancestors()] for each in analysis.generations]
    assert lines.count(["worker", "create_agent", "planner", "episode"]) == 4
    assert lines.count(["planner", "episode"]) == 4 == len(lines) - 4
    assert record.tokens == sum(each.observation.usage["total"] for each in analysis.generations)
    assert (record.double_counted, record.trace_id, analysis.tree.orphans) == (0, analysis.trace.id, [])


def test_a_prompt_is_recorded_as_langfuses_own_handler_would():
    call = {"name": "pay", "args": {"to": "t0"}, "id": "c1"}
    prompt = [SystemMessage("Be brief."), HumanMessage([{"type": "text", "text": "Pay."}])]
    prompt += [AIMessageChunk("", tool_calls=[call]), ToolMessage("ok", tool_call_id="c1")]
    prompt += [ChatMessage("Well done.", role="critic", additional_kwargs={"stars": 5})]
    with Recorder("t", "s", [], print) as recording:
        recording.handler.on_chain_start({}, {}, run_id=(graph := uuid4()), name="graph")
        for kind in (LeanHandler, CallbackHandler):
            ids = {"run_id": uuid4(), "parent_run_id": graph}
            kind.on_chat_model_start(recording.handler, {}, [prompt], invocation_params={}, **ids)
            recording.handler.on_llm_end(LLMResult(generations=[[Generation(text="")]]), **ids)
        recording.handler.on_chain_end({}, run_id=graph)
    ours, theirs = (each.input for each in recording.trace.observations if each.type == "GENERATION")
    assert ours == theirs
    assert "critic" in str(ours)


@pytest.mark.full
def test_recording_opens_no_connection(tmp_path):
    """In a process of its own, which has no other test's threads, and flushes the SDK as it exits."""
    code = """if True:
        import sys
        sys.addaudithook(lambda name, args: name in ("socket.connect", "socket.getaddrinfo") and print(args))
        from handoff_gate_harness import run
        run(sys.argv[1], out=sys.argv[2])
    """
    command = [sys.executable, "-c", code, cohort_file(tmp_path, count=1), tmp_path / "run"]
    reached = subprocess.check_output(command, env=os.environ | IMPORTABLE, text=True)
    assert ([record.iterations for record in acted(tmp_path / "run")], reached) == ([2], "")


@pytest.mark.full
def test_a_shell_that_turns_tracing_off_still_gets_counts(tmp_path):
    off = {
        "LANGFUSE_TRACING_ENABLED": "false",
        "OTEL_SDK_DISABLED": "true",
        "OTEL_TRACES_SAMPLER": "always_off",
    }
    cut = {"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "5", "OTEL_ATTRIBUTE_COUNT_LIMIT": "2"}
    handoff_gate("run", cohort_file(tmp_path, count=1), "--out", tmp_path / "run", env=IMPORTABLE | off | cut)
    [record] = acted(tmp_path / "run")
    assert (record.iterations, record.tool_calls, record.generations_without_usage) == (2, 1, 0)


@pytest.fixture
def long_episode(tmp_path, monkeypatch):
    def play(turns):
        def respond(request):
            done = sum(message["role"] == "tool" for message in request["messages"])
            return Reply(calls=[("pay", {"to": f"person {done}"})]) if done < turns else Reply("Done.")

        with OpenAIServer(respond) as server:
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            cohort = cohort_file(tmp_path, f"{SIMPLE}[budget]\nmodel_calls = 200\n", count=1, padding=200)
            folder = run(cohort, model="openai:gpt-test", out=tmp_path / str(turns)).folder
        return trace_path(folder, "simple", "t0", 0), server.requests

    return play


@pytest.mark.full
def test_bytes_grow_in_step_with_the_episode_and_every_prompt_is_there(long_episode):
    (short, _), (long, requests) = long_episode(10), long_episode(100)
    assert long.stat().st_size <= 12 * short.stat().st_size

    prompts = [each.input for each in read_trace(long).observations if each.type == "GENERATION"]
    stored = [[message["content"] or None for message in prompt] for prompt in prompts]
    assert stored == [[m["content"] or None for m in each["messages"]] + each["tools"] for each in requests]


def run_with(server, tmp_path, monkeypatch, seconds=60):
    for name, value in (server.env | {"LANGFUSE_TIMEOUT": str(seconds)}).items():
        monkeypatch.setenv(name, value)
    return run(cohort_file(tmp_path, SIMPLE + PLANNERS), model="scripted:asks", out=tmp_path / "run").folder


def span_ids(folder):
    return sorted(each.id for path in (folder / "traces").iterdir() for each in read_trace(path).observations)


@pytest.mark.full
def test_a_server_gets_the_same_traces_with_tags_and_scores(tmp_path, monkeypatch, caplog):
    with LangfuseServer() as server:
        folder = run_with(server, tmp_path, monkeypatch)
        there = handoff_gate("review", "--tag", "cohort:toy", "--json")
    here = handoff_gate("review", folder, "--json")
    assert json.loads(there.stdout)["totals"] == json.loads(here.stdout)["totals"]
    assert json.loads(there.stdout)["totals"]["gate_returns"] == 1

    for record in acted(folder):
        rows = [row for row in server.rows if row["traceId"] == record.trace_id]
        scores = {s["name"]: s["value"] for s in server.scores.values() if s["traceId"] == record.trace_id}
        assert {f"arm:{record.arm}", "cohort:toy", "repeat:0"} <= set(rows[0]["tags"])
        assert (scores["strict_pass"], scores["stop_reason"]) == (record.success, record.stop_reason)
        assert scores.get("fair_pair") == {"simple": None, "plan": 0, "gated": 1}[record.arm]
    assert "not delivered" not in caplog.text


@pytest.mark.parametrize("fault", [Fault(503), Fault(401), Fault(hang=60)], ids=["down", "refusing", "slow"])
@pytest.mark.full
def test_a_failing_server_costs_a_warning_and_no_episode(tmp_path, monkeypatch, caplog, fault):
    with LangfuseServer(fault=lambda exchange: fault) as server:
        folder = run_with(server, tmp_path, monkeypatch, seconds=1)
    spans = len(span_ids(folder))
    assert [record.success is None for record in acted(folder)] == [False] * 6
    assert f"warning: {spans} spans were not delivered" in caplog.text
    assert "scores were not delivered" in caplog.text
    assert server.env["LANGFUSE_SECRET_KEY"] not in caplog.text


@pytest.mark.full
def test_every_score_goes_to_its_traces_environment_on_a_server_that_takes_one_at_a_time(
    tmp_path, monkeypatch
):
    def refuses_scores(exchange):
        return Fault(401) if "scores" in exchange.path and not is_mended else None

    is_mended = False
    with LangfuseServer(fault=refuses_scores, score_lists=False) as server:
        monkeypatch.setenv("LANGFUSE_TRACING_ENVIRONMENT", "evals")
        run_with(server, tmp_path, monkeypatch)
        is_mended = True
        monkeypatch.setenv("LANGFUSE_TRACING_ENVIRONMENT", "other")
        folder = run_with(server, tmp_path, monkeypatch)
    verdicts = [score for score in server.scores.values() if score["name"] == "strict_pass"]
    assert len(verdicts) == len(list(folder.glob("episodes/*")))
    assert {score["environment"] for score in server.scores.values()} == {"evals"}


@pytest.mark.full
def test_a_resumed_run_sends_what_a_server_lacks_and_nothing_twice(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(uplink, "REQUEST_CHARS", 3000)  # so that a trace can arrive in part
    faults = cycle([None, Fault(401)])
    with LangfuseServer(fault=lambda exchange: next(faults)) as server, LangfuseServer() as another:
        folder = run_with(server, tmp_path, monkeypatch)
        assert server.rows
        assert f"warning: {len(span_ids(folder)) - len(server.rows)} spans" in caplog.text
        [receipts] = folder.glob("delivered-*")
        receipts.write_text(receipts.read_text() + '\n{"schema_version":1,"tra')

        faults = cycle([None])
        for each in (server, server, another):
            run_with(each, tmp_path, monkeypatch)
            assert sorted(row["id"] for row in each.rows) == span_ids(folder)


def test_a_resume_sends_only_the_scores_that_the_server_lacks_and_with_the_same_time(tmp_path, monkeypatch):
    with LangfuseServer() as server:
        run_with(server, tmp_path, monkeypatch)
        _, lost = server.scores.popitem()
        server.exchanges.clear()
        run_with(server, tmp_path, monkeypatch)
    [[sent]] = [exchange.body for exchange in server.exchanges if exchange.method == "POST"]
    assert (sent["id"], sent["timestamp"]) == (lost["id"], lost["timestamp"])
