"""As much of the Hub as an upload needs, on the loopback interface."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER = {"name": "lab", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": "write"}}}
TOKENS = {"writes": USER, "reads": USER | {"auth": {"accessToken": {"role": "read"}}}}


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            hub.received += 1
            return self.answer({})
        user = TOKENS.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if user is None:
            return self.answer({"error": "Invalid credentials"}, 401)
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return self.answer(user)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repositories[name] = {"private": is_private(asked), "files": {}}
            return self.answer({"url": f"{hub.address}/{name}"})
        name, action = re.match(
            r"/(?:api/models/)?([^/]+/[^/]+?)(?:\.git)?(?:/(\w+).*)?$", path
        ).groups()
        if (repository := hub.repositories.get(name)) is None:
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        return getattr(self, f"on_{action}")(repository, body)

    do_GET = do_POST = do_PUT = handle_any

    def on_tree(self, repository, _):
        def entry(name, data):
            oid = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
            return {"type": "file", "path": name, "size": len(data), "oid": oid}

        self.answer([entry(*item) for item in repository["files"].items()])

    def on_preupload(self, _, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {p: "lfs" if p.endswith(".safetensors") else "regular" for p in paths}
        files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        self.answer({"files": files})

    def on_info(self, _, body):
        objects = json.loads(body)["objects"]
        for one in (one for one in objects if one["oid"] not in self.server.blobs):
            one["actions"] = {"upload": {"href": f"{self.server.address}/blobs/{one['oid']}"}}
        self.answer({"transfer": "basic", "objects": objects})

    def on_commit(self, repository, body):
        if self.server.refuses_commits:
            return self.answer({"error": "Try again later"}, 400)
        for line in map(json.loads, body.splitlines()):
            files, value = repository["files"], line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return self.answer(
            {"commitUrl": f"{self.server.address}/a/b/commit/c", "commitOid": "c" * 40}
        )

    def on_settings(self, repository, body):
        repository["private"] = is_private(json.loads(body))
        self.answer({})

    def answer(self, document, status=200, headers=None):
        body = json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def is_private(asked):
    return asked.get("private", asked.get("visibility") == "private")


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.address = f"http://127.0.0.1:{hub.server_port}"
        hub.repositories, hub.blobs, hub.received, hub.refuses_commits = {}, {}, 0, False
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
