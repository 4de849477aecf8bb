"""What a running engine says of its weights, against `paley inspect`, which watches what the kernels are given."""

import json
import math
from collections import Counter

import pytest

from paley.options import EngineOptions
from paley.tools.inspect import inspect
from paley_kernels.cpu.jit.targets import host_target
from tests.engine.driving import FIXTURES, engine


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("quip-w4a16", {}),
        ("spinquant-r3", {}),
        ("mixed", {}),
        ("w4a16-embed-head", {}),
        ("bf16", {"quantization": "hqq4"}),
        ("families/nemotron_h-quip", {}),
    ],
)
def test_groups_add_up_to_the_inspected_layers(name, options):
    options = {"kernels": "reference", "num_gpu_blocks_override": 8, **options}
    report = inspect(EngineOptions(FIXTURES / name, **options))
    counts, weights = Counter(), Counter()
    for layer in report["layers"]:
        kind = layer["format"], tuple(layer["transforms"])
        counts[kind] += 1
        weights[kind] += math.prod(layer["shape"])
    with engine(FIXTURES / name, **options) as running:
        info = running.info
    found = {(group.format, group.transforms): (group.count, group.weights) for group in info.matrices}
    assert found == {kind: (counts[kind], weights[kind]) for kind in counts}
    assert info.matrices[0].weights == max(weights.values())
    assert list(info.attention_transforms) == report["attention"]


def test_a_head_is_told_as_it_runs_and_the_cache_in_full():
    folder = FIXTURES / "w4a16"
    config = json.loads((folder / "config.json").read_text())
    with engine(folder, num_gpu_blocks_override=8) as running:
        info = running.info
    layers = info.matrices[0]
    (head,) = (group for group in info.matrices if group.format.endswith("rounded to int8"))
    assert (layers.count, head.count) == (7 * config["num_hidden_layers"], 1)
    assert head.weights == config["vocab_size"] * config["hidden_size"]
    values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    sixteen_bits = "int16" if host_target().register_bytes > 16 else "float16"
    assert (info.kv_cache_dtype, info.cache_bytes) == (sixteen_bits, 8 * 16 * values * 2)
