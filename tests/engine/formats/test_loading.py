"""Whole checkpoints: the fixtures, damage of each kind, heads, and what is made while loading."""

import json
import logging
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from paley.checkpoint import Checkpoint
from paley.checkpoint.files import read_json
from paley.checkpoint.store import Store, entries_of
from paley.errors import LoadError
from paley.formats import open_weights
from paley.models import load_model
from paley.options import EngineOptions
from paley.tools.survey import survey
from paley_kernels.reference import ReferenceBackend
from tests import tiny
from tests.engine.formats.oracle import FIXTURES, OPS, copy_of, edited, exact, logprobs, noise, opened

NAMES = sorted(folder.name for folder in FIXTURES.iterdir() if (folder / "config.json").exists())
LAYER = "model.layers.1.mlp.up_proj"


def fixture_error(folder, **options):
    case = max(read_json(folder / "expected.json")["cases"], key=lambda case: len(case["tokens"]))
    tokens = case["tokens"][:150]
    ours = logprobs(folder, tokens[:-1], **options)[range(len(tokens) - 1), tokens[1:]]
    return float((ours - torch.tensor(case["logprobs"][1 : len(tokens)])).abs().mean())


def layers_of(folder, ops=OPS, **options):
    return survey(Checkpoint(folder), ops, exact(folder, **options))[1]


@pytest.mark.parametrize("name", NAMES)
def test_fixtures_give_the_log_probabilities_of_their_own_tools(name):
    assert fixture_error(FIXTURES / name) < 0.003


@pytest.mark.parametrize(
    "name", ["mixed", "odd-bits", "w8a8-int8-static", "w4a16-actorder", "hqq-3bit", "spinquant-r3"]
)
def test_decoding_never_changes_the_stored_tensors(name, monkeypatch):
    tensors = load_file(FIXTURES / name / "model.safetensors")
    before = {key: tensor.flatten().view(torch.uint8).clone() for key, tensor in tensors.items()}
    monkeypatch.setattr(Checkpoint, "tensors", lambda self: Store(entries_of(tensors)))
    assert fixture_error(FIXTURES / name) < 0.003
    assert all(torch.equal(tensors[key].flatten().view(torch.uint8), before[key]) for key in before)


@pytest.mark.parametrize(("stem", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_may_split_a_module_and_its_transform(tmp_path, stem, save):
    folder = copy_of("quip-w4a16", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = {name: f"{index % 3}-{stem}" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / f"{stem}.index.json").write_text(json.dumps({"weight_map": files}))
    assert fixture_error(folder) < 0.003
    (folder / f"1-{stem}").unlink()
    with pytest.raises(LoadError, match=f"cannot read .*1-{stem}"):
        fixture_error(folder)


def test_the_earliest_key_and_a_byte_order_mark(tmp_path):
    folder = copy_of("w4a16", tmp_path)
    config = read_json(folder / "config.json")
    config["compression_config"] = config.pop("quantization_config")
    del config["compression_config"]["config_groups"]["group_0"]["format"]
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert fixture_error(folder) < 0.003


@pytest.mark.parametrize(
    ("fixture", "file", "damage", "message"),
    [
        ("w4a16", "model.safetensors", lambda data: data[:-1], r"is truncated or damaged at the tensor model\."),
        ("w4a16", "model.safetensors", lambda data: data[:100], "is truncated or damaged"),
        ("w4a16", "model.safetensors", lambda data: b"", "is truncated or damaged"),
        ("w4a16", "model.safetensors", lambda data: data[:8] + bytes(9) + data[17:], "is damaged"),
        ("w4a16", "model.safetensors", lambda data: data.replace(b"[512,128]", b"[512,127]"), "is damaged"),
        ("w4a16", "model.safetensors", lambda data: b"version https://git-lfs", "is a Git LFS pointer"),
        ("w4a16", "config.json", lambda data: data[:-9], "is not valid JSON"),
        ("hqq-4bit-native", "qmodel.pt", lambda data: data[:-999], "is damaged"),
        ("hqq-4bit-native", "qmodel.pt", lambda data: b"", "is damaged"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, fixture, file, damage, message):
    folder = copy_of(fixture, tmp_path)
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(LoadError, match=f"{file} {message}"):
        fixture_error(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{LAYER}.weight_scale", None, "lacks the tensor"),
        (f"{LAYER}.weight_packed", None, "lacks the tensor"),
        ("lm_head.weight", None, "lacks the tensor"),
        (f"{LAYER}.bias", lambda _: torch.zeros(384), "does not explain"),
        (f"{LAYER}.v_input.weight", lambda _: torch.eye(4), "does not explain"),
        (f"{LAYER}.weight_scale", lambda t: t[:-1], "has shape"),
        (f"{LAYER}.weight_scale", lambda t: t / 0, "NaN or infinity"),
        (f"{LAYER}.weight_packed", lambda t: t[:, 1:].contiguous(), "does not have the shape"),
        (f"{LAYER}.weight_packed", lambda t: t.float(), "is float32"),
        (f"{LAYER}.weight_shape", lambda t: t.flip(0), "the config calls for"),
        ("model.norm.weight", lambda t: t * torch.nan, "NaN or infinity"),
        ("lm_head.weight", lambda t: t.to(torch.float8_e4m3fn), "is float8_e4m3fn"),
    ],
)
def test_a_tensor_that_is_missing_unexplained_or_wrong_is_named(tmp_path, name, change, message):
    folder = copy_of("w4a16", tmp_path)
    with edited(folder) as (_, tensors):
        old = tensors.pop(name, None)
        tensors.update({name: change(old)} if change else {})
    with pytest.raises(LoadError, match=message) as refusal:
        fixture_error(folder)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("quant_method", "aqlm", "aqlm"),
        ("format", "marlin-24", "marlin-24"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("novelty", 1, "novelty"),
        ("ignore", ["re:("], "malformed"),
        ("config_groups", ["Linear"], "malformed"),
        ("config_groups.group_0.format", "lut-b", "lut-b"),
        ("config_groups.group_0.format", "mxfp4-pack-quantized", "cannot hold int4"),
        ("config_groups.group_0.weights.type", "codebook", "codebook"),
        ("config_groups.group_0.weights.num_bits", 16, "num_bits"),
        ("config_groups.group_0.weights.group_size", 0, "group_size"),
        ("config_groups.group_0.weights.dynamic", True, "dynamic"),
        ("config_groups.group_0.weights.novelty", "x", "novelty"),
        ("config_groups.group_0.weights.symmetric", False, "weight_zero_point"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, path, value, message):
    folder = copy_of("w4a16", tmp_path)
    with edited(folder) as (config, _):
        *parents, key = path.split(".")
        settings = config["quantization_config"]
        for parent in parents:
            settings = settings[parent]
        settings[key] = value
    with pytest.raises(LoadError, match=message):
        fixture_error(folder)


@pytest.mark.parametrize(
    ("stored", "seeds", "shared"), [("e", [0], True), ("h", [0], True), ("eh", [0, 0], True), ("eh", [0, 1], False)]
)
def test_a_tied_head_is_one_object_unless_another_is_stored(tmp_path, stored, seeds, shared):
    tensors = {f"{name}.weight": noise(9, 16, seed=seed) for name, seed in zip(stored, seeds, strict=True)}
    weights = opened(tmp_path, tensors)
    vocabulary = weights.vocabulary("e", "h", 9, 16, tied=True)
    weights.finish()
    assert (vocabulary.head is vocabulary.embedding.matrix) == shared
    assert torch.equal(vocabulary.embedding(torch.arange(9)), noise(9, 16))
    assert torch.equal(OPS.linear(torch.eye(16), vocabulary.head).T, noise(9, 16, seed=seeds[-1]))


@pytest.mark.parametrize(("quantization", "rounded"), [(None, False), ("hqq4", True)])
def test_only_a_quantized_models_head_is_rounded_to_int8(tmp_path, quantization, rounded):
    class Fast(ReferenceBackend):
        wants_int8_head = True

    ops, table, scale = Fast(OPS.device, torch.float32, exact=False), noise(9, 64), noise(9)
    table[:, 5] += 20
    weights = opened(tmp_path, {"e.weight": table}, ops=ops, quantization=quantization)
    vocabulary = weights.vocabulary("e", "h", 9, 64, tied=True, logit_scale=scale)
    assert torch.equal(vocabulary.embedding(torch.arange(9)), table)
    assert (vocabulary.head.nbytes < table.nbytes / 3) == rounded
    error = (ops.linear(torch.eye(64), vocabulary.head) / scale - table.T).norm(dim=0)
    uniform_noise = table.abs().amax(dim=1) / 127.5 * (64 / 12) ** 0.5  # of rounding each row as it stands
    assert (error <= 0.5 * uniform_noise * rounded + 1e-5).all()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gpt2", {"hidden_size": 72}), ("mixtral", {"num_local_experts": 3, "intermediate_size": 100})],
)
def test_quantizing_while_loading_spares_embeddings_heads_and_routers(tmp_path, model_type, settings):
    folder, tokens = tiny.write(tmp_path, model_type, **settings), tiny.prompt(30)
    for layer in layers_of(folder, quantization="hqq8"):
        assert layer.quantized != layer.module.name.endswith(("wte", "wpe", "embed_tokens", "lm_head", ".gate"))
    distance = logprobs(folder, tokens, quantization="hqq8") - tiny.logprobs(tiny.oracle(folder), tokens)
    assert 1e-4 < distance.abs().median() < 0.03


@pytest.mark.parametrize(
    ("fixture", "flag", "refusal"),
    [
        ("w4a16", "compressed-tensors", None),
        ("hqq-3bit", "hqq", None),
        ("hqq-4bit-native", "hqq4", None),
        ("hqq-3bit", "hqq4", "does not match the checkpoint, which is hqq3"),
        ("w4a16", "hqq4", "does not match the checkpoint, which is compressed-tensors"),
        ("bf16", "awq", "not one of hqq8"),
    ],
)
def test_the_quantization_flag_must_agree_with_a_quantized_checkpoint(fixture, flag, refusal, caplog):
    if refusal:
        with pytest.raises(LoadError, match=refusal):
            layers_of(FIXTURES / fixture, quantization=flag)
    else:
        with caplog.at_level(logging.INFO):
            assert fixture_error(FIXTURES / fixture, quantization=flag) < 0.003
        assert "is not needed" in caplog.text


@pytest.mark.parametrize("name", [name for name in NAMES if name != "hqq-4bit-native"])  # its config names no format
def test_dummy_weights_run_as_the_real_ones_do(tmp_path, name):
    def forms(layers):
        return [(each.module, each.quantized and each.kernel, [s.split("(")[0] for s in each.steps]) for each in layers]

    needed = ["config.json", "model-0.uqff", "residual.safetensors"] if name.startswith("uqff") else ["config.json"]
    for file in needed:
        (tmp_path / file).write_bytes((FIXTURES / name / file).read_bytes())
    real, dummy = layers_of(FIXTURES / name), layers_of(tmp_path, load_format="dummy")
    assert forms(dummy) == forms(real)
    assert 0.01 < logprobs(tmp_path, tiny.prompt(20), load_format="dummy").std() < 30


@pytest.mark.parametrize("name", ["mixed", "spinquant-r3", "w4a16-actorder", "hqq-3bit", "bf16"])
def test_dummy_weights_on_the_meta_device_take_no_memory(tmp_path, name):
    checkpoint = Checkpoint(tmp_path, read_json(FIXTURES / name / "config.json") | {"intermediate_size": 2**24})
    ops = ReferenceBackend(torch.device("meta"), torch.bfloat16, exact=False)
    options = EngineOptions(tmp_path, load_format="dummy", quantization="hqq4" if name == "bf16" else None)
    assert open_weights(checkpoint, ops, options).projection(LAYER, 2**30, 2**12).weight.codes.is_meta
    if name != "w4a16-actorder":
        assert load_model(checkpoint, ops, options).weight_bytes > 2**32


def test_loading_imports_neither_transformers_nor_the_formats_library():
    script = f"""
import sys, paley.checkpoint.hub
assert "torch" not in sys.modules
from paley.core.engine import Engine
from paley.options import EngineOptions
Engine(EngineOptions({str(FIXTURES / "quip-w4a16")!r}, kernels="reference"))
assert not {{"transformers", "compressed_tensors"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
