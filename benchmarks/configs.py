"""Configs for `--load-format dummy`, one for each run-time form. The sizes are those of Llama-3.1-8B."""

LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
QWEN_3_5_9B = {  # where it differs
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
}
TINY = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 300,
    "max_position_embeddings": 512,
}


def numbers(bits, kind="int", strategy="group", size=128, **more):
    group = {"group_size": size} if "group" in strategy else {}
    return {"num_bits": bits, "type": kind, "symmetric": True, "strategy": strategy, **group, **more}


def transform(kind, size, target, *locations):
    apply = [{"targets": [target], "ignore": ["lm_head"], "location": place, "inverse": False} for place in locations]
    return {"config_groups": {"t": {"type": kind, "head_dim": size, "apply": apply}}}


def compressed(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return {"quantization_config": {**settings, "config_groups": {"all": group}, **more}}


W4 = numbers(4)
NVFP4 = numbers(4, "float", "tensor_group", 16)
FP8_CACHE = numbers(8, "float", "tensor")
CHANGES = {
    "w4a16": compressed(W4),
    "bf16": {},
    "w4a16-zero": compressed(numbers(4, size=64, symmetric=False)),
    "w8a16": compressed(numbers(8)),
    "w4a8": compressed(W4, numbers(8, strategy="token", dynamic=True)),
    "w8a8": compressed(numbers(8, strategy="channel"), numbers(8, strategy="token", dynamic=True)),
    "fp8": compressed(
        numbers(8, "float", "channel"), numbers(8, "float", "token", dynamic=True), kv_cache_scheme=FP8_CACHE
    ),
    "fp8-block": compressed(
        numbers(8, "float", "block", block_structure=[128, 128]), numbers(8, "float", dynamic=True)
    ),
    "nvfp4": compressed(NVFP4, {**NVFP4, "dynamic": "local"}),
    "quip": compressed(W4, transform_config=transform("hadamard", 128, "Linear", "input", "output")),
    "whole-row-rotation": compressed(
        W4, transform_config=transform("random-hadamard", None, "re:.*down_proj", "input")
    ),
    "ngpt": {"model_type": "ngpt"},
    "experts": {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, **compressed(W4)},
    "gemma": {"model_type": "gemma2", "head_dim": 256, "num_attention_heads": 16, "query_pre_attn_scalar": 256},
}


def config(name, **sizes):
    return {**LLAMA_8B, **CHANGES[name], **sizes}
