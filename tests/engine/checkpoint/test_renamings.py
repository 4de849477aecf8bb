"""A config's `targets` and `ignore` use the names that modules had in memory, and its tensors those on disk."""

import pytest
import torch

from paley.errors import LoadError
from tests.engine.formats.oracle import OPS, compressed_config, noise, opened

INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
W8A8 = {"weights": INT8, "input_activations": INT8 | {"strategy": "token", "dynamic": True}}
UP = "layers.0.mlp.up_proj"
RENAMED = [  # as stored, and as the config has it
    (f"language_model.model.{UP}", f"model.language_model.{UP}"),
    (f"model.language_model.{UP}", f"language_model.model.{UP}"),
    (f"model.{UP}", f"model.language_model.{UP}"),
    (f"model.language_model.{UP}", f"model.{UP}"),
    (f"backbone.{UP}", f"model.{UP}"),
    ("language_model.lm_head", "lm_head"),
]
EXPERT = ("model.layers.0.block_sparse_moe.experts.1.w3", "model.layers.0.mlp.experts.1.up_proj")


def quantized(name):
    return {f"{name}.weight": (noise(8, 32) * 20).to(torch.int8), f"{name}.weight_scale": torch.ones(8, 1)}


def config(targets=("Linear",), ignore=()):
    return compressed_config("int-quantized", targets, {"ignore": list(ignore)}, **W8A8)


@pytest.mark.parametrize("form", ["{}", "re:{}$"])
@pytest.mark.parametrize(("stored", "written"), [*RENAMED, EXPERT])
def test_ignore_and_targets_find_a_renamed_module(tmp_path, stored, written, form):
    weights = opened(tmp_path, {f"{stored}.weight": noise(8, 32)}, config(ignore=[form.format(written)]))
    assert weights.projection(stored, 8, 32).input_rounding is None
    weights = opened(tmp_path, quantized(stored), config(targets=[form.format(written)]))
    assert weights.projection(stored, 8, 32).input_rounding.bits == 8


@pytest.mark.parametrize(("stored", "written"), RENAMED)
def test_a_transform_finds_a_renamed_module(tmp_path, stored, written):
    def rotation(**patterns):
        group = {"type": "hadamard", "apply": [{"location": "input", **patterns}]}
        settings = compressed_config(top={"transform_config": {"config_groups": {"v": group}}})
        tensors = {f"{stored}.weight": noise(8, 32), f"{stored}.v_input.weight": noise(32, 32).sign()}
        return opened(tmp_path, tensors, settings).projection(stored, 8, 32).input_rotation

    assert rotation(targets=[written]) is not None
    assert rotation(targets=["Linear"], ignore=[written]) is None


def test_an_ignored_tied_head_does_not_round_its_input(tmp_path):
    table, x = noise(8, 32), noise(3, 32, seed=1)
    weights = opened(tmp_path, {"language_model.model.embed_tokens.weight": table}, config(ignore=["lm_head"]))
    vocabulary = weights.vocabulary("language_model.model.embed_tokens", "language_model.lm_head", 8, 32, tied=True)
    assert torch.allclose(OPS.linear(x, vocabulary.head), x @ table.T, atol=1e-5)


def test_a_name_that_matched_nothing_for_the_writer_matches_nothing_here(tmp_path):
    head = "language_model.lm_head"
    assert opened(tmp_path, quantized(head), config(ignore=["lm_head"])).projection(head, 8, 32).input_rounding
    stored, written = EXPERT
    weights = opened(tmp_path, {f"{stored}.weight": noise(8, 32)}, config(targets=[written]))
    assert weights.projection(stored, 8, 32).input_rounding is None


def test_a_target_that_lacks_its_scales_is_still_refused(tmp_path):
    name = f"model.{UP}"
    with pytest.raises(LoadError, match=name):
        opened(tmp_path, {f"{name}.weight": noise(8, 32)}, config(targets=[name])).projection(name, 8, 32)
