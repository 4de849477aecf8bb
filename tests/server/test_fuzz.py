"""No body makes a real server fail, end or stall."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from transformers import AutoTokenizer

from benchmarks.serving import events, serve
from tests.server import fuzz, kit
from tests.server.support import assert_unharmed

STALL_SECONDS = 60
POOLING = "Embeddings and reranking"  # the tag of the routes that an embedder answers
CLIENTS = 8  # so that cases also meet one another in a batch


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Every route must be able to answer. One that needs more of the model or another flag gets it here."""
    folder = kit.write_model(tmp_path_factory.mktemp("fuzz") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save_pretrained(folder)
    with serve(folder, "--threads=1", "--max-model-len=1K", "--disable-uvicorn-access-log") as server:
        yield server


def fault(reply):
    if reply.status_code >= 500:
        return reply.text
    if reply.headers["content-type"].startswith("text/event-stream"):
        *_, last = (event for event in events(reply.text.split("\n")) if event != "[DONE]")
        error = last.get("error") or last.get("response", {}).get("error") or {}
        return {"server_error", "api_error"} & {error.get("type"), error.get("code")} and json.dumps(last)
    return reply.status_code != 200 and not reply.json()["error"]["message"] and "a refusal with no message"


def run(server, embedder, numbers):
    document = server.http.get("/openapi.json").json()
    answered = Counter(dict.fromkeys(fuzz.routes(document), 0))
    faults = []

    def send(number):
        path, body = fuzz.case(document, number)
        # Each kind of model gets a few of the other's requests too.
        target = embedder if (POOLING in document["paths"][path]["post"]["tags"]) == bool(number % 16) else server
        try:
            reply = target.http.post(path, content=body, timeout=STALL_SECONDS)
        except httpx.TransportError as error:
            pytest.fail(f"case {number}: {error!r} for {path} {body!r:.3000}\n{target.log()[-3000:]}")
        if found := fault(reply):
            faults.append(f"case {number}: {found:.300} for {path} {body!r:.2000}")
        return path, reply.status_code

    with ThreadPoolExecutor(CLIENTS) as pool:
        answered.update(path for path, status in pool.map(send, numbers) if status == 200)
    assert not faults, "\n".join(faults)
    assert_unharmed(server)
    embedder.wait_until_idle()
    assert "Traceback" not in embedder.log()
    # A fuzzer whose bodies are all turned away at the door would show nothing.
    assert all(answered.values()) and answered.total() > len(numbers) / 5, answered


def test_a_short_run(server, embedder):
    run(server, embedder, range(500))


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, 20_000, 4000))
def test_20000_cases(server, embedder, start):
    run(server, embedder, range(start, start + 4000))
