"""Large exports are reviewed by several processes."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from typer.testing import CliRunner

from handoff_gate_evals import InputError, review
from handoff_gate_evals.reviews import sharing
from handoff_gate_harness.cli.app import app as command
from handoff_gate_harness.cli.processes import Processes
from tests.support.appworld import wait_until_gone
from tests.support.command import heed_ctrl_c
from tests.support.langfuse_apps import THRICE
from tests.support.langfuse_rows import row


@pytest.fixture(autouse=True)
def _every_file_is_large(monkeypatch):
    monkeypatch.setattr(sharing, "_MANY_ROWS", 0)
    monkeypatch.setattr(sharing, "_BATCH_BYTES", 1)
    monkeypatch.setattr(sharing, "_cores", lambda: 2)


class Counting(ThreadPoolExecutor):
    submitted = 0

    def submit(self, *args):
        self.submitted += 1
        return super().submit(*args)


def test_the_result_is_that_of_one_process(recorder, app, export, tmp_path):
    """A second handler's copies are traces of their own, so some go to another process than the original."""
    rows = recorder.record(app.planner(*THRICE, handler=recorder.handler), "async")
    ids = dict.fromkeys(each["traceId"] for each in rows)
    numbers = {trace_id: str(number) for trace_id, number in zip(ids, (0, 1, 4, 5), strict=True)}
    rows = [each | {"traceId": numbers[each["traceId"]]} for each in rows]
    rows += [row("a", trace=f"other-{n}") for n in range(30)]
    paths = export(rows[::2]), export(rows[1::2]), export([{"name": "a score"}])
    with Processes() as executor:
        shared = review(tmp_path, executor=executor)
        assert executor._pool
    alone = review(tmp_path)

    assert (shared.totals["traces"], shared.totals["double_counted"]) == (34, 6)
    assert shared.summary == alone.summary
    assert paths[2].name in shared.summary["notes"][0]
    for name, result in (("shared", shared), ("alone", alone)):
        result.write_html(tmp_path / f"{name}.html")
    assert (tmp_path / "shared.html").read_bytes() == (tmp_path / "alone.html").read_bytes()


@pytest.mark.parametrize("trace", ["0", "2"])
def test_a_fault_is_reported_whichever_process_meets_it(export, trace):
    with Counting() as executor, pytest.raises(InputError, match=f"Trace {trace} has a parent cycle"):
        review(export([row("a", trace="1"), row("a", "a", trace=trace)]), executor=executor)
    assert executor.submitted == (trace == "2")


@pytest.mark.parametrize(("options", "helpers"), [([], []), (["--jobs", "3"], [2, 2])])
def test_the_command_shares_the_work_only_when_asked(export, monkeypatch, options, helpers):
    asked = []

    def submit(self, *args):
        asked.append(self._most)
        return pool.submit(*args)

    monkeypatch.setattr(Processes, "submit", submit)
    path = export([row("a", trace=trace) for trace in "123"])
    with Counting() as pool:
        ended = CliRunner().invoke(command, ["review", str(path), "--json", *options])

    assert (json.loads(ended.stdout)["totals"]["traces"], asked) == (3, helpers)


def test_a_pipe_is_shared_too():
    rows = "\n".join(json.dumps(row("a", trace=trace)) for trace in "12")
    echo = [sys.executable, "-c", f"print({rows!r})"]
    with subprocess.Popen(echo, stdout=subprocess.PIPE) as child, Counting() as executor:
        assert review(f"/dev/fd/{child.stdout.fileno()}", executor=executor).totals["traces"] == 2
    assert executor.submitted == 1


BUSY = """
import os, time
from handoff_gate_harness.cli.processes import Processes

with Processes() as executor:
    print(executor.submit(os.getpid).result(), flush=True)
    executor.submit(time.sleep, 600).result()
"""


@pytest.mark.full
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(sent):
    command = [sys.executable, "-c", BUSY]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, preexec_fn=heed_ctrl_c, **pipes) as child:
        worker = psutil.Process(int(child.stdout.readline()))
        child.send_signal(sent)
        wait_until_gone([worker])
