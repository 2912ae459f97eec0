"""One turn of many different jobs, with a checkpointer, in each host, with the gate and without."""

from itertools import count
from uuid import uuid4

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from handoff_gate import GateState, HandoffGate
from tests.plugin.kit import answers, both_ways, run_sync, thread

# No goal is used twice, so that no cache in the gate can flatter it.
ORDERS = count(1000)
REQUEST = "Refund these orders."


class Clerk(BaseChatModel):
    """Asks for one order after another. It takes no time, and binds no tools."""

    jobs: int
    made: int = 0

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        if len(messages) == 1 and messages[0].text != REQUEST:  # deepagents is asking for a summary.
            return ChatResult(generations=[ChatGeneration(message=AIMessage("Some orders are refunded."))])
        self.made, order = (self.made + 1) % (self.jobs + 1), next(ORDERS)
        arguments = {"goal": f"Refund order {order} and tell the customer."}
        calls = [{"name": "launch", "args": arguments, "id": f"call_{order}"}]
        message = AIMessage("", tool_calls=calls) if self.made else AIMessage("Done.")
        return ChatResult(generations=[ChatGeneration(message=message)])


def app_for(host, jobs, size, is_gated, **options):
    model, saver = Clerk(jobs=jobs), InMemorySaver()
    tools, gates = (
        [both_ways(lambda goal: "ok " * (size // 3), "launch")],
        [HandoffGate("launch", **options)] * is_gated,
    )
    if host != "ToolNode":
        build = create_agent if host == "create_agent" else create_deep_agent
        return build(model, tools, middleware=gates, checkpointer=saver)
    builder = StateGraph(GateState).add_node("tools", gates[0].tool_node(tools) if gates else ToolNode(tools))
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges(
        "model", tools_condition
    )
    return builder.compile(saver)


def play(app, jobs, run=run_sync):
    result = run(app, REQUEST, thread(uuid4().hex))
    assert len(answers(result)) == jobs
    assert {answer.status for answer in answers(result)} == {"success"}


def checkpoint_bytes(host, jobs, size, is_gated):
    """The state's values and the tasks' writes. The checkpoints' own bookkeeping is left out."""
    play(app := app_for(host, jobs, size, is_gated), jobs)
    writes = [write[2] for each in app.checkpointer.writes.values() for write in each.values()]
    return sum(len(data) for _, data in [*app.checkpointer.blobs.values(), *writes])
