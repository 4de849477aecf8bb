import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, pairwise

import pytest

from benchmarks.serving import free_port
from paley.errors import PaleyError
from paley_server.bench import prompts
from paley_server.bench.load import Sample
from paley_server.bench.report import summarize
from tests.commands import run
from tests.server.support import KEY

TEXT = 'data: {"choices": [{"text": "a\u2028b"}]}\r\n\r\n'
END = 'data:{"choices": [{"text": "", "finish_reason": "length"}]}\n\ndata: [DONE]\n\n'
REPLIES = {
    "good": (200, ": waiting\n\n" + TEXT * 3 + END),
    "cut": (200, TEXT),
    "event": (200, TEXT + 'data: {"error": {"message": "[bold]boom"}}\n\ndata: [DONE]\n\n'),
    "garbage": (200, "data: <html>\n\n"),
    "busy": (503, '{"error": {"message": "full"}}'),
}


def bench(url, *flags):
    result = run("bench", url, "--json", "-", *flags)
    return result, json.loads(result.stdout)["stages"]


@pytest.fixture
def other_server():
    """Not Paley. It answers as the prompt says, and notes when each request came and how many were open."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.open.add(self)
            server.arrivals.append((time.monotonic(), len(server.open)))
            time.sleep(0.2 if body["prompt"] != "Hello" else 0)
            server.open.remove(self)
            status, text = REPLIES.get(body["prompt"], REPLIES["good"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_): ...

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.open, server.arrivals, server.url = set(), [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_figures_of_known_timings():
    usage = {"prompt_tokens": 7, "completion_tokens": 5}
    samples = [Sample(0, 1.5, [1, 1.1, 1.4], usage), Sample(1, 4, [3, 3.8], usage), Sample(0, 5, [0.1], error="cut")]
    stage = summarize(samples, 2, None)
    assert (stage.failed, stage.errors, stage.prompt_tokens, stage.output_tokens) == (1, {"cut": 1}, 14, 10)
    assert (stage.requests_per_second, stage.output_tokens_per_second) == (0.4, 2)
    assert stage.time_to_first_token_ms == pytest.approx({"mean": 1500, "p50": 1500, "p90": 1900, "p99": 1990})
    assert stage.inter_token_latency_ms["p50"] == pytest.approx(300)
    assert stage.time_per_output_token_ms["mean"] == pytest.approx(150)
    assert stage.end_to_end_ms["mean"] == pytest.approx(2250)


@pytest.mark.parametrize("route", [[], ["--chat"]])
def test_its_counts_are_the_servers_own(roomy, tmp_path, route):
    before = roomy.metric("vllm:generation_tokens_total")
    flags = ["--concurrency", "1,3", "--requests", 4, "--output-tokens", 6, "--prompt-tokens", 5, "--api-key", KEY]
    result, stages = bench(f"{roomy.url}/v1/", *flags, *route)
    assert result.exit_code == 0
    assert [(stage["concurrency"], stage["output_tokens"]) for stage in stages] == [(1, 24), (3, 24)]
    assert roomy.metric("vllm:generation_tokens_total") - before == 48 + 2  # and the warm-up
    assert "First token" in result.stderr


def test_each_kind_of_failure_is_counted_and_fails_the_run(other_server, tmp_path):
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt": name}) + "\n" for name in REPLIES))
    result, (stage,) = bench(other_server.url, "--model", "m", "--prompts", tmp_path / "p.jsonl", "--requests", 5)
    assert (result.exit_code, stage["failed"], stage["output_tokens"], stage["tokens_from_usage"]) == (1, 4, 3, False)
    for words in ("HTTP 503: full", "error event: [bold]boom", "no finish reason", "JSONDecodeError"):
        assert words in result.stderr


def test_concurrency_is_held_and_a_rate_does_not_wait_for_answers(other_server):
    bench(other_server.url, "--model", "m", "--concurrency", 3, "--requests", 6)
    assert max(open for _, open in other_server.arrivals) == 3
    other_server.arrivals.clear()
    bench(other_server.url, "--model", "m", "--rate", 100, "--requests", 30, "--seed", 1)
    gaps = [b - a for (a, _), (b, _) in pairwise(other_server.arrivals[1:])]
    assert max(open for _, open in other_server.arrivals) > 3 and sum(gaps) > 0.1


def test_a_sweep_doubles_until_throughput_is_level_and_is_plotted(other_server, tmp_path):
    pytest.importorskip("matplotlib")
    _, stages = bench(other_server.url, "--model", "$m^$", "--sweep", "--requests", 2, "--plot", tmp_path / "p.svg")
    assert [stage["concurrency"] for stage in stages][:3] == [1, 2, 4] and len(stages) < 8
    assert "4 at once" in (tmp_path / "p.svg").read_text()


def test_no_server_or_no_key_is_one_message(roomy):
    with pytest.raises(PaleyError, match="Cannot reach"):
        bench(f"127.0.0.1:{free_port()}")
    with pytest.raises(PaleyError, match="HTTP 401"):
        bench(roomy.url, "--api-key", "wrong")


def test_shared_prefixes():
    texts = [body["prompt"].split() for body in islice(prompts.synthetic(random.Random(0), 30, 20, 3), 50)]
    assert {len(words) for words in texts} == {30}
    assert (len({tuple(words[:20]) for words in texts}), len(set(map(tuple, texts)))) == (3, 50)


def test_a_prompt_file_saved_on_windows_and_a_bad_one(tmp_path):
    file = tmp_path / "p.jsonl"
    file.write_text('{"prompt": "é\u2028"}\n\n{"prompt": "b", "max_tokens": 2}\n', "utf-8-sig", newline="\r\n")
    first, second = {"prompt": "é\u2028"}, {"prompt": "b", "max_tokens": 2}
    assert list(islice(prompts.from_file(file), 3)) == [first, second, first]
    file.write_text('{"prompt": "a"}\n{"text": "b"}')
    with pytest.raises(PaleyError, match="line 2"):
        prompts.from_file(file)
