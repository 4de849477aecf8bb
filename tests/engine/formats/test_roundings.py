"""Activation and cache quantization, from the config to the reference kernel, against the library's."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from paley.errors import LoadError
from paley_kernels.operands import Attention
from paley_kernels.reference.rows import quantize
from tests.engine.formats.oracle import compressed_config, noise, opened, under

FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
TOKEN, GROUP = {"dynamic": True, "strategy": "token"}, {"dynamic": True, "strategy": "group", "group_size": 32}
NVFP4 = {"dynamic": "local", "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
SCALE, ZERO = torch.tensor([0.043]), torch.tensor([-19], dtype=torch.int8)
CASES = [
    *(
        ({**how, "num_bits": bits, "symmetric": s}, {})
        for how in (TOKEN, GROUP)
        for bits in (4, 8)
        for s in (True, False)
    ),
    *(({**how, **grid}, {}) for how in (TOKEN, GROUP, {**GROUP, "scale_dtype": "torch.uint8"}) for grid in (FP8, FP4)),
    ({**NVFP4, **FP4}, {"global_scale": torch.tensor([37.5])}),
    ({"strategy": "tensor"}, {"scale": SCALE}),
    ({"strategy": "tensor", "symmetric": False}, {"scale": SCALE, "zero_point": ZERO}),
    ({"strategy": "tensor", **FP8}, {"scale": SCALE}),
]
LAYER = Attention(heads=4, kv_heads=2, head_size=32, scale=1.0)


def library(x, settings, stored):
    args, scale, zero = QuantizationArgs(**settings), stored.get("scale"), stored.get("zero_point")
    if args.dynamic:
        scale, zero = compute_dynamic_scales_and_zp(x, args, None, stored.get("global_scale"))
    return fake_quantize(x, scale, zero, args, global_scale=stored.get("global_scale"))


def projection(folder, side, settings, stored):
    tensors = {"weight": torch.eye(128), **{f"{side}_{name}": tensor for name, tensor in stored.items()}}
    weights = opened(folder, under("layer", tensors), compressed_config(**{f"{side}_activations": settings}))
    result = weights.projection("layer", 128, 128)
    weights.finish()
    return result


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(("settings", "stored"), CASES, ids=lambda value: "-".join(map(str, value.values())))
def test_roundings_equal_the_librarys_bit_for_bit(tmp_path, side, settings, stored):
    x = noise(200, 128) * torch.logspace(-6, 3, 200)[:, None]
    x[100:120] = (x[100:120] * 64).round() / 8  # full of ties
    x[120:130] = x[120:130].abs()
    x[130, :64] = x[131] = 0
    rounding = getattr(projection(tmp_path, side, settings, stored), f"{side}_rounding")
    assert torch.equal(quantize(x, rounding), library(x[None], settings, stored)[0].nan_to_num())


@pytest.mark.parametrize(
    ("settings", "stored", "message"),
    [
        ({"dynamic": True, "strategy": "tensor"}, {}, "input_activations asks for dynamic scales by tensor"),
        ({"strategy": "group", "group_size": 32}, {}, "static scales by group"),
        ({**GROUP, "group_size": 48}, {}, "groups of 48"),
        ({**GROUP, "type": "float", "num_bits": 6}, {}, "FP6 activations"),
        ({**TOKEN, "scale_dtype": "torch.float16"}, {}, "scale_dtype float16"),
        ({"strategy": "tensor"}, {}, r"lacks the tensor layer\.input_scale"),
        ({"strategy": "tensor"}, {"scale": SCALE * 0}, "input_scale holds a scale that is not positive"),
        ({"strategy": "tensor"}, {"scale": SCALE / 0}, "input_scale holds NaN or infinity"),
        ({"strategy": "tensor", "symmetric": False}, {"scale": SCALE}, "input_zero_point"),
        (TOKEN, {"scale": SCALE}, r"does not explain: layer\.input_scale"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, settings, stored, message):
    with pytest.raises(LoadError, match=message):
        projection(tmp_path, "input", settings, stored)


@pytest.mark.parametrize("target", ["LlamaAttention", "re:.*self_attn$"])
def test_a_group_that_targets_attention_rounds_each_head_of_queries_keys_and_values(tmp_path, target):
    settings = {"strategy": "attn_head", **FP8}
    scales = {name: noise(heads, 1, 1, seed=ord(name)).abs() for name, heads in (("q", 4), ("k", 2), ("v", 2))}
    tensors = {f"l.self_attn.{name}_scale": scale for name, scale in scales.items()}
    weights = opened(tmp_path, tensors, compressed_config(targets=[target], input_activations=settings))
    layer = weights.attention("l.self_attn", "LlamaAttention", LAYER)
    for rounding, scale in zip(
        (layer.query.rounding, layer.key.rounding, layer.value_rounding), scales.values(), strict=True
    ):
        x = noise(5, len(scale), 32)
        expected = library(x.transpose(0, 1)[None], settings, {"scale": scale})[0].transpose(0, 1)
        assert torch.equal(quantize(x, rounding), expected)


def test_a_pattern_that_also_matches_the_projections_leaves_attention_alone(tmp_path):
    config = compressed_config(targets=["re:.*self_attn.*"], input_activations=TOKEN)
    layer = opened(tmp_path, {}, config).attention("l.self_attn", "LlamaAttention", LAYER)
    assert layer.query.rounding is layer.key.rounding is layer.value_rounding is None


@pytest.mark.parametrize("name", ["a.{}_scale", "a.{}_proj.output_scale"])
def test_cache_scales_are_found_under_their_early_names_too(tmp_path, name):
    tensors = {name.format("k"): torch.tensor(0.5), name.format("v"): torch.tensor([0.25])}
    weights = opened(tmp_path, tensors, compressed_config(top={"kv_cache_scheme": FP8}))
    layer = weights.attention("a", "LlamaAttention", LAYER)
    weights.finish()
    assert layer.query.rounding is None
    assert layer.cache_scales(torch.float8_e4m3fn).tolist() == [[0.5, 0.5], [0.25, 0.25]]
