"""A loopback stand-in for the Hugging Face Hub, serving one folder as one dataset to the real client."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from tests.support.loopback import LoopbackServer

COMMIT = "c0ffee" * 6 + "0000"


class HubServer(LoopbackServer):
    """Use it as a context manager, and give `env` to a child process: the client reads it on import."""

    def __init__(self, name, folder, home):
        super().__init__(_Handler)
        self.name = name
        files = (path for path in folder.rglob("*") if path.is_file())
        self.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.downloads = []
        self.down = False
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, hub = urlsplit(self.path).path, self.server
        api, files = f"/api/datasets/{hub.name}", f"/datasets/{hub.name}/resolve/{COMMIT}/"
        if hub.down:
            self._send(503, b"{}")
        elif path in (api, f"{api}/revision/main", f"{api}/revision/{COMMIT}"):
            siblings = [{"rfilename": name} for name in hub.files]
            self._send(200, json.dumps({"id": hub.name, "sha": COMMIT, "siblings": siblings}).encode())
        elif path.startswith(f"{api}/tree/"):
            tree = [{"type": "file", "path": n, "size": len(b), "oid": _oid(b)} for n, b in hub.files.items()]
            self._send(200, json.dumps(tree).encode())
        elif (name := path.removeprefix(files)) in hub.files:
            if self.command == "GET":
                hub.downloads.append(name)
            self._send(200, hub.files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{_oid(hub.files[name])}"'})
        else:
            code = "RevisionNotFound" if path.startswith(f"{api}/") else "RepoNotFound"
            self._send(404, b"{}", {"X-Error-Code": code})

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _oid(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
