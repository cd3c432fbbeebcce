"""As much of the Hub as a download and an upload need, on the loopback interface."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ORGS = [{"name": "team"}, {"name": "former", "roleInOrg": "no_access"}]
USER = {"name": "lab", "orgs": ORGS, "auth": {"accessToken": {"role": "write"}}}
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
            if hub.refuses_to_create:
                return self.answer({"error": "No more today"}, 400, {"X-Request-Id": "r1"})
            hub.repositories[name] = {"private": is_private(asked), "files": {}}
            return self.answer({"url": f"{hub.address}/{name}"})
        name, action = re.match(
            r"/(?:api/models/)?([^/]+/[^/]+?)(?:\.git)?(?:/(\w+).*)?$", path
        ).groups()
        self.name = next((n for n in hub.repositories if n.lower() == name.lower()), None)
        if (repository := hub.repositories.get(self.name)) is None:
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        return getattr(self, f"on_{action or 'revision'}")(repository, body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def on_revision(self, repository, _):
        facts = {"private": repository["private"], "gated": repository.get("gated", False)}
        self.answer({"id": self.name, "sha": commit_of(repository), **facts})

    def on_resolve(self, repository, _):
        data = repository["files"][self.path.partition("?")[0].split("/", 5)[5]]
        self.answer(data, 200, {"X-Repo-Commit": commit_of(repository), "ETag": git_id(data)})

    def on_tree(self, repository, _):
        def entry(name, data):
            found = {"type": "file", "path": name, "size": len(data), "oid": git_id(data)}
            large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}
            return found | ({"lfs": large, "oid": "0" * 40} if ".safet" in name[-12:] else {})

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

    def answer(self, document, status=200, headers=None):
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def git_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def commit_of(repository):
    return git_id(repr(sorted((n, git_id(d)) for n, d in repository["files"].items())).encode())


def is_private(asked):
    return asked.get("private", asked.get("visibility") == "private")


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.address = f"http://127.0.0.1:{hub.server_port}"
        hub.repositories, hub.blobs, hub.received, hub.refuses_commits = {}, {}, 0, False
        hub.refuses_to_create = False
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
