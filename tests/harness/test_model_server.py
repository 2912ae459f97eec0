"""Episodes through the real ChatOpenAI, against a loopback server that can misbehave."""

import time
from contextlib import contextmanager

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from handoff_gate_evals import InputError
from handoff_gate_harness import run
from tests.support.openai_server import Fault, OpenAIServer, Reply
from tests.support.toy import SIMPLE, acted, cohort_file

MODEL = "openai:gpt-test"
QUICK = "[retry]\nattempts = 3\nfirst_wait = 0\n"
PAY = Reply(calls=[("pay", {"to": "t0"})], usage=(120, 17))
DONE = Reply("Paid.", usage=(151, 3))
BROKEN = [
    Fault(200, '{"choices": ['),
    Fault(200, '{"choices": []}'),
    Fault(200, '{"choices": null}'),
    Fault(200, '{"error": {"code": 502, "message": "upstream"}}'),
    Fault(200, "<html>Try later</html>", {"Content-Type": "text/html"}),
]


def pays(request):
    return DONE if request["messages"][-1]["role"] == "tool" else PAY


def in_turn(*replies):
    queue = list(replies)
    return lambda request: queue.pop(0) if queue else pays(request)


@pytest.fixture
def serving(monkeypatch):
    @contextmanager
    def serving(respond):
        with OpenAIServer(respond) as server:
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            yield server

    return serving


@pytest.fixture
def play(tmp_path, serving):
    def play(respond, text=SIMPLE + QUICK, top=f'model = "{MODEL}"', count=1, jobs=1):
        with serving(respond) as server:
            result = run(cohort_file(tmp_path, text, top, count=count), out=tmp_path / "run", jobs=jobs)
        return result, acted(result.folder), server

    return play


@pytest.mark.parametrize("streaming", [False, True])
def test_tokens_are_what_the_server_sent(play, streaming):
    top = f'model = {{ name = "{MODEL}", options = {{ streaming = {str(streaming).lower()} }} }}'
    _, [record], server = play(pays, top=top)
    assert [bool(request.get("stream")) for request in server.requests] == [streaming, streaming]
    assert record.tokens == server.tokens_sent == 291
    assert (record.input_tokens, record.output_tokens, record.iterations) == (271, 20, 2)
    assert (record.success, record.scripted, record.cost, record.retries) == (True, False, None, 0)


def test_cost_comes_from_the_cohorts_prices(play):
    _, [record], _ = play(pays, f'{SIMPLE}[prices."{MODEL}"]\ninput = 2\noutput = 8\n')
    assert record.cost == pytest.approx((271 * 2 + 20 * 8) / 1e6)


@pytest.mark.parametrize("fault", [Fault(429), Fault(500), Fault(503), *BROKEN])
def test_a_transient_fault_is_retried_without_repeating_the_payment(play, fault):
    result, [record], server = play(in_turn(PAY, fault, fault))
    assert (record.retries, record.iterations, len(server.requests)) == (2, 2, 4)
    assert (record.judge_details["paid"], record.tokens, result.unfinished) == (["t0"], 291, None)


def test_a_hang_times_out_and_is_retried(play):
    _, [record], _ = play(
        in_turn(Fault(hang=60)), f"{SIMPLE}[retry]\nattempts = 30\nfirst_wait = 0\ntimeout = 1\n"
    )
    assert record.retries >= 1
    assert record.success


def test_retry_after_is_obeyed_and_is_not_the_agents_time(play):
    arrivals = []
    respond = in_turn(Fault(429, headers={"Retry-After": "1"}))
    began = time.monotonic()
    _, [record], _ = play(lambda request: arrivals.append(time.monotonic()) or respond(request))
    assert arrivals[1] - arrivals[0] >= 1
    assert record.seconds <= time.monotonic() - began - 1
    assert record.success


def test_a_lasting_fault_has_no_verdict_and_runs_again(play):
    result, [record], server = play(lambda request: Fault(500))
    assert (record.success, record.stop_reason, len(server.requests)) == (None, "infrastructure_error", 3)
    assert "could not run" in result.unfinished

    result, [record], _ = play(pays)
    assert (record.success, result.unfinished) == (True, None)


def test_a_server_that_is_not_there_names_the_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")  # conftest points the base URL at a closed port
    result = run(cohort_file(tmp_path, SIMPLE + QUICK, count=1), model=MODEL, out=tmp_path / "run")
    assert "Check its base URL" in result.unfinished


def test_a_bad_request_is_not_retried(play):
    _, [record], server = play(lambda request: Fault(400))
    assert (record.stop_reason, len(server.requests)) == ("infrastructure_error", 1)


def test_a_server_that_stays_down_stops_the_run(play):
    result, records, _ = play(lambda request: Fault(500), count=20)
    assert len(records) == 5
    assert "5 episodes in a row" in result.unfinished


@pytest.mark.full
def test_a_server_that_stays_down_stops_a_parallel_run_too(play):
    result, records, _ = play(lambda request: Fault(500), count=200, jobs=None)
    assert 5 <= len(records) < 50
    assert "episodes in a row" in result.unfinished


def test_a_bad_key_stops_the_run_at_once_and_is_not_repeated(tmp_path, serving):
    refusal = Fault(401, '{"error": {"message": "Incorrect API key: sk-loopback-secret-key"}}')
    with (
        serving(lambda request: refusal) as server,
        pytest.raises(InputError, match="key was refused") as error,
    ):
        run(cohort_file(tmp_path, count=5), model=MODEL, out=tmp_path / "run", jobs=1)
    assert len(server.requests) == 1
    assert "sk-loopback" not in str(error.value)
    assert acted(tmp_path / "run") == []


def test_a_key_that_a_model_repeats_never_reaches_the_folder(play):
    result, [record], server = play(lambda request: Reply("The key is sk-loopback-secret-key."))
    stored = b"".join(path.read_bytes() for path in result.folder.rglob("*") if path.is_file())
    assert server.env["OPENAI_API_KEY"].encode() not in stored
    assert record.answer == "The key is (hidden)."


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Fault(400, '{"error": {"message": "no", "code": "context_length_exceeded"}}'), "context_overflow"),
        (Fault(400, '{"error": {"message": "no", "type": "exceed_context_size_error"}}'), "context_overflow"),
        (Reply(calls=[("pay", '{"to": "t')], finish_reason="length"), "cut_off_tool_call"),
        (Reply('<tool_call>{"name": "pay", "argu', finish_reason="length"), "cut_off_tool_call"),
        (Reply(calls=[("pay", "to t0")]), "invalid_tool_call"),
        (Fault(400, '{"error": {"message": "no", "code": "content_filter"}}'), "safety_stop"),
    ],
)
def test_the_agents_own_failure_is_a_stop_reason_and_is_judged(play, reply, reason):
    result, [record], server = play(in_turn(PAY, reply))
    assert (record.stop_reason, record.success, result.unfinished) == (reason, True, None)
    assert len(server.requests) == 2


def test_missing_usage_is_null_and_a_finding(play):
    result, [record], _ = play(in_turn(PAY, Reply("Paid.", usage=None)))
    assert (record.tokens, record.generations_without_usage, record.success) == (None, 1, True)
    report = result.report.summary
    assert report["arms"]["simple"]["mean_tokens"] is None
    assert "telemetry_hole" in {finding["kind"] for finding in report["findings"]}


def test_half_an_emoji_loses_nothing(play):
    _, [record], _ = play(in_turn(PAY, Reply("Paid \ud83d")))
    assert (record.answer, record.tokens, record.tool_calls) == ("Paid ?", 267, 1)


@pytest.mark.parametrize(
    ("budget", "reason", "calls"),
    [
        ("model_calls = 3", "budget_model_calls", 3),
        ("tokens = 200", "budget_tokens", 2),
        ("cost = 0.5", "budget_cost", 4),
    ],
)
def test_a_budget_stops_the_episode_and_it_is_judged(play, budget, reason, calls):
    text = f'{SIMPLE}[budget]\n{budget}\n[prices."{MODEL}"]\ninput = 1000\noutput = 1000\n'
    _, [record], server = play(lambda request: PAY, text)
    assert (record.stop_reason, record.success) == (reason, False)
    assert record.iterations == len(server.requests) == len(record.judge_details["paid"]) == calls


def test_planner_and_worker_each_reach_their_own_server(tmp_path, monkeypatch):
    def plans(request):
        spawn = Reply(calls=[("create_agent", {"goal": "Pay t0", "tool_names": ["pay"]})], usage=(10, 1))
        return Reply("Done.", usage=(20, 2)) if request["messages"][-1]["role"] == "tool" else spawn

    monkeypatch.setenv("LOCAL_KEY", "none")
    with OpenAIServer(plans) as big, OpenAIServer(pays) as small:
        text = f"""
        [arms.plan]
        graph = "planner"
        model = {{ name = "openai:big", base_url = "{big.url}", api_key_env = "LOCAL_KEY" }}
        worker_model = {{ name = "openai:small", base_url = "{small.url}", api_key_env = "LOCAL_KEY" }}
        """
        [record] = acted(run(cohort_file(tmp_path, text, count=1), out=tmp_path / "run").folder)
    assert record.tokens_by_role == {"planner": big.tokens_sent, "worker": small.tokens_sent}
    assert (record.model, record.worker_model, record.success) == ("openai:big", "openai:small", True)


def test_a_malformed_call_beside_a_good_one_is_answered(play):
    _, [record], server = play(in_turn(Reply(calls=[*PAY.calls, ("pay", "to t1")])))
    _, _, asked, *answers = server.requests[1]["messages"]
    assert sorted(call["id"] for call in asked["tool_calls"]) == sorted(m["tool_call_id"] for m in answers)
    assert (record.stop_reason, record.success) == ("finished", True)


def test_faults_that_always_recur_do_not_hold_up_a_resume(play):
    def refusing(*tasks):
        return lambda request: Fault(400) if request["messages"][1]["content"][5:] in tasks else DONE

    play(refusing(*"02468", "9", "10", "11", "12"), count=14)
    _, records, _ = play(refusing(*"02468", "9"), count=14)
    assert {record.task for record in records if record.success is None} == {f"t{n}" for n in "024689"}
    assert len(records) == 14


def test_a_run_budget_remembers_what_a_faulted_episode_spent(play):
    text = f"{SIMPLE}{QUICK}[budget]\nrun_tokens = 100\n"
    play(in_turn(PAY, Fault(400)), text)
    result, _, server = play(pays, text)
    assert (server.requests, "run_tokens" in result.unfinished) == ([], True)


def test_one_model_out_of_credit_loses_no_episode_of_another(tmp_path, serving):
    def respond(request):
        broke = Fault(400, '{"error": {"message": "Your credit balance is too low."}}')
        return broke if request["model"] == "broke" else pays(request)

    text = f'{SIMPLE}[arms.broke]\ngraph = "single"\nmodel = "openai:broke"\n'
    with serving(respond), pytest.raises(InputError, match="no credit"):
        run(cohort_file(tmp_path, text, count=1, pause=0.5), model=MODEL, out=tmp_path / "run", jobs=3)
    assert [(record.arm, record.success) for record in acted(tmp_path / "run")] == [("simple", True)]


def with_own_model(model, tools):
    return create_agent(ChatOpenAI(model="own", max_retries=0), tools)


def test_a_graphs_own_model_has_no_known_cost_and_its_outage_no_verdict(play):
    text = f'{QUICK}[arms.own]\ngraph = "tests.harness.test_model_server:with_own_model"\n'
    _, [record], _ = play(lambda request: Fault(429), text)
    assert (record.stop_reason, record.success) == ("infrastructure_error", None)
    _, [record], _ = play(pays, text)
    assert (record.tokens, record.cost, record.success) == (291, None, True)


@pytest.mark.parametrize("graph", ["single", "planner", "./app.py:own", "./app.py:plain"])
def test_half_an_emoji_in_a_tools_result_does_not_stop_a_run(project, graph):
    def respond(request):
        if request["messages"][-1]["role"] == "tool":
            return Reply("Seen \ud83d " + str(request["messages"][-1]["content"]))
        is_planner = any(tool["function"]["name"] == "create_agent" for tool in request["tools"])
        return Reply(
            calls=[("create_agent", {"goal": "Go \ud83d"}) if is_planner else ("look", {"at": "\ud83d"})]
        )

    project.server.respond = respond
    project.write(
        app_py="""
        from langchain.agents import create_agent
        from langchain_core.runnables import RunnableLambda
        from langchain_core.tools import tool
        from handoff_gate_harness import Case
        @tool
        def look(at: object) -> str:
            "Look."
            return "cut \\ud83d here"
        own = create_agent("openai:m", [look])
        plain = RunnableLambda(own.invoke)
        CASES = [Case("t", "Go", lambda answer: "cut ? here" in answer, [look])]
        """
    )
    result, records = project.run(f'suite = "./app.py:CASES"\nmodel = "openai:m"\narms.a.graph = "{graph}"')
    assert [(record.success, record.error) for record in records.values()] == [(True, None)]
    result.report.write_html(project.folder / "report.html")
