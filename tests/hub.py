"""As much of the Hugging Face Hub as an upload needs, on localhost."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "right"


class Hub(ThreadingHTTPServer):
    """Holds one repository. A commit waits for `is_open`, takes `delay` seconds, and is refused if `is_full`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created, self.commits, self.files = [], [], {}
        self.delay, self.is_full = 0, False
        self.is_open = threading.Event()
        self.is_open.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def download(self, folder):
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            hub.created.append(request)
            return self._reply({"url": f"{hub.url}/{request.get('organization') or 'me'}/{request['name']}"})
        if "/preupload/" in self.path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self._reply({"files": files})
        if "/commit/" not in self.path:
            return self._reply({})
        hub.is_open.wait()
        time.sleep(hub.delay)
        if hub.is_full:
            return self._reply({"error": "Storage is full"}, 403)
        header, *files = (json.loads(line)["value"] for line in body.splitlines())
        hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        repository, revision = self.path.removeprefix("/api/models/").split("/commit/")
        hub.commits.append((revision, header["summary"]))
        return self._reply({"commitUrl": f"{hub.url}/{repository}/commit/{len(hub.commits)}", "commitOid": "0" * 40})

    def _reply(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
