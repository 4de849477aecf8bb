"""Small published checkpoints, served over HTTP, against transformers in float32."""

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.serving import serve
from tests import tiny

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "Once upon a time, in a town by the sea,", "def fibonacci(n):\n"]


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("openai-community/gpt2", "native"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "native"),
        ("EleutherAI/pythia-70m", "transformers"),
    ],
)
def test_greedy_text(name, implementation):
    with serve(name, "--dtype", "float32") as server:
        assert server.http.get("/version").json()["engine"]["model_impl"] == implementation
        choices = server.complete(prompt=PROMPTS, max_tokens=32, temperature=0)["choices"]
    oracle, tokenizer = tiny.oracle(name), AutoTokenizer.from_pretrained(name)
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        tokens = torch.tensor([tokenizer.encode(prompt)])
        answer = oracle.generate(tokens, max_new_tokens=32, do_sample=False)[0, tokens.shape[1] :]
        assert choice["text"] == tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
