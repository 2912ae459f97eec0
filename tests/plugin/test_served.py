"""The slim package in environments of its own: under `langgraph dev`, and at its lower bounds."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import httpx
import pytest
from uv import find_uv_bin

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
}


def environment(folder, *requirements):
    subprocess.run([find_uv_bin(), "venv", "--quiet", "--python", sys.executable, folder], check=True)
    install = [find_uv_bin(), "pip", "install", "--quiet", "--python", folder / "bin" / "python"]
    subprocess.run([*install, "--editable", ROOT / "plugin", *requirements], check=True, cwd=folder)
    return folder / "bin"


@pytest.fixture
def server(tmp_path):
    programs = environment(tmp_path / "env", "langgraph-cli[inmem]==0.4.40", "langgraph-api==0.16.7")
    (app := tmp_path / "app").mkdir()
    (app / "app.py").write_text((Path(__file__).parent / "served_app.py").read_text())
    (app / "langgraph.json").write_text(
        json.dumps({"dependencies": ["."], "graphs": {"app": "./app.py:make_graph"}})
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        programs / "langgraph",
        "dev",
        "--no-browser",
        "--no-reload",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with (
        subprocess.Popen(command, cwd=app, env=os.environ | OFFLINE, start_new_session=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            while not is_up(client):
                assert process.poll() is None, "langgraph dev did not start"
                time.sleep(0.2)
            yield client
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def is_up(client):
    try:
        return client.get("/ok").is_success
    except httpx.TransportError:
        return False


def test_under_langgraph_dev_no_call_blocks_and_each_turn_pays_once(server):
    """The server fails a run in which anything blocks its event loop."""
    thread = server.post("/threads", json={}).json()["thread_id"]

    def last_words(**given):
        state = server.post(f"/threads/{thread}/runs/wait", json={"assistant_id": "app", **given}).json()
        assert "__error__" not in state
        return state["messages"][-1]["content"]

    for turn in (1, 2):
        paid = ", ".join(["pay Alice", "pay Bob"] * turn)
        assert last_words(input={"messages": [{"role": "user", "content": "Pay Alice and Bob."}]}) == paid
        assert last_words(command={"resume": "yes"}) == paid


def test_the_gates_tests_pass_at_its_lower_bounds(tmp_path):
    declared = tomllib.loads((ROOT / "plugin" / "pyproject.toml").read_text())["project"]["dependencies"]
    tools = ["pytest", "pytest-asyncio", "pytest-timeout", "hypothesis", "uv"]
    tools += ["langgraph-checkpoint-sqlite", "langgraph-supervisor", "langgraph-swarm"]
    programs = environment(tmp_path / "env", *(each.replace(">=", "==") for each in declared), *tools)
    tests = sorted((ROOT / "tests" / "plugin").glob("test_*.py"))
    # deepagents needs a newer pydantic than the gate does.
    files = [path for path in tests if "\nfrom deepagents" not in path.read_text()]
    options = ["--quiet", "-p", "no:cacheprovider", "-m", "not full"]
    options += ["-p", "no:tests.support.projects"]  # That plugin needs the whole product.
    subprocess.run([programs / "python", "-m", "pytest", *options, *files], check=True, cwd=ROOT)
