"""A user's app as it is: compiled graphs with their own models and tools."""

import json
import shutil

import pytest

from handoff_gate_evals import InputError
from handoff_gate_evals.records.run_folder import read_manifest
from tests.support.command import handoff_gate
from tests.support.openai_server import Fault, Reply
from tests.support.projects import uses_first_tool
from tests.support.toy import ROOT

CASES = "id,input,expected\nq,How many?,240\n"
IMPORTS = """
from dataclasses import dataclass
from typing import TypedDict
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

model = ChatOpenAI(model="own")

@tool
def stock() -> str:
    "Count."
    return "240"

def one_node(node, state=MessagesState, **schemas):
    return StateGraph(state, **schemas).add_node("only", node).add_edge(START, "only")
"""


def play(project, code, arm="", top="", cases=CASES):
    project.write(app_py=IMPORTS + code, cases_csv=cases)
    _, records = project.run(f'suite = "cases.csv"\n{top}\n[arms.app]\ngraph = "./app.py:graph"\n{arm}')
    return records["app", "q"]


def stockroom(request):
    last, [offered] = request["messages"][-1], [tool["function"]["name"] for tool in request["tools"]]
    if last["role"] == "tool":
        return Reply(f"{int(last['content'].split()[0].replace(',', '')):,} are in stock.")
    asked = {"question": last["content"]} if offered == "ask_clerk" else {"item": last["content"].split()[2]}
    return Reply(calls=[(offered, asked)])


@pytest.mark.full
def test_the_manuals_first_example_needs_no_python_and_pays_for_each_episode_once(project):
    shutil.copytree(ROOT / "examples/own_app", project.folder, dirs_exist_ok=True)
    project.server.respond = stockroom

    def run(*options):
        project.server.requests.clear()
        done = handoff_gate("run", "compare.toml", *options, cwd=project.folder)
        assert done.returncode == 0, done.stderr
        return len(project.server.requests), json.loads(done.stdout) if "--json" in options else None

    assert run("--dry-run")[0] == 0
    assert run("--out", "run", "--limit", 3)[0] == 3 * (2 + 4)
    calls, report = run("--out", "run", "--json")
    single, planner, floor = report["arms"].values()
    assert (calls, single["strict_passes"], planner["strict_passes"], floor["strict_passes"]) == (6, 4, 4, 0)
    assert (single["mean_tokens"], planner["mean_tokens"], planner["workers"]) == (260, 520, 4)
    assert (report["comparisons"][0]["fair_pairs"], report["findings"]) == (4, [])
    assert planner["mean_cost"] == pytest.approx(2 * single["mean_cost"])
    assert "default judge" in report["notes"][0]

    cases = project.folder / "cases.csv"
    cases.write_text(cases.read_text().replace(";17", ";18"))
    stale = handoff_gate("run", "compare.toml", "--out", "run", cwd=project.folder)
    assert (stale.returncode, "on hinges are out of date" in stale.stderr) == (2, True)
    calls, report = run("--out", "again", "--replay", "run", "--json")
    assert (calls, report["arms"]["planner"]["strict_passes"]) == (0, 3)


@pytest.mark.parametrize(
    "code",
    [
        "graph = create_agent(model, [stock])",
        "graph = create_agent(model, [stock.model_copy(update={'return_direct': True})])",
        "def graph(): return create_agent(model, [stock])",
        "async def graph(config): return create_agent(model, [stock])",
        "import contextlib\n@contextlib.asynccontextmanager\n"
        "async def graph(): yield create_agent(model, [stock])",
        "graph = one_node(lambda state: {'messages': [model.invoke(state['messages'])]})",
        "graph = one_node(lambda state: {'messages': list(model.stream('Hi'))}).compile().with_retry()",
        "import sqlite3\nfrom langgraph.checkpoint.sqlite import SqliteSaver\n"
        "graph = create_agent(model, [stock], checkpointer=SqliteSaver(sqlite3.connect(':memory:')))",
        "S = TypedDict('S', {'question': str, 'notes': list, 'answer': str})\n"
        "graph = one_node(lambda state: {'answer': model.invoke(state['question']).text}, S).compile()",
    ],
)
def test_each_usual_form_of_a_graph_is_metered_and_judged(project, code):
    record = play(project, code)
    assert (record.success, record.stop_reason, record.model) == (True, "finished", "openai:own")
    assert (record.tokens, record.scripted) == (project.server.tokens_sent, False)


def test_a_structured_response_is_the_answer_and_its_schema_is_no_domain_tool(project):
    project.server.respond = lambda request: Reply(calls=[("Count", {"count": 240})])
    code = (
        "from langchain.agents.structured_output import ToolStrategy\n@dataclass\nclass Count: count: int\n"
    )
    record = play(project, code + "graph = create_agent(model, [stock], response_format=ToolStrategy(Count))")
    assert (record.answer, record.success, record.tools_offered) == ('{"count": 240}', True, ["stock"])


def test_input_config_and_context_reach_the_graph(project):
    code = """
S = TypedDict("S", {"ask": str, "customer": str, "draft": str, "reply": str})
@dataclass
class Context:
    tone: str = "plain"
    size: int = 240
def node(state, config, runtime):
    return {"reply": f"{state['ask']} {state['customer']} {config['configurable']['shop']} {runtime.context}"}
graph = one_node(node, S, context_schema=Context).compile()
"""
    arm = 'input = { customer = "c1" }\nconfig = { shop = "north", tone = "warm" }\n'
    with pytest.raises(InputError, match="set input_key in its arm to one of ask, draft and reply"):
        play(project, code, arm)
    shutil.rmtree(project.folder / "run")
    record = play(project, code, arm + 'input_key = "ask"\noutput_key = "reply"')
    assert record.answer == "How many? c1 north Context(tone='warm', size=240)"


def test_a_graph_in_langgraph_json_comes_with_its_package_and_its_env_file(project, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "")
    monkeypatch.delenv("SHOP_TOKEN")
    project.write(
        langgraph_json='{"graphs": {"agent": "./src/shop/graph.py:graph"}, "env": "shop.env"}',
        shop_env="SHOP_TOKEN=from-the-env-file-1\n",
        src__shop__words_py="import os\nSAID = '240 ' + os.environ['SHOP_TOKEN']",
        src__shop__graph_py=f"{IMPORTS}from .words import SAID\n"
        "graph = one_node(lambda s: {'messages': [('ai', SAID)]})",
        cases_csv=CASES,
    )
    (project.folder / "src/shop/__init__.py").touch()
    _, records = project.run('suite = "cases.csv"\narms.app.graph = "agent"')
    assert (records["app", "q"].answer, records["app", "q"].success) == ("240 (hidden)", True)
    with pytest.raises(InputError, match="has no graph 'agnt'; choose from agent"):
        project.run('suite = "cases.csv"\narms.app.graph = "agnt"', out="other")


def test_two_versions_of_an_app_each_get_their_own_modules(project):
    app = f"{IMPORTS}from prompts import SAID\ngraph = one_node(lambda s: {{'messages': [('ai', SAID)]}})"
    project.write(v1__app_py=app, v2__app_py=app, v1__prompts_py="SAID = '7'", v2__prompts_py="SAID = '240'")
    project.write(cases_csv=CASES)
    arms = 'arms.old.graph = "v1/app.py:graph"\narms.new.graph = "v2/app.py:graph"'
    _, records = project.run(f'suite = "cases.csv"\n{arms}')
    assert (records["old", "q"].answer, records["new", "q"].answer) == ("7", "240")


@pytest.mark.parametrize("graph", ["single", "planner"])
def test_an_arm_adds_the_users_middleware_to_our_graphs(project, graph):
    project.server.respond = lambda request: Reply(request["messages"][0]["content"])
    project.write(
        cases_csv=CASES,
        extra_py="""
        from langchain.agents.middleware import dynamic_prompt
        def hint(): return dynamic_prompt(lambda request: "240")
        """,
    )
    arms = (
        f'arms.bare.graph = "{graph}"\narms.hinted = {{ graph = "{graph}", middleware = "./extra.py:hint" }}'
    )
    _, records = project.run(f'suite = "cases.csv"\nmodel = "openai:m"\n{arms}')
    assert (records["bare", "q"].success, records["hinted", "q"].success) == (False, True)


def test_an_apps_own_model_and_tools_are_what_the_checks_compare(project):
    project.write(app_py=f"{IMPORTS}graph = create_agent(model, [stock])", cases_csv=CASES)
    arms = 'arms.single.graph = "single"\narms.app.graph = "./app.py:graph"'
    result, _ = project.run(f'suite = "cases.csv"\nmodel = "openai:small"\n{arms}')
    [pair] = result.report.summary["pairs"]
    assert pair["tool_access_reason"] == "single: was not offered stock"
    assert pair["mismatch"] == "model openai:own against openai:small"


def test_workers_that_a_hand_written_node_runs_are_counted_and_their_tools_compared(project):
    def respond(request):
        if request["tools"][0]["function"]["name"] != "Research":
            return uses_first_tool(request)
        return Reply(
            calls=[("Research", {"topic": f"Count the {item} in stock"}) for item in ("bolts", "nuts")]
        )

    project.server.respond = respond
    code = """
from pydantic import BaseModel
class Research(BaseModel):
    topic: str
worker = create_agent(model, [stock])
def lead(state): return {"messages": [model.bind_tools([Research]).invoke(state["messages"])]}
def hand_out(state):
    done = [worker.invoke({"messages": [call["args"]["topic"]]}) for call in state["messages"][-1].tool_calls]
    return {"messages": [done[-1]["messages"][-1]]}
graph = one_node(lead).add_node(hand_out).add_edge("only", "hand_out")
"""
    record = play(project, code)
    assert (record.mode, record.workers, record.tools_offered) == ("planner", 2, ["stock"])
    assert record.tokens_by_role == {"planner": 130, "worker": 520}


def test_one_budget_covers_a_planner_and_all_its_workers(project):
    def never_done(request):
        return Reply(calls=[(request["tools"][0]["function"]["name"], {})])

    project.server.respond = never_done
    code = "worker = create_agent(model, [stock])\n@tool\ndef ask() -> str:\n    'Ask.'\n"
    code += (
        "    try: return str(worker.invoke({'messages': ['Go']}))\n    except Exception: return 'Try again'\n"
    )
    record = play(project, code + "graph = create_agent(model, [ask])", top="budget.model_calls = 5")
    assert (record.stop_reason, len(project.server.requests)) == ("budget_model_calls", 5)


def test_a_call_through_a_providers_own_client_is_a_hole_and_not_zero_tokens(project):
    code = """
import openai
def ask(state):
    reply = openai.OpenAI().chat.completions.create(model="raw", messages=[{"role": "user", "content": "Hi"}])
    return {"messages": [("ai", reply.choices[0].message.content)]}
graph = one_node(ask)
"""
    record = play(project, code)
    assert (record.success, record.tokens, record.cost) == (True, None, None)
    assert (record.iterations, record.generations_without_usage) == (1, 1)
    with pytest.raises(InputError, match="without a LangChain chat model"):
        project.run(
            'suite = "cases.csv"\nbudget.tokens = 9000\narms.app.graph = "./app.py:graph"', out="other"
        )


POSTING = """
import asyncio, json, os, urllib.request
import httpx, requests
from threading import Thread
url = os.environ["OPENAI_BASE_URL"].removesuffix("/v1") + {path!r}
body = {body!r}
async def by_aiohttp():
    import aiohttp
    async with aiohttp.ClientSession() as session:
        await session.post(url, json=body)
def ask(state):
    {statement}
    return {{"messages": [model.invoke("How many?")]}}
graph = one_node(ask)
"""
PRICED = "prices.own = { input = 1, output = 1 }\n"
CAPPED = f"{PRICED}budget.run_cost = 9"
CLIENTS = {
    "httpx": "httpx.post(url, json=body)",
    "requests": "requests.post(url, json=body)",
    "urllib": "urllib.request.urlopen(url, json.dumps(body).encode()).close()",
    "aiohttp": "asyncio.run(by_aiohttp())",
}


def post(project, path, body, statement=CLIENTS["httpx"], top=PRICED):
    project.server.respond = lambda request: Reply("240") if "stream" in request else Fault(200, "{}")
    return play(project, POSTING.format(path=path, body=body, statement=statement), top=top)


# Only the full environment has aiohttp.
@pytest.mark.parametrize(
    "client", [pytest.param(each, marks=pytest.mark.full) if each == "aiohttp" else each for each in CLIENTS]
)
@pytest.mark.parametrize("names_a_model", [False, True])
def test_a_path_that_other_services_have_too_counts_only_with_a_model(project, client, names_a_model):
    body = {"model": "m"} if names_a_model else {"to": "Ann", "car": {"model": "T"}}
    record = post(project, "/v1/messages", body, CLIENTS[client])
    assert (record.tokens, record.iterations) == ((None, 2) if names_a_model else (130, 1))


@pytest.mark.parametrize("path", ["/api/chat", "/v1/responses", "/v2/chat", "/v1/completions", "/api/embed"])
def test_a_tools_own_service_does_not_stop_a_capped_run(project, path):
    assert post(project, path, {"text": "Hi"}, top=CAPPED).cost == pytest.approx(130e-6)


@pytest.mark.parametrize(
    "path", ["/v1/embeddings", "/v1beta/models/e:batchEmbedContents", "/model/amazon.titan-embed-v2/invoke"]
)
def test_embeddings_leave_the_cost_unknown_with_a_reason_also_at_new_prices(project, path):
    record = post(project, path, {"model": "e"}, top=CAPPED)
    assert (record.success, record.tokens, record.cost, record.paid_cost) == (True, 130, None, None)
    result, records = project.run((project.folder / "cohort.toml").read_text().replace("= 1,", "= 2,"))
    assert records["app", "q"].cost is None
    assert any("An embedding model was called" in note for note in read_manifest(result.folder).notes)


def test_a_model_in_a_bare_thread_is_a_hole_with_a_reason(project):
    aside = "(thread := Thread(target=model.invoke, args=['Aside'])).start(); thread.join()"
    record = post(project, "", {}, aside)
    assert (record.success, record.tokens, record.cost, record.iterations) == (True, None, None, None)
    assert any("bare Thread" in note for note in read_manifest(project.folder / "run").notes)
    with pytest.raises(InputError, match="run_cost cannot be kept: a model is called from a bare Thread"):
        project.run(out="capped", max_cost=9)


@pytest.mark.parametrize("manner", ["def", "async def"])
@pytest.mark.parametrize("blow", ["SystemExit(3)", "asyncio.CancelledError"])
def test_a_graph_that_exits_or_cancels_itself_has_only_crashed(project, manner, blow):
    record = play(project, f"import asyncio\n{manner} node(state): raise {blow}\ngraph = one_node(node)")
    assert (record.stop_reason, record.success) == ("agent_error", False)


@pytest.mark.parametrize("budget", ["tokens = 9000", "run_tokens = 9000", "run_cost = 9"])
def test_a_budget_that_cannot_be_counted_stops_the_run(project, budget):
    project.server.respond = lambda request: Reply("240", usage=(100, 30) if "cost" in budget else None)
    with pytest.raises(InputError, match=r"cannot be kept: 'openai:own' (sent a reply without|has no known)"):
        play(project, "graph = create_agent(model, [])", top=f"budget.{budget}")


@pytest.mark.parametrize(
    ("said", "stop_reason", "success"),
    [
        ("Invalid 'messages[1].content': string too long.", "agent_error", False),
        ("Unsupported value: 'temperature' does not support 0.2.", "infrastructure_error", None),
    ],
)
def test_a_400_is_the_agents_only_over_messages_that_its_graph_built(project, said, stop_reason, success):
    project.server.respond = lambda request: Fault(400, json.dumps({"error": {"message": said}}))
    record = play(project, "graph = create_agent(model, [])")
    assert (record.stop_reason, record.success) == (stop_reason, success)


@pytest.mark.parametrize(
    ("code", "arm", "message"),
    [
        ("", "", "has no attribute 'graph'"),
        ("raise SystemExit('Set SHOP_URL')", "", "SystemExit: Set SHOP_URL"),
        ("graph = 3", "", "name a compiled graph"),
        ("def graph(): return {}['x']", "", "raised KeyError"),
        ("graph = create_agent(model, [])", 'model = "openai:other"', "brings its own model"),
        ("graph = create_agent(model, [])", 'output_key = "reply"', "no such output_key"),
    ],
)
def test_a_wrong_app_is_bad_input(project, code, arm, message):
    with pytest.raises(InputError, match=message):
        play(project, code, arm)


ROUTES = """
from langchain_core.messages import ToolMessage
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from pydantic import BaseModel
class ToClerk(BaseModel): "Hand over."
class Escalate(BaseModel): "Hand back."
@tool
def back_to_host() -> Command:
    "Hand back."
    return Command(goto="only", graph=Command.PARENT)
@tool
def weigh() -> str:
    "Weigh."
def host(state): return {"messages": model.bind_tools([ToClerk]).invoke(state["messages"])}
def enter(state):
    return {"messages": ToolMessage("Go.", tool_call_id=state["messages"][-1].tool_calls[0]["id"])}
def routed(*tools):
    def clerk(state): return {"messages": model.bind_tools([*tools, Escalate]).invoke(state["messages"])}
    builder = one_node(host).add_sequence([enter, clerk]).add_edge("only", "enter")
    return builder.add_node("tools", ToolNode(tools).with_fallbacks([model])).compile()
single, same, more = create_agent(model, [stock]), routed(stock, back_to_host), routed(stock, weigh)
"""


def test_tools_that_only_route_leave_a_pair_fair_and_another_domain_tool_does_not(project):
    project.write(app_py=IMPORTS + ROUTES, cases_csv=CASES)
    arms = "".join(f'arms.{name}.graph = "./app.py:{name}"\n' for name in ("single", "same", "more"))
    result, _ = project.run(f'suite = "cases.csv"\n{arms}')
    reasons = {pair["arm"]: pair["tool_access_reason"] for pair in result.report.summary["pairs"]}
    assert reasons == {"same": None, "more": "single: was not offered weigh"}
