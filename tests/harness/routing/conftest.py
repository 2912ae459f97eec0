import json
import sys
from contextlib import ExitStack

import pytest

from tests.support.openai_server import OpenAIServer, Reply
from tests.support.routing_example import tables, write_json_lines


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Runs without `out` write under the working directory, and loading a router extends the path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def tiny(tmp_path):
    """One workflow of two steps, and its three decisions."""
    return write_json_lines(tmp_path / "tiny", tables([("release", "test")]))


@pytest.fixture
def model_server(monkeypatch):
    """Starts a loopback model. `answer(observation, request)` returns text, an object, a Reply or a Fault."""

    def start(answer):
        def respond(request):
            prompt = next(message["content"] for message in request["messages"] if message["role"] == "user")
            observation = json.JSONDecoder().raw_decode(prompt)[0] if prompt.startswith("{") else None
            said = answer(observation, request)
            said = json.dumps(said) if isinstance(said, dict) else said
            return Reply(said) if isinstance(said, str) else said

        server = servers.enter_context(OpenAIServer(respond))
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return server

    with ExitStack() as servers:
        yield start
