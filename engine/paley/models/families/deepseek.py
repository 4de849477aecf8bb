"""DeepSeek V3, and the families that took up its sigmoid router: GLM and MiniMax."""

from dataclasses import replace

from paley.models.config import Config
from paley.models.families.common import attention, decoder, expert_count, gated, mlp, sigmoid_routing
from paley.models.layers.attention import HEAD_NORMS
from paley.models.layers.block import Block, Sublayer
from paley.models.layers.feed_forward import Mixture, Mlp
from paley.models.layers.latent import LatentAttention
from paley.models.rope import read_rotary, rope_settings, yarn_magnitude
from paley.models.spec import DecoderSpec


def deepseek_v3(config: Config, class_name: str = "DeepseekV3Attention") -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=4096, rope_theta=1e4, rope_interleave=True, q_lora_rank=1536)
    config = config.with_defaults(n_routed_experts=256, n_group=8, topk_group=4, routed_scaling_factor=2.5)
    config = config.with_defaults(first_k_dense_replace=3, moe_intermediate_size=2048)
    plain_size, rotary_size = config.size("qk_nope_head_dim", 128), config.size("qk_rope_head_dim", 64)
    rope, scale = rope_settings(config), (plain_size + rotary_size) ** -0.5
    if rope.get("rope_type") != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope, rope.number("mscale_all_dim")) ** 2
    mixer = LatentAttention(
        class_name=class_name,
        heads=config.size("num_attention_heads"),
        query_rank=config.optional_size("q_lora_rank"),
        rank=config.size("kv_lora_rank", 512),
        plain_size=plain_size,
        rotary_size=rotary_size,
        value_size=config.size("v_head_dim", 128),
        scale=scale,
        rotary=replace(read_rotary(rope, rotary_size), interleaved=config.flag("rope_interleave")),
        bias=config.flag("attention_bias"),
    )
    return _dense_then_sparse(config, mixer)


def glm4_moe_lite(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=202752, rms_norm_eps=1e-5, q_lora_rank=768)
    config = config.with_defaults(qk_nope_head_dim=192, v_head_dim=256, moe_intermediate_size=1536)
    config = config.with_defaults(n_routed_experts=64, num_experts_per_tok=4, n_group=1, topk_group=1)
    config = config.with_defaults(routed_scaling_factor=1.8, first_k_dense_replace=1)
    if kinds := config.items("mlp_layer_types"):
        dense = kinds.count("dense")
        if kinds[dense:] != ["sparse"] * (config.size("num_hidden_layers") - dense):
            raise config.not_native("mlp_layer_types")
        config = config.with_values(first_k_dense_replace=dense)
    return deepseek_v3(config, "Glm4MoeLiteAttention")


def glm4_moe(config: Config, class_name: str = "Glm4MoeAttention") -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, partial_rotary_factor=0.5)
    config = config.with_defaults(rms_norm_eps=1e-5, n_routed_experts=128)
    config = config.with_defaults(first_k_dense_replace=1, moe_intermediate_size=1408)
    norms, bias = HEAD_NORMS if config.flag("use_qk_norm") else None, config.flag("attention_bias")
    mixer = attention(config, class_name, partial_rotary=True, head_norms=norms, qkv_bias=bias)
    return _dense_then_sparse(config, mixer)


def glm4v_moe_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=65536, attention_bias=True)
    return glm4_moe(config, "Glm4vMoeTextAttention")


def minimax_m2(config: Config) -> DecoderSpec:
    config = config.with_defaults(head_dim=128, num_key_value_heads=8, max_position_embeddings=196608, rope_theta=5e6)
    config = config.with_defaults(num_experts_per_tok=8)
    config.expect(use_qk_norm=True, qk_norm_type="per_layer", use_routing_bias=True)
    if config.get("rotary_dim"):
        config = config.with_defaults(partial_rotary_factor=config.size("rotary_dim") / config.size("head_dim"))
    mixer = attention(config, "MiniMaxM2Attention", partial_rotary=True, head_norms=HEAD_NORMS, norms_span_heads=True)
    mixture = Mixture(
        experts=expert_count(config, 256),
        width=config.size("intermediate_size"),
        routing=sigmoid_routing(config, gated(config)),
        prefix="block_sparse_moe.",
        choice_bias="e_score_correction_bias",
    )
    return decoder(config, lambda index: Block(mixer, mixture))


def _dense_then_sparse(config: Config, mixer: Sublayer) -> DecoderSpec:
    config = config.with_defaults(num_experts_per_tok=8, n_shared_experts=1)
    config.expect(moe_layer_freq=1)
    width, shared_count = config.size("moe_intermediate_size"), config.count("n_shared_experts")
    mixture = Mixture(
        experts=config.size("n_routed_experts"),
        width=width,
        routing=sigmoid_routing(config, gated(config)),
        choice_bias="gate.e_score_correction_bias",
        shared=Mlp(width * shared_count, gated(config), prefix="mlp.shared_experts.") if shared_count else None,
    )
    dense, sparse = config.count("first_k_dense_replace"), Block(mixer, mixture)
    return decoder(config, lambda index: Block(mixer, mlp(config)) if index < dense else sparse, mtp_block=sparse)


FAMILIES = (deepseek_v3, glm4_moe, glm4_moe_lite, glm4v_moe_text, minimax_m2)
