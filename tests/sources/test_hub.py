"""The real hub client, against a small hub on the loopback interface."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard, constants, snapshot_download

from distq.checkpoint.provenance import read_provenance
from distq.errors import DistqError
from distq.settings import QuantizeSettings
from distq.sources import hub as downloads
from distq.sources.locating import locate, locate_source
from tests import tiny

NAME = "lab/tiny"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, (*_, kind, revision) = self.server.files, self.path.partition("?")[0].split("/")
        if "/resolve/" in self.path:
            commit, _, name = self.path.partition("/resolve/")[2].partition("/")
            if self.server.gated:
                return self.answer(b"", 401, {"X-Error-Code": "GatedRepo"})
            self.server.fetched.add(name)
            tag = hashlib.sha1(files[name]).hexdigest()
            return self.answer(files[name], 200, {"X-Repo-Commit": commit, "ETag": tag})
        if kind == "tree":
            found = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
        elif revision in COMMITS:
            found = {"id": NAME, "sha": COMMITS[revision]}
        else:
            return self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        return self.answer(json.dumps(found).encode(), 200, {})

    do_HEAD = do_GET

    def answer(self, body, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path_factory, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched, server.gated = tiny.contents(llama), set(), False
        server.files["README.md"] = b"---\nlicense: apache-2.0\n---\nA model."
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("cache")),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_pinned_revision_is_recorded_and_only_its_weights_are_fetched(hub, quantize):
    hub.files |= {"consolidated.safetensors": b"1", "pytorch_model.bin": b"2", "onnx/a.json": b"3"}
    hub.files["weights.00.safetensors"] = weights = hub.files.pop("model.safetensors")
    assert locate(NAME, "v1").bytes_to_download() == len(weights)
    assert "weights.00.safetensors" not in hub.fetched

    out, _ = quantize(NAME, "--revision", "v1", "--preset", "nearest")
    assert locate(NAME, "v1").bytes_to_download() == 0
    assert hub.fetched.isdisjoint({"consolidated.safetensors", "pytorch_model.bin", "onnx/a.json"})
    assert (read_provenance(out).source, read_provenance(out).revision) == (NAME, COMMITS["v1"])
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == (NAME, "quantized")
    assert card.data.license == "apache-2.0"
    assert f"--model={NAME} --revision={COMMITS['v1']}" in card.text


def test_a_cache_that_another_tool_filled_serves_offline(hub, quantize, monkeypatch):
    snapshot_download(NAME, allow_patterns=["*.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DistqError, match="not all in the hub's cache"):
        locate_source(QuantizeSettings(model=NAME))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    snapshot_download(NAME, allow_patterns=["model*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    out, _ = quantize(NAME, "--preset", "nearest")
    assert "none was found" in (out / "README.md").read_text()


def test_a_slow_download_shows_its_progress(hub, monkeypatch, capsys):
    monkeypatch.setattr(downloads, "_QUIET_SECONDS", 1000)
    folder = locate(NAME)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(downloads, "_QUIET_SECONDS", 0)
    folder.fetch_weights()
    err = capsys.readouterr().err
    assert "Downloading: 100%" in err and err.endswith("\n") and "\x1b" not in err


def as_pickle(hub):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")


@pytest.mark.parametrize(
    ("change", "revision", "said"),
    [
        (lambda hub: setattr(hub, "gated", True), None, "is gated"),
        (lambda hub: None, "v2", "no revision v2"),
        (as_pickle, None, "only as PyTorch's pickles"),
        (lambda hub: setattr(hub, "files", {"README.md": b".", "q4.gguf": b"."}), None, "as GGUF"),
    ],
)
def test_a_repository_is_refused_before_its_weights_are_fetched(
    hub, monkeypatch, change, revision, said
):
    monkeypatch.setitem(sys.modules, "torch", None)  # as without the extra `pickles`
    change(hub)
    with pytest.raises(DistqError, match=said):
        locate_source(QuantizeSettings(model=NAME, revision=revision))
    assert not any(name.endswith((".safetensors", ".bin", ".gguf")) for name in hub.fetched)
