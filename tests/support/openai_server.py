"""A loopback stand-in for a hosted model, speaking the OpenAI chat protocol, streamed and not."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from uuid import uuid4

from tests.support.loopback import LoopbackServer


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments); a str is sent as it is
    usage: tuple | None = (100, 30)
    finish_reason: str | None = None


@dataclass
class Fault:
    status: int = 500
    body: str = '{"error": {"message": "planted fault"}}'
    headers: dict = field(default_factory=dict)
    hang: float = 0


class OpenAIServer(LoopbackServer):
    """`respond(request_body)` returns a Reply or a Fault. Use it as a context manager."""

    def __init__(self, respond):
        super().__init__(_Handler)
        self.respond = respond
        self.requests = []
        self.tokens_sent = 0
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.env = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "sk-loopback-secret-key"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(request)
            reply = self.server.respond(request)
            if isinstance(reply, Reply) and reply.usage:
                self.server.tokens_sent += sum(reply.usage)
        if isinstance(reply, Fault):
            self.server.closing.wait(reply.hang)
            self._send(reply.status, reply.body, {"Content-Type": "application/json", **reply.headers})
        elif request.get("stream"):
            events = [f"data: {json.dumps(chunk)}\n\n" for chunk in _chunks(request, reply)]
            self._send(200, "".join(events) + "data: [DONE]\n\n", {"Content-Type": "text/event-stream"})
        else:
            choice = {"index": 0, "message": _message(reply), "finish_reason": _finish(reply)}
            body = _envelope(request, "chat.completion", [choice]) | _usage(reply)
            self._send(200, json.dumps(body), {"Content-Type": "application/json"})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body.encode()), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())


def _chunks(request, reply):
    kind = "chat.completion.chunk"
    yield _envelope(request, kind, [{"index": 0, "delta": _message(reply), "finish_reason": None}])
    yield _envelope(request, kind, [{"index": 0, "delta": {}, "finish_reason": _finish(reply)}])
    if request.get("stream_options", {}).get("include_usage"):  # as the real API: only when asked
        yield _envelope(request, kind, []) | _usage(reply)


def _envelope(request, kind, choices):
    return {"id": uuid4().hex, "object": kind, "created": 0, "model": request["model"], "choices": choices}


def _message(reply):
    calls = [
        {
            "index": index,
            "id": f"call_{uuid4().hex[:12]}",
            "type": "function",
            "function": {"name": name, "arguments": args if isinstance(args, str) else json.dumps(args)},
        }
        for index, (name, args) in enumerate(reply.calls)
    ]
    return {"role": "assistant", "content": reply.text} | ({"tool_calls": calls} if calls else {})


def _finish(reply):
    return reply.finish_reason or ("tool_calls" if reply.calls else "stop")


def _usage(reply):
    if reply.usage is None:
        return {}
    prompt, completion = reply.usage
    total = prompt + completion
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}}
