"""Sharded models against whole ones. The ranks are threads here, with real collectives between them."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from paley.models.families import describe
from paley.options import EngineOptions
from paley.parallel.cuts import shares, take_inputs
from paley.parallel.shard import load_shard, make_group
from paley.parallel.sharding import refuse_uneven
from paley.parallel.shared import SharedGroup, shared_file
from paley_kernels.weights import Codes, Projection
from tests import tiny
from tests.engine.models import batches
from tests.engine.models.test_native import CASES

SEQUENCES = [tiny.prompt(24), tiny.prompt(9, seed=1)]


def compare(folder, meeting, size=2, limit=2e-5, **settings):
    """Returns the whole model and each rank's shard."""
    options = EngineOptions(folder, **{"kernels": "reference", "dtype": "float32", "threads": 1, **settings})
    refuse_uneven(describe(Checkpoint(folder).config), size)
    groups = [make_group(replace(options, tensor_parallel_size=size), rank) for rank in range(size)]
    ranks = [load_shard(Checkpoint(folder), options, group) for group in groups]

    def run(group):
        ops, model = ranks[group.rank]
        if isinstance(group, SharedGroup):
            group.share(file.fileno(), ops)
        else:
            group.connect(str(meeting / "ranks"), ops.device)
        return torch.cat(batches.logprobs(model, ops, SEQUENCES, chunks=(1, 13)))

    with shared_file(size) as file, ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, groups))
    whole, ops = batches.load(folder, **settings)
    expected = torch.cat(batches.logprobs(whole, ops, SEQUENCES, chunks=(1, 13)))
    assert (results[0] - expected).abs().mean() < limit
    assert all(torch.equal(result, results[0]) for result in results)
    return whole, [model for _, model in ranks]


@pytest.mark.parametrize("case", ["llama-biased-tied", "qwen3", "gemma2", "gemma3-text", "phi3", "gpt2", "mixtral"])
def test_architectures(tmp_path, case):
    model_type, settings = CASES[case]
    compare(tiny.write(tmp_path, model_type, **copy.deepcopy(settings)), tmp_path)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "minimax_m2"])
def test_families(tmp_path, family):
    whole, shards = compare(tiny.write_family(tmp_path, family), tmp_path)
    assert max(shard.block_bytes for shard in shards) < 0.7 * whole.block_bytes


@pytest.mark.parametrize("name", batches.FAMILY_FIXTURES)
def test_families_compressed(tmp_path, name):
    compare(batches.FIXTURES / "families" / name, tmp_path)


@pytest.mark.parametrize(
    ("family", "size", "named"),
    [
        ("minimax_m2", 2, "norms span all heads; it can be 1$"),
        ("qwen3_5_text", 4, "2 key heads of this model's gated DeltaNet; it can be 1, 2$"),
        ("granitemoehybrid", 4, r"Mamba-2 has groups \(2\)"),
        ("deepseek_v3", 5, "4 heads of this model's latent attention; it can be 1, 2, 3, 4$"),
    ],
)
def test_a_mixer_that_cannot_be_divided_is_named(family, size, named):
    with pytest.raises(LoadError, match=named):
        refuse_uneven(describe({"model_type": family, **tiny.SIZES, **tiny.FAMILIES[family]}), size)


@pytest.mark.parametrize(("case", "size"), [("llama-odd-sizes", 3), ("qwen3-moe", 4), ("phi3", 4)])
def test_more_ranks_than_key_heads(tmp_path, case, size):
    model_type, settings = CASES[case]
    compare(tiny.write(tmp_path, model_type, **copy.deepcopy(settings)), tmp_path, size, quantization="hqq4")


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
@pytest.mark.parametrize("name", sorted(config.parent.name for config in batches.FIXTURES.glob("*/config.json")))
def test_formats(tmp_path, name, kernels):
    # Where activations are rounded, another order of summation tips a few of them to the next value.
    rounds = name in ("nvfp4", "w8a8-int8-static", "kv-fp8", "mixed")
    whole, shards = compare(batches.FIXTURES / name, tmp_path, limit=5e-3 if rounds else 2e-5, kernels=kernels)
    assert sum(shard.block_bytes for shard in shards) < 1.15 * whole.block_bytes
    assert max(shard.block_bytes for shard in shards) < 0.6 * whole.block_bytes
    assert sum(shard.cache_specs[0].kv_heads for shard in shards) == whole.cache_specs[0].kv_heads


def compressed(block=None, **scheme):
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
    rotation = {"type": "random-hadamard", "randomize": True, "head_dim": block}
    where = {"targets": ["Linear"], "ignore": ["lm_head", "re:.*gate$"]}
    transforms = {
        side: {
            **rotation,
            "apply": [{**where, "location": side}, {**where, "location": f"weight_{side}", "inverse": True}],
        }
        for side in ("input", "output")
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": where["ignore"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, **scheme}},
        "transform_config": {} if block == 0 else {"config_groups": transforms},
    }


PER_TOKEN = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}
SPANNING = {
    "blocks-inside-shards": compressed(block=16),
    "blocks-across-shards": compressed(block=None),
    "scale-by-token": compressed(block=0, input_activations=PER_TOKEN),
    "rounded-outputs": compressed(block=0, output_activations=PER_TOKEN),
}


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
@pytest.mark.parametrize("scheme", SPANNING)
@pytest.mark.parametrize(("case", "size"), [("phi3", 2), ("llama-biased-tied", 4), ("mixtral", 2), ("qwen3-moe", 2)])
def test_steps_that_span_ranks(tmp_path, case, size, scheme, kernels):
    model_type, settings = CASES[case]
    if size > 2 and kernels != "reference":  # a smaller shard would be mostly the padding of its tiles
        settings = settings | {"head_dim": 64, "intermediate_size": 512}
    tiny.write(tmp_path, model_type, **copy.deepcopy(settings) | {"moe_intermediate_size": 96})
    with batches.edited_config(tmp_path) as config:
        config["quantization_config"] = SPANNING[scheme]
    limit = 2e-5 if scheme.startswith("blocks") else 1e-3
    whole, shards = compare(tmp_path, tmp_path, size, limit, load_format="dummy", kernels=kernels)
    assert max(shard.block_bytes for shard in shards) < 1.5 / size * whole.block_bytes


def test_a_cut_group_keeps_its_scale_on_both_sides():
    rng = random.Random(0)
    for _ in range(200):
        inputs = 8 * rng.randint(2, 40)
        group = rng.choice([inputs, 8 * rng.randint(1, 16)])
        grid = (3, -(-inputs // group))
        codes = Codes(
            "int4", torch.randint(16, (3, inputs), dtype=torch.uint8), torch.rand(grid), group, torch.rand(grid)
        )
        start, stop = sorted(rng.sample(range(0, inputs + 1, 8), 2))
        share = take_inputs(Projection(codes), range(start, stop))
        assert torch.equal(share.weight.decode(), codes.decode()[:, start:stop])


def test_shares_are_even_and_round():
    assert [share.start for share in shares(11008, 4)] == [0, 2816, 5504, 8192]
    for total in range(8, 700):
        for ranks in (2, 3, 8):
            assert [index for share in shares(total, ranks) for index in share] == list(range(total))
            assert all(0 < len(share) <= total / ranks * 1.125 + 1 for share in shares(total, ranks))


def test_a_size_that_does_not_fit_names_those_that_do():
    config = {
        "model_type": "llama",
        **tiny.SIZES,
        "hidden_size": 96,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
    }
    with pytest.raises(LoadError, match=r"it can be 1, 2, 4, 12$"):
        refuse_uneven(describe(config), 3)
