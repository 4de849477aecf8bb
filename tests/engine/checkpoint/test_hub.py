"""Locating models, against a stand-in for the Hub on a local port."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from paley.checkpoint.containers import weight_files
from paley.checkpoint.hub import locate
from paley.errors import LoadError

COMMIT = "a" * 40
INDEX = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
SMALL = {"config.json": "{}", "trainer_state.json": "{ }", "model.safetensors.index.json": INDEX}
SHARDS = {"one.safetensors": "1", "two.safetensors": "2"}
UNWANTED = {"pytorch_model.bin": "3", "consolidated.safetensors": "4", "onnx/config.json": "5"}
REPOS = {"org/model": SMALL | SHARDS | UNWANTED, "org/gated": SMALL, "org/gguf": {"model.Q4_0.gguf": "6"}}
LOCATE = """
import logging, sys
from paley import LoadError
from paley.checkpoint import hub
logging.basicConfig(level=logging.WARNING)
hub.logger.setLevel(logging.INFO)
hub.PROGRESS_SECONDS = 0
try:
    print(hub.locate(sys.argv[1], sys.argv[2] or None, sys.argv[3], weights=sys.argv[4] == "True"))
except LoadError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        owner, name, kind, revision, *file = [
            *self.path.split("?")[0].removeprefix("/api/models")[1:].split("/"),
            "",
            "",
        ]
        files = REPOS.get(f"{owner}/{name}")
        if files is None:
            self.answer(404, "", "RepoNotFound")
        elif revision not in ("", "main", COMMIT):
            self.answer(404, "", "RevisionNotFound")
        elif kind == "resolve" and name == "gated":
            self.answer(401, "", "GatedRepo")
        elif kind == "resolve":
            self.answer(200, files["/".join(filter(None, file))])
        elif kind == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(text), "oid": digest(text)} for path, text in files.items()
            ]
            self.answer(200, json.dumps(tree))
        else:
            siblings = [{"rfilename": path} for path in files]
            self.answer(200, json.dumps({"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}))

    do_HEAD = do_GET

    def answer(self, status, text, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(text), "ETag": digest(text), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path):
    """The Hub's address is read when its library is imported, so each call is a process of its own."""

    def run(model, revision="", weights=True):
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        command = [sys.executable, "-c", LOCATE, model, revision, str(tmp_path / "cache"), str(weights)]
        done = subprocess.run(command, env={"PATH": os.environ["PATH"], **environment}, capture_output=True, text=True)
        assert done.returncode == 0 and done.stdout.count("\n") == 1, done.stderr
        run.log = done.stderr
        return done.stdout.strip()

    def disconnect():
        server.shutdown()
        server.server_close()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    run.disconnect = disconnect
    yield run
    disconnect()


def test_only_what_is_needed_is_downloaded_and_then_serves_with_no_network(hub):
    folder = Path(hub("org/model", weights=False))
    assert {file.name for file in folder.iterdir()} == SMALL.keys()
    assert hub("org/model") == str(folder)
    assert {file.name: file.read_text() for file in folder.iterdir()} == SMALL | SHARDS
    assert "Downloading org/model: 0 of 0 MiB" in hub.log

    hub.disconnect()
    (folder / "trainer_state.json").unlink()  # transformers would not have fetched it
    assert hub("org/model") == str(folder)
    assert hub("org/other") == "cannot load org/other: it is not in the cache, and the Hub cannot be reached"
    (folder / "two.safetensors").unlink()
    assert hub("org/model").startswith("cannot load org/model")


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("org/unknown", "", "no such model on the Hub"),
        ("org/gated", "", "it is gated"),
        ("org/model", "v9", "it has no revision v9"),
        ("org/gguf", "", "GGUF"),
        ("two words", "", "neither a folder nor a Hub id"),
    ],
)
def test_each_failure_is_one_line_with_its_cause(hub, model, revision, message):
    assert message in hub(model, revision)


@pytest.mark.parametrize(
    ("file", "named", "message"),
    [
        ("model.gguf", "", "GGUF"),
        ("model.gguf", "model.gguf", "GGUF"),
        ("q4.uqff", "", "UQFF"),
        ("model.safetensors", "model.safetensors", "name the model's folder"),
        ("config.json", "absent", "does not exist"),
        ("config.json", "", "holds no weights"),
    ],
)
def test_local_mistakes(tmp_path, file, named, message):
    (tmp_path / file).touch()
    with pytest.raises(LoadError, match=message):
        weight_files(locate(str(tmp_path / named)))


def test_an_index_names_only_files_in_its_folder(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(LoadError, match="files in its folder"):
        weight_files(tmp_path)
