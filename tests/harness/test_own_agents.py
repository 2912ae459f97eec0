"""A user's graphs, suites and MCP servers."""

import asyncio
import json
import socket
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.runnables import RunnableLambda
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from handoff_gate_evals import InputError
from handoff_gate_graphs import Call, ScriptedModel
from handoff_gate_harness import Case, InfrastructureError, Task, Verdict, run
from tests.support.command import handoff_gate
from tests.support.openai_server import OpenAIServer, Reply
from tests.support.toy import IMPORTABLE, ROOT, SIMPLE, Bank, Payments, acted, cohort_file

HERE = "tests.harness.test_own_agents"


def asks_twice(request):
    """A model that puts every question to the clerk twice."""
    [offered] = [tool["function"]["name"] for tool in request["tools"]]
    question = request["messages"][0]["content"]
    answers = [json.dumps(m["content"]) for m in request["messages"] if m["role"] == "tool"]
    if offered == "ask_clerk" and len(answers) < 2:
        return Reply(calls=[(offered, {"question": question})])
    return Reply(answers[0]) if answers else Reply(calls=[(offered, {"item": question.split()[2]})])


@pytest.mark.full
def test_the_documented_example_runs_with_its_mcp_server(tmp_path):
    with OpenAIServer(asks_twice) as server:
        cohort = ROOT / "examples/own_agents/compare.toml"
        done = handoff_gate(
            "run", cohort, "--model", "openai:gpt-test", "--json", cwd=tmp_path, env=server.env
        )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    passes = {name: arm["strict_passes"] for name, arm in report["arms"].items()}
    assert passes == {"alone": 2, "team": 2, "do_nothing": 0}
    team, [comparison] = report["arms"]["team"], report["comparisons"]
    assert (team["spawn_attempts"], team["workers"], team["gate_returns"]) == (4, 2, 2)
    assert comparison["fair_pairs"] == 2


@pytest.mark.full
def test_an_mcp_server_with_no_tools_stops_the_run_before_it_starts(tmp_path):
    (tmp_path / "empty.py").write_text("from mcp.server.fastmcp import FastMCP\nFastMCP('empty').run()\n")
    cohort = cohort_file(tmp_path, f'{SIMPLE}[mcp.empty]\ncommand = "python"\nargs = ["empty.py"]\n')
    done = handoff_gate("run", cohort, "--out", tmp_path / "run", cwd=ROOT)
    assert (done.returncode, (tmp_path / "run").exists()) == (2, False)
    assert "'empty' lists no tools" in done.stderr


def test_an_mcp_server_that_cannot_start_or_be_reached_is_named(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for where in (f'command = "{tmp_path}/absent"', f'url = "http://127.0.0.1:{deaf.getsockname()[1]}"'):
            with pytest.raises(InfrastructureError, match="'gone' did not start"):
                run(cohort_file(tmp_path, f"{SIMPLE}[mcp.gone]\n{where}"), out=tmp_path / "run")


def forgiving(model, tools):
    """Plain nodes and a sync model call, in a graph that turns every tool error into a message."""
    graph = StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [model.bind_tools(tools).invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    graph.set_entry_point("think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return graph.compile()


def crashing(model, tools):
    return create_agent(model, tools) | RunnableLambda(lambda state: 1 / 0)


def half_equipped(model, tools):
    return create_agent(model, [RunnableLambda(str).as_tool(name="echo", arg_types={"text": str})])


def uncompiled(model, tools):
    return StateGraph(MessagesState)


def play(tmp_path, graph, **options):
    cohort = cohort_file(tmp_path, f'[arms.mine]\ngraph = "{HERE}:{graph}"\n', count=1, **options)
    [record] = acted(run(cohort, out=tmp_path / "run").folder)
    return record


def test_a_plain_state_graph_is_recorded_and_judged(tmp_path):
    record = play(tmp_path, "forgiving")
    assert (record.success, record.iterations, record.tool_calls) == (True, 2, 1)
    assert (record.mode, record.reaches_pack) == ("single", True)


def test_an_outage_that_the_graph_swallows_is_still_not_its_failure(tmp_path):
    record = play(tmp_path, "forgiving", outage=tmp_path)
    assert (record.success, record.stop_reason) == (None, "infrastructure_error")


def test_an_agent_that_raises_is_judged(tmp_path):
    record = play(tmp_path, "crashing")
    assert (record.stop_reason, record.success) == ("agent_error", True)
    assert record.error == "ZeroDivisionError: division by zero"


@pytest.mark.filterwarnings("ignore:.*beta")
def test_a_graph_that_drops_tools_is_marked(tmp_path):
    assert play(tmp_path, "half_equipped").reaches_pack is False


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("absent", "Cannot load"),
        ("asks_twice", "function of \\(model, tools\\)"),
        ("uncompiled", "compiled graph"),
    ],
)
def test_a_wrong_factory_is_bad_input(tmp_path, graph, message):
    with pytest.raises(InputError, match=message):
        play(tmp_path, graph)


class Talks(Payments):
    needs_user = True

    @asynccontextmanager
    async def open(self, task):
        yield Counter(self, task)

    def scripted_model(self, task, variant):
        def customer(scene):
            yield from ()
            return task.id

        def clerk(scene):
            payee = yield "Whom shall I pay?"
            yield Call("pay", {"to": payee})
            return "Paid."

        return ScriptedModel(script=customer if variant == "user" else clerk)


class Counter(Bank):
    """The tool appears only on the second turn."""

    async def begin(self):
        self.later, self.tools = self.tools, []
        return "I want to pay someone."

    async def reply(self, answer):
        if self.tools or not self.user_model:
            return None
        self.tools = self.later
        return (await self.user_model.ainvoke(answer)).text


def test_a_simulated_user_has_turns_and_costs_of_its_own(tmp_path):
    cohort = tmp_path / "talks.toml"
    cohort.write_text(
        f"""
        suite = "{HERE}:Talks"
        tasks = ["t0"]
        arms.simple.graph = "single"
        prices.scripted = {{ input = 0, output = 0 }}
        prices."scripted:user" = {{ input = 1, output = 1 }}
        """
    )
    [record] = acted(run(cohort, out=tmp_path / "run").folder)
    assert (record.success, record.iterations, record.answer, record.cost) == (True, 3, "Paid.", 0)
    assert record.user_cost > 0


def mute(model, tools):
    return RunnableLambda(lambda state: {"messages": [("assistant", "I do not know.")]})


@pytest.fixture
def play_suite(tmp_path, monkeypatch):
    def play_suite(suite, graph="mute"):
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setitem(sys.modules, "given", SimpleNamespace(suite=suite))
        (tmp_path / "c.toml").write_text(f'suite = "given:suite"\narms.mine.graph = "{HERE}:{graph}"')
        result = run(tmp_path / "c.toml", model="openai:gpt-4.1", out=tmp_path / "run")
        assert result.unfinished is None
        [record] = acted(result.folder)
        return record

    return play_suite


def judged_by(judge, id="sum", **more):
    return [Case(id, "What is 2 + 2?", judge, **more)]


def test_an_answer_that_a_case_cannot_parse_is_a_failure(play_suite):
    record = play_suite(judged_by(lambda answer: float(answer) == 4))
    assert record.success is False
    assert "ValueError" in record.failed_tests[0]


@pytest.mark.parametrize(("wanted", "success"), [("know", True), ("4", False)])
def test_an_async_judge_is_awaited(play_suite, wanted, success):
    async def judge(answer):
        return wanted in answer

    record = play_suite(judged_by(judge, id=7))
    assert (record.task, record.success) == ("7", success)


@pytest.mark.parametrize(
    ("given", "field", "stored"),
    [
        ({"failed_tests": "wrong sum"}, "failed_tests", ["wrong sum"]),
        ({"failed_tests": [3, "half \ud83d"]}, "failed_tests", ["3", "half ?"]),
        ({"details": {"paid": 10**20}}, "judge_details", {"repr": "{'paid': 100000000000000000000}"}),
    ],
)
def test_an_odd_verdict_is_stored_so_that_it_reads_back(play_suite, given, field, stored):
    assert getattr(play_suite(judged_by(lambda answer: Verdict(False, **given))), field) == stored


class Listing(Payments):
    def __init__(self, *tasks):
        self.tasks = lambda selection: tasks


class Blunt(Payments):
    @asynccontextmanager
    async def open(self, task):
        bank = Bank(self, task)
        bank.judge = lambda answer: asyncio.sleep(0, result=3)
        yield bank


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        (judged_by(lambda answer: 0.2), "the float 0.2, which is not clearly a pass"),
        (judged_by(lambda answer: "FAIL"), "the str 'FAIL'"),
        (judged_by(lambda answer: Verdict(True, num_tests=2.5)), "Verdict's num_tests"),
        (judged_by(bool, tools=[mute]), "'mute' is not a LangChain tool"),
        (Blunt(), "the int 3"),
        (Listing("a"), "lists 'a'; list a Task"),
        (Listing(Task(1)), "whose id is a str"),
        (Listing(Task("a"), Task("a")), "task 'a' twice"),
        (lambda: {}["tasks"], "raised KeyError"),
    ],
)
def test_a_wrong_suite_is_bad_input(play_suite, suite, message):
    with pytest.raises(InputError, match=message):
        play_suite(suite)


def summarising(model, tools):
    SummarizationMiddleware(model, trigger=("fraction", 0.8))  # raises unless it finds the window's size
    return mute(model, tools)


def test_a_graph_can_read_its_models_context_window(play_suite):
    assert play_suite(judged_by(bool), "summarising").stop_reason == "finished"


def chatty(model, tools):
    print("Building")
    return create_agent(model, tools)


@pytest.mark.full
def test_what_a_graph_prints_stays_out_of_the_json(tmp_path):
    cohort = cohort_file(tmp_path, f'[arms.mine]\ngraph = "{HERE}:chatty"\n', count=1)
    done = handoff_gate("run", cohort, "--out", tmp_path / "run", "--json", env=IMPORTABLE)
    assert json.loads(done.stdout)["arms"]["mine"]["strict_passes"] == 1
    assert "Building" in done.stderr


@pytest.mark.full
def test_an_mcp_server_that_hangs_is_not_the_agents_failure(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\nfrom mcp.server.fastmcp import FastMCP\nserver = FastMCP('slow')\n"
        "server.tool('wait')(lambda: time.sleep(600))\nserver.run()\n"
    )
    text = f'{SIMPLE}[retry]\ntimeout = 3\n[mcp.slow]\ncommand = "python"\nargs = ["slow.py"]\n'
    with OpenAIServer(lambda request: Reply(calls=[("wait", {})])) as server:
        cohort = cohort_file(tmp_path, text, count=1)
        handoff_gate(
            "run", cohort, "--model", "openai:x", "--out", tmp_path / "run", cwd=ROOT, env=server.env
        )
    [record] = acted(tmp_path / "run")
    assert (record.success, record.error) == (None, "An MCP server failed: TimeoutError")
