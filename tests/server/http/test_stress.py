"""Overload and badly behaved clients, against real server processes."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPResponse
from select import select

import pytest

from benchmarks.serving import wait_for
from tests.server.support import ENDLESS, assert_unharmed, frozen, post, streaming

STEPS = "vllm:iteration_tokens_total_count"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}


def aborted(server):
    return server.metric("vllm:request_success_total", finished_reason="abort")


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply


def hang_up(server, connection, count=1):
    """Close while the engine is held still, so that the steps it takes afterwards can be counted."""
    with frozen(server.engine()):
        before = aborted(server)
        connection.close()
        wait_for(lambda: aborted(server) == before + count)
        steps = server.metric(STEPS)
    server.wait_until_idle()
    assert server.metric(STEPS) <= steps + 1


@pytest.fixture(scope="module", autouse=True)
def idle_connection(tight):
    """Opened first and used again last, so that the other tests pass the time."""
    connection = HTTPConnection("127.0.0.1", tight.port)
    connection.request("GET", "/health")
    connection.getresponse().read()
    yield connection, time.monotonic()
    connection.close()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", ENDLESS | {"n": 2}),
        ("/v1/chat/completions", CHAT),
        ("/v1/responses", {"input": "Hi", "temperature": 0}),
        ("/v1/messages", {"messages": CHAT["messages"], "max_tokens": 19_000, "temperature": 0}),
    ],
)
def test_a_disconnect_while_generating_ends_the_work_within_a_step(roomy, path, body, stream):
    before = roomy.metric("vllm:generation_tokens_total")
    connection = post(roomy, body | {"stream": stream}, path)
    wait_for(lambda: roomy.metric("vllm:generation_tokens_total") > before)
    hang_up(roomy, connection, body.get("n", 1))
    assert_unharmed(roomy)


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_in_prefill_ends_the_work_within_a_step(roomy, stream):
    before = roomy.metric("vllm:generation_tokens_total")
    connection = post(roomy, {"prompt": [5 + stream] * 19_000, "stream": stream})
    wait_for(lambda: roomy.metric("vllm:kv_cache_usage_perc"))
    hang_up(roomy, connection)
    assert roomy.metric("vllm:generation_tokens_total") == before
    assert_unharmed(roomy)


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_in_the_queue_leaves_the_others_running(roomy, stream):
    before = aborted(roomy)
    with post(roomy, ENDLESS | {"n": 8}):
        wait_for(lambda: roomy.metric("vllm:num_requests_running") == 8)
        with post(roomy, ENDLESS | {"stream": stream}):
            wait_for(lambda: roomy.metric("vllm:num_requests_waiting") == 1)
        wait_for(lambda: roomy.metric("vllm:num_requests_waiting") == 0)
        assert (aborted(roomy), roomy.metric("vllm:num_requests_running")) == (before + 1, 8)
    assert_unharmed(roomy)


def test_a_disconnect_right_after_sending_leaves_nothing_behind(roomy):
    for stream in [True, False] * 10:
        post(roomy, ENDLESS | {"stream": stream}).close()
    assert_unharmed(roomy)


def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(roomy):
    before = aborted(roomy)
    with post(roomy, ENDLESS | {"stream": True, "n": 7, "logprobs": 20}, receive_buffer=1024):
        wait_for(lambda: roomy.metric("vllm:num_requests_running") == 7)
        while aborted(roomy) < before + 7:
            assert roomy.complete(prompt="The", max_tokens=40, ignore_eos=True)["usage"]["completion_tokens"] == 40
            assert roomy.metric("vllm:kv_cache_usage_perc") < 0.99, "the reader was never dropped"
        assert_unharmed(roomy)


def test_a_full_cache_preempts_and_every_answer_is_whole(tight):
    body = {"max_tokens": 120, "ignore_eos": True, "return_token_ids": True}  # with its prompt, a third of the pool
    requests = [body | {"prompt": [10 + seed] * 8, "seed": seed} for seed in range(20)]
    before = tight.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda request: tight.complete(**request)["choices"][0]["token_ids"], requests))
    assert tight.metric("vllm:num_preemptions_total") > before
    assert [len(answer) for answer in answers] == [120] * 20
    for request, answer in list(zip(requests, answers, strict=True))[::4]:
        assert tight.complete(**request)["choices"][0]["token_ids"] == answer
    assert_unharmed(tight)


def test_twice_the_queue_limit_gets_503_for_the_excess_without_the_engine(tight):
    with frozen(tight.engine()):
        connections = [post(tight, {"prompt": "The", "max_tokens": 2}) for _ in range(48)]
        wait_for(lambda: len(select(connections, [], [], 0)[0]) >= 24)
        refused = select(connections, [], [], 0)[0]
        for reply in map(reply_on, refused):
            error = json.load(reply)["error"]
            assert (reply.status, error["type"], error["code"]) == (503, "server_error", "overloaded")
            assert 1 <= int(reply.headers["retry-after"]) <= 10
        assert tight.http.get("/health").status_code == 200
    assert [reply_on(connection).status for connection in connections if connection not in refused] == [200] * 24
    for connection in connections:
        connection.close()
    assert_unharmed(tight)


def test_a_request_that_could_never_fit_the_queue_is_not_told_to_retry(tight):
    reply = tight.http.post("/v1/completions", json={"prompt": ["a"] * 25})
    assert reply.status_code == 400
    assert "--max-num-queued-reqs" in reply.json()["error"]["message"]


def test_a_5_mb_message_is_refused_while_a_stream_and_health_carry_on(roomy):
    with streaming(roomy, **ENDLESS) as stream:
        body = {"messages": [{"role": "user", "content": "word " * 1_000_000}]}
        with post(roomy, body, "/v1/chat/completions") as connection:
            while not select([connection], [], [], 0)[0]:
                assert next(stream)["choices"]
                assert roomy.http.get("/health").status_code == 200
            reply = reply_on(connection)
            assert (reply.status, json.load(reply)["error"]["code"]) == (400, "context_length_exceeded")
        assert next(stream)["choices"]
    assert_unharmed(roomy)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_is_exact_however_the_body_is_sent(tight, chunked):
    def send(size, path="/v1/completions"):
        content = b'{"prompt": "The", "max_tokens": 1}'.ljust(size)
        return tight.http.post(path, content=iter([content[:999], content[999:]]) if chunked else content)

    assert send(100_000).status_code == 200
    for size in (100_001, 5_000_000):
        reply = send(size)
        assert (reply.status_code, reply.json()["error"]["type"]) == (413, "invalid_request_error")
        assert "100000 bytes" in reply.json()["error"]["message"]
        assert reply.headers["x-request-id"]
    assert send(100_001, "/v1/messages").json()["type"] == "error"  # Anthropic's shape
    assert_unharmed(tight)


def test_a_connection_that_idled_for_10_seconds_still_works(idle_connection):
    connection, since = idle_connection
    time.sleep(max(0, since + 10 - time.monotonic()))
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200
