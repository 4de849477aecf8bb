"""The transformers fallback against transformers itself, and the way in which it runs each architecture."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from paley.errors import LoadError
from paley.models.fallback import paged
from paley.models.fallback.paged import PagedModel
from paley.models.fallback.plain import PlainModel
from tests import tiny
from tests.engine.models import batches

WINDOW = {"sliding_window": 20}
UNGROUPED = {"num_key_value_heads": ...}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
PAGED = {
    "llama": {},
    "cohere": {},  # scales its logits
    "gemma": {"head_dim": 24},
    "gemma2": {"head_dim": 24, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0, **WINDOW},
    "glm4": {"head_dim": 16},
    "gpt_bigcode": {**UNGROUPED, "intermediate_size": ...},
    "gpt_neox": UNGROUPED,  # its head has another name on disk
    "granite": {"logits_scaling": 0.5, "embedding_multiplier": 3.0, "attention_multiplier": 0.3},
    "olmo2": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "opt": {**UNGROUPED, "ffn_dim": 96, "word_embed_proj_dim": 32},
    "phi": {},  # its head has a bias
    "smollm3": {"no_rope_layers": [1, 0]},
    "starcoder2": WINDOW,
    # These two mask by a window that they do not pass to attention.
    "phimoe": {"num_local_experts": 4, **WINDOW},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 48, "use_sliding_window": True}
    | EXPERTS
    | WINDOW,
}
PLAIN = {
    "bloom": UNGROUPED,
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, **WINDOW},  # attention sinks
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    # The chunks are longer than the sequences of the check.
    "llama4_text": {"attention_chunk_size": 32, "head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 96},
    "mamba": {**UNGROUPED, "intermediate_size": ..., "state_size": 4},  # reads a linear layer's weight itself
}
# How these run depends on the release of transformers.
EITHER = {
    "falcon": UNGROUPED,
    "gptj": {**UNGROUPED, "rotary_dim": 8},
    "stablelm": {},
    "deepseek_v3": {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    | {"first_k_dense_replace": 1, **EXPERTS, **LATENT},
}
CASES = PAGED | PLAIN | EITHER


def write(folder, model_type):
    return tiny.write(folder, model_type, **copy.deepcopy(CASES[model_type]))


@pytest.mark.parametrize("model_type", CASES)
def test_matches_transformers(tmp_path, caplog, model_type):
    assert batches.error(write(tmp_path, model_type), model_impl="transformers") < 1e-4
    if model_type not in EITHER:
        assert ("plain cache for each request" in caplog.text) == (model_type in PLAIN)


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
@pytest.mark.parametrize(("model_type", "expected"), [("olmoe", PagedModel), ("lfm2", PlainModel)])
def test_the_check_tells_rounding_from_a_fault(tmp_path, monkeypatch, model_type, expected, kernels):
    monkeypatch.setattr(paged, "PAGED_LAYERS", {"full_attention", "conv"})  # so that only the comparison can tell
    write(tmp_path, model_type)
    model, _ = batches.load(tmp_path, quantization="hqq4", dtype="bfloat16", kernels=kernels, model_impl="transformers")
    assert type(model) is expected


@pytest.mark.parametrize("name", ["w4a16", "quip-w4a16", "spinquant-r3", "kv-fp8", "w4a16-embed-head"])
def test_compressed_checkpoints_give_what_the_native_decoder_does(name):
    folder, sequences = batches.FIXTURES / name, [tiny.prompt(40)]
    native, library = (batches.load(folder, model_impl=impl) for impl in ("native", "transformers"))
    assert library[0].paged
    assert library[0].weight_bytes < 1.05 * native[0].weight_bytes
    assert (batches.logprobs(*library, sequences)[0] - batches.logprobs(*native, sequences)[0]).abs().mean() < 2e-3


def test_a_slot_starts_afresh_and_is_released(tmp_path):
    model, ops = batches.load(write(tmp_path, "bloom"))
    first, again = (batches.logprobs(model, ops, [tiny.prompt(20)])[0] for _ in range(2))
    assert torch.equal(first, again)
    model.release(0)
    assert not model.states


def test_dummy_weights(tmp_path):
    (write(tmp_path, "olmoe") / "model.safetensors").unlink()
    assert batches.logprobs(*batches.load(tmp_path, load_format="dummy"), [tiny.prompt(5)])[0].isfinite().all()


@pytest.mark.parametrize(
    "name",
    ["model.norm.weight", "model.layers.1.self_attn.o_proj.weight", "model.layers.0.mlp.experts.2.up_proj.weight"],
)
def test_a_missing_tensor_is_named(tmp_path, name):
    file = write(tmp_path, "olmoe") / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if key != name}, file)
    with pytest.raises(LoadError, match=name.removesuffix(".weight")):
        batches.load(tmp_path)


def test_a_leftover_tensor_is_named(tmp_path):
    file = write(tmp_path, "olmo2") / "model.safetensors"
    save_file({"model.extra.weight": torch.ones(3)} | {key: t.clone() for key, t in load_file(file).items()}, file)
    with pytest.raises(LoadError, match=r"model\.extra\.weight"):
        batches.load(tmp_path)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(LoadError, match="not causal"):
        batches.load(tiny.write(tmp_path, "bert", **UNGROUPED))


def test_a_plain_cache_is_not_fp8(tmp_path):
    with pytest.raises(LoadError, match="--kv-cache-dtype"):
        batches.load(write(tmp_path, "bloom"), kv_cache_dtype="fp8")
