"""Qwen, from 2 to 3.5."""

from typing import Any

from paley.models.config import Config
from paley.models.families import common
from paley.models.families.common import FULL, LINEAR, attention, biases, decoder, gated, mlp
from paley.models.layers.attention import HEAD_NORMS
from paley.models.layers.block import Block, Sublayer
from paley.models.layers.feed_forward import Mixture, Mlp
from paley.models.layers.recurrent import DeltaNet
from paley.models.spec import DecoderSpec
from paley_kernels.operands import Routing


def qwen2(config: Config) -> DecoderSpec:
    return _dense(config, "Qwen2Attention", qkv_bias=True)


def qwen2_vl_text(config: Config, class_name: str = "Qwen2VLAttention") -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, max_window_layers=80, rms_norm_eps=1e-5, rope_theta=1e6)
    return _dense(config, class_name, qkv_bias=True)


def qwen2_5_vl_text(config: Config) -> DecoderSpec:
    return qwen2_vl_text(config, "Qwen2_5_VLAttention")


def qwen3(config: Config) -> DecoderSpec:
    return _dense(config.with_defaults(head_dim=128), "Qwen3Attention", head_norms=HEAD_NORMS, **biases(config))


def qwen3_vl_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(head_dim=128, max_position_embeddings=128000, rope_theta=5e5)
    return _dense(config, "Qwen3VLTextAttention", head_norms=HEAD_NORMS, **biases(config))


def qwen3_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=4, max_position_embeddings=32768, sliding_window=4096)
    config = config.with_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    return _sparse(config, "Qwen3MoeAttention")


def qwen3_vl_moe_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=16, max_position_embeddings=128000, rope_theta=5e5)
    config = config.with_defaults(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    config = config.with_defaults(tie_word_embeddings=True).with_values(norm_topk_prob=True)
    return _sparse(config, "Qwen3VLMoeTextAttention")


def qwen3_next(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=2, num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    feed_forwards = _where_sparse(config, _with_shared_expert(config))
    return _hybrid(config, "Qwen3NextAttention", feed_forwards, by_key_head=True)


def qwen3_5_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=4)
    return _hybrid(config, "Qwen3_5Attention", [mlp(config)] * config.size("num_hidden_layers"))


def qwen3_5_moe_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    mixture = _with_shared_expert(config.with_values(norm_topk_prob=True))
    return _hybrid(config, "Qwen3_5MoeAttention", [mixture] * config.size("num_hidden_layers"))


def _dense(config: Config, class_name: str, **changes: Any) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096, max_window_layers=28
    )
    mixers = [attention(config, class_name, **changes)] * config.size("num_hidden_layers")
    if config.flag("use_sliding_window"):
        mixers = common.partly_windowed(config, mixers[0], lambda index: index >= config.index("max_window_layers"))
    return decoder(config, lambda index: Block(mixers[index], mlp(config)))


def _sparse(config: Config, class_name: str) -> DecoderSpec:
    mixer = attention(config, class_name, head_norms=HEAD_NORMS, **biases(config))
    if config.flag("use_sliding_window"):
        mixer = common.windowed(config, mixer)
    feed_forwards = _where_sparse(config, _mixture(config))
    return decoder(config, lambda index: Block(mixer, feed_forwards[index]))


def _hybrid(config: Config, class_name: str, feed_forwards: list[Sublayer], by_key_head: bool = False) -> DecoderSpec:
    """Gated DeltaNet in most layers, and gated attention in the others."""
    config = config.with_defaults(head_dim=256, max_position_embeddings=32768, partial_rotary_factor=0.25)
    config.expect(hidden_act="silu", attn_output_gate=True, output_gate_type="swish")
    full = attention(config, class_name, partial_rotary=True, gated=True, head_norms=HEAD_NORMS, **biases(config))
    linear = DeltaNet(
        heads=config.size("linear_num_value_heads", 32),
        key_heads=config.size("linear_num_key_heads", 16),
        key_size=config.size("linear_key_head_dim", 128),
        value_size=config.size("linear_value_head_dim", 128),
        taps=config.size("linear_conv_kernel_dim", 4),
        by_key_head=by_key_head,
    )
    period = config.size("full_attention_interval", 4)
    kinds = common.layer_types(config, (FULL, LINEAR), lambda index: LINEAR if (index + 1) % period else FULL)
    return decoder(
        config,
        lambda index: Block(full if kinds[index] == FULL else linear, feed_forwards[index]),
        norm_offset=1.0,
        mtp_block=Block(full, feed_forwards[-1]),
    )


def _mixture(config: Config, **changes: Any) -> Mixture:
    routing = Routing(config.size("num_experts_per_tok"), config.flag("norm_topk_prob"), gated(config))
    return Mixture(common.expert_count(config), config.size("moe_intermediate_size"), routing, **changes)


def _with_shared_expert(config: Config) -> Mixture:
    shared = Mlp(config.size("shared_expert_intermediate_size", 512), gated(config), prefix="mlp.shared_expert.")
    return _mixture(config.with_defaults(moe_intermediate_size=512), shared=shared, shared_gate="shared_expert_gate")


def _where_sparse(config: Config, mixture: Mixture) -> list[Sublayer]:
    period, dense = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers")
    layers = range(config.size("num_hidden_layers"))
    return [mlp(config) if index in dense or (index + 1) % period else mixture for index in layers]


FAMILIES = (
    *(qwen2, qwen2_vl_text, qwen2_5_vl_text),
    *(qwen3, qwen3_vl_text, qwen3_moe, qwen3_vl_moe_text),
    *(qwen3_next, qwen3_5_text, qwen3_5_moe_text),
)
