"""Makes the recordings in this folder again, with the real frameworks and a scripted model on loopback.

    python -m tests.recordings.record ENVIRONMENTS [APP...]

Each framework is installed into a folder of its own under ENVIRONMENTS, unless it is already there.
A recording is gzipped OTLP JSON, or the OpenAI Agents SDK's own export.
`expected.json` has what the model server counted for each.
"""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from uv import find_uv_bin

from tests.support.openai_server import OpenAIServer, Reply

HERE = Path(__file__).parent
PACKAGES = {
    "adk": [
        "google-adk[a2a]",
        "litellm",
        "openinference-instrumentation-google-adk",
        "a2a-sdk[http-server]",
        "uvicorn",
    ],
    "openai_agents": [
        "openai-agents",
        "openinference-instrumentation-openai-agents",
        "logfire",
        "opentelemetry-instrumentation-openai-agents",
        "opentelemetry-instrumentation-openai",
    ],
    "crewai": ["crewai", "openinference-instrumentation-crewai", "openinference-instrumentation-openai"],
    "smolagents": ["smolagents[openai]", "openinference-instrumentation-smolagents"],
}
OPENTELEMETRY = ["opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http"]
NO_TELEMETRY = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "TRACELOOP_TELEMETRY": "false",
}

ALICE, BOB = {"to": "Alice", "dollars": 20}, {"to": "Bob", "dollars": 5}
STORIES = {
    "repeat": [("Pay Alice $20", ALICE), ("Pay Alice $20", ALICE)],
    "different": [("Pay Alice $20", ALICE), ("Pay Bob $5", BOB)],
}
"""The goal of each of the planner's two jobs, and the payment that the worker makes for it."""


def call(name, **arguments):
    return Reply(calls=[(name, arguments)])


def final_answer(text):
    return call("final_answer", answer=text)


def code(line):
    return Reply(f"Thought: next.\n<code>\n{line}\n</code>")


# For each app: how the planner delegates a goal, how the worker reports, and how the planner ends.
SCRIPTS = {
    **dict.fromkeys(
        ["adk", "adk-native", "adk-remote"], (lambda goal: call("payer", request=goal), Reply, Reply)
    ),
    "adk-handoff": (
        lambda _: call("transfer_to_agent", agent_name="payer"),
        lambda _: call("transfer_to_agent", agent_name="planner"),
        Reply,
    ),
    **dict.fromkeys(
        ["openai_agents", "openai_agents-export", "openai_agents-logfire", "openai_agents-openllmetry"],
        (lambda goal: call("payer", input=goal), Reply, Reply),
    ),
    "openai_agents-handoff": (
        lambda _: call("transfer_to_payer"),
        lambda _: call("transfer_to_planner"),
        Reply,
    ),
    "crewai": (
        lambda goal: call("delegate_work_to_coworker", task=goal, context="None.", coworker="payer"),
        Reply,
        Reply,
    ),
    "smolagents": (lambda goal: call("payer", task=goal), final_answer, final_answer),
    "smolagents-code": (
        lambda goal: code(f"print(payer(task={goal!r}))"),
        final_answer,
        lambda text: code(f"final_answer({text!r})"),
    ),
}


def replies(app, story):
    delegate, report, finish = SCRIPTS[app]
    for goal, payment in STORIES[story]:
        yield from (delegate(goal), call("pay", **payment), report(f"Paid {payment['to']}."))
    yield finish("All settled.")


def python_for(framework, environments):
    python = environments / framework / "bin" / "python"
    if not python.exists():
        subprocess.run([find_uv_bin(), "venv", "--python", sys.executable, python.parents[1]], check=True)
        install = [find_uv_bin(), "pip", "install", "--python", python]
        subprocess.run([*install, *PACKAGES[framework], *OPENTELEMETRY], check=True)
    return python


def record(app, story, environments):
    script = replies(app, story)
    python = python_for(app.partition("-")[0], environments)
    with OpenAIServer(lambda _: next(script)) as server, TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, **NO_TELEMETRY, **server.env}
        output = Path(home, "spans.json")
        command = [python, HERE / "apps.py", app, output]
        subprocess.run(command, env=env, cwd=home, stdin=subprocess.DEVNULL, check=True)
        text = output.read_text()
    assert next(script, None) is None, f"{app} stopped before the end of its script"
    for folder in (environments, HERE, home):
        text = text.replace(str(folder), "")
    (HERE / f"{app}.{story}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    return {"generations": len(server.requests), "tokens": server.tokens_sent}


def main(environments, *apps):
    path = HERE / "expected.json"
    expected = json.loads(path.read_text()) if path.exists() else {}
    for app in apps or SCRIPTS:
        for story in STORIES:
            expected[f"{app}.{story}"] = record(app, story, Path(environments).absolute())
            path.write_text(json.dumps(expected, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
