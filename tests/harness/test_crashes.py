"""Real processes are killed in mid-run. After a resume, the run is what an undisturbed one is."""

import errno
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from handoff_gate_evals import report
from handoff_gate_harness import run
from tests.support.appworld import wait_until_gone
from tests.support.command import COMMAND, handoff_gate, started
from tests.support.toy import IMPORTABLE, PLANNERS, SIMPLE, cohort_file, results

BEFORE_THE_HOLD = 17  # Every episode but the three arms on t2, which take turns behind the held one.


def wait_until(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def held_in_mid_run(process, out, hold):
    """A process with a payment in its hands. The run can go no further, however slow this test is."""
    wait_until(process, lambda: len(stored(out)) == BEFORE_THE_HOLD and any(hold.iterdir()))
    return psutil.Process(int(next(hold.iterdir()).name))


def stored(folder):
    return {path: path.read_bytes() for path in folder.glob("episodes/*.json")}


@pytest.fixture
def cohort(tmp_path):
    return cohort_file(tmp_path, SIMPLE + PLANNERS, count=5, log=tmp_path / "log", hold=tmp_path / "hold")


@pytest.fixture
def hold(tmp_path):
    (tmp_path / "hold").mkdir()
    return tmp_path / "hold"


def undisturbed(cohort):
    return results(run(cohort, out=cohort.parent / "undisturbed", jobs=8).folder)


def judged(cohort):
    return (cohort.parent / "log").read_text().splitlines()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.full
def test_a_killed_runner_leaves_a_folder_that_reports_and_resumes(cohort, hold, tmp_path, blow):
    out = tmp_path / "run"
    with started(cohort, "--out", out, "--jobs", 2) as process:
        held_in_mid_run(process, out, hold).send_signal(blow)
        said = process.communicate()[1]
    hold.rename(tmp_path / "released")
    before = stored(out)
    assert len(before) == BEFORE_THE_HOLD
    assert "Traceback" not in said, said
    assert (f"resume with --out {out}" in said) == (blow == signal.SIGINT)
    assert sum(arm["episodes"] for arm in report(out).summary["arms"].values()) == len(before)

    assert run(cohort, out=out, jobs=8).unfinished is None
    assert before.items() <= stored(out).items()
    assert len(judged(cohort)) == 20
    assert results(out) == undisturbed(cohort)


def test_a_write_that_finds_the_disk_full_loses_no_paid_episode(cohort, tmp_path, monkeypatch):
    out, fsync = tmp_path / "run", os.fsync

    def full_after_five(descriptor):
        if len(stored(out)) >= 5 and (out / ".reserve").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_after_five)
    assert "No space left" in run(cohort, out=out, jobs=3).unfinished
    assert 5 < len(stored(out)) == len(judged(cohort)) < 20


@pytest.mark.full
def test_a_run_resumes_after_a_real_disk_has_filled(tmp_path):
    cohort = cohort_file(tmp_path, SIMPLE + PLANNERS, count=5, padding=100_000, log=tmp_path / "log")
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=5m tmpfs disk || exit 77
        "$@" 2> first.txt; echo $? > status.txt
        ls disk/run/episodes | wc -l > kept.txt
        mount -t tmpfs -o remount,size=50m tmpfs disk && "$@" && cp -r disk/run resumed
    """
    command = ["sh", "-c", script, "sh", COMMAND, "run", cohort, "--out", "disk/run", "--jobs", "2"]
    private = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    if subprocess.run(
        ["sh", "-c", f"{' '.join(private)} mount -t tmpfs tmpfs disk"], cwd=tmp_path
    ).returncode:
        pytest.skip("this system does not let a process mount a small disk of its own")
    subprocess.run([*private, *command], cwd=tmp_path, env=os.environ | IMPORTABLE, check=True)

    assert "No space left on device" in (tmp_path / "first.txt").read_text()
    assert (tmp_path / "status.txt").read_text() == "1\n"
    assert 0 < int((tmp_path / "kept.txt").read_text()) < 20
    assert len(judged(cohort)) == 20
    assert results(tmp_path / "resumed") == undisturbed(cohort)


@pytest.mark.full
def test_a_killed_dask_worker_costs_no_finished_episode(cohort, hold, tmp_path):
    out = tmp_path / "run"
    with started(cohort, "--out", out, "--scheduler", "local", "--jobs", 2) as process:
        worker, command = held_in_mid_run(process, out, hold), psutil.Process(process.pid)
        assert worker in command.children(recursive=True)
        sockets = [*worker.net_connections(), *command.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        worker.kill()
        hold.rename(tmp_path / "released")
        said = process.communicate()[1]

    assert process.returncode == 0, said
    assert len(judged(cohort)) == 20
    assert results(out) == undisturbed(cohort)


@pytest.mark.full
def test_ctrl_c_on_a_local_cluster_is_left_to_the_command(cohort, hold, tmp_path):
    out = tmp_path / "run"
    with started(cohort, "--out", out, "--scheduler", "local") as process:
        worker = held_in_mid_run(process, out, hold)
        worker.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    wait_until_gone([worker])
    assert (process.returncode, "KeyboardInterrupt" in said) == (130, False), said


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    return run("starter_5", out=tmp_path_factory.mktemp("starter") / "run", jobs=2).folder


@pytest.mark.full
def test_a_killed_appworld_server_is_replaced_and_its_episode_runs_again(starter, tmp_path):
    out = tmp_path / "run"
    with started("starter_5", "--out", out, "--jobs", 2) as process:
        wait_until(process, lambda: len(stored(out)) >= 6)
        servers = psutil.Process(process.pid).children(recursive=True)
        assert servers
        for server in servers:
            with suppress(psutil.NoSuchProcess):
                server.kill()
        process.communicate()
    assert len(stored(out)) == 30
    assert sum(record["success"] is None for record in results(out)) <= 2  # one for each job

    assert run("starter_5", out=out).unfinished is None
    assert results(out) == results(starter)


@pytest.mark.full
def test_starter_5_on_two_dask_workers_gives_the_local_report(starter, tmp_path):
    done = handoff_gate("run", "--out", tmp_path / "run", "--scheduler", "local", "--jobs", 2)
    assert done.returncode == 0, done.stderr
    assert results(tmp_path / "run") == results(starter)
    there, here = (report(folder).summary for folder in (tmp_path / "run", starter))
    assert [each["token_ratio"] for each in there["comparisons"]] == [
        each["token_ratio"] for each in here["comparisons"]
    ]
    assert [each["message"] for each in there["findings"]] == [each["message"] for each in here["findings"]]
