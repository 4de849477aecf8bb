"""Stopping, by a signal or a failure. Each test ends a server of its own."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.serving import serve, wait_for
from tests.server.support import ENDLESS, TINY, ended, frozen, streaming

FLAGS = ("--threads=1", "--num-gpu-blocks-override=3000")


def unhealthy(server):
    reply = server.http.get("/health")
    return reply.status_code == 503 and reply.json()["error"]


def assert_ends_with_an_error(stream, words):
    *_, last, done = stream
    assert (last["error"]["type"], done) == ("server_error", "[DONE]")
    assert words in last["error"]["message"]


@pytest.mark.parametrize(("number", "state"), [(signal.SIGSTOP, "stalled"), (signal.SIGKILL, "dead")])
def test_a_lost_engine_fails_health_and_requests_and_ends_the_server(long_model, number, state):
    with serve(long_model, *FLAGS, "--stall-timeout=3") as server, ThreadPoolExecutor() as pool:
        engine = server.engine()
        whole = pool.submit(server.http.post, "/v1/completions", json=ENDLESS)
        with streaming(server, **ENDLESS) as stream:
            wait_for(lambda: server.metric("vllm:num_requests_running") == 2)
            engine.send_signal(number)
            assert state in wait_for(lambda: unhealthy(server))["message"]
            assert_ends_with_an_error(stream, "engine")
        assert whole.result().status_code == 500
        assert server.process.wait(30) == 1
        assert ended(engine)
        assert "The engine" in server.log().splitlines()[-1]
        assert "Traceback" not in server.log()


@pytest.mark.slow
def test_a_rank_lost_while_idle_ends_the_server_with_one_line():
    with serve(TINY, "--tensor-parallel-size=2") as server:
        assert server.http.get("/version").json()["engine"]["tensor_parallel_size"] == 2
        engine = server.engine()
        (rank,) = engine.children()
        rank.kill()
        assert server.process.wait(30) == 1
        assert "rank 1" in server.log().splitlines()[-1] and "Traceback" not in server.log()
        assert ended(engine)


def test_sigterm_lets_open_requests_end_and_refuses_new_ones(long_model):
    with serve(long_model, *FLAGS) as server:
        engine = server.engine()
        with streaming(server, **ENDLESS | {"max_tokens": 1000, "stream_options": {"include_usage": True}}) as stream:
            with frozen(engine):
                os.killpg(server.process.pid, signal.SIGTERM)  # as systemd does: the engine gets it too
                assert "draining" in wait_for(lambda: unhealthy(server))["message"]
                refused = server.http.post("/v1/completions", json={"prompt": "The"})
                assert (refused.status_code, refused.json()["error"]["code"]) == (503, "not_ready")
                assert refused.headers["retry-after"]
            *_, last, done = stream
        assert (last["usage"]["completion_tokens"], done) == (1000, "[DONE]")
        assert server.process.wait(30) == 0
        assert ended(engine)
        assert "Traceback" not in server.log()


def test_a_stream_that_outlasts_the_drain_gets_an_error_event(long_model):
    with serve(long_model, *FLAGS, "--shutdown-timeout=0.3") as server:
        engine = server.engine()
        with streaming(server, **ENDLESS) as stream:
            server.process.terminate()
            assert_ends_with_an_error(stream, "shut down")
        assert server.process.wait(30) == 0
        assert ended(engine)


def test_sigkill_of_the_front_end_takes_a_busy_engine_with_it(long_model):
    with serve(long_model, *FLAGS) as server, streaming(server, **ENDLESS):
        engine = server.engine()
        server.process.kill()
        wait_for(lambda: ended(engine), 10)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_while_loading_everything_is_503_and_a_signal_ends_both_processes(tmp_path, number):
    os.mkfifo(tmp_path / "config.json")  # Reading it waits for ever, as a hung download would.
    with serve(tmp_path, wait=False) as server:
        wait_for(lambda: "Loading" in server.log())
        engine = server.engine()
        assert "loading" in unhealthy(server)["message"]
        refused = server.http.post("/v1/completions", json={"prompt": "The"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "not_ready")
        assert refused.headers["retry-after"] and refused.headers["x-request-id"]
        server.process.send_signal(number)
        assert server.process.wait(30) == (-number if number == signal.SIGKILL else 0)
        wait_for(lambda: ended(engine), 20)
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("delay", [0, 0.02, 0.1])
def test_ctrl_c_while_the_engines_process_starts_is_a_quiet_exit(delay):
    with serve(TINY, wait=False) as server:
        while not (children := psutil.Process(server.process.pid).children()):
            time.sleep(0.005)
        time.sleep(delay)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 0
        wait_for(lambda: ended(children[0]), 20)
        assert "Error" not in server.log() and "Traceback" not in server.log()
