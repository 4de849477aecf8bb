"""Qwen 2 and 3."""

from typing import Any

from paley.models.config import Config
from paley.models.families import common
from paley.models.families.common import HEAD_NORMS, attention, biases, decoder, gated, mlp
from paley.models.layers.block import Block
from paley.models.layers.feed_forward import Mixture
from paley.models.spec import DecoderSpec
from paley_kernels.operands import Routing


def qwen2(config: Config) -> DecoderSpec:
    return _dense(config, "Qwen2Attention", qkv_bias=True)


def qwen3(config: Config) -> DecoderSpec:
    return _dense(config.with_defaults(head_dim=128), "Qwen3Attention", head_norms=HEAD_NORMS, **biases(config))


def qwen3_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=4, max_position_embeddings=32768, sliding_window=4096)
    mixer = attention(config, "Qwen3MoeAttention", head_norms=HEAD_NORMS, **biases(config))
    if config.flag("use_sliding_window"):
        mixer = common.windowed(config, mixer)
    routing = Routing(config.size("num_experts_per_tok", 8), config.flag("norm_topk_prob"), gated(config))
    mixture = Mixture(common.expert_count(config, 128), config.size("moe_intermediate_size", 768), routing)
    period, dense = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers")
    return decoder(config, lambda i: Block(mixer, mlp(config) if i in dense or (i + 1) % period else mixture))


def _dense(config: Config, class_name: str, **changes: Any) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096, max_window_layers=28
    )
    mixers = [attention(config, class_name, **changes)] * config.size("num_hidden_layers")
    if config.flag("use_sliding_window"):
        mixers = common.partly_windowed(config, mixers[0], lambda index: index >= config.index("max_window_layers"))
    return decoder(config, lambda index: Block(mixers[index], mlp(config)))


FAMILIES = (qwen2, qwen3, qwen3_moe)
