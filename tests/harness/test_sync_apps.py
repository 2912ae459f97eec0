"""An app whose middleware has only sync hooks is run as its author runs it, with `invoke`."""

import threading

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt, wrap_model_call, wrap_tool_call
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph

from handoff_gate import HandoffGate
from handoff_gate_harness import Case, compare
from handoff_gate_harness.episodes.sync_apps import is_sync_only
from tests.support.langfuse_apps import App
from tests.support.toy import acted

ASK = [[("look", {})]]


@tool
def look() -> str:
    """Look."""
    return "Seen."


def agent(*hooks, tools=(look,), app=None):
    middleware = [hook(lambda request, handler: handler(request)) for hook in hooks]
    return create_agent((app or App()).planner_model(*ASK), tools, middleware=middleware)


def around(node):
    return StateGraph(MessagesState).add_node("inner", node).add_edge(START, "inner").compile()


@pytest.mark.parametrize("hook", [wrap_model_call, wrap_tool_call])
def test_a_sync_hook_is_found_wherever_ainvoke_would_reach_it(hook):
    worker = agent(hook)
    subagent = {"name": "looker", "description": "Looks.", "runnable": worker}

    assert is_sync_only(worker)
    assert is_sync_only(around(worker).with_config(tags=["a"]))
    assert is_sync_only(create_deep_agent(App().planner_model(), subagents=[subagent]))


def test_other_apps_keep_ainvoke():
    worker = agent(wrap_tool_call)

    @tool
    def ask(goal: str) -> str:
        """Launch a worker."""
        return str(worker.invoke({"messages": [goal]}))

    async def node(state):
        return worker.invoke(state)

    both_forms = [HandoffGate("ask"), dynamic_prompt(lambda request: "Be brief.")]

    assert not is_sync_only(create_agent(App().planner_model(), [ask], middleware=both_forms))
    assert not is_sync_only(create_deep_agent(App().planner_model()))
    assert not is_sync_only(around(lambda state: worker.invoke(state)))
    assert not is_sync_only(around(node))


def test_such_an_app_is_compared_and_metered_like_any_other(tmp_path):
    arms = {"plain": agent(), "hooked": agent(wrap_tool_call)}
    result = compare(arms, [Case("one", "Look.", expected_calls=["look"])], out=tmp_path)
    plain, hooked = acted(result.folder)

    assert (plain.success, hooked.success) == (True, True)
    assert plain.tokens == hooked.tokens > 0


def test_its_thread_makes_no_call_once_its_time_is_up(tmp_path):
    app, has_ended, threads, looks = App(), threading.Event(), [], []

    @tool
    def look() -> str:
        """Look."""
        looks.append(1)
        return "Seen."

    @wrap_tool_call
    def dawdle(request, handler):
        threads.append(threading.current_thread())
        has_ended.wait(60)
        return handler(request)

    graph = create_agent(app.planner_model(*ASK), [look], middleware=[dawdle])
    cases = [Case("one", "Look.", expected_calls=["look"])]
    [record] = acted(compare({"app": graph}, cases, out=tmp_path, budget={"seconds": 1}).folder)
    has_ended.set()
    for thread in threads:
        thread.join(60)

    assert (record.success, looks) == (False, [])
    assert len(app.model_calls) <= 1
