"""What the gate lets through on recorded planners and workers, and what it costs.

The model is a script that takes no time, so the figures are the framework's cost alone.
"""

import argparse
import gc
import logging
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
from tests.benchmarks import gate_jobs, gate_replay, gate_workers
from tests.conftest import SHARED
from tests.plugin.kit import ask, graph, run_async, run_sync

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


def replay_workers():
    print("Pairs of jobs through the default gate, with agents that make recorded calls")
    is_met = True
    for name in ("workbench", "briefs"):
        pairs = gate_workers.pairs_in(SHARED / "workers" / f"{name}.jsonl")
        for shape in gate_workers.SHAPES:
            n = gate_workers.score(pairs, shape)
            print(
                f"  {name:<10}{shape:<17}{n['doubled']} of {n['repeat'] + n['remainder']} doubled; "
                f"{n['spared']} of {n['repeat']} rewordings start no worker; "
                f"{n['waiting']} of {n['different']} different jobs wait; {n['wrong']} wrong if answered",
                flush=True,
            )
            is_met &= n["doubled"] <= 1 and not n["wrong"]
            if name == "workbench":
                is_met &= n["waiting"] <= 0.08 * n["different"]
                is_met &= shape != "in turn" or n["spared"] >= 0.8 * n["repeat"]
    return is_met


def replay_planners():
    print("Recorded delegations through the default gate: what ran, of what a scripted planner asked for")
    folder = SHARED / "delegations"
    first, second = folder / "recorded.jsonl", folder / "recorded2.jsonl"
    # Each has the least share of different jobs and the largest share of repeats that run with no answer.
    cases = {
        "recorded, workers that read": (gate_replay.recorded_turns(first, second), True, 0.93, 0.25),
        "recorded, unseen workers": (gate_replay.recorded_turns(first), False, 44 / 59, 0),
        "reworded, unseen workers": (gate_replay.reworded_turns(folder), False, 21 / 24, 0),
    }
    is_met = True
    for name, (turns, workers_read, least, most) in cases.items():
        for is_truthful in (True, False):
            asked, ran, extra = gate_replay.replay(turns, is_truthful=is_truthful, workers_read=workers_read)
            counts = ", ".join(f"{label} {ran[label]} of {asked[label]}" for label in sorted(asked))
            planner = "answers holds" if is_truthful else "never answers"
            print(f"  {name}, {planner}: {counts}; {extra / len(turns):.2f} extra messages for each turn")
            is_met &= ran["repeat"] / asked["repeat"] <= most
            if is_truthful:
                is_met &= all(ran[label] == asked[label] for label in asked if label != "repeat")
            else:
                is_met &= ran["different"] / asked["different"] >= least
    return is_met


def cpu_ratio(jobs, pairs, run, **options):
    apps = {
        is_gated: gate_jobs.app_for("create_agent", jobs, 200, is_gated, **options)
        for is_gated in (True, False)
    }
    ratios = []
    for number in range(pairs):
        times = {}
        for is_gated in (True, False)[:: 1 if number % 2 else -1]:
            gc.collect()
            start = time.process_time()
            gate_jobs.play(apps[is_gated], jobs, run)
            times[is_gated] = time.process_time() - start
        ratios.append(times[True] / times[False])
    return statistics.median(ratios)


def compare_jobs(rounds):
    pairs = {10: rounds, 100: max(rounds // 10, 3), 1000: 3}
    print("CPU time of one turn of 10, 100 and 1,000 different jobs with a checkpointer, gated over bare")
    print(f"  (medians of {', '.join(map(str, pairs.values()))} alternating pairs)")
    cases = {
        "one after the other": {"run": run_sync},
        "in one message": {"run": run_sync, "together": True},
        "in one message, ainvoke": {"run": run_async, "together": True},
        "in one message, agents that write": {"run": run_sync, "together": True, "agents": True},
    }
    worst = 0
    for name, options in cases.items():
        ratios = [cpu_ratio(jobs, count, **options) for jobs, count in pairs.items()]
        print(f"  {name:<34}" + "".join(f"{ratio:6.2f}" for ratio in ratios), flush=True)
        worst = max(worst, *ratios)
    return worst <= 2


def compare_checkpoints():
    print("Bytes in checkpoints, gated over bare, for 10 and 100 jobs with results of 10 B, 4 kB and 20 kB")
    worst = 0
    for host in ("create_agent", "deepagents", "ToolNode"):
        ratios = [
            gate_jobs.checkpoint_bytes(host, jobs, size, True)
            / gate_jobs.checkpoint_bytes(host, jobs, size, False)
            for size in (10, 4000, 20_000)
            for jobs in (10, 100)
        ]
        print(f"  {host:<14}" + "".join(f"{ratio:6.2f}" for ratio in ratios))
        worst = max(worst, *ratios)
    return worst < 2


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
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--runs", type=int, default=5000)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if not SHARED.is_dir():
        print("Skipped the recorded planners and workers: ../shared/data is not there.")
    checks = [replay_workers(), replay_planners()] if SHARED.is_dir() else []
    checks += [compare_jobs(options.rounds), compare_checkpoints()]
    compare_cpu(options.rounds)
    watch_memory(options.runs)
    sys.exit(0 if all(checks) else "The gate missed a target.")
