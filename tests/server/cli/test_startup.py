"""Each reason not to start is one clear line. The Hub here is a stand-in on loopback."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.serving import PALEY, StartFailed, free_port, serve
from tests.server.support import ROOT, TINY, assert_unharmed, copy_model


def refusal(model, *flags, env=None):
    with pytest.raises(StartFailed) as failure, serve(model, *flags, env=env):
        pass
    lines = [line for line in failure.value.output.splitlines() if " INFO " not in line]
    assert (failure.value.exit_code, len(lines)) == (1, 1), failure.value.output
    assert "--log-level debug" not in lines[0], "the failure was not foreseen"
    return lines[0]


def hub_at(port, folder):
    return {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub")}


@pytest.fixture(scope="module")
def hub_port():
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            gated = "gated" in self.path
            self.send_response(403 if gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_a_context_that_does_not_fit_is_shortened_and_the_log_says_so(roomy):
    assert roomy.http.get("/v1/models").json()["data"][0]["max_model_len"] == 20_000
    (warning,) = [entry for entry in map(json.loads, roomy.log().splitlines()) if "131072" in entry["message"]]
    assert warning["level"] == "warning" and "20000" in warning["message"]


def test_an_unused_tensor_is_named(tmp_path):
    model = shutil.copytree(ROOT / "tests/fixtures/bf16", tmp_path / "model")
    weights = (model / "model.safetensors").rename(model / "a.safetensors").read_bytes()
    names = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")]).keys() - {"__metadata__"}
    save_file({"model.layers.0.stray": np.ones(4, np.float32)}, model / "b.safetensors")
    index = dict.fromkeys(names, "a.safetensors") | {"model.layers.0.stray": "b.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert "model.layers.0.stray" in refusal(model)


def test_an_unknown_quantization_field_is_named(tmp_path):
    model = shutil.copytree(ROOT / "tests/fixtures/w4a16", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["swizzle"] = True
    (model / "config.json").write_text(json.dumps(config))
    assert "swizzle" in refusal(model)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(tmp_path, name):
    file = copy_model(tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert name.removesuffix(".json") in refusal(file.parent)


@pytest.mark.parametrize(("model", "advice"), [("someone/missing", "no such model"), ("someone/gated", "HF_TOKEN")])
def test_an_unknown_or_gated_model(tmp_path, hub_port, model, advice):
    line = refusal(model, env=hub_at(hub_port, tmp_path))
    assert model in line and advice in line


def test_without_a_network_only_a_cached_model_starts(tmp_path):
    no_hub = hub_at(free_port(), tmp_path)
    assert "cannot be reached" in refusal("someone/tiny", env=no_hub)
    repository, commit = tmp_path / "hub/models--someone--tiny", "1" * 40
    shutil.copytree(TINY, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    with serve("someone/tiny", env=no_hub) as server:
        assert_unharmed(server)


def test_a_cache_larger_than_memory():
    assert "too little memory" in refusal(TINY, "--kv-cache-memory-bytes", "1000000G")


def test_weights_larger_than_memory(tmp_path):
    model = copy_model(tmp_path / "model", vocab_size=2**40)
    assert "too little memory" in refusal(model, "--load-format", "dummy")


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        done = subprocess.run([*PALEY, "serve", TINY, "--port", str(port)], capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and f"Port {port} is already in use" in line


def test_a_bad_flag_or_certificate():
    assert "--max-model-len" in refusal(TINY, "--max-model-length", "8")
    assert "--ssl-certfile" in refusal(TINY, "--ssl-certfile", TINY / "config.json")


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("paley_server.cli, paley_server.engines.process_client", {"uvicorn", "fastapi", "numpy"}),
        ("paley_server.engines.engine_process, paley.core.opening", {"uvicorn", "fastapi", "transformers"}),
        ("paley_server.http.lifecycle, paley_server.http.app", {"torch", "httpx", "llvmlite"}),
    ],
    ids=["before the engine starts", "the engine", "the front end"],
)
def test_a_process_waits_for_no_library_that_it_does_not_need(modules, unwanted):
    script = f"import sys, {modules}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert not unwanted.intersection(done.stdout.split())
