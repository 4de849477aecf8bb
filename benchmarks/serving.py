"""A real `paley serve` on a free loopback port, for the length of a `with` block.

with serve(folder, "--max-num-seqs", "4") as server:
    server.complete(prompt="Hello")["choices"]
    server.http.get("/v1/models")
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests/fixtures/bf16"
NAME = "model"
PALEY = [sys.executable, "-P", "-m", "paley_server"]


class StartFailed(Exception):
    """The server ended before it was ready."""

    def __init__(self, output, exit_code):
        super().__init__(output)
        self.output, self.exit_code = output, exit_code


@dataclass
class Server:
    url: str
    port: int
    process: subprocess.Popen
    http: httpx.Client  # bound to `url`
    log_file: Path

    def log(self):
        return self.log_file.read_text()

    def complete(self, **body):
        return self.http.post("/v1/completions", json=body).raise_for_status().json()

    def chat(self, **body):
        return self.http.post("/v1/chat/completions", json=body).raise_for_status().json()

    def metric(self, name, **labels):
        """The sum of the samples called `name` that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"/metrics has no {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def engine(self):
        """The engine's process."""
        children = psutil.Process(self.process.pid).children()
        (child,) = [child for child in children if "paley_server.engines.engine_process" in child.cmdline()]
        return child

    def wait_until_idle(self):
        """Fails unless every request ends and every KV cache page comes back."""
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        wait_for(lambda: not any(self.metric(name) for name in gauges))


def copy_model(folder, **config):
    shutil.copytree(TINY, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | config))
    return folder


def events(lines):
    """The data of a stream's events, parsed, but for the closing "[DONE]"."""
    for line in lines:
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve(model, *flags, env=None, wait=True, command=PALEY):
    """The model is served as `NAME` unless the flags name it. With `wait=False` it may still be loading."""
    port, flags = free_port(), [str(flag) for flag in flags]
    if not any(re.match("--served.model.name", flag) for flag in flags):
        flags += ["--served-model-name", NAME]
    url = f"http://127.0.0.1:{port}"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PALEY_", "VLLM_"))}
    with tempfile.NamedTemporaryFile("w") as log, httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        process = subprocess.Popen(
            [*command, "serve", str(model), "--port", str(port), *flags],
            stdout=log,
            stderr=log,
            env=inherited | (env or {}),
            start_new_session=True,
        )
        server = Server(url, port, process, http, Path(log.name))

        def ready():
            if process.poll() is not None:
                raise StartFailed(server.log(), process.returncode)
            with suppress(httpx.TransportError):
                return http.get("/health").status_code == 200

        try:
            if wait:
                wait_for(ready, 300)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
