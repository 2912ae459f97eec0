"""The whole `handoff-gate run` beside Inspect AI, both through the real OpenAI client on one loopback server.

Each contender is one process, measured from start to exit, with full recording. Ours also plays the floor
and writes its report. A figure is the median ratio of pairs whose members take turns to go first.

    python -m tests.benchmarks.bench_harness [wall] [cpu] [limited] [growth] [--pairs N] [--scale FRACTION]
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import time
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from uv import find_uv_bin

from tests.benchmarks.harness_server import USAGE, LookupServer

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
MODEL = "gpt-4.1"
TARGETS = {"wall_vs_inspect": 0.8, "cpu_vs_inspect": 0.5, "limited_vs_jobs_8": 1.3, "bytes_at_10x_turns": 11}
"""The highest ratio that meets each target."""
KNOWN_MISSES = {"cpu_vs_inspect": 0.7}
"""Roughly what docs/measurements.md states for a target that public interfaces cannot reach."""
NOISE = 1.1
"""How far above a known miss a figure may be before it is a regression. Medians differ by nearly that."""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def measure(server, *command, **env):
    own = {
        name: value for name, value in os.environ.items() if not name.startswith(("LANGFUSE", "LANGSMITH"))
    }
    server.statuses.clear()
    began = time.monotonic()
    child = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=own | server.env | env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    with child:
        said = child.stderr.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, said
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(time.monotonic() - began, usage.ru_utime + usage.ru_stime, megabytes)


class Bench:
    def __init__(self, scratch, pairs, scale):
        self.scratch, self.pairs, self.scale = scratch, pairs, scale
        self.folders = (scratch / f"run-{n}" for n in count())

    def wall(self):
        """100 tasks of five half-second model calls, with no option."""
        with LookupServer(turns=4, seconds=0.5) as server:
            ours, theirs = (partial(each, server, self.scaled(100)) for each in (self.harness, self.inspect))
            return {"wall_vs_inspect": self.ratio("seconds", ours, theirs)}

    def cpu(self):
        """150 tasks of 10 tool turns, 10 at once."""
        with LookupServer(turns=10) as server:
            tasks = self.scaled(150)
            ours, theirs = (partial(each, server, tasks, 10) for each in (self.harness, self.inspect))
            return {"cpu_vs_inspect": self.ratio("cpu_seconds", ours, theirs)}

    def limited(self):
        """64 tasks of five half-second calls to a server that takes 8 at once: no option, then --jobs 8."""
        with LookupServer(turns=4, seconds=0.5, capacity=8) as server:
            unasked = partial(self.harness, server, self.scaled(64))
            return {"limited_vs_jobs_8": self.ratio("seconds", unasked, partial(unasked, 8))}

    def growth(self):
        """Stored bytes at ten times the turns, and peak memory at ten times the tasks."""
        sizes = []
        for turns in (10, 100):
            with LookupServer(turns) as server:
                self.harness(server, 1, out=(out := next(self.folders)))
            sizes.append(sum(path.stat().st_size for path in out.glob("*/simple+*")))
        with LookupServer(turns=1) as server:
            peaks = [self.harness(server, self.scaled(tasks), 10).peak_megabytes for tasks in (100, 1000)]
        print(f"  {sizes[0]:,} and {sizes[1]:,} bytes; {peaks[0]:.0f} and {peaks[1]:.0f} MB")
        return {"bytes_at_10x_turns": sizes[1] / sizes[0], "memory_at_10x_tasks": peaks[1] / peaks[0]}

    def scaled(self, tasks):
        return max(1, round(tasks * self.scale))

    def ratio(self, figure, first, second):
        ratios = []
        for pair in range(self.pairs):
            costs = {each: each() for each in ((second, first) if pair % 2 else (first, second))}
            one, other = costs[first], costs[second]
            ratios.append(getattr(one, figure) / getattr(other, figure))
            print(
                f"  {one.seconds:.1f} s against {other.seconds:.1f} s;"
                f" CPU {one.cpu_seconds:.1f} s against {other.cpu_seconds:.1f} s;"
                f" peak {one.peak_megabytes:.0f} MB against {other.peak_megabytes:.0f} MB",
                flush=True,
            )
        return median(ratios)

    def harness(self, server, tasks, jobs=None, out=None):
        cohort, out, calls = self.scratch / "lookups.toml", out or next(self.folders), server.turns + 1
        cohort.write_text(
            f"""
            suite = "tests.benchmarks.harness_work:suite"
            suite_options.tasks = {tasks}
            model = "openai:{MODEL}"
            budget.model_calls = {calls}
            arms.simple.graph = "single"
            """
        )
        cost = measure(server, self.command, "run", cohort, "--out", out, *(["--jobs", jobs] if jobs else []))
        records = [json.loads(path.read_bytes()) for path in out.glob("episodes/simple+*")]
        passed = [(True, USAGE["total_tokens"] * calls)] * tasks
        assert [(record["success"], record["tokens"]) for record in records] == passed
        assert server.statuses.count(200) == tasks * calls
        return cost

    def inspect(self, server, tasks, jobs=None):
        arguments = [HERE / "harness_inspect.py", MODEL, tasks, next(self.folders), *([jobs] if jobs else [])]
        cost = measure(server, self.inspect_python, *arguments, XDG_DATA_HOME=str(self.scratch / "data"))
        assert server.statuses.count(200) == tasks * (server.turns + 1)
        return cost

    @cached_property
    def inspect_python(self):
        return self.installed("inspect", "inspect-ai", "openai") / "python"

    @cached_property
    def command(self):
        return self.installed("ours", "--editable", ROOT) / "handoff-gate"

    def installed(self, name, *packages):
        """A contender with nothing beside it, so that no other package's plug-ins slow its start."""
        uv, python = find_uv_bin(), self.scratch / name / "bin" / "python"
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, python.parents[1]], check=True)
        install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
        subprocess.run([*install, "--constraints", ROOT / "constraints.txt", *packages], check=True)
        return python.parent


def passes(name, ratio):
    """Prints any miss of a target. One that is known fails only when it has grown."""
    target = limit = TARGETS[name]
    if ratio > target:
        print(f"missed: {name} is {ratio:.2f}, which is {ratio - target:.2f} above its target of {target}")
        if stated := KNOWN_MISSES.get(name):
            limit = stated * NOISE
            print(f"  The docs state about {stated}; above {limit:.2f} is a regression, and fails.")
    return ratio <= limit


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=["wall", "cpu", "limited", "growth"])
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the tasks, for a quick check")
    asked, ratios = parser.parse_args(), {}
    # An install compiles its packages, and an editable one does not.
    for package in ("plugin", "graphs", "harness", "evals", "cohorts"):
        compileall.compile_dir(ROOT / package, quiet=1)
    with TemporaryDirectory() as folder:
        bench = Bench(Path(folder), asked.pairs, asked.scale)
        for name in asked.names:
            benchmark = getattr(bench, name)
            print(f"{name}: {benchmark.__doc__}", flush=True)
            ratios |= benchmark()
    passed = [passes(name, ratios[name]) for name in TARGETS if name in ratios]
    print(json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()}))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
