"""Real Ray clusters. test_replicas.py runs these, inside a network namespace."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from benchmarks.serving import Server, free_port, serve, wait_for
from tests.server.cli.test_startup import refusal
from tests.server.support import ENDLESS, KEY, ROOT, TINY, copy_model, ended, events, frozen, post, streaming

GREEDY = {"prompt": "The", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def private(monkeypatch):
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"], "not in a namespace"
    with tempfile.TemporaryDirectory() as folder:  # a short path, since Ray's sockets go there
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", "for-this-test")
        yield


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def engines(process):
    found = []
    for child in descendants(process):
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("paley_server.engines.engine_process" in child.cmdline())
    return found


def replicas(server):
    return server.http.get("/version").json()["engine"]["replicas"]


def running(server):
    return server.metric("vllm:num_requests_running")


@pytest.mark.parametrize("victim", ["replica", "engine"])
def test_local_replicas_outlive_the_loss_of_one_under_load(long_model, victim):
    flags = ["--replicas=2", "--max-num-seqs=2", "--max-num-queued-reqs=8", "--num-gpu-blocks-override=3000"]
    with serve(long_model, *flags, "--api-key", KEY) as server, ThreadPoolExecutor(8) as pool:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["authorization"] = f"Bearer {KEY}"
        listening = [ip_address(c.laddr.ip) for c in psutil.net_connections() if c.status == "LISTEN"]
        assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in listening), listening
        expected = server.complete(**GREEDY)["choices"]

        with ExitStack() as stack:
            # Four streams take every slot, so the next four requests have sent nothing when a replica dies.
            streams = [stack.enter_context(streaming(server, **ENDLESS)) for _ in range(4)]
            waiting = [pool.submit(server.complete, **GREEDY) for _ in range(4)]
            wait_for(lambda: (running(server), server.metric("vllm:num_requests_waiting")) == (4, 4))
            assert server.http.post("/v1/completions", json=GREEDY).json()["error"]["code"] == "overloaded"
            lost, survivor = engines(server.process)
            with frozen(survivor):
                (lost.parent() if victim == "replica" else lost).kill()
                wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="error") == 2)

            def read(stream):
                for event in stream:
                    if "error" in event:
                        return errors.append((event["error"]["type"], next(stream)))
                    if len(errors) == 2:
                        return None
                raise AssertionError("a stream was cut short in silence")

            errors = []
            list(pool.map(read, streams))
            assert errors == [("server_error", "[DONE]")] * 2
        assert [answer.result(120)["choices"] for answer in waiting] == [expected] * 4

        wait_for(lambda: "2 replicas are running" in server.log(), 120)
        assert ended(lost) and replicas(server) == 2
        server.wait_until_idle()
        with post(server, ENDLESS | {"n": 4}):
            wait_for(lambda: running(server) == 4)  # more than one replica can slot
        server.wait_until_idle()
        assert server.metric("vllm:iteration_tokens_total_sum") > 0

        family = descendants(server.process)
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_for(lambda: all(map(ended, family)))
        assert "Traceback" not in server.log()


def test_an_unloadable_model_is_one_line(tmp_path):
    model = copy_model(tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"damaged")
    assert "model.safetensors" in refusal(model, "--replicas=2")


@contextmanager
def background(*command):
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            yield process
        finally:
            for member in [*descendants(process), psutil.Process(process.pid)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@pytest.fixture
def cluster(monkeypatch):
    """One node, started as compose.yaml starts its head. A Ray that is kept to loopback takes no second one."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    start = [sys.executable, "-m", "paley_server.replicas", "start", "--block", "--object-store-memory=100000000"]
    with background(*start, "--head", "--port=6379", "--num-cpus=2") as head:
        wait_for(Path(os.environ["RAY_TMPDIR"], "ray/ray_current_cluster").exists)
        yield head


def test_an_existing_cluster_runs_the_replicas_and_is_left_clean(cluster):
    with serve(TINY, "--replicas=2", "--ray-address=auto") as server:
        assert (replicas(server), len(engines(cluster)), engines(server.process)) == (2, 2, [])
        assert server.complete(**GREEDY)["usage"]["completion_tokens"] == 8
        server.process.terminate()
        assert server.process.wait(60) == 0
    wait_for(lambda: not engines(cluster))
    assert cluster.poll() is None


def test_the_application_serves_the_api_and_scales_up(cluster, long_model, tmp_path):
    config, port = yaml.safe_load((ROOT / "docker/ray-serve.yaml").read_text()), free_port()
    config["http_options"]["port"], (application,) = port, config["applications"]
    application["args"]["serve"] = f"{long_model} --threads 1 --max-num-seqs 1"
    scaling = {"max_replicas": 2, "target_ongoing_requests": 2, "upscale_delay_s": 0}
    application["deployments"][0]["autoscaling_config"] |= scaling
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    url = f"http://127.0.0.1:{port}"
    command = [Path(sys.executable).with_name("serve"), "run", "--address=auto", tmp_path / "serve.yaml"]
    with background(*command) as process, httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        server = Server(url, port, process, http, None)

        def healthy():
            with suppress(httpx.TransportError):
                return http.get("/health").status_code == 200

        wait_for(healthy, 180)
        assert replicas(server) == 1
        *chunks, done = events(http.post("/v1/completions", json=GREEDY | {"stream": True}).iter_lines())
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        assert (text, done) == (server.complete(**GREEDY)["choices"][0]["text"], "[DONE]")
        assert len(http.get("/health").headers.get_list("x-request-id")) == 1
        with frozen(*engines(cluster)), post(server, ENDLESS | {"n": 32}):  # a backlog that costs no time
            wait_for(lambda: replicas(server) == 2, 120)
        wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == 32)
        assert server.complete(**GREEDY)["choices"][0]["text"] == text
