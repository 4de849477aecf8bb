"""`paley quantize`, `paley inspect` and `paley eval`."""

import json
import math
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.transform import TransformConfig
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from paley.checkpoint import Checkpoint
from paley.checkpoint.files import read_json
from paley.errors import PaleyError
from paley.formats import open_weights
from paley.models import load_model
from paley.tools import writing
from paley.tools.evaluate import evaluate
from paley.tools.inspect import inspect
from paley.tools.quantize import quantize
from paley.tools.schemes import COMPRESSED, FP4, SCHEMES
from tests import tiny
from tests.commands import run
from tests.engine.formats.oracle import (
    FIXTURES,
    OPS,
    calibrated,
    compress,
    compressed_config,
    copy_of,
    edited,
    exact,
    logprobs,
    matrix,
    under,
)

TOKENS = tiny.prompt(40)
TEXT = "The rain in Spain stays mainly on the plain.\nAnd then the sun came out again, über alles.\n" * 3
ERRORS = {"w4a16": 0.5, "w8a16": 0.03, "w8a8": 0.05, "fp8": 0.2, "hqq8": 0.03, "hqq4": 0.4, "hqq3": 0.7, "hqq2": 1.2}
ERRORS |= {"nvfp4": 0.5, "mxfp4": 0.6}
CELLS = {"w8a8": "one scale a row", "fp8": "one scale a row", "nvfp4": "groups of 16"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("base"), "qwen2", dtype=torch.bfloat16, tie_word_embeddings=True)


def distance(folder, base, **options):
    return float((logprobs(folder, TOKENS, **options) - tiny.logprobs(tiny.oracle(base), TOKENS)).abs().mean())


def stored_modules(folder, marker):
    """Each quantized module's tensors, and the matrix that Paley reads from them."""
    tensors = load_file(folder / "model.safetensors")
    weights = open_weights(Checkpoint(folder), OPS, exact(folder))
    modules = [name.removesuffix(marker) for name in tensors if name.endswith(marker)]
    assert len(modules) == 14
    for module in modules:
        state = {name.removeprefix(f"{module}."): t for name, t in tensors.items() if name.startswith(f"{module}.")}
        yield state, lambda shape, module=module: matrix(weights.projection(module, *shape))


@pytest.mark.parametrize(("scheme", "hadamard"), [*((s, False) for s in SCHEMES), *((s, True) for s in COMPRESSED)])
def test_what_is_written_stays_close_to_its_base(base, tmp_path, scheme, hadamard):
    summary = quantize(exact(base), tmp_path, scheme, hadamard=hadamard)
    assert CELLS.get(scheme, "groups of 32") in summary  # widths of 64 and 96
    assert ERRORS[scheme] / 10 < distance(tmp_path, base) < ERRORS[scheme]
    assert (tmp_path / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("scheme", COMPRESSED)
def test_compressed_tensors_decodes_the_same_weights(base, tmp_path, scheme):
    quantize(exact(base), tmp_path, scheme, hadamard=True)
    raw = read_json(tmp_path / "config.json")["quantization_config"]
    assert TransformConfig.model_validate(raw["transform_config"]).config_groups["v"].head_dim == 32
    group = QuantizationConfig.model_validate(raw).config_groups["group_0"]
    for state, ours in stored_modules(tmp_path, ".weight_scale"):
        if scheme not in FP4:
            state["weight_scale"] = state["weight_scale"].float()
        theirs = BaseCompressor.get_value_from_registry(raw["format"]).decompress(state, group)["weight"]
        assert torch.equal(ours(theirs.shape).to(theirs.dtype), theirs)  # it gives FP4 in bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme not in COMPRESSED])
def test_hqq_decodes_the_same_weights(base, tmp_path, scheme):
    library = pytest.importorskip("hqq.core.quantize")
    quantize(exact(base), tmp_path, scheme)
    for state, ours in stored_modules(tmp_path, ".W_q"):
        layer = library.HQQLinear(None, None, compute_dtype=torch.float32, device="cpu")
        layer.load_state_dict(state | {"W_q": torch.nn.Parameter(state["W_q"], requires_grad=False)})
        theirs = layer.dequantize()
        assert torch.equal(ours(theirs.shape), theirs)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {}),
        ("phi3", {"intermediate_size": 104}),
        ("mixtral", {"num_local_experts": 3}),
        ("gpt_neox", {}),  # through the transformers fallback
    ],
)
def test_any_architecture_can_be_written_and_served(tmp_path, model_type, settings):
    source = tiny.write(tmp_path / "source", model_type, **settings)
    for scheme, hadamard in (("w8a16", True), ("hqq8", False)):
        quantize(exact(source), tmp_path / scheme, scheme, hadamard=hadamard)
        assert 1e-4 < distance(tmp_path / scheme, source) < 0.05


def test_a_large_model_is_written_in_shards(base, tmp_path, monkeypatch):
    quantize(exact(base), tmp_path / "whole", "w4a16", group_size=16)
    monkeypatch.setattr(writing, "SHARD_BYTES", 9000)
    quantize(exact(base), tmp_path / "shards", "w4a16", group_size=16)
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 3
    assert torch.equal(logprobs(tmp_path / "shards", TOKENS), logprobs(tmp_path / "whole", TOKENS))


@pytest.mark.parametrize(
    ("model", "scheme", "settings", "message"),
    [
        ("bf16", "w3a16", {}, "not one of"),
        ("bf16", "hqq4", {"hadamard": True}, "--hadamard goes with"),
        ("bf16", "fp8", {"group_size": 32}, "does not go with fp8"),
        ("bf16", "w4a16", {"group_size": 0}, "positive multiple of 8"),
        ("bf16", "w4a16", {"group_size": 256}, "it must divide 128"),
        ("w4a16", "w8a16", {}, "already quantized"),
        ("hqq-4bit-native", "w8a16", {}, "already quantized"),
        ("ngpt-reference", "w8a16", {}, "--quantization"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, model, scheme, settings, message):
    with pytest.raises(PaleyError, match=message):
        quantize(exact(FIXTURES / model), tmp_path / "out", scheme, **settings)
    assert not list(tmp_path.iterdir())


def test_out_is_replaced_only_when_asked_and_only_by_a_whole_checkpoint(base, tmp_path):
    def interrupted(title, names):
        yield from names[:5]
        raise KeyboardInterrupt

    def contents():
        return {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    out = tmp_path / "out"
    assert "Quantizing: 100%" in run("quantize", base, out, "--scheme", "w4a16").stderr
    (tmp_path / "notes").mkdir()
    for file in ("notes/mine.txt", "notes/config.json", "out/mine.txt"):
        (tmp_path / file).write_text("{}")
    (out / ".git").mkdir()
    (tmp_path / "links").mkdir()
    for file in out.glob("*.*"):
        (tmp_path / "links" / file.name).symlink_to(file)
    before = contents()
    for source, folder, overwrite, message in [
        (base, out, False, "already exists"),
        (base, tmp_path / "notes", True, "not a checkpoint folder"),
        (base, tmp_path / "notes" / "mine.txt" / "below", False, "cannot write"),
        (out, out, True, "holds the model itself"),
        (tmp_path / "links", out, True, "holds the model itself"),
    ]:
        with pytest.raises(PaleyError, match=message):
            quantize(exact(source), folder, "fp8", overwrite=overwrite)
    with pytest.raises(KeyboardInterrupt):
        quantize(exact(base), out, "fp8", overwrite=True, track=interrupted)
    assert contents() == before
    run("quantize", base, out, "--scheme", "fp8", "--overwrite")
    assert contents().keys() == before.keys()
    assert read_json(out / "config.json")["quantization_config"]["format"] == "float-quantized"


def test_an_existing_folder_is_filled_in_place_and_loses_its_old_shards(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as small:
        small.setattr(writing, "SHARD_BYTES", 9000)
        quantize(exact(base), Path(), "w4a16")
    assert Path("model.safetensors.index.json").exists()
    for stale in ("modules.json", "quantize_config.json"):  # which would change how the new one is served
        Path(stale).write_text("{}")
    quantize(exact(base), Path(), "w8a16", overwrite=True)
    assert {file.name for file in Path().iterdir()} == {file.name for file in base.iterdir()}


def test_inspect_gives_each_layers_format_transforms_kernel_and_bytes():
    report = json.loads(run("inspect", FIXTURES / "spinquant-r3", "--kernels", "reference", "--json").stdout)
    layer = next(layer for layer in report["layers"] if layer["name"] == "model.layers.1.mlp.down_proj")
    assert layer["format"] == "int4, groups of 128"
    assert layer["transforms"] == ["input rotated (butterfly 64)"]
    assert (layer["kernel"], layer["bytes"]) == ("reference: int4 codes", 128 * (384 // 2 + 3 * 2))
    assert report["weight_bytes"] == sum(layer["bytes"] for layer in report["layers"])
    assert report["kv_cache_bytes_per_token"] == 2 * 2 * 2 * 32 * 4
    assert report["attention"] == ["queries rotated (dense 32)", "keys rotated (dense 32)"]


def test_inspect_says_what_is_expanded_and_what_cannot_be_served(tmp_path):
    odd = tiny.write(tmp_path / "odd", hidden_size=80, intermediate_size=40)
    with edited(odd) as (config, tensors):
        settings = {"num_bits": 4, "strategy": "group", "group_size": 20}  # which no kernel takes
        config["quantization_config"] = compressed_config("naive-quantized", ["re:.*up_proj"], weights=settings)
        for module in ("model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"):
            state = calibrated(tensors.pop(f"{module}.weight"), settings)
            tensors |= under(module, compress(state, "naive-quantized", settings))
    text = run("inspect", odd, "--kernels", "reference").stdout
    assert "model.layers.{0-1}.mlp.up_proj" in text and "expanded to floats" in text and "Paley can serve" in text
    folder = copy_of("w4a16", tmp_path)
    with edited(folder) as (_, tensors):
        tensors["stray\x1b[2J"] = torch.zeros(1)
    result = run("inspect", folder, "--kernels", "reference")
    assert result.exit_code == 1
    assert "cannot serve" in result.stdout and r"stray\x1b[2J" in result.stdout


def test_inspect_reports_the_implementation_that_serves_stacked_experts(tmp_path):
    folder = tiny.write(tmp_path, "mixtral", num_local_experts=3)
    stacked = {name: tensor.clone() for name, tensor in tiny.oracle(folder).state_dict().items()}
    assert "model.layers.0.mlp.experts.down_proj" in stacked
    save_file(stacked, folder / "model.safetensors")
    served = load_model(Checkpoint(folder), OPS, exact(folder))
    report = inspect(exact(folder))
    assert (report["servable"], report["implementation"]) == (True, served.implementation)
    assert report["weight_bytes"] == served.weight_bytes


def test_eval_agrees_with_transformers(base, tmp_path):
    other = tiny.write(tmp_path / "other", "qwen2", seed=1)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    windows = torch.tensor(AutoTokenizer.from_pretrained(base).encode(TEXT, add_special_tokens=False)).split(100)
    ours, theirs = (torch.cat([tiny.logprobs(tiny.oracle(m), w.tolist())[:-1] for w in windows]) for m in (other, base))
    targets = torch.cat([window[1:] for window in windows])
    flags = ["--text", tmp_path / "text", "--against", base, "--window", 100, "--kernels", "reference"]
    assert json.loads(run("eval", other, *flags, "--json").stdout) == pytest.approx(
        {
            "tokens": len(targets),
            "windows": 3,
            "window": 100,
            "perplexity": math.exp(torch.nn.functional.nll_loss(ours, targets)),
            "base_perplexity": math.exp(torch.nn.functional.nll_loss(theirs, targets)),
            "kl_divergence": float(torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")),
            "top1_agreement": float((ours.argmax(dim=1) == theirs.argmax(dim=1)).float().mean()),
        },
        rel=1e-4,
    )
    assert "Top-1 agreement: 100.00%" in run("eval", base, *flags).stdout


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (b"", {}, "is empty"),
        (b"a", {}, "too short"),
        (TEXT.encode("utf-16"), {}, "not UTF-8"),
        (TEXT.encode(), {"window": 513}, "512 positions"),
        (TEXT.encode(), {"against": str(FIXTURES / "bf16")}, "tokenize the text differently"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_eval_refuses_what_it_cannot_score(base, tmp_path, content, settings, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(PaleyError, match=message):
        evaluate(exact(base), tmp_path / "text", **settings)
