"""Tokenizers in the files that people have."""

import base64
import json

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers import decoders, models, normalizers, pre_tokenizers

from paley.checkpoint import Checkpoint
from paley.options import EngineOptions
from paley.text.sources import saved_tokenizer
from paley.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.formats.oracle import FIXTURES
from tests.engine.text.vocabularies import byte_level, sentencepiece_model, texts


def loaded(folder, model_type="llama", **files):
    for name, content in {"config": {"model_type": model_type}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Tokenizer.load(EngineOptions(folder))


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "gpt2", "phi3"])
@pytest.mark.parametrize("declared", ["PreTrainedTokenizerFast", "Qwen2Tokenizer", "GPT2TokenizerFast", None])
def test_text_is_split_as_tokenizer_json_says_whatever_the_family(tmp_path, model_type, declared):
    saved = tokenizers.Tokenizer(models.BPE(*byte_level()))
    saved.normalizer = normalizers.NFD()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    saved.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "merged_with_next"), to_bytes])
    saved.decoder = decoders.ByteLevel()
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = loaded(tmp_path, model_type, tokenizer_config={"tokenizer_class": declared} if declared else {})
    assert [tokenizer.encode(text) for text in texts(50)] == [saved.encode(text).ids for text in texts(50)]


@pytest.mark.parametrize(
    ("model_type", "declared", "prefixed"),
    [("llama", "LlamaTokenizer", True), ("mistral", "LlamaTokenizer", True), ("gemma2", "GemmaTokenizer", False)],
)
def test_only_tokenizer_model(tmp_path, model_type, declared, prefixed):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(prefixed))
    settings = {"tokenizer_class": declared, "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = loaded(tmp_path, model_type, tokenizer_config=settings)
    oracle = SentencePieceProcessor(model_proto=sentencepiece_model(prefixed))
    for text in texts(200):
        assert tokenizer.encode("a" + text) == oracle.encode("a" + text, add_bos=True)


@pytest.mark.parametrize("files", [{}, {"tokenizer_config": {"tokenizer_class": "LlamaTokenizerFast"}}])
def test_only_tekken_json(tmp_path, files):
    words = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"19"]
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\p{N}|\s+", "default_vocab_size": 290, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(word).decode()} for rank, word in enumerate(words)],
    }
    tokenizer = loaded(tmp_path, "mistral", tekken=tekken, **files)
    assert tokenizer.encode("[INST]the the19") == [1, 3, 30 + 257, 30 + 258, 30 + ord("1"), 30 + ord("9")]
    assert tokenizer.end_tokens == {2}


@pytest.mark.parametrize("name", ["chat_template", "processor_config"])
def test_a_template_where_a_processor_saved_it(tmp_path, name):
    tiny.write_tokenizer(tmp_path)
    files = {name: {"chat_template": "the processor's"}}
    assert loaded(tmp_path, **files).reference.chat_template == tiny.CHAT_TEMPLATE
    (tmp_path / "chat_template.jinja").unlink()
    assert loaded(tmp_path, **files).reference.chat_template == "the processor's"


def test_grammars_see_the_tokens_that_only_tokenizer_config_adds(tmp_path):
    tiny.write_tokenizer(tmp_path)
    added = {"added_tokens_decoder": {str(tiny.VOCAB_SIZE): {"content": "<tag>", "special": False}}}
    ids = loaded(tmp_path, tokenizer_config=added).encode("a<tag>")
    assert ids[-1] == tiny.VOCAB_SIZE
    assert tokenizers.Tokenizer.from_str(saved_tokenizer(Checkpoint(tmp_path))).encode("a<tag>").ids == ids


def test_tokens_that_only_config_json_suppresses(tmp_path):
    tiny.write_tokenizer(tmp_path)
    config = {"suppress_tokens": [5], "top_k": 50}
    assert loaded(tmp_path, config=config).generation_config == {"suppress_tokens": [5]}
    assert loaded(tmp_path, config=config, generation_config={"top_k": 3}).generation_config == {"top_k": 3}


@pytest.mark.parametrize("declared", ["TokenizersBackend", "Qwen2Tokenizer"])
def test_the_nulls_that_mistral_rs_writes(tmp_path, declared):
    fixture = Checkpoint(FIXTURES / "uqff-hqq4")
    settings = fixture.json("tokenizer_config.json") | {"tokenizer_class": declared}
    tokenizer = loaded(tmp_path, tokenizer=fixture.json("tokenizer.json"), tokenizer_config=settings)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    text = "<|im_start|>It was built in 1900<|im_end|>"
    assert tokenizer.encode(text) == saved.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == "It was built in 1900"
