"""Several models on one port."""

import signal
import time
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving import StartFailed, serve, wait_for
from paley import LLM, SamplingParams
from paley_server.engines.client import Overloaded
from paley_server.http.app import create_app
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.service import Service
from tests.server import kit
from tests.server.http.test_lifecycle import assert_ends_with_an_error, unhealthy
from tests.server.support import ENDLESS, TINY, ended, streaming

GENERATING = {
    kit.CHAT: {"messages": kit.HI},
    kit.COMPLETIONS: {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": kit.HI, "max_tokens": 20},
}


@pytest.fixture(scope="module")
def pair(tokenizer):
    """Two scripted engines, each of which says its own name."""
    services = []
    for names, template in ((["one"], None), (["org/two", "alias"], "{{ messages[0].content }}")):
        engine = kit.ScriptedEngine(names[0])
        engine.script = [*tokenizer.encode(f"I am {names[0]}", add_special_tokens=False), kit.END]
        services.append(Service(engine, tokenizer, ApiSettings(served_model_name=names, chat_template=template)))
    with TestClient(create_app(*services)) as http:
        yield http, [service.client for service in services]


@pytest.mark.parametrize("path", GENERATING)
def test_the_model_of_a_request_chooses(pair, path):
    http, _ = pair
    for asked, answers in ((None, "one"), ("one", "one"), ("org/two", "org/two"), ("alias", "org/two")):
        reply = http.post(path, json=GENERATING[path] | {"model": asked})
        assert f'"I am {answers}"' in reply.text and reply.json()["model"] == (asked or "one")


def test_every_route_with_a_body_refuses_an_unknown_model(pair):
    http, _ = pair
    others = {
        "/v1/messages/count_tokens": {"messages": kit.HI},
        "/infill": {"input_prefix": "a", "input_suffix": "b"},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [5]},
    }
    for path, body in (GENERATING | others).items():
        reply = http.post(path, json=body | {"model": "three"})
        assert reply.status_code == 404 and "has one, org/two, alias" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("tasks", "path", "body", "chosen"),
    [
        (("embed", "generate"), kit.COMPLETIONS, {"prompt": "Hi"}, 1),
        (("generate", "embed"), "/v1/embeddings", {"input": "Hi"}, 1),
        (("embed", "embed"), "/v1/embeddings", {"input": "Hi"}, 0),
        (("embed", "score"), "/v1/rerank", {"query": "Hi", "documents": ["Ho"]}, 1),
        (("generate", "embed"), "/v1/score", {"queries": "Hi", "documents": ["Ho"]}, 1),
    ],
)
def test_a_request_with_no_model_gets_the_first_that_suits_it(pair, monkeypatch, tasks, path, body, chosen):
    http, clients = pair
    for index, (client, task) in enumerate(zip(clients, tasks, strict=True)):
        monkeypatch.setattr(
            client, "info", replace(client.info, pooling=None if task == "generate" else Mock(scores=task == "score"))
        )
        monkeypatch.setattr(client, "check_room", Mock(side_effect=Overloaded(f"model {index} was asked")))
    assert http.post(path, json=body).json()["error"]["message"] == f"model {chosen} was asked"


def test_each_model_has_its_own_template_and_card(pair):
    http, _ = pair
    counts = [
        http.post("/tokenize", json={"model": name, "messages": kit.HI}).json()["count"] for name in ("one", "alias")
    ]
    assert counts[0] > counts[1] == len("Hi")
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["one", "org/two", "alias"]
    assert http.get("/v1/models/org/two").json()["id"] == "org/two"
    assert [http.get(f"/version?model={name}").status_code for name in ("alias", "three")] == [200, 404]


def test_health_and_metrics_cover_every_model(pair, monkeypatch):
    http, (_, second) = pair
    text = http.get("/metrics").text
    types = [line for line in text.splitlines() if line.startswith("# TYPE")]
    assert len(types) == len(set(types))
    for family in text_string_to_metric_families(text):
        if family.name.startswith("vllm:"):
            assert {sample.labels["model_name"] for sample in family.samples} == {"one", "org/two"}
    assert http.get("/health").status_code == 200
    monkeypatch.setattr(second, "state", "stalled")
    assert http.get("/health").status_code == 503


def engines(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "paley_server.engines.engine_process" in child.cmdline()]


@pytest.mark.slow
def test_two_real_models_answer_as_they_do_alone_and_drain_together(folder, long_model, tmp_path):
    (tmp_path / "c.yaml").write_text("also: {other: {max-model-len: 512}}")
    flags = ["--also", f"other={folder}", "--config", tmp_path / "c.yaml", "--shutdown-timeout=0.3"]
    with serve(long_model, *flags) as server:
        cards = server.http.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("model", 131_072), ("other", 512)]
        for name, model, length in (("model", long_model, 8), ("other", folder, 5)):
            params = {"max_tokens": length, "temperature": 0, "ignore_eos": True}
            (alone,) = LLM(model, max_model_len=512).generate([[5, 6, 7]], SamplingParams(**params))
            (choice,) = server.complete(model=name, prompt=[5, 6, 7], return_token_ids=True, **params)["choices"]
            assert choice["token_ids"] == list(alone.outputs[0].token_ids)
            assert server.metric("vllm:generation_tokens_total", model_name=name) == length

        server.wait_until_idle()
        processes = engines(server)
        time.sleep(0.3)
        before = [sum(process.cpu_times()) for process in processes]
        time.sleep(1)
        assert [sum(process.cpu_times()) for process in processes] == pytest.approx(before, abs=0.02)

        with streaming(server, **ENDLESS) as stream:
            server.process.terminate()
            assert_ends_with_an_error(stream, "shut down")
        assert server.process.wait(30) == 0
        assert len(processes) == 2 and all(map(ended, processes))


@pytest.mark.slow
def test_the_loss_of_one_engine_ends_all_and_names_its_model(long_model):
    with serve(long_model, "--also", f"other={TINY}", "--threads=1") as server:
        first, second = sorted(engines(server), key=lambda process: process.pid)
        with streaming(server, **ENDLESS) as stream:
            second.send_signal(signal.SIGKILL)
            assert "dead" in wait_for(lambda: unhealthy(server))["message"]
            assert_ends_with_an_error(stream, "other: The engine process")
        assert server.process.wait(30) == 1
        assert ended(first) and "other: The engine process" in server.log().splitlines()[-1]


@pytest.mark.slow
def test_a_model_that_cannot_load_stops_the_start_by_name(tmp_path):
    with pytest.raises(StartFailed) as failure, serve(TINY, "--also", f"other={tmp_path}/absent"):
        pass
    assert "other: " in failure.value.output.splitlines()[-1] and "Traceback" not in failure.value.output
