"""A published model as a GGUF file, with no other file beside it."""

import json

import pytest
from transformers import AutoTokenizer

from benchmarks.serving import serve
from tests.engine.checkpoint.llama_gguf import write_gguf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


@pytest.mark.slow
@pytest.mark.parametrize(("named", "splitting"), [("/smol-Q8_0.gguf", {}), (":Q8_0", {"split_max_tensors": 150})])
def test_a_gguf_file_answers_a_chat(tmp_path, named, splitting):
    write_gguf(MODEL, tmp_path / "smol-Q8_0.gguf", **splitting)
    assert len(list(tmp_path.iterdir())) == 1 + bool(splitting)
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    with serve(f"{tmp_path}{named}", "--max-model-len", 256, env={"HF_HUB_OFFLINE": "1"}) as server:
        answer = server.chat(messages=CHAT, temperature=0)
        shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        structured = server.chat(messages=CHAT, temperature=0, response_format=shape)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert answer["usage"]["prompt_tokens"] == len(prompt)
    assert json.loads(structured["choices"][0]["message"]["content"])["city"] == "Paris"
