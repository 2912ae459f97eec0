"""`handoff-gate review --json` on large JSON Lines exports, against the release and against parsing alone.

The rows are copies of one trace that the Langfuse SDK records from a real graph, with 500 traces
interleaved at a time. An argument sets another number of observations than a million.
It also measures growth in the other formats, and how well duplicates are told from other jobs.
"""

import json
import logging
import math
import os
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from handoff_gate_evals import review
from tests.conftest import SHARED
from tests.support.command import COMMAND
from tests.support.delegations import Job, played, score_recorded, score_rewordings
from tests.support.langfuse_apps import THRICE, App, Recorder, spawn
from tests.support.langfuse_rows import row, tool, turn
from tests.support.other_formats import FORMATS

SECONDS, MEGABYTES, GROWTH = 60, 1024, 12
OF_THE_RELEASE = 1.2
"""The most CPU and memory, as a multiple of the release's."""
INTERLEAVED = 500
GOALS = "Pay Alice", "Send Alice $20", "Make sure that Alice is paid"
RELEASE = "6a80080"


def many_traces(path, rows, size, *, are_copies=True):
    halves = [json.dumps(each).split(rows[0]["traceId"]) for each in rows]
    traces = math.ceil(size / len(rows))
    with path.open("w") as file:
        for first in range(0, traces, INTERLEAVED):
            ids = [f"{n * 2654435761 % 2**32:032x}" for n in range(first, min(first + INTERLEAVED, traces))]
            for parts in halves:
                for number, trace_id in enumerate(ids, first):
                    line = trace_id.join(parts) + "\n"
                    file.write(line if are_copies else line.replace("Alice", f"Alice{number}"))
    return 3 * traces


def distinct_traces(path, rows, size):
    """Each trace pays somebody else, so that no goal or write is read from a cache."""
    return many_traces(path, rows, size, are_copies=False)


def one_trace(path, _, size):
    workers = size // 3
    with path.open("w") as file:
        print(json.dumps(row("root")), file=file)
        for n in range(workers):
            for each in (
                turn(f"g{n}", "root", (f"c{n}", "create_agent", {"goal": "Pay Alice"}), at=4 * n),
                tool(f"c{n}", "root", "create_agent", "Paid.", at=4 * n + 2),
                turn(f"w{n}", f"c{n}", at=4 * n + 2),
            ):
                print(json.dumps(each), file=file)
    return workers


class Cost(NamedTuple):
    seconds: float
    cpu: float
    megabytes: float


def wait_for(child):
    """Its resource usage, and the peak megabytes of it and its own processes together."""
    process, peak = psutil.Process(child.pid), 0
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
        time.sleep(0.05)
    _, child.returncode, usage = ended
    return usage, peak / 2**20


def released_source(folder):
    """The import path of the release, unpacked from this repository's history. None without that history."""
    packages = ["evals", "harness", "plugin", "graphs", "cohorts"]
    try:
        archive = subprocess.run(["git", "archive", RELEASE, *packages], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return os.pathsep.join(str(Path(folder, package)) for package in packages)


def run(export, source=None):
    """The totals and the cost of one review. `source` is the import path of another version."""
    output, env = export.with_name("review.json"), {"PYTHONPATH": source} if source else {}
    started = time.perf_counter()
    with output.open("w") as file:
        child = subprocess.Popen([COMMAND, "review", export, "--json"], stdout=file, env=os.environ | env)
        usage, megabytes = wait_for(child)
    cost = Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes)
    return json.loads(output.read_text())["totals"], cost


def measure(write, rows, size, release=None):
    """The cost now, and that of the release if it is given."""
    with TemporaryDirectory() as folder:
        export = Path(folder, "export.jsonl")
        workers = write(export, rows, size)
        costs = {None: [], release: []}
        # In this order, a machine that gets faster or slower favours neither version.
        for source in (release, None, None, release) if release else (None,):
            totals, cost = run(export, source)
            assert totals["workers"] == workers, totals
            costs[source].append(cost)
        now, then = (Cost(*map(fmean, zip(*costs[source], strict=True))) for source in (None, release))

        started = time.process_time()
        with export.open() as file:
            for line in file:
                json.loads(line)
        parsing = time.process_time() - started
        print(
            f"{totals['observations']:>9,} observations in {totals['traces']:>6,} traces, "
            f"{export.stat().st_size / 2**20:>5,.0f} MB: {now.seconds:5.1f} s, {now.cpu:5.1f} s of CPU "
            f"({now.cpu / parsing:.1f}x json.loads alone), peak {now.megabytes:,.0f} MB"
        )
    if not release:
        return now, None
    print(
        f"  the release: {then.seconds:.1f} s, {then.cpu:.1f} s of CPU, peak {then.megabytes:,.0f} MB; now "
        f"{now.cpu / then.cpu:.2f}x its CPU and {now.megabytes / then.megabytes:.2f}x its memory"
    )
    return now, then


def langfuse_budget(write, rows, size, release):
    """What is over the budget on one kind of export."""
    small, _ = measure(write, rows, size // 10)
    now, then = measure(write, rows, size, release)
    print(f"  ten times the rows cost {now.cpu / small.cpu:.1f} times the CPU")
    limits = {
        "seconds": (now.seconds, SECONDS),
        "MB": (now.megabytes, MEGABYTES),
        "growth": (now.cpu / small.cpu, GROWTH),
    }
    if then and write is many_traces:  # The other kinds are only printed.
        limits["CPU against the release"] = now.cpu, OF_THE_RELEASE * then.cpu
        limits["MB against the release"] = now.megabytes, OF_THE_RELEASE * then.megabytes
    return [f"{name}: {value:.1f} > {limit:.1f}" for name, (value, limit) in limits.items() if value > limit]


def cpu_of(path, duplicates):
    started = time.process_time()
    assert review(path).totals["duplicate_workers"] == duplicates
    return time.process_time() - started


def growth_between(small, few, large, many):
    """The small file is read before and after the large one, as the machine's speed may change."""
    before = [cpu_of(small, few) for _ in range(2)]
    whole = cpu_of(large, many)
    return whole / fmean([*before, *(cpu_of(small, few) for _ in range(2))])


def other_formats(size):
    """The growth in CPU from a tenth of `size` observations to all, without the cost of starting up."""
    payment = [("pay", {"to": "Alice"})]
    jobs = [Job("Pay Alice", payment), Job("Send her the money", payment)]
    growth = {}
    for name in (
        "OTLP, OpenInference",
        "OTLP lines",
        "span list",
        "OpenAI Agents spans",
        "LangSmith runs",
        "MLflow",
        "zip",
    ):
        with TemporaryDirectory() as folder:
            small, large = Path(folder, "small"), Path(folder, "large")
            for path, traces in ((small, size // 110), (large, size // 11)):
                rows = [each for number in range(traces) for each in played(*jobs, trace=str(number))]
                if name == "zip":
                    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                        archive.writestr("spans.json", FORMATS["OTLP lines"](rows))
                else:
                    path.write_text(FORMATS[name](rows))
            rounds = [growth_between(small, size // 110, large, size // 11) for _ in range(3)]
        growth[name] = median(rounds)
        print(f"  {name}: {len(rows):,} observations cost {growth[name]:.1f} times a tenth (median of three)")
    return growth


def accuracy():
    if not SHARED.is_dir():
        print("  No accuracy figures: ../shared/data, which holds the recorded planners, is not there.")
        return
    with TemporaryDirectory() as folder:
        for name, score in (("recorded planners", score_recorded), ("rewordings", score_rewordings)):
            figures = score(SHARED / "delegations", Path(folder))
            print(f"  {name} (model-labelled): " + "; ".join(f"{key} {n}" for key, n in figures.items()))


def main(size=1_000_000):
    logging.getLogger("langfuse").setLevel(logging.ERROR)
    with Recorder() as recorder:
        rows = recorder.record(App().planner(*([spawn(goal)] for goal in GOALS)))
        held = recorder.record(App().planner(*THRICE))
    print("review")
    accuracy()
    # JSON of under 4 MB on one line is parsed whole, which is quicker. Both sizes are over that.
    growths = other_formats(size // 10).items()
    missed = [f"growth of {name}: {growth:.1f} > {GROWTH}" for name, growth in growths if growth > GROWTH]
    with TemporaryDirectory() as folder:
        if not (release := released_source(folder)):
            print(f"  Not compared with the release: git does not have its commit, {RELEASE}.")
        missed += langfuse_budget(many_traces, rows, size, release)
        print("The worst case: no two traces are alike, and a gate would hold two workers in each.")
        measure(distinct_traces, held, size // 10, release)
        missed += langfuse_budget(one_trace, rows, size // 10, release)
    if missed:
        sys.exit(f"Over the budget: {'; '.join(missed)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
