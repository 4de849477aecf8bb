"""Weights that the compressed-tensors library quantized and packed, against its own values for them."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize

from paley.errors import LoadError
from paley.formats.compressed.config import Config
from paley.formats.packing import unpack_stream
from paley_kernels.weights import Codes
from tests.engine.formats.oracle import OPS, calibrated, compress, compressed_config, matrix, noise, opened, under

GROUPS = {"strategy": "group", "group_size": 32}
MX = {"type": "float", **GROUPS, "scale_dtype": "torch.uint8"}
NVFP4 = {"type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
CELLS = [{"strategy": "tensor"}, {"strategy": "channel"}, GROUPS, {"strategy": "block", "block_structure": [16, 64]}]
CASES = [
    *(("pack-quantized", {"num_bits": b, "symmetric": s, **GROUPS}) for b in range(1, 9) for s in (True, False)),
    *(("pack-quantized", {"num_bits": 4, "symmetric": False, **cells}) for cells in CELLS),
    *(("int-quantized", {"num_bits": 8, "symmetric": s, **cells}) for cells in CELLS for s in (True, False)),
    *(("float-quantized", {"num_bits": 8, "type": "float", **cells}) for cells in CELLS),
    ("int-quantized", {"num_bits": 4, **GROUPS}),
    ("naive-quantized", {"num_bits": 3, "symmetric": False, **GROUPS}),
    ("nvfp4-pack-quantized", {"num_bits": 4, **NVFP4}),
    ("mxfp4-pack-quantized", {"num_bits": 4, **MX}),
    ("mxfp6-pack-quantized", {"num_bits": 6, **MX}),
    ("mxfp8-quantized", {"num_bits": 8, **MX}),
]
SHAPE = (37, 160)  # no multiple of a block, nor of the codes in a word


def library_values(state, settings):
    args, global_scale = QuantizationArgs(**settings), state.get("weight_global_scale")
    return fake_quantize(
        state["weight"], state["weight_scale"], state["weight_zero_point"], args, global_scale=global_scale
    )


def read(folder, tensors, config, shape=SHAPE):
    weights = opened(folder, under("layer", tensors), config)
    projection = weights.projection("layer", *shape)
    weights.finish()
    return projection


@pytest.mark.parametrize("compressed", [True, False], ids=["compressed", "frozen"])
@pytest.mark.parametrize(("format", "settings"), CASES, ids=str)
def test_codes_decode_to_the_values_of_the_library(tmp_path, format, settings, compressed):
    state = calibrated(noise(*SHAPE) + 0.3, settings)
    stored = compress(state, format, settings) if compressed else state
    projection = read(tmp_path, stored, compressed_config(format if compressed else "dense", weights=settings))
    assert isinstance(projection.weight, Codes)
    assert projection.weight.bits == (8 if format.startswith("mxfp6") else settings["num_bits"])
    tolerance = 3e-7 if "weight_global_scale" in state else 0  # it divides by the global scale, and we multiply
    torch.testing.assert_close(matrix(projection), library_values(state, settings), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 20, "symmetric": False},
        {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": False},
    ],
    ids=str,
)
def test_what_no_kernel_takes_is_expanded_with_a_warning(tmp_path, settings, caplog):
    state = calibrated(noise(*SHAPE) + 0.3, settings)
    stored = compress(state, "naive-quantized", settings)
    projection = read(tmp_path, stored, compressed_config("naive-quantized", weights=settings))
    assert torch.equal(projection.weight, library_values(state, settings))
    assert "held as floats" in caplog.text


@pytest.mark.parametrize(("bits", "shape"), [(3, (40, 160)), (5, (40, 160)), (6, (8, 32)), (7, (8, 32))])
def test_release_0_17_leaves_the_top_of_each_word_unused(tmp_path, bits, shape):
    def in_words(stream, count):
        pieces = unpack_stream(stream, bits, count).long().split(32 // bits, dim=1)
        return torch.stack([(p << bits * torch.arange(p.shape[1])).sum(dim=1) for p in pieces], dim=1).int()

    settings = {"num_bits": bits, "symmetric": False, **GROUPS}
    state = calibrated(noise(*shape), settings)
    stored = compress(state, "pack-quantized", settings)
    stored["weight_packed"] = in_words(stored["weight_packed"], shape[1])
    stored["weight_zero_point"] = in_words(stored["weight_zero_point"].T, shape[0]).T
    config = compressed_config("pack-quantized", weights=settings, top={"version": "0.17.1"})
    assert torch.equal(matrix(read(tmp_path, stored, config, shape)), library_values(state, settings))


def test_early_releases_store_zero_points_unpacked_and_may_have_an_idle_g_idx(tmp_path):
    settings = {"num_bits": 4, "symmetric": False, "group_size": 32}
    state = calibrated(noise(*SHAPE), settings)
    stored = compress(state, "pack-quantized", settings)
    stored |= {"weight_zero_point": state["weight_zero_point"], "weight_g_idx": torch.full((160,), -1).int()}
    projection = read(tmp_path, stored, compressed_config("pack-quantized", weights=settings))
    assert projection.input_order is None
    assert torch.equal(matrix(projection), library_values(state, settings))


def test_g_idx_orders_the_inputs_of_a_layer_and_the_rows_of_an_embedding(tmp_path):
    settings = {"num_bits": 4, "symmetric": False, **GROUPS}
    state, shuffle = calibrated(noise(*SHAPE), settings), noise(160).argsort()
    expected = library_values(state, settings)[:, shuffle]
    stored = compress(state, "naive-quantized", settings)
    stored |= {"weight": stored["weight"][:, shuffle], "weight_g_idx": (shuffle // 32).int()}
    config = compressed_config("naive-quantized", ["re:.*"], weights={**settings, "actorder": "group"})
    weights = opened(tmp_path, under("layer", stored), config)
    product = OPS.linear(noise(3, 160), OPS.pack([weights.projection("layer", *SHAPE)]))
    torch.testing.assert_close(product, noise(3, 160) @ expected.T, atol=1e-4, rtol=0)
    assert torch.equal(weights.table("layer", *SHAPE)(torch.arange(37)), expected)

    del stored["weight_g_idx"]
    with pytest.raises(LoadError, match=r"lacks the tensor layer\.weight_g_idx"):
        read(tmp_path, stored, config)


@pytest.mark.parametrize(
    ("module", "bits"),
    [("a.mlp.up", 2), ("a.mlp.down", 3), ("b.mlp.down", 4), ("mlp.gate_up", 8), ("a.mlp.skipped", None), ("c.x", None)],
)
def test_ignore_beats_a_name_which_beats_regexes_in_alphabetical_order_which_beat_a_class(module, bits):
    targets = {8: "Linear", 4: "re:[ab].*down", 3: r"re:.*a\.mlp", 2: "a.mlp.up", 5: "re:gate", 6: "gate_up"}
    groups = {f"group_{b}": {"targets": [target], "weights": {"num_bits": b}} for b, target in targets.items()}
    weights = Config({"config_groups": groups, "ignore": ["a.mlp.skipped", "re:c"]}).scheme(module, "Linear").weights
    assert (weights and weights.bits) == bits
