"""The tokenizer in a GGUF file, against the original ones.

With PALEY_LLAMA_CPP set to a checkout of llama.cpp, also against the real vocabularies in it and their known ids.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import tokenizers
import transformers
from gguf import TokenType
from sentencepiece import SentencePieceProcessor
from tokenizers import models, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from paley.options import EngineOptions
from paley.text.sources import saved_tokenizer
from paley.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.text.vocabularies import byte_level, sentencepiece_model, texts

MARKERS = {"<|start|>": 3, "<|im_end|>": 3, "<|stop|>": 3, "<|end|>": 3, "<think>": 4, "[PAD0]": 5}  # with their types
REAL = ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gpt-2", "gemma-4", "refact", "deepseek-coder"]


def write(file, values, architecture="llama"):
    """A key with no dot is under tokenizer.ggml."""
    writer = gguf.GGUFWriter(file, architecture)
    for key, value in values.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key if "." in key else f"tokenizer.ggml.{key}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return file


def bpe(pre="qwen2", **changes):
    vocabulary, merges = byte_level()
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*sorted(vocabulary, key=vocabulary.get), *MARKERS],
        "token_type": [1] * len(vocabulary) + list(MARKERS.values()),
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": marker("<|start|>"),
        "eos_token_id": marker("<|stop|>"),
        "add_bos_token": False,
    } | changes


def marker(token):
    return len(byte_level()[0]) + list(MARKERS).index(token)


def pieces(oracle):
    def kind(id):
        tests = {TokenType.UNKNOWN: oracle.is_unknown, TokenType.CONTROL: oracle.is_control, 6: oracle.is_byte}
        return next((int(kind) for kind, test in tests.items() if test(id)), 1)

    ids = list(range(len(oracle)))
    return {"tokens": oracle.id_to_piece(ids), "scores": oracle.get_score(ids), "token_type": list(map(kind, ids))}


def loaded(folder, values, architecture="llama", **options):
    return Tokenizer.load(EngineOptions(write(folder / "m.gguf", values, architecture), **options))


def original(pre):
    vocabulary, merges = byte_level()
    if name := {"gpt-2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer"}.get(pre):
        return getattr(transformers, name)(vocab=vocabulary, merges=merges).backend_tokenizer
    if pre == "olmo":
        return transformers.GPTNeoXTokenizer(vocab=vocabulary, merges=merges).backend_tokenizer
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre == "llama-bpe"))
    first = pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    first = pre_tokenizers.Digits(individual_digits=True) if pre == "smollm" else first
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre == "smollm")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, to_bytes])
    return tokenizer


@pytest.mark.parametrize("pre", ["gpt-2", "olmo", "qwen2", "qwen35", "smollm", "llama-bpe", "dbrx"])
def test_byte_level_ids_are_the_originals(tmp_path, pre):
    tokenizer, oracle = loaded(tmp_path, bpe(pre)), original(pre)
    for text in texts(300):
        assert tokenizer.encode(text) == oracle.encode(text).ids, text


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("tekken", ["camel", "Case", "'s", " ", "1", "9", "0", "0", ".\n/", "世界the"]),
        ("gpt-4o", ["camel", "Case's", " ", "190", "0", ".\n/", "世界the"]),
        ("kimi-k2", ["camel", "Case's", " ", "190", "0", ".\n", "/", "世界", "the"]),
        ("deepseek-v3", ["camelCase", "'s", " ", "190", "0", ".\n", "/", "世界", "the"]),
    ],
)
def test_where_words_end(tmp_path, pre, words):
    text = "".join(words)
    cut = loaded(tmp_path, bpe(pre)).backend.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cut] == words


@pytest.mark.parametrize("prefixed", [True, False])
def test_sentencepiece_ids_are_the_originals(tmp_path, prefixed):
    oracle = SentencePieceProcessor(model_proto=sentencepiece_model(prefixed))
    tokenizer = loaded(tmp_path, {"model": "llama", "add_space_prefix": prefixed, **pieces(oracle)})
    for text in texts(500):
        assert tokenizer.encode(text) == oracle.encode(text, add_bos=True), text
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_gemma4_ids_are_the_originals(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(False))
    oracle = transformers.GemmaTokenizer.from_pretrained(tmp_path, bos_token="<s>", add_bos_token=True)
    merges = [" ".join(pair) for pair in json.loads(oracle.backend_tokenizer.to_str())["model"]["merges"]]
    values = pieces(SentencePieceProcessor(model_proto=sentencepiece_model(False)))
    tokenizer = loaded(tmp_path, {"model": "gemma4", "merges": merges, "bos_token_id": 1, **values})
    for text in texts(300):
        assert tokenizer.encode(text) == oracle.encode(text), text


def test_markers_templates_and_defaults(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 5}')  # of some other model
    settings = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "with tools",
        "general.sampling.temp": 0.7,
    }
    tokenizer = loaded(tmp_path, bpe(add_bos_token=True) | settings)
    start, end, stop, plain_end, think, padding = map(marker, MARKERS)
    assert tokenizer.encode("<think><|im_end|>") == [start, think, end]
    assert tokenizer.decode([start, think, end, padding], skip_special_tokens=True) == "<think>"
    assert tokenizer.end_tokens == {end, stop, plain_end}
    assert tokenizer.generation_config["temperature"] == 0.7
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.reference.apply_chat_template(chat, tokenize=False) == "<|start|>hi<|stop|>"
    assert tokenizer.reference.chat_template["tool_use"] == "with tools"
    for_grammars = tokenizers.Tokenizer.from_str(saved_tokenizer(Checkpoint(tmp_path / "m.gguf")))
    assert for_grammars.encode("the <think>").ids == tokenizer.encode("the <think>")


def test_the_end_of_a_message_does_not_end_a_harmony_answer(tmp_path):
    values = bpe()
    values["tokens"][marker("<|im_end|>")] = "<|return|>"
    assert loaded(tmp_path, values).end_tokens == {marker("<|im_end|>"), marker("<|stop|>")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "unheard-of"}, "unheard-of.*--tokenizer"),
        ({"model": "rwkv"}, "rwkv.*--tokenizer"),
        ({"merges": ["no such"]}, "is damaged"),
        ({"token_type": [1]}, "1 token types"),
        ({"tokens": 7}, "tokenizer.ggml.tokens"),
        ({"model": "llama"}, "0 scores"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        loaded(tmp_path, bpe(**changes))


def test_another_tokenizer_may_be_named(tmp_path):
    tiny.write_tokenizer(tmp_path / "original")
    tokenizer = loaded(tmp_path, bpe("unheard-of"), tokenizer=str(tmp_path / "original"))
    assert tokenizer.encode("<|im_start|>") == [1]
    assert marker("<|stop|>") in tokenizer.end_tokens


def test_the_front_end_needs_no_torch(tmp_path):
    script = f"""
import sys
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
print(Tokenizer.load(EngineOptions({str(write(tmp_path / "m.gguf", bpe()))!r}), without_torch=True).encode("the sea"))
assert "torch._C" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == original("qwen2").encode("the sea").ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_published_tokenizers(tmp_path, model, pre):
    oracle = transformers.AutoTokenizer.from_pretrained(model)
    tokens = oracle.convert_ids_to_tokens(range(len(oracle)))
    merges = [" ".join(pair) for pair in json.loads(oracle.backend_tokenizer.to_str())["model"]["merges"]]
    types = [3 if id in oracle.added_tokens_decoder else 1 for id in range(len(oracle))]
    tokenizer = loaded(tmp_path, {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types, "merges": merges})
    saved = tokenizers.Tokenizer.from_pretrained(model)
    for text in texts(2000, also=["<|endoftext|>", "<|im_start|>"]):
        assert tokenizer.encode(text) == saved.encode(text).ids, text


@pytest.mark.slow
@pytest.mark.skipif("PALEY_LLAMA_CPP" not in os.environ, reason="needs a checkout of llama.cpp")
@pytest.mark.parametrize("name", REAL)
def test_real_vocabularies(name):
    file = Path(os.environ["PALEY_LLAMA_CPP"], f"models/ggml-vocab-{name}.gguf")
    tokenizer = Tokenizer.load(EngineOptions(file))
    if name == "qwen35":  # Paley composes accents as the original does, which llama.cpp's record leaves out
        tokenizer.backend.normalizer = None
    separator = "\n__ggml_vocab_test__\n"
    inputs = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, line in zip(inputs, Path(f"{file}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), text
