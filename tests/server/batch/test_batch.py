import asyncio
import json
import subprocess

import pytest

from benchmarks.serving import PALEY, wait_for
from paley.errors import LoadError, PaleyError
from paley_server.batch.requests import read_lines
from paley_server.batch.results import Results
from paley_server.batch.run import Batch
from paley_server.http import local
from paley_server.http.app import create_app
from paley_server.pipeline.service import Service
from tests.server import kit


def request(name, url=kit.COMPLETIONS, **body):
    body = {"model": "m", "prompt": name} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(path):
    return [(each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in results(path)]


class Echo(kit.ScriptedEngine):
    """Repeats each prompt but for its BOS, and dies of one that is too long."""

    most_pending = 0

    def _send(self, requests):
        self.respond = lambda request: [*request.prompt[1:], kit.END]
        self.prefill_seconds = 0.02
        self.most_pending = max(self.most_pending, self.pending)
        if len(requests[0].prompt) > 1000:
            self.fail("dead", "The engine died.")
        else:
            super()._send(requests)


class Desk:
    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.engines = []

    def run(self, *lines, **given):
        if lines:
            self.source.write_text("\n".join(lines) + "\n")
        self.engines.clear()
        batch = Batch(self.source, self.target, given)
        asyncio.run(batch.run())
        return batch.failed


@pytest.fixture
def desk(tmp_path, monkeypatch, tokenizer):
    """Batches over the real routes and scripted engines."""
    desk = Desk(tmp_path)

    def start_engines(setup):
        engines = [Echo(model.engine.model) for model in setup.models]
        engines[0].max_queued = setup.service.max_num_queued_reqs
        desk.engines += engines
        return engines

    async def load_app(setup, *clients):
        if setup.engine.model == "absent":
            raise LoadError("absent does not exist")
        return create_app(
            *(Service(client, tokenizer, its.api) for client, its in zip(clients, setup.models, strict=True))
        )

    monkeypatch.setattr(local, "start_engines", start_engines)
    monkeypatch.setattr(local, "load_app", load_app)
    return desk


def test_results_have_openais_shape_and_the_inputs_order(desk):
    names = ["this ends last", *map(str, range(20))]
    assert desk.run(*map(request, names)) == 0
    assert texts(desk.target) == [(name, name) for name in names]
    first = results(desk.target)[0]
    assert list(first) == ["id", "custom_id", "response", "error"] and first["error"] is None
    assert list(first["response"]) == ["status_code", "request_id", "body"]
    assert desk.engines[0].most_pending > 1


def test_a_file_saved_on_windows_gives_the_same_results(desk):
    names = ["é", "a\u2028b"]
    desk.source.write_text("\n" + "\n \n".join(map(request, names)), "utf-8-sig", newline="\r\n")
    assert desk.run() == 0
    assert texts(desk.target) == [(name, name) for name in names]


def test_each_bad_line_is_reported_and_the_rest_are_answered(desk):
    bad = {
        '{"custom_id": "torn': "not valid JSON",
        "[1]": "JSON object",
        '{"url": "/v1/completions", "body": {}}': "custom_id must",
        request("good"): "Line 1 has the same custom_id",
        request("get").replace("POST", "GET"): "method",
        request("host", url="http://paley/v1/completions"): "url must",
        request("stream", stream=True): "stream",
        request("nameless", model=None): "body.model",
        request("unloadable", model="absent"): "absent does not exist",
    }
    lines = [request("good"), *bad, request("hot", temperature=-1), request("lost", url="/v1/none"), request("last")]
    desk.source.write_bytes("\n".join(lines).encode() + b"\n\xff\n")
    assert desk.run() == len(bad) + 3
    found = results(desk.target)
    statuses = [each["response"] and each["response"]["status_code"] for each in found]
    assert statuses == [200, *[None] * len(bad), 400, 404, 200, None]
    for number, (each, words) in enumerate(zip(found[1:], bad.values(), strict=False), 2):
        assert each["error"]["message"].startswith(f"Line {number}: ") and words in each["error"]["message"]


@pytest.mark.parametrize("content", [b"", b"\n", request("a").encode("utf-16"), b"[\n1]"])
def test_a_file_with_no_request_is_refused_before_anything_is_written(desk, content):
    desk.source.write_bytes(content)
    with pytest.raises(PaleyError, match="JSON in UTF-8"):
        desk.run()
    assert not desk.target.exists()


def test_the_model_comes_from_the_flag_or_the_lines(desk):
    def answered_by(**given):
        desk.target.unlink(missing_ok=True)
        desk.run(request("1", model="a"), request("2", model="b"), request("3", model="a"), **given)
        return [each["response"]["body"].get("model") for each in results(desk.target)]

    assert answered_by() == ["a", "b", "a"] and len(desk.engines) == 2
    assert answered_by(model="c") == ["c", "c", "c"]
    assert answered_by(model="c", also=["a=x"]) == ["a", None, "a"]
    with pytest.raises(LoadError, match="absent does not exist"):
        answered_by(model="absent")


def test_a_full_queue_delays_a_line_and_does_not_fail_it(desk):
    assert desk.run(request("a", n=2), request("b", n=2), max_num_queued_reqs=3) == 0


def test_a_run_resumes_from_a_file_cut_at_any_byte(desk):
    desk.run(request("a"), request("b"))
    whole = desk.target.read_bytes()
    first, second = whole.splitlines(keepends=True)
    lines = read_lines(desk.source, None)
    for length in {*range(12), *range(0, len(whole), 97), *range(len(first) - 3, len(first) + 12), len(whole) - 1}:
        desk.target.write_bytes(whole[:length])
        Results(desk.target, lines)
        kept = whole if length >= len(whole) - 1 else first if length >= len(first) - 1 else b""
        assert desk.target.read_bytes() == kept
    desk.target.write_bytes(b"\xef\xbb\xbf" + second.replace(b"\n", b"\r\n\r\n") + first[:50])
    assert desk.run() == 0 and len(desk.engines[0].requests) == 1
    assert texts(desk.target) == [("a", "a"), ("b", "b")] and desk.target.read_bytes().endswith(second)
    assert desk.run() == 0 and not desk.engines


def test_a_line_that_was_put_right_is_run_and_its_failure_dropped(desk):
    assert desk.run(request("a", temperature=-1), "{", request("c")) == 2
    assert desk.run(request("a"), request("b"), request("c")) == 0
    assert texts(desk.target) == [("a", "a"), ("b", "b"), ("c", "c")] and len(desk.engines[0].requests) == 2


def test_a_file_of_anything_else_is_left_as_it_is(desk):
    desk.run(request("a"))
    done = desk.target.read_text()
    for content, line, given in (
        (done, request("b"), {}),
        (done, request("a", prompt="changed"), {}),
        (done, request("a"), {"model": "other"}),
        (request("a"), request("a"), {}),
        ("my notes", request("a"), {}),
    ):
        desk.target.write_text(content)
        with pytest.raises(PaleyError, match="Cannot resume"):
            desk.run(line, **given)
        assert desk.target.read_text() == content


def test_a_lost_engine_ends_the_run_and_what_was_done_is_kept(desk):
    with pytest.raises(PaleyError, match=r"The engine died\. Run the same command again"):
        desk.run(request("a"), request("b", prompt="x" * 1001), request("c"), max_num_queued_reqs=1)
    assert texts(desk.target) == [("a", "a")]


@pytest.mark.slow
def test_the_command_killed_and_run_again_answers_as_the_server_does(server, folder, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    settings = {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    source.write_text("\n".join(request(str(name), model=str(folder), **settings) for name in range(30)))
    command = [*PALEY, "batch", source, target, "--dtype=float32", "--max-num-seqs=1"]
    with subprocess.Popen(command) as process:
        wait_for(lambda: target.exists() and b"\n" in target.read_bytes(), 200)
        process.kill()
    before = target.read_bytes().split(b"\n")[:-1]
    assert 0 < len(before) < 30
    assert subprocess.run(command).returncode == 0
    assert set(before) < set(target.read_bytes().splitlines())
    choices = server.complete(prompt=list(map(str, range(30))), **settings)["choices"]
    assert texts(target) == [(str(choice["index"]), choice["text"]) for choice in choices]
