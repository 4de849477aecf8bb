"""Matmuls and embeddings against the reference, on each instruction set that this processor has."""

import pytest
import torch

from paley_kernels.operands import Activation, Rounding, Routing
from paley_kernels.weights import Codes, Projection
from tests.kernels.cpu.cases import matrix, norm, relative_error, rotation

FORMS = {
    "int4": ("int4", 96, 256, 64),
    "int4 zeros, long groups": ("int4", 70, 320, 128, torch.float16, True),
    "int4 groups of 8": ("int4", 33, 40, 8, torch.float32, True),
    "int4 rows": ("int4", 50, 101, None),
    "int8": ("int8", 64, 192, 96, torch.float16),
    "int8 rows, zeros": ("int8", 17, 77, None, torch.float32, True),
    "fp4": ("fp4", 64, 96, 16, torch.float16, False, True),
    "fp8": ("fp8", 40, 200, 128),
    "fp8 rows": ("fp8", 40, 200, None, torch.bfloat16, False, True),
    "bfloat16": (torch.bfloat16, 45, 131),
    "float16": (torch.float16, 64, 128),
    "float32": (torch.float32, 31, 65),
}
ROUNDINGS = {
    "int8 token": Rounding("int", 8, "dynamic"),
    "int4 groups": Rounding("int", 4, "dynamic", group=32),
    "asymmetric": Rounding("int", 8, "dynamic", symmetric=False),
    "static": Rounding("int", 8, "static", scales=(0.02,), zeros=(3.0,)),
    "fp8": Rounding("fp8", 8, "dynamic"),
    "nvfp4": Rounding("fp4", 4, "nvfp4", group=16, global_scale=500.0),
    "mxfp4": Rounding("fp4", 4, "mx", group=32),
    "mxfp8": Rounding("fp8", 8, "mx", group=32),
}
ROTATIONS = {
    "within a vector": (8, 8),
    "in registers": (64, 64, True),
    "through memory": (512, 512, True, True),
    "dense": (32, 1),
    "kronecker": (48, 4, True),
}


def run(ops, parts, x, **options):
    return ops.linear(x, ops.pack(parts), **options)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_both_modes(exact, fast, reference, form):
    weight = matrix(*FORMS[form])
    parts = [Projection(weight, bias=torch.randn(weight.shape[0]) / 10)]
    x = torch.randn(23, weight.shape[1])
    expected = run(reference, parts, x)
    for ops, limit in ((exact, 3e-6), (fast, 0.01)):
        together = run(ops, parts, x)
        assert relative_error(together, expected) < limit
        for rows in (1, 2, 3, 4, 9):
            assert torch.equal(run(ops, parts, x[-rows:]), together[-rows:])


@pytest.mark.parametrize("form", ["int4 zeros, long groups", "fp4", "fp8", "fp8 rows", "bfloat16"])
def test_embedding(fast, reference, form):
    table = [Projection(matrix(*FORMS[form]))]
    ids, residual = torch.randperm(table[0].outputs).int(), torch.randn(table[0].weight.shape)
    ours, expected = (ops.embed(ids, ops.pack(table), scale=2.5, residual=residual) for ops in (fast, reference))
    assert relative_error(ours, expected) < 1e-6


def test_every_fp8_code_has_its_value(fast):
    codes = torch.arange(64 * 128).remainder(257).to(torch.uint8).view(64, 128)
    codes[codes & 127 == 127] = 0  # not numbers
    parts, x = [Projection(Codes("fp8", codes, torch.ones(64, 1), 128))], torch.eye(128)
    for rows in (1, 128):
        assert torch.equal(run(fast, parts, x[:rows]), codes.view(torch.float8_e4m3fn).float().T[:rows])


def test_the_largest_codes_do_not_saturate(fast, reference):
    weight = matrix("int8", 64, 192, 96, torch.float16)
    weight.codes.fill_(255)
    parts, x = [Projection(weight, bias=torch.zeros(64))], torch.ones(1, 192)
    assert relative_error(run(fast, parts, x), run(reference, parts, x)) < 1e-6


@pytest.mark.parametrize("name", ROUNDINGS)
def test_roundings_give_the_very_same_values(exact, reference, name):
    parts = [Projection(torch.eye(64), input_rounding=ROUNDINGS[name])]
    x = torch.randn(200, 64) * torch.logspace(-4, 2, 200)[:, None]
    x[0] = 0
    assert torch.equal(run(exact, parts, x), run(reference, parts, x))


def test_int8_activations_lose_nothing_on_the_integer_kernel(fast, reference):
    parts, x = [Projection(matrix("int8", 64, 200), input_rounding=ROUNDINGS["int8 token"])], torch.randn(7, 200)
    assert relative_error(run(fast, parts, x), run(reference, parts, x)) < 1e-6


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotations_on_both_sides(exact, reference, name):
    size = ROTATIONS[name][0]
    turns = {side: rotation(*ROTATIONS[name]) for side in ("input_rotation", "output_rotation")}
    weight, vectors = matrix(torch.float32, 3 * size, 2 * size), torch.randn(2, 3 * size)
    parts = [Projection(weight, bias=vectors[0], output_scale=vectors[1], **turns)]
    x, residual = torch.randn(5, 2 * size), torch.randn(5, 3 * size)
    assert relative_error(run(exact, parts, x, residual=residual), run(reference, parts, x, residual=residual)) < 3e-6


def test_unlike_parts_lie_side_by_side(exact, reference):
    parts = [
        Projection(matrix(torch.float32, 20, 64)),
        Projection(matrix(torch.float32, 30, 64), bias=torch.randn(30)),
        Projection(matrix(torch.float32, 40, 64), input_order=torch.randperm(64).int()),
        Projection(torch.eye(64), output_rounding=ROUNDINGS["int4 groups"]),
    ]
    x, options = torch.randn(6, 64), {"before": norm(64), "residual": torch.randn(6, 154)}
    assert relative_error(run(exact, parts, x, **options), run(reference, parts, x, **options)) < 3e-6


def test_a_nan_is_passed_on_and_stays_in_its_row(fast):
    parts, x = [Projection(matrix(*FORMS["int4"]), bias=torch.zeros(96))], torch.randn(3, 256)
    x[1, 100] = torch.nan
    assert run(fast, parts, x).isnan().sum(dim=1).tolist() == [0, 96, 0]


@pytest.mark.parametrize("renormalize", [False, True])
def test_experts(exact, reference, renormalize):
    def projection(outputs, inputs):
        return Projection(matrix(torch.float32, outputs, inputs))

    experts = [([projection(24, 40), projection(24, 40)], projection(40, 24)) for _ in range(5)]
    routing = Routing(2, renormalize, Activation("silu", "first"))
    x, logits, residual = torch.randn(11, 40), torch.randn(11, 5), torch.randn(11, 40) / 10
    logits[:, 3], logits[0] = -20, 1  # an expert with no rows, and a row of ties
    ours, expected = (
        ops.experts(x, logits, ops.pack_experts(experts, routing), residual=residual) for ops in (exact, reference)
    )
    assert relative_error(ours, expected) < 3e-6
