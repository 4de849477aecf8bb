"""Checkpoints as people have them: settings in odd places, names left by training, and files that change."""

import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from paley.checkpoint import Checkpoint
from paley.checkpoint.files import read_json, write_json
from paley.errors import LoadError
from paley.models import load_model
from paley.options import EngineOptions
from tests import tiny
from tests.engine.formats.oracle import OPS
from tests.engine.models import batches

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("llama"), rope_parameters={"rope_type": "default", "rope_theta": 500.0})


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def config_of(folder, files, **overrides):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return Checkpoint.open(EngineOptions(folder, hf_overrides=overrides)).config


def test_infinity_is_read_and_written_as_transformers_does(tmp_path):
    AutoConfig.for_model("mamba2").save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["time_step_limit"][1] == {"__float__": "Infinity"}
    config = Checkpoint(tmp_path).config
    assert config["time_step_limit"] == [0, math.inf]
    write_json(tmp_path / "copy.json", config)
    assert json.loads((tmp_path / "copy.json").read_text()) == saved


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config.json": {"text_config": {"quantization_config": {"a": 1}}}}, {"a": 1}),
        ({"config.json": {"quantization_config": {"a": 1}}, "quantize_config.json": {"bits": 4}}, {"a": 1}),
        ({"quantize_config.json": {"bits": 4}}, {"quant_method": "gptq", "bits": 4}),
        ({"quant_config.json": {"w_bit": 4, "q_group_size": 64}}, {"quant_method": "awq", "bits": 4, "group_size": 64}),
        ({"hf_quant_config.json": {"quantization": {"a": 1}}}, {"quant_method": "modelopt", "a": 1}),
    ],
)
def test_the_quantization_is_found_wherever_it_was_saved(tmp_path, files, expected):
    config = config_of(tmp_path, {"config.json": {}} | files)
    assert config["quantization_config"].items() >= expected.items()
    assert "quantization_config" not in config.get("text_config", {})


@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_theta": 70.0}, {"rope_type": "default", "rope_theta": 70.0}),
    ],
)
def test_an_override_of_rope_works_in_either_spelling(original, folder, overrides, rope):
    with batches.edited_config(folder) as config:
        config["rope_parameters"] = rope
    assert batches.error(original, tiny.oracle(folder), lengths=(40,), hf_overrides=overrides) < 1e-4


def test_an_override_reaches_a_wrappers_decoder(tmp_path):
    files = {"config.json": {"model_type": "wrapper", "text_config": {"model_type": "llama", "a": 1, "b": 2}}}
    config = config_of(tmp_path, files, model_type="other", a=3, text_config={"b": 4})
    assert (config["model_type"], config["text_config"]) == ("other", {"model_type": "llama", "a": 3, "b": 4})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "_orig_mod."),
        ("", "module._orig_mod."),
        ("", "base_model.model."),
        (".mlp.", "._checkpoint_wrapped_module.mlp."),
        ("q_proj.", "q_proj.base_layer."),
    ],
)
def test_names_left_by_training_wrappers(original, folder, old, new):
    tensors = load_file(original / "model.safetensors")
    save_file({name.replace(old, new, 1): tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert batches.error(folder, tiny.oracle(original), lengths=(9,)) < 1e-4


def test_an_adapter_is_refused_unless_the_user_says_to_ignore_it(original, folder):
    save_file({"a.lora_A.weight": torch.ones(1)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/base"}))
    with pytest.raises(LoadError, match=r"adapter.*ignore_adapter.*--lora-modules NAME="):
        batches.load(folder)
    assert batches.error(folder, tiny.oracle(original), lengths=(9,), hf_overrides={"ignore_adapter": True}) < 1e-4
    (folder / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=r"adapter.*serve org/base with --enable-lora --lora-modules"):
        batches.load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("replace", [os.replace, shutil.copy2])
def test_a_file_that_is_replaced_while_loading_is_named(folder, tmp_path, monkeypatch, name, replace):
    def pack(parts, pack=OPS.pack):
        if pending:
            replace(pending.pop(), folder / name)
        return pack(parts)

    pending = [shutil.copy2(folder / name, tmp_path / name)]
    monkeypatch.setattr(OPS, "pack", pack)
    options = EngineOptions(folder)
    with pytest.raises(LoadError, match=f"{name} changed while the model was loading"):
        load_model(Checkpoint.open(options), OPS, options)


def test_other_files_may_change_while_loading(folder):
    (folder / "trainer_state.json").write_text("{}")
    checkpoint = Checkpoint.open(EngineOptions(folder))
    (folder / "trainer_state.json").write_text('{"step": 1}')
    assert load_model(checkpoint, OPS, checkpoint.options).vocab_size == read_json(folder / "config.json")["vocab_size"]
