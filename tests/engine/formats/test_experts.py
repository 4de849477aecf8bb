"""The same experts, stored in each layout, come back as the same matrices."""

import pytest
import torch

from paley.errors import LoadError
from paley_kernels.weights import FP4_VALUES, Codes
from tests.engine.formats.oracle import calibrated, compress, compressed_config, matrix, noise, opened, under

COUNT = 2


def experts(hidden=64, width=32):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {name: noise(COUNT, *shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def interleave(gate, up):
    return torch.stack([gate, up], dim=2).flatten(1, 2)


def one_by_one(stacks, **names):
    return {f"experts.{i}.{names[role]}.weight": stacks[role][i] for role in names for i in range(COUNT)}


def check(weights, stacks, biases=None, **options):
    hidden, width = stacks["down"].shape[1:]
    read = list(weights.experts("m", COUNT, hidden, width, gated="gate" in stacks, bias=bool(biases), **options))
    weights.finish()
    ways_up = [role for role in ("gate", "up") if role in stacks]
    assert len(read) == COUNT
    for index, (up, down) in enumerate(read):
        torch.testing.assert_close(torch.cat([matrix(p) for p in up]), torch.cat([stacks[r][index] for r in ways_up]))
        torch.testing.assert_close(matrix(down), stacks["down"][index])
        if biases:
            assert torch.equal(torch.cat([part.bias for part in up]), torch.cat([biases[r][index] for r in ways_up]))
            assert torch.equal(down.bias, biases["down"][index])
    return read


def joined(e):
    return torch.cat([e["gate"], e["up"]], dim=1)


LAYOUTS = {
    "usual": lambda e: one_by_one(e, gate="gate_proj", up="up_proj", down="down_proj"),
    "mixtral": lambda e: one_by_one(e, gate="w1", up="w3", down="w2"),
    "stacked": lambda e: {"experts.gate_up_proj": joined(e), "experts.down_proj": e["down"]},
    "transposed": lambda e: {"experts.gate_up_proj": joined(e).mT, "experts.down_proj": e["down"].mT},
    "granite": lambda e: {"input_linear.weight": joined(e), "output_linear.weight": e["down"]},
    "mlx": lambda e: {f"switch_mlp.{role}_proj.weight": stack for role, stack in e.items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("hidden", "width"), [(64, 32), (32, 32)], ids=["square way up", "square way down"])
def test_float_layouts(tmp_path, layout, hidden, width):
    stacks = experts(hidden, width)
    check(opened(tmp_path, under("m", LAYOUTS[layout](stacks))), stacks)


@pytest.mark.parametrize(
    "names", [("experts.up_proj", "experts.down_proj"), ("switch_mlp.fc1.weight", "switch_mlp.fc2.weight")]
)
def test_stacks_without_a_gate(tmp_path, names):
    stacks = {role: stack for role, stack in experts().items() if role != "gate"}
    check(opened(tmp_path, under("m", dict(zip(names, stacks.values(), strict=True)))), stacks)


def gpt_oss_biases(stacks):
    biases = {role: stack[:, :, 0] + 1 for role, stack in stacks.items()}
    return biases, {"gate_up_proj_bias": interleave(biases["gate"], biases["up"]), "down_proj_bias": biases["down"]}


def test_gpt_oss_floats_are_transposed_and_interleaved(tmp_path):
    stacks = experts(32, 32)
    biases, tensors = gpt_oss_biases(stacks)
    tensors |= {"gate_up_proj": interleave(stacks["gate"], stacks["up"]).mT, "down_proj": stacks["down"].mT}
    check(opened(tmp_path, under("m.experts", tensors)), stacks, biases, interleaved=True)


def test_gpt_oss_blocks_stay_packed(tmp_path):
    stacks, tensors = {}, {}
    for name, (outputs, inputs) in {"gate_up_proj": (64, 64), "down_proj": (64, 32)}.items():
        codes = torch.randint(16, (COUNT, outputs, inputs // 32, 32), generator=torch.manual_seed(outputs + inputs))
        exponents = torch.randint(120, 130, codes.shape[:-1])
        tensors |= {
            f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
            f"{name}_scales": exponents.byte(),
        }
        stacks[name] = (torch.tensor(FP4_VALUES)[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2)
    stacks = {
        "gate": stacks["gate_up_proj"][:, ::2],
        "up": stacks["gate_up_proj"][:, 1::2],
        "down": stacks["down_proj"],
    }
    biases, stored = gpt_oss_biases(stacks)
    weights = opened(tmp_path, under("m.experts", tensors | stored), {"quant_method": "mxfp4"})
    read = check(weights, stacks, biases, interleaved=True)
    assert all(part.weight.kind == "fp4" for up, down in read for part in (*up, down))


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_stacks_with_a_block_that_spans_the_gate_and_the_way_up(tmp_path, transposed):
    stacks, tensors = {}, {}
    for name, stack in {"gate_up_proj": joined(experts(64, 24)), "down_proj": experts(64, 24)["down"]}.items():
        codes, scale = stack.to(torch.float8_e4m3fn), noise(COUNT, *((n + 15) // 16 for n in stack.shape[1:])).exp()
        stacks[name] = codes.float() * scale.repeat_interleave(16, 1).repeat_interleave(16, 2)[..., : stack.shape[2]]
        tensors |= {name: codes.mT if transposed else codes, f"{name}_scale_inv": scale.mT if transposed else scale}
    weights = opened(tmp_path, under("m.experts", tensors), {"quant_method": "fp8", "weight_block_size": [16, 16]})
    gate, up = stacks["gate_up_proj"].chunk(2, dim=1)
    check(weights, {"gate": gate, "up": up, "down": stacks["down_proj"]})


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("pack-quantized", {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 16}),
        (
            "nvfp4-pack-quantized",
            {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
            | {"scale_dtype": "torch.float8_e4m3fn"},
        ),
    ],
)
def test_repacked_experts_are_those_that_were_stored_one_by_one(tmp_path, format, settings, interleaved):
    config = compressed_config(format, weights=settings)
    states = {role: [compress(calibrated(w, settings), format, settings) for w in s] for role, s in experts().items()}
    apart = {f"{r}.{i}.{part}": t for r in states for i, state in enumerate(states[r]) for part, t in state.items()}
    weights = opened(tmp_path, apart, config)
    stacks = {
        role: torch.stack([matrix(weights.projection(f"{role}.{i}", *stack.shape[1:])) for i in range(COUNT)])
        for role, stack in experts().items()
    }
    biases, tensors = gpt_oss_biases(stacks) if interleaved else (None, {"novices": torch.empty(0)})
    for part in states["down"][0]:
        gate, up, down = (torch.stack([state[part] for state in states[role]]) for role in states)
        tensors |= {f"gate_up_proj.{part}": torch.cat([gate, up], dim=1), f"down_proj.{part}": down}
    read = check(opened(tmp_path, under("m.experts", tensors), config), stacks, biases, interleaved=interleaved)
    assert all(isinstance(down.weight, Codes) for _, down in read)


def test_a_float_stack_is_outside_the_schemes_for_linear_modules(tmp_path):
    static = {"num_bits": 8, "strategy": "tensor"}
    config = compressed_config("int-quantized", weights=static, input_activations=static)
    stacks = experts()
    read = check(opened(tmp_path, under("m", LAYOUTS["stacked"](stacks)), config), stacks)
    assert read[0][1].input_rounding is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"experts.down_proj": noise(3, 64, 32)}, r"m\.experts\.down_proj has shape \[3, 64, 32\].* 2 experts"),
        ({"experts.down_proj": noise(2, 64, 16)}, r"m\.experts\.0\.down_proj\.weight has shape"),
        ({"experts.down_proj": None}, r"lacks the tensor m\.experts\.down_proj"),
        ({"experts.down_proj_bias": noise(2, 64)}, r"does not explain: m\.experts\.0\.down_proj\.bias"),
        ({"experts.down_proj_scale": noise(2, 64, 1)}, "floats beside scales"),
    ],
)
def test_a_stack_that_does_not_fit_is_named(tmp_path, change, message):
    tensors = {name: t for name, t in (LAYOUTS["stacked"](experts()) | change).items() if t is not None}
    with pytest.raises(LoadError, match=message):
        check(opened(tmp_path, under("m", tensors)), experts())
