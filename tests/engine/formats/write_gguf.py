"""Writes tests/fixtures/gguf: tiny random models through llama.cpp's converter, and their log-probabilities.

    python -m tests.engine.formats.write_gguf LLAMA_CPP_SOURCE [NAME...]

Every matrix lies on Q8_0's grid, so the files hold blocks and yet lose nothing.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

FOLDER = Path(__file__).parents[2] / "fixtures" / "gguf"
TOKENS = tiny.prompt(40)
SIZES = tiny.SIZES | {"hidden_size": 32, "intermediate_size": 64, "tie_word_embeddings": True}
WIDE = {"head_dim": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5],
    "long_factor": [2.0, 7.0],
    "partial_rotary_factor": 0.5,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = EXPERTS | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
DELTA_RULE = WIDE | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
GEMMA = WIDE | {"sliding_window": 8, "final_logit_softcapping": 5.0}
GEMMA4 = GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": tiny.VOCAB_SIZE}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}
GRANITE_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_n_groups": 2, "shared_intermediate_size": 32}
NEMOTRON_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8}
NEMOTRON = WIDE | NEMOTRON_MAMBA | {"num_hidden_layers": ..., "tie_word_embeddings": False}
# The model type, its settings, and keys of config.json as published checkpoints have them (None removes one).
MODELS = {
    "llama": ("llama", WIDE | {"rope_parameters": LLAMA3, "attention_bias": True, "tie_word_embeddings": False}, {}),
    "llama-fused": ("llama", {"rope_parameters": YARN, "attention_bias": True, "mlp_bias": True}, {}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "intermediate_size": 32}, {}),
    "mistral3": (
        "ministral3",
        WIDE | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}},
        {},
    ),
    "qwen2": ("qwen2", {}, {}),
    "qwen2vl": ("qwen2", {}, {"architectures": ["Qwen2_5_VLForConditionalGeneration"]}),
    "qwen3": ("qwen3", WIDE, {}),
    "qwen3vl": ("qwen3", WIDE, {"architectures": ["Qwen3VLForConditionalGeneration"]}),
    "qwen3moe": ("qwen3_moe", WIDE | EXPERTS | {"num_experts": 4, "norm_topk_prob": True}, {}),
    "qwen3vlmoe": (
        "qwen3_moe",
        WIDE | EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
        {"architectures": ["Qwen3VLMoeForConditionalGeneration"]},
    ),
    "qwen35": ("qwen3_5_text", DELTA_RULE, {}),
    "qwen35moe-fused": ("qwen3_5_moe_text", DELTA_RULE | QWEN_EXPERTS, {}),
    "qwen3next": ("qwen3_next", DELTA_RULE | QWEN_EXPERTS, {}),
    "gemma2": ("gemma2", GEMMA | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0}, {}),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6}, {}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
        {},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        {},
    ),
    "phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128, "sliding_window": 8}, {}),
    "gpt2": ("gpt2", {"intermediate_size": ..., "num_key_value_heads": ...}, {"n_ctx": 512}),
    "gpt-oss": (
        "gpt_oss",
        WIDE
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "sliding_window": 8}
        | {"rope_parameters": YARN | {"truncate": False}},
        {},
    ),
    "glm4moe": ("glm4_moe", WIDE | GROUPED | {"use_qk_norm": True, "attention_bias": True}, {}),
    "deepseek2": (
        "deepseek_v3",
        GROUPED
        | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 16}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        {"scoring_func": "sigmoid"},
    ),
    "minimax-m2": (
        "minimax_m2",
        WIDE
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "partial_rotary_factor": 0.5},
        {"scoring_func": "sigmoid", "rotary_dim": 8},
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "intermediate_size": 90}, {}),
    "lfm2moe": (
        "lfm2_moe",
        EXPERTS | {"layer_types": ["conv", "full_attention"], "num_experts": 4, "num_dense_layers": 1},
        {},
    ),
    "granite": ("granite", GRANITE, {}),
    "granitemoe": (
        "granitemoeshared",
        GRANITE | {"num_local_experts": 3, "intermediate_size": 32, "shared_intermediate_size": 64},
        {},
    ),
    "granitehybrid": (
        "granitemoehybrid",
        GRANITE | GRANITE_MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 3},
        {"layer_types": ["mamba", "attention"]},
    ),
    "nemotron_h": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M-*"},
        {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}
        | dict.fromkeys(("num_experts_per_tok", "n_routed_experts", "layers_block_type")),
    ),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON
        | GROUPED
        | {"hybrid_override_pattern": "ME*", "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
        {},
    ),
}


@torch.no_grad()
def random_model(model_type, settings):
    settings = {key: value for key, value in (SIZES | settings).items() if value is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), attn_implementation="eager")
    tensors = [(name, tensor) for name, tensor in model.state_dict().items() if tensor.is_floating_point()]
    tiny.randomize(tensors)
    for _, tensor in tensors:
        if tensor.ndim > 1 and tensor.shape[-2] > 1:  # a block has the largest code wherever it lies
            step = 2 ** (tensor.std() / 64).log2().round()
            rows, columns = (torch.arange(size) for size in tensor.shape[-2:])
            codes = (tensor / step).round().clamp(-127, 127)
            tensor.copy_(torch.where((rows[:, None] + columns) % 16 == 0, 127 * (codes + 0.5).sign(), codes) * step)
    return model.eval()


def convert(model, keys, file):
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder)
        tiny.write_tokenizer(folder)
        config = json.loads((folder / "config.json").read_text()) | keys
        config = {key: value for key, value in config.items() if keys.get(key, ...) is not None}
        (folder / "config.json").write_text(json.dumps(config))
        converter = conversion.get_model_class(config["architectures"][0])
        converter.no_mtp = "glm" not in file.name
        conversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
        converter.set_vocab = conversion.TextModel._set_vocab_gpt2
        fused = dict.fromkeys(("fuse_qkv", "fuse_gate_up_exps"), "fused" in file.name)
        hparams = config if file.stem == "nemotron_h" else None  # transformers' defaults would give it experts
        converter(folder, gguf.LlamaFileType.MOSTLY_Q8_0, file, hparams=hparams, model_name="tiny", **fused).write()


def main(source, *names):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    answers = FOLDER / "expected.json"
    expected = json.loads(answers.read_text())["logprobs"] if names else {}
    for name in names or MODELS:
        model_type, settings, keys = MODELS[name]
        torch.manual_seed(0)
        model = random_model(model_type, settings)
        convert(model, keys, FOLDER / f"{name}.gguf")
        logprobs = tiny.logprobs(model, TOKENS[:-1])[range(len(TOKENS) - 1), TOKENS[1:]]
        expected[name] = [round(value, 5) for value in logprobs.tolist()]
        answers.write_text(json.dumps({"tokens": TOKENS, "logprobs": expected}) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
