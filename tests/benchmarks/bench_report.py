"""How `report` and its pages grow. Ten times the rows may cost at most twelve times as much.

`report --json --html` is timed whole, start-up included, in CPU seconds, on several shapes of data. The peer
only loads the same scorecard with pandas. Chromium then opens and searches pages of tasks and traces.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from handoff_gate_cohorts.settings import Budget
from handoff_gate_evals import report, review
from handoff_gate_evals.records.run_folder import record_path
from tests.support.browser import chromium, first_cells, new_page
from tests.support.command import COMMAND
from tests.support.delegations import Job, played
from tests.support.episodes import planner, single, write_run, write_scorecard
from tests.support.langfuse_rows import another

SMALL, LARGE = 10_000, 100_000
FEW_ROWS, MANY_ROWS = 1000, 10_000
MOST_SECONDS, MOST_MEGABYTES, MOST_GROWTH = 20, 1000, 12
COLUMNS = "task,arm,repeat,success,pass_percentage,tokens,iterations,cost,stop_reason,spawn_attempts,workers"


def records(count):
    """Two arms, two repeats, as full as a run's. Half fail, and a few have a hole or a duplicate worker."""
    rng = random.Random(0)
    for n in range(count):
        passed, tokens = rng.random() < 0.5, int(rng.lognormvariate(11, 0.6)) * (rng.random() > 0.01)
        figures = {
            "success": passed,
            "pass_percentage": 100 if passed else rng.randrange(99),
            "tokens": tokens,
            "input_tokens": tokens - tokens // 20,
            "output_tokens": tokens // 20,
            "tokens_by_role": by_role(tokens, n),
            "largest_prompt_by_role": by_role(tokens // 10, n),
            "budget": Budget().model_dump(),
            "failed_tests": [] if passed else ["assert the payment was made once."],
            "seconds": round(rng.uniform(5, 90), 3),
            "trace_id": f"{rng.getrandbits(128):032x}",
        }
        figures |= {"repeat": n // 2 % 2, "iterations": rng.randrange(5, 60), "cost": round(tokens * 2e-6, 5)}
        if n % 2:
            extra = int(rng.random() < 0.1)
            figures |= {"spawn_attempts": 3, "workers": 1 + extra, "duplicate_workers": extra}
            yield planner(f"task_{n // 4}", fixes=["note_tools", "soft_drop", "unattended"], **figures)
        else:
            yield single(f"task_{n // 4}", **figures)


def by_role(tokens, n):
    return {"planner": tokens // 4, "worker": tokens - tokens // 4} if n % 2 else {"single": tokens}


def scorecard(folder, count):
    rows = ([getattr(record, name) for name in COLUMNS.split(",")] for record in records(count))
    return write_scorecard(folder / f"{count}.csv", COLUMNS, rows)


def run_folder(folder, count):
    run = write_run(folder / str(count), [], arms=["simple", "plan"])
    for record in records(count):
        record_path(run, record.arm, record.task, record.repeat).write_text(record.model_dump_json(indent=2))
    return run


def small_gaps(folder, count):
    """One arm uses up to 96 tokens more on each task, which gives the exact test many sizes of margin."""
    rng = random.Random(1)
    rows = ([n // 2, "ab"[n % 2], 1, 400 + n % 2 * rng.randint(0, 96)] for n in range(count))
    return write_scorecard(folder / "gaps.csv", "task,arm,success,tokens", rows)


def many_repeats(folder, count):
    rng = random.Random(2)
    rows = (
        [n % 20, "ab"[n // 20 % 2], n // 40, rng.random() < 0.5, rng.randint(1, 99)] for n in range(count)
    )
    return write_scorecard(folder / "repeats.csv", "task,arm,repeat,success,tokens", rows)


def many_arms(folder, count):
    rng = random.Random(3)
    rows = ([n % 1000, f"arm_{n // 1000}", rng.random() < 0.5, rng.randint(1, 9999)] for n in range(count))
    return write_scorecard(folder / "arms.csv", "task,arm,success,tokens", rows)


def sparse_arms(folder, count):
    """Half the rows are the baseline's, and each other arm has 500 of its tasks."""
    rng = random.Random(4)
    rows = (
        [n // 2, f"arm_{n // 1000}" if n % 2 else "single", rng.random() < 0.5, rng.randint(1, 9999)]
        for n in range(count)
    )
    return write_scorecard(folder / "sparse.csv", "task,arm,success,tokens", rows)


def many_errors(folder, count):
    """Each episode of one arm has an error of its own, and the tasks have long names that look alike."""
    rows = (
        [f"{'suite/' * 20}{n // 2}{'/case' * 30}", "ab"[n % 2], *([1, 50, ""], ["", 0, f"error {n}"])[n % 2]]
        for n in range(count)
    )
    return write_scorecard(folder / "errors.csv", "task,arm,success,tokens,error", rows)


def measure(*command):
    """The CPU seconds and the peak megabytes of the cheaper of two tries."""
    tries = []
    for _ in range(2):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            errors = child.stderr.read()
            _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, errors.decode()
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        tries.append((usage.ru_utime + usage.ru_stime, megabytes))
    return min(tries)


def commands(folder):
    """Yields the shapes that miss a limit."""
    for make in (scorecard, run_folder, small_gaps, many_repeats, many_arms, sparse_arms, many_errors):
        (small, _), (seconds, megabytes) = (
            measure(COMMAND, "report", make(folder, count), "--json", "--html", folder / "report.html")
            for count in (SMALL, LARGE)
        )
        label = make.__name__.replace("_", " ")
        print(f"report, {label}, {LARGE:,} episodes: {seconds:.1f} s, {megabytes:.0f} MB", end=", ")
        print(f"{seconds / small:.1f}x the time of {SMALL:,}", flush=True)
        if make is scorecard:
            peer, _ = measure(
                sys.executable, "-c", f"import pandas; pandas.read_csv(r'{folder}/{LARGE}.csv')"
            )
            print(f"  {seconds / peer:.1f}x the time that pandas takes to start and load it ({peer:.1f} s)")
        if seconds >= MOST_SECONDS or megabytes >= MOST_MEGABYTES or seconds / small > MOST_GROWTH:
            yield label


def tasks(folder, rows):
    """A page with so many tasks, each under two arms twice, and the name of one."""
    report(scorecard(folder, 4 * rows)).write_html(folder / "tasks.html")
    return f"task_{rows - 1}"


def traces(folder, rows):
    """A page with so many traces, each with a duplicate worker, and the name of the last."""
    trace = played(*[Job("Pay Alice", [("pay", {"to": "Alice"})])] * 2)
    with (folder / "traces.jsonl").open("w") as file:
        for n in range(rows):
            file.writelines(json.dumps(row) + "\n" for row in another(trace, traceId=f"trace-{n:05}"))
    review(folder / "traces.jsonl").write_html(folder / "traces.html")
    return f"trace-{rows - 1:05}"


def open_and_search(browser, path, name):
    """The wall seconds until the page is drawn, and then until a search for `name` is."""
    drawn = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
    page = new_page(browser, width=1280)
    start = time.perf_counter()
    page.goto(path.as_uri())
    page.evaluate(drawn)
    opened = time.perf_counter()
    searched = page.locator(f"#{path.stem} input").evaluate(
        f"""async (box, name) => {{
            const start = performance.now();
            box.value = name;
            box.dispatchEvent(new Event("input"));
            await {drawn};
            return (performance.now() - start) / 1000;
        }}""",
        name,
    )
    assert first_cells(page, path.stem)[0] == name
    page.close()
    return opened - start, searched


def pages(folder):
    """Yields the pages that miss the limit."""
    with chromium() as browser:
        for make in (tasks, traces):
            path, times = folder / f"{make.__name__}.html", []
            for rows in (FEW_ROWS, MANY_ROWS):
                name = make(folder, rows)
                tries = [open_and_search(browser, path, name) for _ in range(3)]
                times.append([min(seconds) for seconds in zip(*tries, strict=True)])
            for what, few, many in zip(("opening", "a search"), *times, strict=True):
                print(f"page of {MANY_ROWS:,} {make.__name__}, {what}: {many:.2f} s", end=", ")
                print(f"{many / few:.1f}x the time of {FEW_ROWS:,}", flush=True)
                if many / few > MOST_GROWTH:
                    yield f"{what} of {make.__name__}"


def main():
    with tempfile.TemporaryDirectory() as name:
        missed = [*commands(Path(name)), *pages(Path(name))]
    if missed:
        sys.exit(f"Over {MOST_SECONDS} s, {MOST_MEGABYTES} MB or {MOST_GROWTH}x: {', '.join(missed)}")


if __name__ == "__main__":
    main()
