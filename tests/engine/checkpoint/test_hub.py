"""Models on the Hub, against a stand-in for it on a local port."""

import hashlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

from paley.checkpoint import Checkpoint
from paley.checkpoint.peft import read_adapter
from paley.errors import LoadError
from paley.models import load_model
from paley.options import EngineOptions
from tests import tiny
from tests.engine.formats.oracle import OPS

COMMIT = "a" * 40
INDEX = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
SMALL = {"config.json": "{}", "trainer_state.json": "{ }", "model.safetensors.index.json": INDEX}
SHARDS = {"one.safetensors": "1", "two.safetensors": "2"}
UNWANTED = {"pytorch_model.bin": "3", "consolidated.safetensors": "4", "onnx/config.json": "5"}
GGUF_PARTS = {"Q8_0/m-Q8_0-00001-of-00002.gguf": "7", "Q8_0/m-Q8_0-00002-of-00002.gguf": "8"}
GGUFS = {"m-Q4_K_M.gguf": "6", "m-Q4_K_S.gguf": "9", "mmproj-Q8_0.gguf": "0", "config.json": "{}"} | GGUF_PARTS
REPOS = {"org/model": SMALL | SHARDS | UNWANTED | {"README.md": "a"}, "org/gated": SMALL, "org/gguf": GGUFS}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        owner, name, kind, revision, *file = [
            *self.path.split("?")[0].removeprefix("/api/models")[1:].split("/"),
            "",
            "",
        ]
        files = self.server.repos.get(f"{owner}/{name}")
        if files is None:
            self.answer(404, "", "RepoNotFound")
        elif revision not in ("", "main", self.server.commit):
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
            self.answer(200, json.dumps({"id": f"{owner}/{name}", "sha": self.server.commit, "siblings": siblings}))

    do_HEAD = do_GET

    def answer(self, status, text, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(text), "ETag": digest(text), "X-Error-Code": error}
        headers["X-Repo-Commit"] = self.server.commit
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class StandIn(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Hub)
        self.cache = cache
        self.repos = dict(REPOS)
        self.commit = COMMIT

    def open(self, model, revision=None, **options):
        return Checkpoint.open(EngineOptions(model, revision=revision, download_dir=str(self.cache), **options))

    def push(self, files):
        self.repos["org/model"] = self.repos["org/model"] | files
        self.commit = "b" * 40

    def disconnect(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = StandIn(tmp_path / "cache")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    # The library reads its variables when it is imported.
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.disconnect()


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("*") if file.is_file()}


def weights(checkpoint):
    return [file.read_text() for file in checkpoint.files]


def test_only_what_is_needed_is_downloaded_and_then_serves_with_no_network(hub, caplog, monkeypatch):
    monkeypatch.setattr("paley.checkpoint.hub.PROGRESS_SECONDS", 0)
    folder = hub.open("org/model").folder
    assert contents(folder) == SMALL
    with caplog.at_level(logging.INFO, "paley"):
        assert hub.open("org/model").files == [folder / name for name in SHARDS]
    assert contents(folder) == SMALL | SHARDS
    assert "Downloading org/model: 0 of 0 MiB" in caplog.text

    hub.disconnect()
    (folder / "trainer_state.json").unlink()  # transformers would not have fetched it
    assert hub.open("org/model").files == hub.open("org/model", COMMIT).files == [folder / name for name in SHARDS]
    with pytest.raises(LoadError, match="cannot load org/other: it is not in the cache, and the Hub cannot be reached"):
        hub.open("org/other")
    (folder / "two.safetensors").unlink()
    with pytest.raises(LoadError, match="cannot load org/model"):
        weights(hub.open("org/model"))


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("org/unknown", None, "no such model on the Hub"),
        ("org/gated", None, "it is gated"),
        ("org/model", "v9", "it has no revision v9"),
        ("org/gguf", None, "several models.*m-Q8_0, m-Q4_K_M, m-Q4_K_S"),
        ("org/gguf:Q5_0", None, "matches none of its files"),
        ("org/model:Q4_0", None, "no GGUF or UQFF files"),
        ("two words", None, "neither a folder nor a Hub id"),
    ],
)
def test_each_failure_is_one_line_with_its_cause(hub, model, revision, message):
    with pytest.raises(LoadError, match=message) as refusal:
        hub.open(model, revision)
    assert "\n" not in str(refusal.value)


def test_a_tag_downloads_one_quantization_and_nothing_else(hub):
    assert weights(hub.open("org/gguf:q8_0")) == ["7", "8"]
    assert contents(hub.open("org/gguf:Q8_0").folder) == GGUF_PARTS
    hub.disconnect()
    assert weights(hub.open("org/gguf:Q8_0")) == ["7", "8"]
    with pytest.raises(LoadError, match="not in the cache"):
        hub.open("org/gguf:Q4_K_M")


def test_a_cached_model_starts_when_the_hub_says_nothing(hub, monkeypatch):
    weights(hub.open("org/model"))
    hub.disconnect()
    monkeypatch.setattr("paley.checkpoint.hub.CACHED_PATIENCE_SECONDS", 0.1)
    with socket.create_server(hub.server_address):
        assert weights(hub.open("org/model")) == ["1", "2"]


@pytest.mark.parametrize("by_paley", [True, False])
def test_a_commit_of_the_readme_does_not_break_a_start_without_the_hub(hub, by_paley):
    weights(hub.open("org/model"))
    hub.push({"README.md": "b"})
    if by_paley:
        hub.open("org/model")
    else:
        hf_hub_download("org/model", "config.json", cache_dir=hub.cache)
    hub.disconnect()
    assert weights(hub.open("org/model")) == ["1", "2"]


def test_new_weights_are_served_and_remembered(hub):
    weights(hub.open("org/model"))
    hub.push({"two.safetensors": "new"})
    assert weights(hub.open("org/model")) == ["1", "new"]
    hub.disconnect()
    assert weights(hub.open("org/model")) == ["1", "new"]


def test_an_earlier_commit_with_another_config_is_not_passed_off_as_the_newest(hub):
    weights(hub.open("org/model"))
    hub.push({"config.json": '{"new": 1}'})
    hf_hub_download("org/model", "config.json", cache_dir=hub.cache)
    hub.disconnect()
    with pytest.raises(LoadError, match="cannot be reached"):
        weights(hub.open("org/model"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "t5"}, "not a decoder-only"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "marlin-24"}}, "marlin-24"),
    ],
)
def test_what_the_config_decides_is_refused_before_the_weights_are_downloaded(hub, settings, message):
    hub.push({"config.json": json.dumps(tiny.SIZES | {"model_type": "llama"} | settings)})
    checkpoint = hub.open("org/model")
    with pytest.raises(LoadError, match=message):
        load_model(checkpoint, OPS, checkpoint.options)
    assert not SHARDS.keys() & contents(checkpoint.folder).keys()


def test_a_process_that_has_not_yet_imported_the_hubs_library(tmp_path):
    script = """
from paley.checkpoint import Checkpoint
from paley.options import EngineOptions
Checkpoint.open(EngineOptions("org/absent"))
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-P", "-c", script], env=offline, capture_output=True, text=True)
    assert "LoadError: cannot load org/absent: it is not in the cache" in done.stderr


def test_an_adapter_is_downloaded_and_then_read_with_no_network(hub):
    # The stand-in serves text, and the bytes of the float 2 are ASCII.
    header = {
        f"proj.lora_{side}.weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [start, start + 4]}
        for side, start in (("A", 0), ("B", 4))
    }
    weights = (
        (256).to_bytes(8, "little") + json.dumps(header).ljust(256).encode() + torch.full([2], 2.0).numpy().tobytes()
    )
    config = json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 3})
    hub.repos["org/adapter"] = {"adapter_config.json": config, "adapter_model.safetensors": weights.decode()}
    online = read_adapter("org/adapter", str(hub.cache))
    hub.disconnect()
    for adapter in (online, read_adapter("org/adapter", str(hub.cache))):
        assert [matrix.item() for matrix in adapter.updates["proj"]] == [2, 6]
