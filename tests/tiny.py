"""Tiny random checkpoints, written by transformers, which is also the oracle for what they compute.

folder = tiny.write(tmp_path / "model", "qwen3", hidden_size=96)
hybrid = tiny.write_family(tmp_path / "hybrid", "qwen3_5_text")  # or any of FAMILIES and WRAPPERS
expected = tiny.logprobs(tiny.oracle(folder), tokens)
"""

import copy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCAB_SIZE = 272  # three special tokens, the 256 bytes, and a few pairs of letters
END_TOKEN = 0
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": END_TOKEN,
    "eos_token_id": END_TOKEN,
    "pad_token_id": END_TOKEN,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

WINDOW = {"sliding_window": 20}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SIGMOID = {**EXPERTS, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
DELTA_NET = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
QWEN_EXPERTS = {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 64}
GEMMA4 = {
    **WINDOW,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 4.0,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS,
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": False, "num_kv_shared_layers": 0},
    "gpt_oss": {**WINDOW, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
    | {"rope_parameters": YARN | {"truncate": False}},
    "glm4_moe": SIGMOID | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": SIGMOID
    | {"first_k_dense_replace": 1, "n_shared_experts": 2, "rms_norm_eps": 0.01}
    | LATENT
    | {"q_lora_rank": 32, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": EXPERTS | LATENT | {"q_lora_rank": None, "n_routed_experts": 4, "rope_interleave": False},
    "minimax_m2": {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": LFM2 | {"intermediate_size": 100, "block_multiple_of": 32, "conv_bias": True},
    "lfm2_moe": LFM2 | EXPERTS | {"num_experts": 4, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
    | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
    | {"intermediate_size": 32, "num_local_experts": 4, "shared_intermediate_size": 64}
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 0.7},
    "nemotron_h": SIGMOID
    | {"num_hidden_layers": ..., "hybrid_override_pattern": "M*EM-", "head_dim": 16, "chunk_size": 16}
    | {"mamba_num_heads": 4, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 16}
    | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
    "ministral3": {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
WRAPPERS = {  # the decoder's model_type, and the wrapper's own settings
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_VISION}),
    "qwen3_vl": ("qwen3_vl_text", {"vision_config": QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {"vision_config": QWEN_VISION}),
    "qwen2_vl": ("qwen2_vl_text", {"vision_config": {"embed_dim": 16, "hidden_size": 64, "depth": 1, "num_heads": 2}}),
    "qwen2_5_vl": ("qwen2_5_vl_text", {"vision_config": QWEN_VISION}),
    "glm4v_moe": ("glm4v_moe_text", {"vision_config": QWEN_VISION}),
    "gemma4": ("gemma4_text", {"vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 8}}),
    "gemma4_unified": ("gemma4_unified_text", {}),
    "mistral3": ("ministral3", {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}}),
    "idefics3": ("llama", {"vision_config": VISION}),
    "kimi_k25": ("deepseek_v3", {"vision_config": VISION, "projection_hidden_size": 16}),
    "llava_next": ("qwen2", {"vision_config": VISION | {"model_type": "clip_vision_model"}}),
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}}
INNER = {  # decoders that transformers has only inside their wrappers
    "qwen2_vl_text": MROPE,
    "qwen2_5_vl_text": MROPE,
    "glm4v_moe_text": MROPE | SIGMOID | {"head_dim": 32},
    "qwen3_vl_text": MROPE | {"head_dim": 16},
    "qwen3_vl_moe_text": MROPE | EXPERTS | {"num_experts": 4},
}


def write(folder, model_type="llama", *, seed=0, dtype=torch.float32, **settings):
    """Save a model and its tokenizer. `settings` override SIZES, and `...` leaves a key to the config's default."""
    settings = {key: value for key, value in {**SIZES, **settings}.items() if value is not ...}
    config = AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = _auto_class(config).from_config(config)
    saved = model.state_dict()
    buffers = [
        (name, b) for name, b in model.named_buffers() if name in saved and b.dim() == 1 and b.is_floating_point()
    ]
    randomize([*model.named_parameters(), *buffers], seed)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return Path(folder)


def write_family(folder, family, *, seed=0, dtype=torch.float32, **settings):
    """Like `write`, with the settings that give a small model all of its family's kinds of layer."""
    if family not in WRAPPERS:
        return write(folder, family, seed=seed, dtype=dtype, **copy.deepcopy(FAMILIES[family]) | settings)
    text_type, outer = copy.deepcopy(WRAPPERS[family])
    text = {"model_type": text_type, **SIZES, **copy.deepcopy((FAMILIES | INNER).get(text_type, {})), **settings}
    text = {key: value for key, value in text.items() if value is not ...}
    return write(folder, family, seed=seed, dtype=dtype, **dict.fromkeys(SIZES, ...) | outer, text_config=text)


def _auto_class(config):
    return AutoModelForImageTextToText if config.model_type in WRAPPERS else AutoModelForCausalLM


@torch.no_grad()
def randomize(named_parameters, seed=0):
    """Large enough that every part moves the logits; transformers starts norms at one and biases at zero."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in named_parameters:
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.add_(noise * 0.2)
        else:
            parameter.copy_(noise * (1.5 if "attn" in name else 1) * parameter.shape[-1] ** -0.5)


def write_tokenizer(folder):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [tuple(pair) for pair in ["th", "he", "in", "er", "an", "re", "on", "at", "en", "nd", "Ġt", "Ġa", "Ġs"]]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[0], chat_template=CHAT_TEMPLATE)
    wrapped.save_pretrained(folder)


def oracle(folder):
    model_class = _auto_class(AutoConfig.from_pretrained(folder))
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def logprobs(model, tokens):
    """[len(tokens), vocabulary]: row i is the distribution of the token after `tokens[i]`."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(dim=-1)


def prompt(length, seed=0):
    return torch.randint(3, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
