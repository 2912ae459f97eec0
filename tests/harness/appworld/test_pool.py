"""Servers are reused, recycled, replaced, and seen by nobody else."""

import asyncio
import os
import signal
import socket
import stat
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest

from handoff_gate_harness.errors import InfrastructureError
from handoff_gate_harness.suites.appworld import pool as pools
from handoff_gate_harness.suites.appworld.pool import Pool
from tests.support.appworld import call, log_in, play, wait_until_gone

pytestmark = pytest.mark.full


@pytest.fixture
def pool(suite):
    return suite._starter_world.pool


@pytest.fixture
def own_pool(python, starter_root):
    pool = Pool(python, starter_root)
    yield pool
    pool.close()


async def served_by(pool):
    async with pool.open("recipe_1") as server:
        assert "My sister" in server.instruction
        return psutil.Process(server.pid)


def kill(*processes):
    for process in processes:
        process.kill()
    wait_until_gone(processes)


async def test_a_server_is_reused_until_it_is_worn(pool, monkeypatch):
    monkeypatch.setattr(pools, "EPISODES_PER_SERVER", 10**6)
    first = await served_by(pool)
    monkeypatch.setattr(pools, "EPISODES_PER_SERVER", 2)
    assert await served_by(pool) == first
    wait_until_gone([first])
    assert await served_by(pool) != first


async def test_tasks_that_are_open_at_once_share_nothing(open_task):
    async with AsyncExitStack() as stack:
        *busy, idle = [await stack.enter_async_context(open_task("payback_1")) for _ in range(3)]
        await asyncio.gather(*(play(environment, "payback_1") for environment in busy))
        verdicts = await asyncio.gather(*(environment.judge(None) for environment in (*busy, idle)))
    assert [verdict.success for verdict in verdicts] == [True, True, False]


async def test_a_server_that_dies_while_idle_is_replaced_unseen(pool):
    dead = await served_by(pool)
    kill(dead)
    assert await served_by(pool) != dead


async def test_a_server_that_dies_in_an_episode_gives_no_verdict_and_is_replaced(open_task):
    async with open_task("recipe_1") as environment:
        kill(psutil.Process(environment.server.pid))
        with pytest.raises(InfrastructureError, match="its process died"):
            await call(environment, "supervisor__show_profile")
        with pytest.raises(InfrastructureError, match="its process died"):
            await environment.judge(None)
    async with open_task("recipe_1") as environment:
        assert (await environment.judge(None)).num_tests == 5


async def test_a_server_that_hangs_is_killed(open_task, monkeypatch):
    async with open_task("recipe_1") as environment:
        hung = psutil.Process(environment.server.pid)
        hung.suspend()
        monkeypatch.setattr(pools, "REPLY_SECONDS", 0.1)
        with pytest.raises(InfrastructureError, match="no answer"):
            await environment.judge(None)
    wait_until_gone([hung])


async def test_a_cancelled_call_does_not_pass_its_reply_to_the_next(open_task):
    async with open_task("recipe_1") as environment:
        token = await log_in(environment, "simple_note")
        server = psutil.Process(environment.server.pid)
        server.suspend()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call(environment, "simple_note__search_notes", access_token=token), 0.2)
        server.resume()
        assert (await call(environment, "supervisor__show_profile"))["first_name"] == "Maya"


async def test_only_this_user_can_reach_a_server(pool):
    server = await served_by(pool)
    launcher = pool.launcher()
    assert stat.S_IMODE(launcher.folder.stat().st_mode) == 0o700
    assert (launcher.folder / "socket").is_socket()
    assert server.net_connections("inet") == server.parent().net_connections("inet") == []


async def test_a_task_that_cannot_be_opened_is_named(pool):
    with pytest.raises(InfrastructureError, match="absent_1"):
        await pool.open("absent_1").__aenter__()
    await served_by(pool)


async def test_a_dead_launcher_is_replaced_and_closing_leaves_nothing(pool):
    first, folder = await served_by(pool), pool.launcher().folder
    os.killpg(first.ppid(), signal.SIGKILL)
    second = await served_by(pool)
    assert pool.launcher().folder != folder
    left, folders = [second, second.parent()], [folder, pool.launcher().folder]

    pool.close()
    wait_until_gone(left)
    assert [folder for folder in folders if folder.exists()] == []


async def test_a_launcher_that_is_slow_to_die_is_not_asked_twice(own_pool, monkeypatch):
    """A killed process still takes connections while its memory is freed, and ends some time after."""
    server = await served_by(own_pool)
    launcher, process = own_pool.launcher(), server.parent()
    kill(server)
    process.suspend()
    connect = launcher.connect

    def connect_and_die():
        connected = connect()
        process.kill()
        return connected

    with monkeypatch.context() as patch:
        patch.setattr(launcher, "connect", connect_and_die)
        patch.setattr(launcher.process, "poll", lambda: None)
        assert (await served_by(own_pool)).parent() != process


async def test_with_no_fork_and_no_unix_socket_a_server_is_on_loopback(own_pool, tmp_path, monkeypatch):
    too_long_for_a_socket = tmp_path / ("memory " * 15).strip()
    too_long_for_a_socket.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(too_long_for_a_socket))
    monkeypatch.setattr(pools, "CAN_FORK", False)
    server = await served_by(own_pool)
    assert server.parent() == psutil.Process()
    assert {each.laddr.ip for each in server.net_connections("inet")} == {"127.0.0.1"}
    assert await served_by(own_pool) == server
    own_pool.close()
    wait_until_gone([server])


async def test_a_connection_without_the_secret_is_closed(pool):
    await served_by(pool)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(pool.launcher().folder / "socket"))
        connection.sendall(b'["open", {"task": "recipe_1"}]\n')
        assert connection.recv(100) == b""


async def test_a_server_that_cannot_start_says_why(starter_root):
    pool = Pool(Path(sys.executable), starter_root)  # our own environment, which has no AppWorld
    with pytest.raises(InfrastructureError, match=r"did not start.*No module named 'appworld'"):
        await served_by(pool)
    pool.close()
