"""GPTQ, AWQ, FP8, ModelOpt, bitsandbytes and MLX in shapes and variants that no fixture has, packed bit by bit."""

import json

import pytest
import torch

from paley.errors import LoadError
from paley_kernels.weights import Codes
from tests.engine.formats.oracle import calibrated, compress, matrix, noise, opened, under

OUTPUTS, INPUTS = 96, 160
FP8 = torch.float8_e4m3fn


def integers(limit, *shape, seed=0):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(seed))


def streams(rows, bits):
    """Each row as one little-endian number, in int32 words."""
    numbers = (sum(code << index * bits for index, code in enumerate(row)) for row in rows.tolist())
    data = b"".join(number.to_bytes(rows.shape[1] * bits // 8, "little") for number in numbers)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), -1)


def check(tmp_path, tensors, settings, expected, name="layer"):
    weights = opened(tmp_path, under(name, tensors), settings)
    projection = weights.projection(name, *expected.shape)
    weights.finish()
    assert isinstance(projection.weight, Codes)
    torch.testing.assert_close(matrix(projection), expected, atol=1e-6, rtol=1e-6)


def gptq(bits=4, group=32, shuffled=False, layout="gptq"):
    groups = torch.arange(INPUTS) // (INPUTS if group == -1 else group)
    groups = groups[noise(INPUTS).argsort()] if shuffled else groups
    count = int(groups.max()) + 1
    codes, zeros = integers(2**bits, INPUTS, OUTPUTS), integers(2**bits, count, OUTPUTS, seed=1)
    zeros[0, 1] = 0  # which is stored as -1
    scales = noise(count, OUTPUTS).half()
    stored = streams(zeros, bits)
    if layout == "gptq":
        ones = streams(torch.ones_like(zeros), bits)
        stored = streams((zeros - 1) % 8, 3) if bits == 3 else stored - ones
    tensors = {"qweight": streams(codes.T, bits).T, "qzeros": stored, "scales": scales, "g_idx": groups.int()}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": layout}
    return tensors, settings, ((codes - zeros[groups]) * scales[groups].float()).T


def awq(group=32):
    def words(values):
        return streams(values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    groups = torch.arange(INPUTS) // (INPUTS if group == -1 else group)
    count = int(groups.max()) + 1
    codes, zeros, scales = integers(16, INPUTS, OUTPUTS), integers(16, count, OUTPUTS), noise(count, OUTPUTS).half()
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    expected = ((codes - zeros[groups]) * scales[groups].float()).T
    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales}, settings, expected


def fp8(block=(64, 128), scale_name="weight_scale_inv", exponents=False):
    weight = noise(OUTPUTS, INPUTS).to(FP8)
    rows, columns = block or (OUTPUTS, INPUTS)
    powers = integers(9, -(-OUTPUTS // rows), -(-INPUTS // columns)) - 6
    scale = 2.0**powers * (1 if exponents else 1.3)
    expected = weight.float() * scale[torch.arange(OUTPUTS) // rows][:, torch.arange(INPUTS) // columns]
    stored = (powers + 127).byte() if exponents else scale if block else scale.view(())
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block and list(block)}
    return {"weight": weight, scale_name: stored, "input_scale": torch.tensor(0.1)}, settings, expected


def modelopt_fp8():
    tensors, _, expected = fp8(None, "weight_scale")
    return tensors, {"quant_method": "modelopt", "quant_algo": "FP8"}, expected


def nvfp4():
    """compressed-tensors packs the same codes, and divides by its overall scale."""
    numbers = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": FP8}
    state = compress(calibrated(noise(OUTPUTS, INPUTS), numbers), "nvfp4-pack-quantized", numbers)
    packed, scale, overall = state["weight_packed"], state["weight_scale"], 1 / state["weight_global_scale"][0]
    codes = torch.stack([packed & 15, packed >> 4], dim=2).flatten(1).long()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2 * (codes >> 3))
    expected = values * scale.float().repeat_interleave(16, dim=1) * overall
    assert (expected - noise(OUTPUTS, INPUTS)).std() < 0.12
    tensors = {"weight": packed, "weight_scale": scale, "weight_scale_2": overall, "input_scale": torch.tensor(0.1)}
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, expected


def bitsandbytes(kind="nf4", block=64, nested=False, storage=torch.uint8):
    count = OUTPUTS * INPUTS // block
    codes, table, scales = integers(16, OUTPUTS * INPUTS), noise(16), noise(count)
    state = {"quant_type": kind, "blocksize": block, "shape": [OUTPUTS, INPUTS]}
    weight = (codes[::2] << 4 | codes[1::2]).byte().view(storage)[:, None]
    tensors = {"weight": weight, "weight.quant_map": table, "weight.absmax": scales}
    if nested:
        outer, levels, picks = noise(-(-count // 32), seed=1), noise(256, seed=2), integers(256, count)
        scales = levels[picks] * outer[torch.arange(count) // 32] + 0.25
        state |= {"nested_blocksize": 32, "nested_offset": 0.25}
        tensors |= {"weight.absmax": picks.byte(), "weight.nested_absmax": outer, "weight.nested_quant_map": levels}
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = torch.tensor(list(json.dumps(state).encode())).byte()
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    return tensors, settings, (table[codes] * scales.repeat_interleave(block)).view(OUTPUTS, INPUTS)


def mlx(bits=4):
    codes = integers(2**bits, OUTPUTS, INPUTS)
    scales, biases = (noise(OUTPUTS, INPUTS // 32, seed=seed).bfloat16() for seed in (0, 1))
    expected = codes * scales.float().repeat_interleave(32, dim=1) + biases.float().repeat_interleave(32, dim=1)
    tensors = {"weight": streams(codes, bits).view(torch.uint32), "scales": scales, "biases": biases}
    return tensors, {"quant_method": "mlx", "bits": bits, "group_size": 32}, expected


WRITERS = [gptq, awq, fp8, modelopt_fp8, nvfp4, bitsandbytes, mlx]


@pytest.mark.parametrize(
    ("write", "variant"),
    [
        *((write, {}) for write in WRITERS),
        *((gptq, {"bits": bits, "layout": layout}) for bits in (2, 3, 8) for layout in ("gptq", "gptq_v2")),
        *((gptq, {"group": group, "shuffled": True}) for group in (-1, 16, 64)),
        *((awq, {"group": group}) for group in (-1, 128)),
        (fp8, {"block": (1, 32), "exponents": True}),
        (fp8, {"block": None}),
        (fp8, {"block": None, "scale_name": "weight_scale"}),
        (bitsandbytes, {"kind": "fp4", "block": 128, "storage": torch.bfloat16}),
        (bitsandbytes, {"nested": True}),
        *((mlx, {"bits": bits}) for bits in (2, 3, 5, 6, 8)),
    ],
)
def test_a_layer_stays_packed_and_has_its_values(tmp_path, write, variant):
    check(tmp_path, *write(**variant))


def test_a_module_may_have_settings_of_its_own(tmp_path):
    tensors, settings, expected = gptq(bits=8, group=16)
    dynamic = {r"-:.*\.q_proj": {}, r"+:.*\.up_proj": {"bits": 8, "group_size": 16}, r".*_proj": {"bits": 2}}
    check(tmp_path, tensors, settings | {"bits": 4, "group_size": 128, "dynamic": dynamic}, expected, "mlp.up_proj")
    tensors, settings, expected = mlx(bits=6)
    check(tmp_path, tensors, settings | {"bits": 3, "group_size": 64, "layer": settings, "other": False}, expected)
    tensors, settings, expected = nvfp4()
    layers = {"layer": {"quant_algo": "NVFP4", "group_size": 16}, "other": {"quant_algo": "FP8"}}
    check(tmp_path, tensors, settings | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, expected)


@pytest.mark.parametrize("write", WRITERS)
def test_a_module_without_scales_is_floats_whatever_the_config_lists(tmp_path, write):
    weights = opened(tmp_path, {"layer.weight": noise(8, 32)}, write()[1])
    assert torch.equal(weights.projection("layer", 8, 32).weight, noise(8, 32))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("damage", ["missing", "short", "not finite"])
def test_each_damaged_tensor_is_named(tmp_path, write, damage):
    tensors, settings, expected = write()
    for name in tensors.keys() - {"input_scale"}:
        tensor, others = tensors[name], {key: value for key, value in tensors.items() if key != name}
        if damage == "short":
            others[name] = tensor[: len(tensor) // 2] if tensor.ndim else tensor.expand(3)
        elif damage == "not finite" and tensor.is_floating_point():
            others[name] = torch.full(tensor.shape, torch.nan).to(tensor.dtype)
        elif damage == "not finite" or name == "g_idx":
            continue
        with pytest.raises(LoadError, match=r"^the .*tensor layer\.[^\n]*$"):
            check(tmp_path, others, settings, expected)


@pytest.mark.parametrize("write", WRITERS)
def test_a_config_with_vast_sizes_is_refused_before_they_are_allocated(tmp_path, write):
    tensors, settings, _ = write()
    with pytest.raises(LoadError, match=r"layer\."):
        opened(tmp_path, under("layer", tensors), settings).projection("layer", 2**24, 2**24)


@pytest.mark.parametrize(
    ("write", "key", "value"),
    [
        (gptq, "checkpoint_format", "marlin"),
        (gptq, "bits", 5),
        (gptq, "bits", "4"),
        (gptq, "group_size", 0),
        (gptq, "dynamic", {"(": {}}),
        (awq, "version", "gemv"),
        (awq, "bits", 8),
        (fp8, "weight_block_size", [128]),
        (fp8, "activation_scheme", "other"),
        (nvfp4, "quant_algo", "W4A8_AWQ"),
        (nvfp4, "group_size", 32),
        (bitsandbytes, "load_in_8bit", True),
        (mlx, "mode", "mxfp4"),
        (mlx, "bits", 7),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, write, key, value):
    tensors, settings, expected = write()
    with pytest.raises(LoadError, match=rf"\.{key} is "):
        check(tmp_path, tensors, settings | {key: value}, expected)
