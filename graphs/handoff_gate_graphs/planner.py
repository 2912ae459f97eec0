"""Planner mode: a root that has no domain tool and hands the work to workers."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.prebuilt import InjectedState
from pydantic import BaseModel, Field, create_model

from handoff_gate import HandoffGate, SoftDrop, Unattended, WorkerCap, used_tools
from handoff_gate_graphs import prompts
from handoff_gate_graphs.fixes import GATES, Fix, completed
from handoff_gate_graphs.replies import non_answer
from handoff_gate_graphs.side_tools import NOTE_TOOLS, ask_clarifying_question, note_tools
from handoff_gate_graphs.single import Graph, single_agent
from handoff_gate_graphs.toolbox import SEARCH_TOOL, search_tool, tool_name, unpacked

SPAWN_TOOL = "create_agent"


class _SpawnArguments(BaseModel):
    goal: str = Field(description="All that the worker must achieve.")
    context: str = Field("", description="Every detail of the task that it needs.")
    tool_names: list[str] = Field([], description="Exact names of the tools it starts with.")
    messages: Annotated[list[Any], InjectedState("messages")]


def planner_agent(
    model: BaseChatModel,
    pack: Sequence[BaseTool],
    *,
    fixes: Iterable[Fix] = (),
    guidance: str = "",
    worker_model: BaseChatModel | Mapping[str, BaseChatModel] | None = None,
    extra_tools: Sequence[BaseTool] = (),
    briefing: str = "",
    middleware: Sequence[AgentMiddleware[Any, Any]] = (),
    worker_middleware: Sequence[AgentMiddleware[Any, Any]] = (),
) -> Graph:
    """`guidance` goes to the workers; `briefing`, `extra_tools` and `middleware` go to the planner.

    Given worker models by name, `create_agent` gains the argument `model` to choose among them.
    """
    fixes, pack = completed(fixes), unpacked(pack)
    notes = note_tools() if "note_tools" in fixes else []
    spawn = _spawn_tool(worker_model or model, pack, notes, guidance, worker_middleware)
    search = search_tool(pack, f"Pass their names to {SPAWN_TOOL}; you cannot call them yourself.")
    registered = [SEARCH_TOOL, *(tool.name for tool in (*pack, *notes))]
    return create_agent(
        model,
        [spawn, search, ask_clarifying_question, *notes, *extra_tools],
        system_prompt=prompts.joined(prompts.PLANNER, briefing),
        middleware=[*middleware, *_guards(fixes, registered)],
        name="planner",
    )


def _guards(fixes: Sequence[Fix], registered: list[str]) -> Iterable[AgentMiddleware[Any, Any]]:
    if GATES.intersection(fixes):
        # `gate` is the published rule: the first success is the last, and any failure leaves the gate open.
        is_published = "gate" in fixes
        yield HandoffGate(
            SPAWN_TOOL,
            follow_ups=0 if is_published else None,
            on_unknown="relaunch" if is_published else "refuse",
            writes=not is_published,
            after_success="finish" if "finish_after_success" in fixes else "replay",
            accept=used_tools.ignoring(SEARCH_TOOL, *NOTE_TOOLS) if "require_tool_use" in fixes else None,
        )
    if "worker_cap" in fixes:
        yield WorkerCap(SPAWN_TOOL)
    if "unattended" in fixes:
        yield Unattended(ask_clarifying_question.name)
    # With no optional names, a spawn that names an unregistered tool fails whole.
    yield SoftDrop(SPAWN_TOOL, available=registered, optional=NOTE_TOOLS if "soft_drop" in fixes else ())


def _spawn_tool(
    models: BaseChatModel | Mapping[str, BaseChatModel],
    pack: Sequence[BaseTool],
    notes: Sequence[BaseTool],
    guidance: str,
    middleware: Sequence[AgentMiddleware[Any, Any]],
) -> BaseTool:
    domain_tools = {tool.name for tool in pack}

    async def spawn(
        goal: str, messages: list[AnyMessage], context: str, tool_names: list[str], model: str = ""
    ) -> str:
        worker = single_agent(
            models if isinstance(models, BaseChatModel) else models[model],
            pack,
            guidance=guidance,
            extra_tools=[tool for tool in notes if tool.name in tool_names],
            preloaded=tool_names,
            middleware=middleware,
            name="worker",
        )
        task = "\n".join(message.text for message in messages if isinstance(message, HumanMessage))
        brief = HumanMessage(f"Goal: {goal}\n\nContext: {context.strip() or task}")
        history = (await worker.ainvoke({"messages": [brief]}))["messages"]
        replies = [message for message in history if isinstance(message, AIMessage)]
        if replies and (stop := non_answer(replies[-1])):
            return json.dumps({"status": "failed", "output": f"{stop.message} Part of the work may be done."})
        output = history[-1].text
        calls = sum(tool_name(call) in domain_tools for reply in replies for call in reply.tool_calls)
        failed = output.lstrip().startswith(prompts.FAILURE_MARK) or not (output.strip() or calls)
        result = {"status": "failed" if failed else "success", "output": output, "tool_calls": calls}
        return json.dumps(result, ensure_ascii=False)

    return StructuredTool(
        name=SPAWN_TOOL,
        description="Launch a worker that carries out a goal with the named tools, and wait for its result.",
        args_schema=_SpawnArguments if isinstance(models, BaseChatModel) else _spawn_with_model(list(models)),
        coroutine=spawn,
    )


def _spawn_with_model(names: list[str]) -> type[BaseModel]:
    choice: Any = Literal[tuple(names)]
    return create_model(
        "_SpawnArguments", __base__=_SpawnArguments, model=(choice, Field(description="The worker's model."))
    )
