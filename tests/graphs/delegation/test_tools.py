from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode

from handoff_gate_graphs import Call, ScriptedModel, call_model_tool, read_profile_tool
from tests.support.openai_server import Fault, OpenAIServer, Reply

TASK = {"messages": [("user", "A secret of the task.")]}


def peer(name):
    def script(scene):
        yield f"{name} on {scene.request}"

    return ScriptedModel(script=script)


POOL = {name: peer(name) for name in ("me", "ann", "bob")}


def ask(name, subtask="it", **more):
    return Call("call_model", {"name": name, "subtask": subtask, **more})


def agent(tool, *steps):
    def script(scene):
        for step in steps:  # noqa: UP028
            yield step
        return "Done."

    return create_agent(ScriptedModel(script=script), [tool])


def results(state):
    return [(m.status, m.text) for m in state["messages"] if isinstance(m, ToolMessage)]


@pytest.fixture(params=["sync", "async"])
def play(request):
    async def play(tool, *steps):
        graph = agent(tool, *steps)
        return results(graph.invoke(TASK) if request.param == "sync" else await graph.ainvoke(TASK))

    return play


def test_the_schema_lists_the_other_peers_in_the_pools_order():
    schema = convert_to_openai_tool(call_model_tool(POOL, orchestrator="ann"))["function"]["parameters"]
    assert list(schema["properties"]) == ["name", "subtask", "budget"]
    assert schema["properties"]["name"]["enum"] == ["me", "bob"]


def test_a_models_name_in_place_of_a_model_is_refused_at_once():
    with pytest.raises(TypeError, match="'ann' is not a chat model"):
        call_model_tool(POOL | {"ann": "openai:gpt-4.1"})


async def test_each_mistake_is_answered_with_its_remedy_and_spares_the_cap(play):
    mistakes = [ask("me"), ask("zed"), ask(["ann"]), ask("ann", " "), Call("call_model", {})]
    *rejected, answered = await play(call_model_tool(POOL, orchestrator="me", cap=1), *mistakes, ask("ann"))
    assert {status for status, _ in rejected} == {"error"}
    assert rejected[0][1] == "Rejected: you cannot delegate to yourself. Set `name` to one of: ann, bob."
    assert rejected[1][1] == "Rejected: there is no peer named 'zed'. Set `name` to one of: ann, bob."
    assert "`subtask` must be text" in rejected[3][1]
    assert answered == ("success", "ann on it")


async def test_the_cap_holds_for_parallel_calls_and_starts_afresh_in_each_conversation(play):
    tool = call_model_tool(POOL, cap=2)
    for _ in range(2):
        found = await play(tool, ask("ann"), [ask("bob"), ask("ann")])
        assert [status for status, _ in found] == ["success", "success", "error"]
        assert "limit of 2 peer calls is used up. Finish with what you have." in found[2][1]


async def test_a_policy_has_the_last_word(play):
    seen = []

    def policy(handoff):
        seen.append((handoff.requested, handoff.subtask, handoff.peers, handoff.cards))
        return "bob"

    tool = call_model_tool(POOL, orchestrator="me", policy=policy, cards={"bob": "Good."})
    assert await play(tool, ask("ann")) == [("success", "bob on it")]
    assert seen == [("ann", "it", ("ann", "bob"), {"bob": "Good."})]
    with pytest.raises(ValueError, match="policy chose 'me'"):
        await play(call_model_tool(POOL, orchestrator="me", policy=lambda _: "me"), ask("ann"))


async def test_a_profile_is_read_by_name(play):
    reads = [Call("read_profile", {"model": name}) for name in ("ann", "zed")]
    assert await play(read_profile_tool({"ann": "Good."}), *reads) == [
        ("success", "Good."),
        ("error", "Rejected: 'zed' has no profile. Set `model` to one of: ann."),
    ]


def hosted(server, **options):
    model = ChatOpenAI(model="m", base_url=server.url, api_key="sk-hidden", max_retries=0)
    return call_model_tool({"ann": model}, **options)


async def test_a_hosted_peer_gets_the_subtask_and_a_budget_and_nothing_else(play):
    with OpenAIServer(lambda _: Reply("Half an", finish_reason="length")) as server:
        budgets = [{}, {"budget": 50}, {"budget": 10**9}, {"budget": "many"}, {"budget": -1}]
        found = await play(hosted(server), *(ask("ann", **budget) for budget in budgets))
    assert [request["max_completion_tokens"] for request in server.requests] == [2048, 50, 8192, 2048, 2048]
    assert [message["content"] for message in server.requests[0]["messages"][1:]] == ["it"]
    assert "tools" not in server.requests[0]
    assert found[0][1] == "Half an\n[The peer ran out of budget here.]"


async def test_a_providers_failure_uses_the_cap_and_shows_no_key(play):
    with OpenAIServer(lambda _: Fault(body='{"error": {"message": "sk-hidden"}}')) as server:
        (status, failed), (_, capped) = await play(hosted(server, cap=1), ask("ann"), ask("ann"))
    assert (status, "ann did not answer" in failed, "sk-hidden" in failed) == ("error", True, False)
    assert "used up" in capped


def test_it_works_in_a_hand_built_graph_that_keeps_its_messages_under_another_key():
    class State(TypedDict):
        chat: Annotated[list, add_messages]

    builder = StateGraph(State).add_edge(START, "tools")
    builder.add_node("tools", ToolNode([call_model_tool(POOL, cap=1)], messages_key="chat"))
    calls = [{"name": "call_model", "args": ask("ann").args, "id": id} for id in "12"]
    state = builder.compile().invoke({"chat": [AIMessage("", tool_calls=calls)]})
    assert [status for status, _ in results({"messages": state["chat"]})] == ["success", "error"]
