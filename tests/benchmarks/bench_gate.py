"""What the gate costs: CPU time beside a bare agent and LangChain's call limit, and memory over many runs.

The model is a script that takes no time, so the figures are the framework's cost alone.
"""

import argparse
import gc
import statistics
import sys
import time

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ToolCallLimitMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool

from handoff_gate import HandoffGate
from tests.plugin.kit import ask, graph

MODEL_CALLS = 20


class Repeater(BaseChatModel):
    """Calls one tool `times` times, and then answers."""

    tool_name: str
    times: int

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        made = len(messages) // 2
        calls = [{"name": self.tool_name, "args": {}, "id": f"call_{made}"}] if made < self.times else []
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


@tool
def look() -> str:
    """An ordinary tool."""
    return "seen"


@tool
def launch() -> str:
    """A worker."""
    return "receipt"


class EmptyHooks(AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request)

    def wrap_tool_call(self, request, handler):
        return handler(request)


def compare_cpu(rounds):
    model = Repeater(tool_name="look", times=MODEL_CALLS - 1)
    guards = {
        "bare agent": [],
        "empty hooks": [EmptyHooks()],
        "HandoffGate": [HandoffGate("launch")],
        "ToolCallLimitMiddleware": [ToolCallLimitMiddleware(tool_name="launch", run_limit=1)],
    }
    agents = {name: create_agent(model, [look, launch], middleware=each) for name, each in guards.items()}
    names, times = list(agents), {name: [] for name in agents}
    for number in range(-3, rounds):  # three rounds warm up, and the order rotates
        for name in names[number % len(names) :] + names[: number % len(names)]:
            start = time.process_time()
            result = agents[name].invoke(ask())
            if number >= 0:
                times[name].append(time.process_time() - start)
            assert len(result["messages"]) == 2 * MODEL_CALLS

    def ratios(name, peer):
        return [own / other for own, other in zip(times[name], times[peer], strict=True)]

    print(f"CPU time of a run of {MODEL_CALLS} model calls that spawns nothing: medians of {rounds} rounds")
    for name in names:
        milliseconds = 1000 * statistics.median(times[name])
        print(
            f"  {name:<24}{milliseconds:7.1f} ms {statistics.median(ratios(name, 'bare agent')):7.3f} x bare"
        )
    against_limit = ratios("HandoffGate", "ToolCallLimitMiddleware")
    print(
        f"  The gate takes {statistics.median(against_limit):.3f} x the time of ToolCallLimitMiddleware, "
        f"and less in {sum(ratio < 1 for ratio in against_limit)} of {rounds} rounds."
    )


def watch_memory(runs):
    """Half of the runs go to each host. Each run has one worker and one gate return."""
    model, gate = Repeater(tool_name="launch", times=2), HandoffGate("launch")
    apps = [
        create_agent(model, [launch], middleware=[gate]),
        graph(model, [launch], gate, checkpointer=False),
    ]
    print("Memory blocks that Python holds, as runs finish on one gate")
    for number in range(1, runs + 1):
        apps[number % 2].invoke(ask())
        if number % (runs // 5) == 0:
            gc.collect()
            print(f"  after {number:>6,} runs {sys.getallocatedblocks():>10,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--runs", type=int, default=10_000)
    options = parser.parse_args()
    compare_cpu(options.rounds)
    watch_memory(options.runs)
