"""The config.json of each architecture that llama.cpp names, by how it differs from Llama's.

Where the converter drops a setting, its value is the one that llama.cpp computes with.
"""

from typing import Any

from gguf import ExpertGatingFuncType

from paley.checkpoint.containers.gguf.settings import Settings

Config = dict[str, Any]
YARN_KEYS = {  # transformers' names for those under rope.scaling
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "truncate": "yarn_truncate",
}


def standard(file: Settings) -> Config:
    width, heads = file.size("embedding_length"), file.size("attention.head_count")
    head_size = file.size("attention.key_length", width // heads)
    return {
        "vocab_size": file.shape("token_embd.weight")[0],
        "hidden_size": width,
        "intermediate_size": file.count("feed_forward_length") or width,
        "num_hidden_layers": len(file.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": file.count("attention.head_count_kv") or heads,
        "head_dim": head_size,
        "max_position_embeddings": file.size("context_length"),
        "rms_norm_eps": _epsilon(file),
        "rope_parameters": _rope(file, file.size("rope.dimension_count", head_size) / head_size),
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "tie_word_embeddings": not file.has("output.weight"),
    }


def llama(file: Settings) -> Config:
    config = standard(file)
    if file.count("expert_count"):
        return config | _experts(file, "num_local_experts") | {"model_type": "mixtral"}
    if beta := file.number("attention.temperature_scale", 0):
        config["rope_parameters"] |= {"llama_4_scaling_beta": beta, **_magnitudes(file, 1)}
        return config | {"model_type": "ministral3"}
    return config | {"model_type": "llama", "mlp_bias": file.has("ffn_down.bias")}


def qwen3_moe(file: Settings) -> Config:
    dense = [layer for layer in file.layers if not file.has("ffn_gate_inp.weight", layer)]
    return standard(file) | _experts(file, "num_experts") | {"norm_topk_prob": True, "mlp_only_layers": dense}


def qwen3_5(file: Settings) -> Config:
    value_heads = file.size("ssm.time_step_rank")
    return standard(file) | {
        "layer_types": _layer_types(file, "ssm_a", "linear_attention"),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
    }


def qwen3_5_moe(file: Settings) -> Config:
    shared = {"shared_expert_intermediate_size": file.size("expert_shared_feed_forward_length")}
    return qwen3_5(file) | _experts(file, "num_experts") | shared


def gemma2(file: Settings) -> Config:
    return _gemma(file, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": file.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": file.number("final_logit_softcapping", 30.0),
    }


def gemma3(file: Settings) -> Config:
    config = _gemma(file, period=6, layers_of_27b=62)
    return config | {"rope_parameters": _near_and_far(file, config["rope_parameters"])}


def gemma4(file: Settings) -> Config:
    sliding = file.per_layer("attention.sliding_window_pattern")
    kv_heads = dict(zip(sliding, file.per_layer("attention.head_count_kv"), strict=True))
    mlp_widths = file.per_layer("feed_forward_length")
    divisors = file.floats("rope_freqs.weight")  # huge for the pairs that do not turn
    far = {
        "rope_type": "proportional",
        "rope_theta": file.number("rope.freq_base"),
        "partial_rotary_factor": divisors.count(1.0) / len(divisors),
    }
    per_layer_width = file.count("embedding_length_per_layer_input")
    unshared = file.layers[: len(file.layers) - file.count("attention.shared_kv_layers")]
    with_values = file.blocks.get("attn_v.weight", set()) | file.blocks.get("attn_qkv.weight", set())
    config = {
        "vocab_size": file.shape("token_embd.weight")[0],
        "hidden_size": file.size("embedding_length"),
        "intermediate_size": mlp_widths[0],
        "use_double_wide_mlp": mlp_widths[-1] != mlp_widths[0],
        "num_hidden_layers": len(file.layers),
        "num_attention_heads": file.size("attention.head_count"),
        "num_key_value_heads": kv_heads.get(True) or kv_heads[False],
        "num_global_key_value_heads": kv_heads.get(False),
        "head_dim": file.size("attention.key_length_swa"),
        "global_head_dim": file.size("attention.key_length"),
        "attention_k_eq_v": not with_values.issuperset(unshared),
        "num_kv_shared_layers": len(file.layers) - len(unshared),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "sliding_window": file.size("attention.sliding_window"),
        "max_position_embeddings": file.size("context_length"),
        "rms_norm_eps": _epsilon(file),
        "rope_parameters": _near_and_far(file, far),
        "final_logit_softcapping": file.number("final_logit_softcapping", None),
        "tie_word_embeddings": not file.has("output.weight"),
        "hidden_size_per_layer_input": per_layer_width,
    }
    if per_layer_width:
        config["vocab_size_per_layer_input"] = file.shape("per_layer_token_embd.weight")[0]
    if file.has("ffn_gate_inp.weight"):
        config |= _experts(file, "num_experts", used="top_k_experts") | {"enable_moe_block": True}
    return config


def phi3(file: Settings) -> Config:
    config = standard(file)
    original = file.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = file.count("attention.sliding_window") or None
    return config | {"original_max_position_embeddings": original, "sliding_window": window}


def gpt2(file: Settings) -> Config:
    return {
        "vocab_size": file.shape("token_embd.weight")[0],
        "n_embd": file.size("embedding_length"),
        "n_inner": file.size("feed_forward_length"),
        "n_layer": len(file.layers),
        "n_head": file.size("attention.head_count"),
        "n_positions": file.size("context_length"),
        "layer_norm_epsilon": _epsilon(file),
        "tie_word_embeddings": not file.has("output.weight"),
    }


def gpt_oss(file: Settings) -> Config:
    config = standard(file) | _experts(file, "num_local_experts") | _windows(file, period=2)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # earlier converters left it out
    return config


def glm4_moe(file: Settings) -> Config:
    return standard(file) | _sigmoid_experts(file) | {"use_qk_norm": file.has("attn_q_norm.weight")}


def deepseek_v3(file: Settings) -> Config:
    if file.get("attention.temperature_scale"):
        raise file.refusal("attention.temperature_scale")
    rotated = file.size("rope.dimension_count")
    suffix = "_mla" if file.count("attention.key_length_mla") else ""  # later files describe the latent cache too
    return {
        **standard(file),
        **_sigmoid_experts(file),
        "num_key_value_heads": file.size("attention.head_count"),
        "head_dim": rotated,
        "q_lora_rank": file.count("attention.q_lora_rank") or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": file.size(f"attention.key_length{suffix}") - rotated,
        "v_head_dim": file.size(f"attention.value_length{suffix}"),
        "rope_parameters": _rope(file, 1) | _magnitudes(file, 0.1),
    }


def minimax_m2(file: Settings) -> Config:
    _require_sigmoid(file)
    return standard(file) | _experts(file, "num_local_experts") | {"rotary_dim": file.size("rope.dimension_count")}


def lfm2(file: Settings) -> Config:
    if file.count("attention.sliding_window"):
        raise file.refusal("attention.sliding_window")
    return standard(file) | {
        "layer_types": _layer_types(file, "shortconv.conv.weight", "conv"),
        "conv_L_cache": file.size("shortconv.l_cache"),
        "norm_eps": _epsilon(file),
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_moe(file: Settings) -> Config:
    _require_sigmoid(file)
    return lfm2(file) | _experts(file, "num_experts") | {"num_dense_layers": file.count("leading_dense_block_count")}


def granite(file: Settings) -> Config:
    config = standard(file)
    experts = file.count("expert_count")
    config |= {
        "num_local_experts": experts,
        "num_experts_per_tok": file.count("expert_used_count"),
        "shared_intermediate_size": file.count(
            "expert_shared_feed_forward_length", 0 if experts else config["intermediate_size"]
        ),
        "layer_types": _layer_types(file, "ssm_a", "linear_attention"),
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
        "attention_multiplier": file.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": file.number("embedding_scale", 1.0),
        "residual_multiplier": file.number("residual_scale", 1.0),
        "logits_scaling": file.number("logit_scale", 1.0),
    }
    if not file.has("ssm_a"):
        return config | {"mamba_n_heads": 1}  # transformers checks that it divides the width, used or not
    return config | {
        "mamba_n_heads": file.size("ssm.time_step_rank"),
        "mamba_d_head": file.size("ssm.inner_size") // file.size("ssm.time_step_rank"),
        "mamba_expand": file.size("ssm.inner_size") // config["hidden_size"],
        "mamba_n_groups": file.size("ssm.group_count"),
        "mamba_d_state": file.size("ssm.state_size"),
        "mamba_d_conv": file.size("ssm.conv_kernel"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
    }


def nemotron_h(file: Settings) -> Config:
    marks = {"ssm_a": "linear_attention", "ffn_gate_inp.weight": "moe", "ffn_up.weight": "mlp"}
    kinds = [next((kind for name, kind in marks.items() if file.has(name, n)), "full_attention") for n in file.layers]
    config = standard(file) | {
        "layers_block_type": kinds,
        "layer_norm_epsilon": _epsilon(file),
        "mlp_bias": file.has("ffn_up.bias"),
        "mamba_num_heads": file.size("ssm.time_step_rank"),
        "mamba_head_dim": file.size("ssm.inner_size") // file.size("ssm.time_step_rank"),
        "n_groups": file.size("ssm.group_count"),
        "ssm_state_size": file.size("ssm.state_size"),
        "conv_kernel": file.size("ssm.conv_kernel"),
        "use_conv_bias": file.has("ssm_conv1d.bias"),
    }
    del config["rope_parameters"]  # the converter writes a rotary size, but the model has no RoPE
    if "mlp" in kinds:  # beside experts, feed_forward_length is theirs
        config["intermediate_size"] = file.shape(f"blk.{kinds.index('mlp')}.ffn_up.weight")[0]
    if "moe" in kinds:
        config |= _sigmoid_experts(file) | {
            "moe_shared_expert_intermediate_size": file.size("expert_shared_feed_forward_length"),
            "moe_latent_size": file.count("moe_latent_size") or None,
        }
    return config


def _epsilon(file: Settings) -> float:
    return file.number("attention.layer_norm_rms_epsilon", None) or file.number("attention.layer_norm_epsilon")


def _rope(file: Settings, fraction: float) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": file.number("rope.freq_base", 1e4)}
    if fraction != 1 or file.get("rope.dimension_count"):
        rope["partial_rotary_factor"] = fraction
    length = file.size("context_length")
    original = {"original_max_position_embeddings": file.count("rope.scaling.original_context_length") or length}
    factor = file.number("rope.scaling.factor", 0) or file.number("rope.scale_linear", 0) or 1.0
    gain = file.number("rope.scaling.attn_factor", 1.0)
    kind = file.get("rope.scaling.type", "linear")
    unscaled = kind in ("none", "longrope") or (kind, factor) == ("linear", 1)
    if unscaled and file.has("rope_factors_long.weight"):
        factors = {f"{reach}_factor": file.floats(f"rope_factors_{reach}.weight") for reach in ("short", "long")}
        return rope | original | factors | {"rope_type": "longrope", "attention_factor": gain}
    if unscaled and file.has("rope_freqs.weight"):  # Llama 3's scaling, as a divisor for each frequency
        factors = dict.fromkeys(("short_factor", "long_factor"), file.floats("rope_freqs.weight"))
        whole = {"original_max_position_embeddings": length, "factor": 1.0}
        return rope | whole | factors | {"rope_type": "longrope", "attention_factor": gain}
    if gain != 1:
        raise file.refusal("rope.scaling.attn_factor")
    if unscaled:
        return rope
    if kind not in ("linear", "yarn") or file.has("rope_freqs.weight") or file.has("rope_factors_long.weight"):
        raise file.refusal("rope.scaling.type")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return rope
    if file.get("rope.scaling.yarn_ext_factor", 1) != 1:
        raise file.refusal("rope.scaling.yarn_ext_factor")
    given = {name: file.get(f"rope.scaling.{key}") for name, key in YARN_KEYS.items()}
    return rope | original | {name: value for name, value in given.items() if value is not None}


def _magnitudes(file: Settings, unit: float) -> Config:
    """YaRN's `mscale_all_dim`, stored times `unit`. Every published model has the same `mscale`."""
    stored = file.number("rope.scaling.yarn_log_multiplier", 0)
    return dict.fromkeys(("mscale", "mscale_all_dim"), round(stored / unit, 6)) if stored else {}


def _near_and_far(file: Settings, far: Config) -> Config:
    near = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 1e4)}
    return {"sliding_attention": near, "full_attention": far}


def _windows(file: Settings, period: int) -> Config:
    """The last layer of each period sees everything."""
    key = "attention.sliding_window_pattern"
    if not (window := file.count("attention.sliding_window")):
        return {"layer_types": ["full_attention"] * len(file.layers)}
    if isinstance(file.get(key), list):
        sliding = file.per_layer(key)
    else:
        sliding = [(layer + 1) % file.size(key, period) for layer in file.layers]
    return {"sliding_window": window, "layer_types": ["sliding_attention" if s else "full_attention" for s in sliding]}


def _gemma(file: Settings, period: int, layers_of_27b: int) -> Config:
    config = standard(file) | _windows(file, period)
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": by_width if len(file.layers) == layers_of_27b else config["head_dim"],
        "final_logit_softcapping": file.number("final_logit_softcapping", None) or None,
    }


def _layer_types(file: Settings, mark: str, kind: str) -> list[str]:
    return [kind if file.has(mark, layer) else "full_attention" for layer in file.layers]


def _experts(file: Settings, count: str, used: str = "num_experts_per_tok") -> Config:
    width = file.count("expert_feed_forward_length") or file.size("feed_forward_length")
    return {count: file.size("expert_count"), used: file.size("expert_used_count"), "moe_intermediate_size": width}


def _sigmoid_experts(file: Settings) -> Config:
    _require_sigmoid(file)
    return _experts(file, "n_routed_experts") | {
        "n_shared_experts": file.count("expert_shared_count"),
        "first_k_dense_replace": file.count("leading_dense_block_count"),
        "n_group": file.count("expert_group_count") or 1,
        "topk_group": file.count("expert_group_used_count") or file.count("expert_group_count") or 1,
        "norm_topk_prob": bool(file.get("expert_weights_norm")),
        "routed_scaling_factor": file.number("expert_weights_scale", 0) or 1.0,
    }


def _require_sigmoid(file: Settings) -> None:
    """Files of DeepSeek V2, whose router is a softmax, have neither the key nor a bias for the choice."""
    implied = ExpertGatingFuncType.SIGMOID if file.has("exp_probs_b.bias") else None
    if file.get("expert_gating_func", implied) != ExpertGatingFuncType.SIGMOID:
        raise file.refusal("expert_gating_func")
