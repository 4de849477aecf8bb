"""The architectures of llama.cpp that Paley reads: each one's config, tensor names and changes to the weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from paley.checkpoint.containers.gguf import configs
from paley.checkpoint.containers.gguf.header import GgufFile
from paley.checkpoint.containers.gguf.settings import BLOCK, Settings
from paley.errors import LoadError


def mlp(module: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def mixture(module: str, router: str = "gate") -> dict[str, str]:
    return {
        **mlp(module + ".experts.{}", "_exps"),
        **mlp(f"{module}.shared_experts", "_shexp"),
        "ffn_gate_inp": f"{module}.{router}",
        "exp_probs_b.bias": f"{module}.gate.e_score_correction_bias",
    }


def attention(module: str) -> dict[str, str]:
    return {f"attn_{part}": f"{module}.{part[0]}_proj" for part in ("q", "k", "v", "output")}


def recurrent(module: str) -> dict[str, str]:
    parts = {"in": "in_proj", "out": "out_proj", "conv1d": "conv1d", "norm": "norm"}
    parts |= {"a": "A_log", "d": "D", "dt.bias": "dt_bias"}
    return {f"ssm_{stored}": f"{module}.{name}" for stored, name in parts.items()}


# A key is a tensor's whole name, or that less ".weight" and ".bias". "{}" stands for an expert's index.
LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **attention("self_attn"),
    **mlp("mlp"),
    **mixture("mlp"),
}
QWEN3_5 = LLAMA | {
    **recurrent("linear_attn"),
    **mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
}
GEMMA = LLAMA | {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
GEMMA4 = GEMMA | {
    **mlp("experts.{}", "_exps"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
PHI3 = LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
GPT_OSS = LLAMA | {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}
DEEPSEEK = LLAMA | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
}
MINIMAX = LLAMA | mixture("block_sparse_moe") | {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"}
LFM2 = LLAMA | {
    **mixture("feed_forward"),
    "exp_probs_b.bias": "feed_forward.expert_bias",
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}
GRANITE = LLAMA | {
    **recurrent("mamba"),
    **mixture("block_sparse_moe", router="router.layer"),
    # Tensors with one name are joined, the gate first.
    **dict.fromkeys(("ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp"), "shared_mlp.input_linear"),
    **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
}
NEMOTRON_H = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
    "attn_norm": "norm",
    **attention("mixer"),
    **recurrent("mixer"),
    **mlp("mixer"),
    **mixture("mixer"),
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    config: Callable[[Settings], configs.Config]
    names: Mapping[str, str]
    layers: str = "model.layers"
    paired_rope: bool = False  # the rows of each q and k head are reordered, so that RoPE turns neighbours
    norms_plus_one: bool = False
    tiled_values: bool = False  # DeltaNet's value heads are ordered by their place in a key head, then by key head

    def rename(self, name: str) -> str:
        """A name that is not known stays, so that it is refused as unexplained."""
        block = BLOCK.fullmatch(name)
        prefix, local = (f"{self.layers}.{block[1]}.", block[2]) if block else ("", name)
        stem, _, suffix = local.rpartition(".")
        if local in self.names:
            return prefix + self.names[local]
        return f"{prefix}{self.names[stem]}.{suffix}" if stem in self.names and suffix in ("weight", "bias") else name


_qwen3_5_moe = Architecture("qwen3_5_moe_text", configs.qwen3_5_moe, QWEN3_5, norms_plus_one=True, tiled_values=True)
ARCHITECTURES = {  # by general.architecture
    **dict.fromkeys(("llama", "mistral3"), Architecture("llama", configs.llama, LLAMA, paired_rope=True)),
    **dict.fromkeys(("qwen2", "qwen2vl"), Architecture("qwen2", configs.standard, LLAMA)),
    **dict.fromkeys(("qwen3", "qwen3vl"), Architecture("qwen3", configs.standard, LLAMA)),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), Architecture("qwen3_moe", configs.qwen3_moe, LLAMA)),
    "qwen35": replace(_qwen3_5_moe, model_type="qwen3_5_text", config=configs.qwen3_5),
    "qwen35moe": _qwen3_5_moe,
    "qwen3next": replace(_qwen3_5_moe, tiled_values=False),  # once its projections are split, it is the same model
    "gemma2": Architecture("gemma2", configs.gemma2, GEMMA, norms_plus_one=True),
    "gemma3": Architecture("gemma3_text", configs.gemma3, GEMMA, norms_plus_one=True),
    "gemma4": Architecture("gemma4_text", configs.gemma4, GEMMA4),
    "phi3": Architecture("phi3", configs.phi3, PHI3),
    "gpt2": Architecture("gpt2", configs.gpt2, GPT2, layers="transformer.h"),
    "gpt-oss": Architecture("gpt_oss", configs.gpt_oss, GPT_OSS),
    "glm4moe": Architecture("glm4_moe", configs.glm4_moe, LLAMA),
    "deepseek2": Architecture("deepseek_v3", configs.deepseek_v3, DEEPSEEK),
    "minimax-m2": Architecture("minimax_m2", configs.minimax_m2, MINIMAX),
    "lfm2": Architecture("lfm2", configs.lfm2, LFM2),
    "lfm2moe": Architecture("lfm2_moe", configs.lfm2_moe, LFM2),
    **dict.fromkeys(
        ("granite", "granitemoe", "granitehybrid"),
        Architecture("granitemoehybrid", configs.granite, GRANITE, paired_rope=True),
    ),
    **dict.fromkeys(
        ("nemotron_h", "nemotron_h_moe"),
        Architecture("nemotron_h", configs.nemotron_h, NEMOTRON_H, layers="backbone.layers", paired_rope=True),
    ),
}


def architecture_of(file: GgufFile) -> Architecture:
    name = file.metadata.get("general.architecture")
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise LoadError(f"the GGUF file's general.type is {kind!r:.80}: it is not a model")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise LoadError(f"the GGUF architecture {name!r:.80} is not supported (only {', '.join(ARCHITECTURES)})")
    return ARCHITECTURES[name]
