"""A request's `model` chooses a LoRA adapter."""

from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from benchmarks.serving import NAME, serve
from paley.text.tokenizer import Tokenizer
from tests import adapters, tiny
from tests.server import kit
from tests.server.support import TINY

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/v1/responses": {"input": "Hello"},
    "/infill": {"input_prefix": "def f", "input_suffix": "f()"},
}


@pytest.fixture(scope="module")
def adapted(folder):
    class Engine(kit.ScriptedEngine):
        def __init__(self):
            super().__init__()
            self.info = replace(self.info, adapters=("sql", "org/support"))

    reference = AutoTokenizer.from_pretrained(folder)
    reference.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    with kit.staged(Tokenizer(reference, {}, {})) as stage:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kit, "ScriptedEngine", Engine)
            stage.set()
        yield stage


@pytest.mark.parametrize("path", BODIES)
def test_every_dialect_hands_the_engine_its_adapter(adapted, path):
    stage = adapted.set()
    for model in ("sql", NAME, "org/support", None):
        reply = stage.http.post(path, json=BODIES[path] | {"model": model}).raise_for_status().json()
        assert reply["model"] == (model or NAME)
    assert [request.adapter for request in stage.engine.requests] == ["sql", None, "org/support", None]
    assert stage.http.post(path, json=BODIES[path] | {"model": "other"}).status_code == 404


def test_adapters_are_listed_with_their_parent(adapted):
    cards = adapted.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [(NAME, None), ("sql", NAME), ("org/support", NAME)]
    assert adapted.http.get("/v1/models/org/support").json() == cards[2]


@pytest.mark.slow
def test_a_served_adapter_matches_peft(tmp_path):
    base, prompt = tiny.oracle(TINY), tiny.prompt(30)
    oracles = {"sql": adapters.write(tmp_path, base), NAME: base}
    with serve(TINY, "--dtype=float32", "--enable-lora", "--lora-modules", f"sql={tmp_path}") as server:
        for name, oracle in oracles.items():
            (choice,) = server.complete(model=name, prompt=prompt, max_tokens=0, echo=True, logprobs=0)["choices"]
            expected = tiny.logprobs(oracle, prompt)[range(29), prompt[1:]].tolist()
            assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
