"""The settings of released models, as their configs spell them, mean to Paley what they mean to transformers."""

import copy
import math

import pytest
from transformers import AutoConfig

from paley.models.families import describe
from tests.engine.models.test_native import described


def release(model_type, layers, width, heads, kv_heads, vocabulary, context, **settings):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": context}
    return {"model_type": model_type, **sizes, **settings}


def wrapped(model_type, text):
    return {
        "model_type": model_type,
        "text_config": text,
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


DELTA_NET = {"full_attention_interval": 4, "head_dim": 256, "linear_num_key_heads": 16}
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
RELEASES = {
    "Qwen3.5-122B-A10B": wrapped(
        "qwen3_5_moe",
        release("qwen3_5_moe_text", 48, 3072, 32, 2, 248320, 262144, **DELTA_NET, linear_num_value_heads=64)
        | {"num_experts": 256, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
        | {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
        | {"rope_parameters": MROPE | {"rope_theta": 10000000, "partial_rotary_factor": 0.25}},
    ),
    "Qwen3-Next-80B-A3B": release("qwen3_next", 48, 2048, 16, 2, 151936, 262144, **DELTA_NET, intermediate_size=5120)
    | {"num_experts": 512, "num_experts_per_tok": 10, "decoder_sparse_step": 1, "use_sliding_window": False}
    | {"partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10000000},
    "gemma-4-26B-A4B": wrapped(
        "gemma4",
        release("gemma4_text", 30, 2816, 16, 8, 262144, 262144, intermediate_size=2112, sliding_window=1024)
        | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0, "tie_word_embeddings": True},
    ),
    "gpt-oss-20b": release("gpt_oss", 24, 2880, 64, 8, 201088, 131072, intermediate_size=2880, swiglu_limit=7.0)
    | {"num_local_experts": 32, "experts_per_token": 4, "num_experts_per_tok": 4, "hidden_act": "silu"}
    | {"rope_theta": 150000, "rope_scaling": YARN | {"rope_type": "yarn", "factor": 32.0, "truncate": False}},
    "GLM-4.7": release("glm4_moe", 92, 5120, 96, 8, 151552, 202752, head_dim=128, intermediate_size=12288)
    | {"n_routed_experts": 160, "moe_intermediate_size": 1536, "first_k_dense_replace": 3}
    | {"routed_scaling_factor": 2.5},
    "DeepSeek-V3.1": release("deepseek_v3", 61, 7168, 128, 128, 129280, 163840, intermediate_size=18432)
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 1}
    | {
        "rope_theta": 10000,
        "rope_scaling": YARN | {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "MiniMax-M2.7": release("minimax_m2", 62, 3072, 48, 8, 200064, 196608, head_dim=128, intermediate_size=1536)
    | {"rotary_dim": 64, "partial_rotary_factor": 0.5, "rope_theta": 5000000, "sliding_window": None}
    | {"qk_norm_type": "per_layer", "use_qk_norm": True, "use_routing_bias": True, "scoring_func": "sigmoid"}
    | {"num_local_experts": 256, "shared_intermediate_size": 0, "use_mtp": True},
    "Nemotron-3-Nano-30B-A3B": release("nemotron_h", 52, 2688, 32, 2, 131072, 262144, intermediate_size=1856)
    | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, "mamba_num_heads": 64}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "norm_eps": 1e-5}
    | {"partial_rotary_factor": 1.0, "rope_theta": 10000, "time_step_min": 0.001, "time_step_max": 0.1},
    "Nemotron-3-Super-120B": release("nemotron_h", 88, 4096, 32, 2, 131072, 262144, intermediate_size=2688)
    | {"hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4}
    | {"n_routed_experts": 512, "num_experts_per_tok": 22, "routed_scaling_factor": 5.0, "moe_latent_size": 1024}
    | {"moe_intermediate_size": 2688, "moe_shared_expert_intermediate_size": 5376, "time_step_limit": [0.0, math.inf]}
    | {"mtp_hybrid_override_pattern": "*E", "num_nextn_predict_layers": 1},
}


@pytest.mark.parametrize("name", RELEASES)
def test_a_released_config_is_read_as_transformers_reads_it(name):
    config = RELEASES[name]
    spec = describe(config)
    assert len(spec.blocks) == config.get("text_config", config)["num_hidden_layers"]
    assert described(spec) == described(describe(AutoConfig.for_model(**copy.deepcopy(config)).to_dict()))
