"""The run-time forms: their definition, their bit fields, and what is done to them before they are packed."""

from dataclasses import replace

import pytest
import torch

from benchmarks.forms import FORMS, form
from paley_kernels import bitfields
from paley_kernels.reference import ReferenceBackend
from paley_kernels.weights import Projection, join_alike, take_rows


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def one_weight(weight, output, column):
    """The definition, spelled out for one element."""
    row = output if weight.scale_row is None else int(weight.scale_row[output])

    def number(table, group):
        return 1.0 if table is None else float(table[row, column // group])

    code = int(weight.codes[output, column])
    scale = number(weight.scale, weight.group) * number(weight.super_scale, weight.super_group)
    if weight.offset is not None:
        return code * scale + number(weight.offset, weight.group) * number(weight.super_offset, weight.super_group)
    if weight.levels:
        return weight.levels[code] * scale
    return (code - (2 ** (weight.bits - 1) if weight.zero is None else number(weight.zero, weight.group))) * scale


@pytest.mark.parametrize("name", FORMS)
def test_decoding_and_the_reference_follow_the_definition(name):
    weight = form(name, 70, 600)
    decoded = weight.decode()
    for output, column in zip(range(70), range(599, 0, -8), strict=False):
        assert float(decoded[output, column]) == pytest.approx(one_weight(weight, output, column), abs=1e-7)
    ops, ids = ReferenceBackend(torch.device("cpu"), torch.float32, exact=True), torch.tensor([69, 0, 33]).int()
    assert torch.equal(ops.embed(ids, ops.pack([Projection(weight)])), decoded[ids])


@pytest.mark.parametrize("name", FORMS)
def test_rows_are_joined_and_picked(name):
    parts = [Projection(form(name, outputs, 300), bias=torch.randn(outputs)) for outputs in (130, 70)]
    (joined,), rows = join_alike(parts), torch.randperm(200)[:90]
    picked = take_rows(joined, rows)
    assert torch.equal(picked.weight.decode(), torch.cat([part.weight.decode() for part in parts])[rows])
    assert torch.equal(picked.bias, torch.cat([part.bias for part in parts])[rows])


def test_unlike_forms_are_not_joined():
    parts = [Projection(form(name, 8, 256)) for name in FORMS]
    other_table = replace(form("NF4", 8, 256), table=tuple(map(float, range(16))))
    assert len(join_alike(parts)) == len(parts)
    assert len(join_alike([Projection(form("NF4", 8, 256)), Projection(other_table)])) == 2


@pytest.mark.parametrize("bits", range(1, 9))
def test_bit_fields_waste_nothing_and_lose_nothing(bits):
    codes = torch.randint(2**bits, (5, 257), dtype=torch.uint8)
    assert bitfields.pack(codes[:, 1:], bits).shape == (5, 32 * bits)
    for run in (4, 16):
        assert torch.equal(bitfields.unpack(bitfields.pack(codes, bits, run), bits, run)[:, :257], codes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("NF4", {"table": None}),
        ("NF4", {"zero": torch.zeros(8, 8)}),
        ("Q4_1", {"zero": torch.zeros(8, 16).half()}),
        ("Q4_1", {"offset": torch.zeros(8, 16)}),
        ("Q4_K", {"super_offset": None}),
        ("Q6_K", {"super_scale": None}),
        ("Q6_K", {"super_group": 128}),
        ("HQQ axis 0", {"scale_row": None}),
    ],
)
def test_an_inconsistent_form_is_refused(name, changes):
    with pytest.raises(ValueError, match=r"scales|table|zeros|group"):
        replace(form(name, 8, 512), **changes)
