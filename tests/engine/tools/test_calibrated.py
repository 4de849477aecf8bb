"""`paley quantize --bits`, `--size` and `--calibration`, and `paley eval` of several models."""

import json
import re
from itertools import pairwise

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.transform import TransformConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from paley.checkpoint.files import read_json
from paley.errors import PaleyError
from paley.formats.transforms import sylvester
from paley.tools import samples
from paley.tools.calibrated import run as running
from paley.tools.quantize import quantize
from tests import tiny
from tests.commands import run
from tests.engine.formats.oracle import exact, logprobs

TOKENS = tiny.prompt(60)
TEXT = "".join(f"Line {number} says {number * 7919 % 1000:x}, über alles.\n" for number in range(60))
OLDER = {"llama": {}, "gemma3_text": {"head_dim": 16}, "gpt2": {}, "phi3": {}, "mixtral": {"num_local_experts": 3}}
QUICK = ("gemma3_text", "gpt2", "gpt_oss")


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(running, "SAMPLES", 9)
    monkeypatch.setattr(running, "PROBES", 2)
    monkeypatch.setattr(samples, "LENGTH", 48)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "tie_word_embeddings": True}
    return tiny.write(tmp_path_factory.mktemp("base"), "qwen2", dtype=torch.bfloat16, **sizes)


def divergence(ours, base):
    """The median over tokens, since rounding sends a few to other experts."""
    right = tiny.logprobs(tiny.oracle(base), TOKENS)
    return float((right.exp() * (right - ours)).sum(dim=1).median())


def nbytes(folder):
    return sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())


def through_the_library(folder, base):
    """transformers' model, with the weights that compressed-tensors decodes and the rotation taken out of them."""
    raw, stored = read_json(folder / "config.json")["quantization_config"], load_file(folder / "model.safetensors")
    rotation = torch.ones(1, 1)
    if raw["transform_config"]:
        size = TransformConfig.model_validate(raw["transform_config"]).config_groups["v"].head_dim
        rotation = sylvester(size) * size**-0.5
    model = tiny.oracle(base)
    model.load_state_dict(stored, strict=False)
    for group in QuantizationConfig.model_validate(raw).config_groups.values():
        for name in set(group.targets) - {"lm_head"}:
            state = {key: stored[f"{name}.{key}"] for key in ("weight_packed", "weight_scale", "weight_shape")}
            state["weight_scale"] = state["weight_scale"].float()
            weight = BaseCompressor.get_value_from_registry(raw["format"]).decompress(state, group)["weight"]
            model.get_submodule(name).weight.data.copy_((weight.view(-1, len(rotation)) @ rotation).view(weight.shape))
    return tiny.logprobs(model, TOKENS)


def test_more_bits_give_a_closer_model_and_each_budget_is_kept_and_used(base, tmp_path):
    found = []
    for bits in (2.5, 4.5, 6.1, 8.5):
        quantize(exact(base), tmp_path / str(bits), bits=bits)
        assert bits - 0.2 < 16 * nbytes(tmp_path / str(bits)) / nbytes(base) <= bits
        found.append(divergence(logprobs(tmp_path / str(bits), TOKENS), base))
    assert all(later < earlier / 3 for earlier, later in pairwise(found)) and found[-1] < 0.001


@pytest.mark.parametrize("hadamard", [True, False])
def test_compressed_tensors_decodes_it_to_the_same_model(base, tmp_path, hadamard):
    quantize(exact(base), tmp_path, size=190_000, hadamard=hadamard)
    assert 175_000 < (tmp_path / "model.safetensors").stat().st_size <= 190_000
    assert bool(read_json(tmp_path / "config.json")["quantization_config"]["transform_config"]) == hadamard
    torch.testing.assert_close(logprobs(tmp_path, TOKENS), through_the_library(tmp_path, base), atol=1e-3, rtol=0)


def test_transformers_loads_it_without_rotations_or_else_a_warning_says_so(base, tmp_path, caplog):
    quantize(exact(base), tmp_path / "roomy", bits=6, hadamard=False)
    theirs = tiny.logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "roomy", dtype=torch.float32), TOKENS)
    assert (logprobs(tmp_path / "roomy", TOKENS) - theirs).abs().max() < 0.1 and "cannot load" not in caplog.text
    quantize(exact(base), tmp_path / "tight", bits=3, hadamard=False)
    assert 16 * nbytes(tmp_path / "tight") <= 3 * nbytes(base) and "transformers cannot load" in caplog.text


@pytest.mark.parametrize(
    "family",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in (*OLDER, *tiny.FAMILIES, "qwen3_5", "mistral3")
    ],
)
def test_every_family_keeps_its_function_through_the_balance(tmp_path, family):
    """At 8 bits a factor that was folded into the wrong place stands far above the rounding."""
    folder = tmp_path / "source"
    source = tiny.write(folder, family, **OLDER[family]) if family in OLDER else tiny.write_family(folder, family)
    report = quantize(exact(source), tmp_path / "out", size=10**8)
    quantize(exact(source), tmp_path / "plain", "w8a16")  # which folds nothing, and leaves the embedding alone
    ours, plain = (divergence(logprobs(tmp_path / name, TOKENS), source) for name in ("out", "plain"))
    assert 0 < ours < 4 * plain < 0.1
    assert 0 < float(re.search(r"KL divergence: ([\d.]+)", report)[1]) < 0.05


def test_an_expert_that_no_token_reached_is_rounded_plainly(tmp_path):
    source = tiny.write(
        tmp_path / "source", "qwen3_moe", num_experts=64, num_experts_per_tok=1, moe_intermediate_size=32
    )
    (tmp_path / "text").write_text("a" * 40)
    quantize(exact(source), tmp_path / "out", bits=8.5, calibration=tmp_path / "text")
    assert divergence(logprobs(tmp_path / "out", TOKENS), source) < 0.05


def test_it_goes_on_after_an_interruption_to_the_same_bytes(base, tmp_path):
    titles = []

    def track(title, items, stop=None):
        titles.append(title)
        for item in items:
            if (title, item) == stop:
                raise KeyboardInterrupt
            yield item

    quantize(exact(base), tmp_path / "whole", bits=4.5)
    with pytest.raises(KeyboardInterrupt):
        quantize(exact(base), tmp_path / "out", bits=4.5, track=lambda *pass_: track(*pass_, stop=("Quantizing", 0)))
    assert not (tmp_path / "out").exists() and "Sampling" in titles
    titles.clear()
    quantize(exact(base), tmp_path / "out", bits=4.5, track=track)
    assert titles[:2] == ["Reading the samples", "Quantizing"] and {file.name for file in tmp_path.iterdir()} == {
        "whole",
        "out",
    }
    for name in ("model.safetensors", "config.json", "README.md"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize(("scheme", "hadamard"), [("w4a16", True), ("nvfp4", False), ("hqq3", False)])
def test_calibration_brings_a_scheme_closer_on_text_of_that_kind(base, tmp_path, scheme, hadamard, monkeypatch):
    monkeypatch.setattr(running, "SAMPLES", 40)
    (tmp_path / "text").write_text(TEXT)
    tokens = list(samples.Tokenizer.load(exact(base)).encode("Line 71 says 3e8, über alles.\nLine 72 says 1f"))
    errors = []
    for calibration in (None, tmp_path / "text"):
        quantize(exact(base), tmp_path / "out", scheme, hadamard=hadamard, calibration=calibration, overwrite=True)
        errors.append((logprobs(tmp_path / "out", tokens) - tiny.logprobs(tiny.oracle(base), tokens)).square().mean())
    assert errors[1] < 0.7 * errors[0]


def test_a_calibration_file_gives_the_same_model_however_it_was_saved(base, tmp_path):
    chats = [{"messages": [{"role": "user", "content": line}]} for line in TEXT.splitlines()[:12]]
    (tmp_path / "clean.jsonl").write_text("\n".join(map(json.dumps, chats)))
    (tmp_path / "saved.txt").write_text("\n\n".join(map(json.dumps, chats)) + "\n", "utf-8-sig", newline="\r\n")
    for name in ("clean.jsonl", "saved.txt"):
        quantize(exact(base), tmp_path / name[:5], bits=4.5, calibration=tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("clean", "saved")}) == 1


@pytest.mark.parametrize(
    ("settings", "content", "message"),
    [
        ({}, None, "one of --bits, --size and --scheme"),
        ({"bits": 4, "scheme": "w4a16"}, None, "one of --bits, --size and --scheme"),
        ({"bits": 4, "group_size": 32}, None, "only with --scheme"),
        ({"size": 50_000}, None, r"needs at least [\d,]+ bytes, or 2\.\d+ bits"),
        ({"bits": 4}, "hi", "too short"),
        ({"bits": 4}, '{"text": "a"}\n{"text": "b"', "line 2 is not JSON"),
        ({"bits": 4}, '{"text": "a"}\n\n{"prompt": "b"}', 'line 3 must be an object with "messages"'),
    ],
)
def test_a_refusal_comes_first_and_leaves_nothing_behind(base, tmp_path, settings, content, message):
    if content:
        (tmp_path / "text").write_text(content)
        settings = settings | {"calibration": tmp_path / "text"}
    with pytest.raises(PaleyError, match=message):
        quantize(exact(base), tmp_path / "out", **settings)
    assert {file.name for file in tmp_path.iterdir()} <= {"text"}


def test_the_card_spares_a_readme_of_the_users_own_and_leaves_with_its_checkpoint(base, tmp_path):
    quantize(exact(base), tmp_path, "w8a16")
    (tmp_path / "README.md").write_text("mine")
    report = quantize(exact(base), tmp_path, bits=5, overwrite=True)
    card = (tmp_path / "QUANTIZATION.md").read_text()
    assert "--bits 5" in card and str(base.parent) not in card and all(x in card for x in report.splitlines()[1:])
    quantize(exact(base), tmp_path, "w8a16", overwrite=True)
    assert [file.read_text() for file in tmp_path.glob("*.md")] == ["mine"]


def test_the_commands_compare_several_checkpoints_with_no_text(base, tmp_path):
    assert "bits a weight" in run("quantize", base, tmp_path / "small", "--size", "0.15MiB").stdout
    quantize(exact(base), tmp_path / "large", "w8a16")
    models = [tmp_path / "small", tmp_path / "large"]
    flags = ["--against", base, "--windows", 2]
    small, large = json.loads(run("eval", *models, *flags, "--json", "--plot", tmp_path / "kl.png").stdout)
    assert [small["bytes"], large["bytes"]] == list(map(nbytes, models)) and small["bytes"] < 0.15 * 2**20
    assert small["kl_divergence"] > 10 * large["kl_divergence"] > 0
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")
    heading, first, second, *_ = run("eval", *models, *flags).stdout.splitlines()
    assert "KL divergence" in heading and f"{small['kl_divergence']:.5f}" in first and second.startswith(str(models[1]))
