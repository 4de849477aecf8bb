import json
import random
import shutil
import subprocess
import sys

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from paley.errors import LoadError
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.text.detokenizer import TextStream
from paley.text.tokenizer import Tokenizer
from tests.server.kit import END, SECOND_END, VOCAB_SIZE

FIXTURES = "tests/fixtures"
TEXT = " Hello, the naïve 世界 🙂\r\n\t<|im_end|> and\u00a0so on"


def text_of(stream, tokens):
    pieces = []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stop is not None:
            break
    return "".join(pieces) + stream.flush()


@pytest.mark.parametrize("name", ["bf16", "ngpt-hf", "ngpt-reference", "ngpt-reference/ckpt.pt"])
def test_ids_are_those_of_the_saved_tokenizer(name, request):
    path = request.config.rootpath / FIXTURES / name
    saved = tokenizers.Tokenizer.from_file(str((path if path.is_dir() else path.parent) / "tokenizer.json"))
    assert Tokenizer.load(EngineOptions(path)).encode(TEXT) == saved.encode(TEXT).ids


def test_a_bos_is_added_once(tokenizer, reference):
    assert tokenizer.encode(TEXT) == reference.encode(TEXT) == tokenizer.encode("<s>" + TEXT)
    assert tokenizer.encode(TEXT).count(reference.bos_token_id) == 1


def test_end_tokens_come_from_every_config(tokenizer):
    assert tokenizer.end_tokens == {END, SECOND_END}


def test_truncation_left_in_the_file_is_not_applied(folder, tmp_path, reference):
    copy = shutil.copytree(folder, tmp_path / "model")
    saved = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.save(str(copy / "tokenizer.json"))
    assert Tokenizer.load(EngineOptions(copy)).encode(TEXT) == reference.encode(TEXT)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"])
def test_a_file_saved_on_windows_loads_or_is_blamed(folder, tmp_path, reference, name):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / name).write_text((copy / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    if name.startswith("tokenizer"):
        with pytest.raises(LoadError, match=f"{name} starts with a byte order mark"):
            Tokenizer.load(EngineOptions(copy))
    else:
        loaded = Tokenizer.load(EngineOptions(copy))
        assert (loaded.encode(TEXT), loaded.end_tokens) == (reference.encode(TEXT), {END, SECOND_END})


def test_a_bare_checkpoint_needs_a_tokenizer(request, tmp_path, folder, reference):
    shutil.copy(request.config.rootpath / FIXTURES / "ngpt-reference/ckpt.pt", tmp_path)
    with pytest.raises(LoadError, match="--tokenizer"):
        Tokenizer.load(EngineOptions(tmp_path))
    assert Tokenizer.load(EngineOptions(tmp_path, tokenizer=str(folder))).encode(TEXT) == reference.encode(TEXT)


@pytest.mark.slow
def test_a_bare_checkpoint_with_gpt2s_vocabulary_gets_its_tokenizer(tmp_path, monkeypatch):
    (tmp_path / "ckpt.pt").touch()
    monkeypatch.setattr("paley.checkpoint.containers.ngpt.read_config", lambda files: {"vocab_size": 50304})
    loaded = Tokenizer.load(EngineOptions(tmp_path))
    assert loaded.encode(TEXT) == AutoTokenizer.from_pretrained("openai-community/gpt2").encode(TEXT)
    assert loaded.end_tokens == {50256}


def test_the_front_end_needs_no_torch(folder, reference):
    script = f"""
import sys, paley_server.http.app
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
print(Tokenizer.load(EngineOptions({str(folder)!r}), without_torch=True).encode("Hello"))
assert "torch._C" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == reference.encode("Hello")


def test_any_tokens_stream_to_the_reference_text(tokenizer, reference):
    draw = random.Random(0)
    for skip in (True, False) * 100:
        tokens = draw.choices(range(VOCAB_SIZE), k=30)
        stream = TextStream(tokenizer, SamplingParams(ignore_eos=True, skip_special_tokens=skip))
        assert text_of(stream, tokens) == reference.decode(tokens, skip_special_tokens=skip)


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    vocabulary = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    model = models.BPE({piece: id for id, piece in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), {}, {})
    tokens = tokenizer.encode("a 世\n")
    assert [tokenizer.token_bytes(token) for token in tokens] == [b" a", b" ", b"\xe4", b"\xb8", b"\x96", b"\n"]
    assert text_of(TextStream(tokenizer, SamplingParams()), tokens) == " a 世\n"


def test_stop_strings_agree_with_a_search_after_each_token(tokenizer):
    draw = random.Random(1)
    alphabet = [tokenizer.encode(text, False)[0] for text in ("t", "h", "e", "th", "he", " t")]
    for _ in range(1500):
        tokens = draw.choices(alphabet, k=10)
        stops = ["".join(draw.choices("the ", k=draw.randint(1, 4))) for _ in range(draw.randint(1, 3))]
        least, keep = draw.choice([0, 0, 4]), draw.random() < 0.3
        expected = tokenizer.decode(tokens)
        for count in range(least + 1, len(tokens) + 1):
            text, before = tokenizer.decode(tokens[:count]), len(tokenizer.decode(tokens[: count - 1]))
            spans = [(at, at + len(stop)) for stop in stops for at in range(len(text)) if text.startswith(stop, at)]
            if new := [span for span in spans if span[1] > before]:
                expected = text[: min(new)[keep]]
                break
        params = SamplingParams(stop=stops, min_tokens=least, include_stop_str_in_output=keep)
        assert text_of(TextStream(tokenizer, params), tokens) == expected, (tokenizer.decode(tokens), stops)
