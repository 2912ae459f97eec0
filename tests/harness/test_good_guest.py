"""A run shares its process with the user's app, and leaves that process as it found it."""

import json
import os
import subprocess
import sys

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langfuse import Langfuse
from langfuse._client.resource_manager import LangfuseResourceManager
from langfuse.langchain import CallbackHandler
from opentelemetry.sdk.trace import TracerProvider

from handoff_gate_evals import InputError
from handoff_gate_harness import compare, compat, run
from tests.support.langfuse_server import LangfuseServer
from tests.support.toy import IMPORTABLE, PLANNERS, cohort_file

WHAT_A_RUN_CHANGES = """
import gc, os, re, signal, sys
import httpx, langchain_openai, langfuse.langchain
import handoff_gate_harness.api

def is_ours(value):
    return type(value) is type(is_ours) and "handoff_gate" in value.__code__.co_filename

def patches():
    theirs = [m for name, m in list(sys.modules.items()) if not re.match("handoff_gate|tests|__", name)]
    classes = [kind for m in theirs for kind in vars(m).values() if issubclass(type(kind), type)]
    owners = [*theirs, *(kind for kind in classes if not str(kind.__module__).startswith("handoff_gate"))]
    return {f"{o.__name__}.{name}" for o in owners for name, value in vars(o).items() if is_ours(value)}

def state():
    return patches(), dict(os.environ), signal.getsignal(signal.SIGURG), gc.get_threshold(), sys.stdout.write

from tests.support import toy
before, during, pay = state(), set(), toy.Bank.judge
async def judge(self, answer):
    during.update(patches())
    return await pay(self, answer)
toy.Bank.judge = judge
handoff_gate_harness.api.run(sys.argv[1], out=sys.argv[2], arms=["gated"])
assert {"BaseChatModel.stream", "ThreadPoolExecutor.submit"} <= during, during
assert state() == before, (state()[0], before[0])

own = langfuse.Langfuse(public_key="the-apps-own", secret_key="unused", base_url="http://127.0.0.1:9")
assert langfuse.get_client().api is own.api
"""


@pytest.mark.full
def test_nothing_of_another_package_is_still_patched_after_a_run(tmp_path):
    """In a process of its own, where no earlier run can have left anything."""
    cohort = cohort_file(tmp_path, PLANNERS, count=1)
    command = [sys.executable, "-c", WHAT_A_RUN_CHANGES, cohort, tmp_path / "run"]
    done = subprocess.run(command, env=os.environ | IMPORTABLE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_target_that_has_moved_is_named_and_the_other_patches_are_undone(tmp_path, monkeypatch):
    monkeypatch.delattr(BaseChatModel, "_agenerate_with_cache")
    before = dict(vars(BaseChatModel))
    with pytest.raises(InputError, match=r"BaseChatModel._agenerate_with_cache.*earlier langchain_core"):
        run(cohort_file(tmp_path, count=1), out=tmp_path / "run")
    assert dict(vars(BaseChatModel)) == before


def test_a_patch_that_somebody_else_lays_over_ours_stays(monkeypatch):
    monkeypatch.setattr(BaseChatModel, "stream", BaseChatModel.stream)  # so that it is restored afterwards
    with compat.patching():
        compat.divert_models(lambda model: None)
        BaseChatModel.stream = print
    assert BaseChatModel.stream is print


TRACED_APP = """
from dotenv import load_dotenv
load_dotenv(override=True)
from langchain.agents import create_agent
from langfuse.langchain import CallbackHandler
from threading import Thread
from langchain_core.runnables import RunnableLambda
def in_a_thread_with_no_context() -> str:
    "Look."
    (thread := Thread(target=RunnableLambda(str).invoke, args=["aside"])).start()
    thread.join()
    return "240"
graph = create_agent("openai:m", [in_a_thread_with_no_context]).with_config(callbacks=[CallbackHandler()])
"""
RUN_TWICE = """
import json, sys
{first}
from handoff_gate_harness import run
for out in ("first", "second"):
    assert run("c.toml", out=out).unfinished is None
print(json.dumps(run("c.toml", dry_run=True).preview.destinations))
"""


@pytest.fixture
def traced(project):
    """Plays an app whose `.env` points Langfuse and LangSmith at a server. Returns what the dry run names."""

    def play(server, first="", shell=(), app=TRACED_APP):
        settings = server.env | {"LANGSMITH_TRACING": "true", "LANGSMITH_ENDPOINT": server.url}
        settings |= {"LANGSMITH_API_KEY": "made-up-key", "LANGFUSE_TRACING_ENVIRONMENT": "production"}
        (project.folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        cohort = 'suite = "cases.csv"\narms.a.graph = "./app.py:graph"'
        project.write(
            app_py=app, cases_csv="input,expected\nGo,240", c_toml=cohort, go_py=RUN_TWICE.format(first=first)
        )
        env = os.environ | dict(shell)
        said = subprocess.check_output([sys.executable, "go.py"], cwd=project.folder, env=env, text=True)
        return " ".join(json.loads(said))

    return play


@pytest.mark.full
@pytest.mark.parametrize(
    "first", ["", "import dotenv; dotenv.load_dotenv()"], ids=["by the app", "beforehand"]
)
def test_an_apps_env_file_switches_on_no_upload_whenever_it_is_loaded(traced, first):
    with LangfuseServer() as server:
        named = traced(server, first)
    assert (server.exchanges, "Lang" in named, "the model openai:m, at http://127" in named) == (
        [],
        False,
        True,
    )


def test_a_langfuse_client_that_was_made_before_the_run_uploads_only_what_is_not_the_runs(project):
    with LangfuseServer() as server:
        provider, key = TracerProvider(), f"made-before-{server.url}"
        client = Langfuse(public_key=key, secret_key="unused", base_url=server.url, tracer_provider=provider)

        def look() -> str:
            "Look."
            picture = "data:image/png;base64,iVBORw0KGgo="
            with client.start_as_current_observation(name="look", input={"picture": picture}) as span:
                span.score(name="looked", value=1)
            return "240"

        graph = create_agent("openai:m", [look]).with_config(callbacks=[CallbackHandler(public_key=key)])
        try:
            compare({"a": graph}, [{"input": "Go", "expected": "240"}], out=project.folder / "run").require()
            client.flush()
            assert server.exchanges == []
            client.start_observation(name="the app's own work").end()
            client.flush()
            assert server.exchanges
        finally:
            client.shutdown()
            LangfuseResourceManager._instances.pop(key)


@pytest.mark.full
def test_keys_in_the_shell_do_and_the_dry_run_says_where_to(traced):
    with LangfuseServer() as server:
        app = TRACED_APP.replace(".with_config(callbacks=[CallbackHandler()])", "")
        named = traced(server, shell=server.env | {"LANGSMITH_TRACING": "true"}, app=app)
    assert f"Langfuse, at {server.url}, in the environment default" in named
    assert f"LangSmith, at {server.url}" in named
    assert {score["environment"] for score in server.scores.values()} == {"default"}
    assert any("/runs" in exchange.path for exchange in server.exchanges)
