"""GGML's blocks, against the gguf library's own decoder."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from paley.errors import LoadError
from paley.formats import ggml
from paley.formats.noise import Noise
from paley_kernels.weights import form_of
from tests.engine.formats.oracle import OPS, matrix, opened, under

NAMES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
SERVED = [GGMLQuantizationType[name] for name in NAMES]
VERSION = {f"uqff.version.{part}": number for part, number in {"major": 1, "minor": 2, "patch": 0}.items()}


def random_blocks(kind, rows, inputs):
    """Random bytes, less the blocks whose scales make them infinite or vast."""
    weights, nbytes = GGML_QUANT_SIZES[kind]
    count = rows * inputs // weights
    blocks = np.random.default_rng(0).integers(256, size=(20 * count, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        modest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1) < 4
    return blocks[modest][:count].reshape(rows, -1)


def uqff(tmp_path, data, kind, shape, **changes):
    numbers = VERSION | under("layer.weight", {"format": 0, "dtype": int(kind), "shape": shape}) | changes
    tensors = {name: torch.tensor(value).to(torch.uint32) for name, value in numbers.items()}
    return opened(tmp_path, tensors | {"layer.weight": torch.from_numpy(data).flatten()})


@pytest.mark.parametrize("kind", SERVED, ids=NAMES)
def test_blocks_have_the_librarys_values_and_keep_their_size(tmp_path, kind):
    data = random_blocks(kind, 5, 768)
    projection = uqff(tmp_path, data, kind, [5, 768]).projection("layer", 5, 768)
    assert torch.equal(matrix(projection), torch.from_numpy(gguf.dequantize(data, kind)))
    assert OPS.pack([projection]).nbytes < 1.2 * data.nbytes


def test_dummy_blocks_have_the_form_of_real_ones_and_a_gain_of_one():
    noise = Noise(OPS.device, torch.bfloat16)
    for kind in SERVED:
        dummy = ggml.imitate((64, 512), kind, noise)
        assert form_of(dummy) == form_of(ggml.decode(torch.from_numpy(random_blocks(kind, 1, 512)), kind, "layer"))
        assert 0.5 < dummy.decode().norm(dim=1).mean() < 2


@pytest.mark.parametrize("kind", SERVED, ids=NAMES)
def test_a_scale_that_is_not_finite_is_named(kind):
    with pytest.raises(LoadError, match=r"the tensor blk\.0 holds NaN or infinity"):
        ggml.decode(torch.full((1, GGML_QUANT_SIZES[kind][1]), 255, dtype=torch.uint8), kind, "blk.0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"uqff.version.minor": 3}, r"uqff\.version is 1\.3\.0"),
        ({"uqff.version.major": 2}, r"uqff\.version is 2\.2\.0"),
        ({"layer.weight.format": 4}, r"layer\.weight\.format is 4 \(AFQ\)"),
        ({"layer.weight.dtype": 99}, r"layer\.weight\.dtype is 99"),
        ({"layer.weight.dtype": 8}, r"layer\.weight does not hold \[2, 64\] weights in Q8_0"),
        ({"layer.weight.shape": [2**31, 2**31]}, r"layer\.weight does not hold"),
        ({"layer.weight.shape": [4, 32]}, r"layer\.weight has shape \[4, 32\]"),
    ],
)
def test_a_uqff_layer_that_cannot_be_read_is_named(tmp_path, changes, message):
    kind = GGMLQuantizationType.Q4_0
    with pytest.raises(LoadError, match=message):
        uqff(tmp_path, random_blocks(kind, 2, 64), kind, [2, 64], **changes).projection("layer", 2, 64)
