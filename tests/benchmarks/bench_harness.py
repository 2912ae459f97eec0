"""CPU per model turn, peak memory and stored bytes: the whole `handoff-gate run` beside its peers.

Each contender is one process, measured from start to exit. "own graph" is the harness around the very
`create_agent` that "langgraph" runs bare. The first argument changes the 1,000 episodes.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from uv import find_uv_bin

from tests.support.command import COMMAND

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
TURNS, JOBS = 10, 10


class Cost(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float


def measure(*command, **env):
    with subprocess.Popen(
        list(map(str, command)), cwd=ROOT, env=os.environ | env, stdout=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return Cost(
        usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    )


def harness(scratch, episodes, turns=TURNS, graph="single"):
    """The cost of the command, with its floor arm and its report, and the bytes stored for the one arm."""
    cohort, out = scratch / "lookups.toml", scratch / f"run-{episodes}-{turns}-{graph.split(':')[-1]}"
    cohort.write_text(
        f"""
        suite = "tests.benchmarks.harness_work:suite"
        suite_options = {{ episodes = {episodes}, turns = {turns} }}
        budget.model_calls = {turns + 1}
        arms.simple.graph = "{graph}"
        """
    )
    cost = measure(COMMAND, "run", cohort, "--out", out, "--jobs", JOBS, LANGFUSE_PUBLIC_KEY="")
    records = [json.loads(path.read_bytes()) for path in out.glob("episodes/simple+*")]
    assert [(each["success"], each["tokens"]) for each in records] == [(True, 110 * (turns + 1))] * episodes
    return cost, sum(path.stat().st_size for path in out.glob("*/simple+*")) / episodes


def inspect_ai(scratch, episodes):
    uv, python = find_uv_bin(), scratch / "inspect" / "bin" / "python"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, scratch / "inspect"], check=True)
    install = ["pip", "install", "--quiet", "--python", python, "--constraints", ROOT / "constraints.txt"]
    subprocess.run([uv, *install, "inspect-ai"], check=True)
    script, home = HERE / "harness_inspect.py", str(scratch / "inspect-data")
    measure(python, script, 1, TURNS, JOBS, scratch / "warm-up", XDG_DATA_HOME=home)  # compiles its modules
    return measure(python, script, episodes, TURNS, JOBS, scratch / "logs", XDG_DATA_HOME=home)


def main(episodes=1000):
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        (_, short_bytes), (_, long_bytes) = harness(scratch, 5), harness(scratch, 5, 10 * TURNS)
        costs = {
            "harness": harness(scratch, episodes)[0],
            "own graph": harness(scratch, episodes, graph="tests.benchmarks.harness_work:stock")[0],
            "inspect": inspect_ai(scratch, episodes),
            "langgraph": measure(sys.executable, HERE / "harness_work.py", episodes, TURNS, JOBS),
        }
        larger = harness(scratch, 10 * episodes)[0]

    per_turn = {name: 1000 * cost.cpu_seconds / episodes / (TURNS + 1) for name, cost in costs.items()}
    print(f"{episodes:,} episodes of {TURNS} tool turns, mock model, {JOBS} at once")
    for name, cost in costs.items():
        print(f"  {name:<10}{per_turn[name]:6.2f} ms CPU per model turn {cost.peak_megabytes:6.0f} MB peak")
    print(f"  harness, {10 * episodes:,} episodes: {larger.peak_megabytes:.0f} MB peak")
    print(f"  stored: {short_bytes:,.0f} bytes for {TURNS} turns, {long_bytes:,.0f} for {10 * TURNS}")
    ratios = {
        "harness_vs_inspect": per_turn["harness"] / per_turn["inspect"],
        "own_graph_vs_inspect": per_turn["own graph"] / per_turn["inspect"],
        "harness_vs_langgraph": per_turn["harness"] / per_turn["langgraph"],
        "memory_vs_inspect": costs["harness"].peak_megabytes / costs["inspect"].peak_megabytes,
        "memory_at_10x_episodes": larger.peak_megabytes / costs["harness"].peak_megabytes,
        "bytes_at_10x_turns": long_bytes / short_bytes,
    }
    print(json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
