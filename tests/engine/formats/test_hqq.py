import pytest
import torch

from paley.checkpoint import Checkpoint
from paley.checkpoint.containers.hqq import encode_fields
from paley.errors import LoadError
from paley.formats import open_weights
from paley.formats.hqq import PACKINGS
from paley.formats.packing import pack_slabs
from paley.formats.quantizers import half_quadratic
from paley.options import EngineOptions
from paley_kernels.weights import Codes
from tests.engine.formats.oracle import OPS, matrix, noise, opened, under


def layer(shape, group, axis, packing, dtype=torch.float16):
    """A layer's fields, and its matrix by the format's definition."""
    bits, words = PACKINGS[packing]
    count = shape[0] * shape[1] // group
    codes = torch.randint(2**bits, (count, group) if axis else (group, count), generator=torch.manual_seed(0)).byte()
    scale, zero = (noise(count, seed=seed).to(dtype).unsqueeze(axis) for seed in (1, 2))
    fields = {"W_q": pack_slabs(codes, bits, words), "scale": scale, "zero": zero, "shape": torch.Size(shape)}
    fields |= {"nbits": bits, "group_size": group, "axis": axis, "packing": packing, "compute_dtype": dtype}
    return fields, ((codes - zero.float()) * scale.float()).view(shape)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "group", "axis", "packed"),
    [
        ((8, 128), 64, 1, True),
        ((16, 96), 64, 1, True),
        ((16, 36), 72, 1, True),
        ((16, 20), 8, 1, False),
        ((8, 96), 64, 0, True),
        ((48, 40), 32, 0, True),
        ((12, 64), 64, 0, False),
    ],
    ids=[
        "plain",
        "straddling",
        "two rows",
        "narrow",
        "axis 0",
        "axis 0, three rows of scales",
        "axis 0, few rows alike",
    ],
)
def test_layers_decode_by_their_own_tensors(tmp_path, packing, dtype, shape, group, axis, packed):
    fields, expected = layer(shape, group, axis, packing, dtype)
    weights = opened(tmp_path, under("a", encode_fields(fields)), {"quant_method": "hqq"})
    projection = weights.projection("a", *shape)
    weights.finish()
    assert isinstance(projection.weight, Codes) == packed
    assert torch.equal(matrix(projection), expected)


@pytest.mark.parametrize("packing", ["4bit_u8", "3bit_32"])
def test_the_older_native_layout_with_codes_labelled_as_floats(tmp_path, packing):
    fields, expected = layer((8, 128), 64, 1, packing)
    codes = fields.pop("W_q").view(torch.float16)
    modules = {"a": {"W_q": codes, "meta": {**fields, "view_as_float": True}, "bias": None}, "act": {}}
    torch.save(modules, tmp_path / "qmodel.pt")
    weights = open_weights(Checkpoint(tmp_path, {}), OPS, EngineOptions(tmp_path))
    assert torch.equal(matrix(weights.projection("a", 8, 128)), expected)
    weights.finish()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"packing": "5bit_u8"}, "packing is '5bit_u8'"),
        ({"packing": "2bit_u8"}, r"a\.W_q has shape"),
        ({"axis": 0}, r"a\.scale has shape"),
        ({"shape": (128, 8)}, r"a\.shape is"),
        ({"zero": None}, r"lacks the tensor a\.zero"),
        ({"zero_q": torch.zeros(1)}, "deprecated quantized scales"),
    ],
)
def test_a_layer_that_contradicts_itself_is_refused(tmp_path, changes, message):
    tensors = under("a", encode_fields(layer((8, 128), 64, 1, "4bit_u8")[0] | changes))
    with pytest.raises(LoadError, match=message):
        opened(tmp_path, tensors, {"quant_method": "hqq"}).projection("a", 8, 128)


def published_solver(weight, bits, rounds=20):
    """The half-quadratic method as its authors state it, with none of our short cuts."""
    w, top, best = weight.view(-1, 64), 2**bits - 1, torch.inf
    least, most = w.aminmax(dim=1, keepdim=True)
    c = (top / (most - least)).clamp(max=2e4)
    z = (-least * c).round() if bits == 4 else -least * c
    for _ in range(rounds):
        q = (w * c + z).round().clamp(0, top)
        x = w - (q - z) / c
        z = (q - (w - x.sign() * (x.abs() - x.abs() ** -0.3 / 10).clamp(min=0)) * c).mean(dim=1, keepdim=True)
        if x.abs().mean() >= best:
            break
        best = x.abs().mean()
    return (((w * c + z).round().clamp(0, top) - z) / c).view(weight.shape)


@pytest.mark.parametrize("bits", [8, 4, 3, 2, 1])
@pytest.mark.parametrize("spread", [0.02, 1.0])
def test_the_solver_has_the_error_of_the_published_one_and_beats_rounding(bits, spread):
    weight = noise(48, 3072) * spread * noise(48, 1, seed=1).exp()
    results = [half_quadratic(weight, bits, 64, torch.float32).decode()]
    results += [published_solver(weight, bits), published_solver(weight, bits, rounds=0)]
    ours, theirs, plain = (float((result - weight).abs().mean()) for result in results)
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert ours < 0.99 * plain


@pytest.mark.parametrize("inputs", [5, 64, 100, 129])
def test_the_solver_takes_any_width_and_groups_that_are_flat_or_far_from_zero(inputs):
    weight = noise(6, inputs)
    weight[0], weight[1], weight[2] = 0, 0.7, 40 + weight[2] / 100
    before = weight.clone()
    assert (half_quadratic(weight, 8, 64, torch.float16).decode() - before).abs().max() < 0.03
    assert torch.equal(weight, before)
