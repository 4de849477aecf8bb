"""Quantized weights and online transforms on each kind of architecture. The oracle runs the same values as floats."""

import copy
import re

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle import fake_quantize
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.engine.formats import oracle as library
from tests.engine.models import batches
from tests.engine.models.test_native import CASES

FOUR_BITS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 8}
WHERE = {"targets": ["Linear"], "ignore": ["lm_head"]}
ROTATE = {"type": "random-hadamard", "head_dim": 8, "precision": "torch.float32"}
TRANSFORMS = {
    "config_groups": {side: {**ROTATE, "apply": [{**WHERE, "location": side}]} for side in ("input", "output")}
}
PROJECTION = r".*(_proj|\.w[123])\.weight"


def compress(folder, transforms):
    """Rewrites the checkpoint, and returns its oracle."""
    file = folder / "model.safetensors"
    floats, packed = {name: tensor.clone() for name, tensor in load_file(file).items()}, {}
    for name, weight in floats.items():
        if re.fullmatch(PROJECTION, name):
            state = library.calibrated(weight, FOUR_BITS)
            scale, zero = state["weight_scale"], state["weight_zero_point"]
            floats[name] = fake_quantize(weight, scale, zero, QuantizationArgs(**FOUR_BITS))
            packed |= library.under(name.removesuffix(".weight"), library.compress(state, "pack-quantized", FOUR_BITS))
        else:
            packed[name] = weight
    save_file(floats, file)
    oracle = tiny.oracle(folder)
    top = {"ignore": WHERE["ignore"]}
    if transforms:
        before = set(oracle.state_dict())
        apply_transform_config(oracle, TransformConfig(**TRANSFORMS))
        packed |= {name: tensor for name, tensor in oracle.state_dict().items() if name not in before}
        top["transform_config"] = TRANSFORMS
    save_file({name: tensor.contiguous().clone() for name, tensor in packed.items()}, file)
    with batches.edited_config(folder) as config:
        config["quantization_config"] = library.compressed_config("pack-quantized", top=top, weights=FOUR_BITS)
    return oracle


def write(folder, case):
    model_type, settings = CASES[case]
    return tiny.write(folder, model_type, **copy.deepcopy(settings))


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize("case", ["qwen2", "qwen3", "gemma2", "gemma3-text", "phi3", "mixtral", "qwen3-moe"])
def test_four_bits_with_transforms(tmp_path, case, implementation):
    # transformers holds experts stacked, where the library's transforms cannot reach them.
    oracle = compress(write(tmp_path, case), transforms=case not in ("mixtral", "qwen3-moe"))
    assert batches.error(tmp_path, oracle, lengths=(40, 9), model_impl=implementation) < 1e-4


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
@pytest.mark.parametrize("case", ["gpt2", "llama-odd-sizes", "mixtral", "qwen3-moe"])
def test_quantized_while_loading(tmp_path, case, kernels):
    oracle, schemes = tiny.oracle(write(tmp_path, case)), (None, "hqq8", "hqq4")
    sizes = [batches.load(tmp_path, quantization=scheme, kernels=kernels)[0].block_bytes for scheme in schemes]
    assert sizes[0] > 2.5 * sizes[1] > 3.5 * sizes[2]
    eight, four = (batches.error(tmp_path, oracle, quantization=scheme, kernels=kernels) for scheme in schemes[1:])
    assert eight < 0.03 < four < 0.4


def test_ngpt_compressed(tmp_path):
    """Values that the format holds exactly, so that the float checkpoint of them must give the same."""
    folders = [library.copy_of("ngpt-hf", tmp_path / side) for side in ("float", "packed")]
    with library.edited(folders[0]) as (_, floats), library.edited(folders[1]) as (config, packed):
        config["quantization_config"] = library.compressed_config(
            "pack-quantized", top={"ignore": WHERE["ignore"]}, weights=FOUR_BITS
        )
        for name in [name for name in floats if re.fullmatch(PROJECTION, name)]:
            state = library.calibrated(packed.pop(name).float(), FOUR_BITS)
            floats[name] = fake_quantize(*state.values(), QuantizationArgs(**FOUR_BITS))
            packed |= library.under(name.removesuffix(".weight"), library.compress(state, "pack-quantized", FOUR_BITS))
    expected, actual = (batches.logprobs(*batches.load(folder), [tiny.prompt(40)])[0] for folder in folders)
    assert torch.allclose(actual, expected, atol=1e-4)
