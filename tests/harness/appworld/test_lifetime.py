"""However the command ends, no server and no folder of a server is left."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.appworld import wait_until_gone
from tests.support.command import COMMAND, heed_ctrl_c

pytestmark = pytest.mark.full


def appworld_processes(command, count):
    while command.poll() is None:
        found = [each for each in command.children(recursive=True) if "server.py" in _command_line(each)]
        if len(found) >= count:
            return found
        time.sleep(0.05)
    pytest.fail("the command ended before it had started its servers")


def _command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


@pytest.mark.parametrize(
    ("ending", "processes"),
    [(signal.SIGINT, 3), (signal.SIGKILL, 3), (signal.SIGKILL, 1)],
    ids=["Ctrl-C with two servers", "kill -9 with two servers", "kill -9 while AppWorld loads"],
)
def test_no_server_outlives_the_command(starter_root, tmp_path, ending, processes):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    with psutil.Popen(
        [COMMAND, "run", "--jobs", "2", "--repeats", "100"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary)},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=heed_ctrl_c,
    ) as command:
        try:
            servers = appworld_processes(command, processes)
        finally:
            os.killpg(command.pid, ending)  # as a terminal does
    wait_until_gone(servers)
    assert list(temporary.iterdir()) == []
