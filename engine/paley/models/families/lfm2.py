"""LFM2: short convolutions, with attention in a few layers."""

from collections.abc import Callable

from paley.models.config import Config
from paley.models.families.common import FULL, attention, decoder, layer_types, sigmoid_routing
from paley.models.layers.block import Block, Sublayer
from paley.models.layers.feed_forward import Mixture, Mlp
from paley.models.layers.recurrent import ShortConvolution
from paley.models.spec import DecoderSpec, Names
from paley_kernels.arithmetic import round_up
from paley_kernels.operands import Activation

SWIGLU = Activation("silu", gate="first")


def lfm2(config: Config) -> DecoderSpec:
    config = config.with_aliases(intermediate_size="block_ff_dim")
    config = config.with_defaults(block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.0)
    width = config.size("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if multiplier := config.optional_number("block_ffn_dim_multiplier"):
            width = round_up(int(multiplier * width), config.size("block_multiple_of", 256))
    return _decoder(config, "Lfm2Attention", lambda index: _mlp(width))


def lfm2_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_experts_per_tok=4, use_expert_bias=True)
    mixture = Mixture(
        experts=config.size("num_experts", 32),
        width=config.size("moe_intermediate_size", 1792),
        routing=sigmoid_routing(config, SWIGLU, epsilon=1e-6),
        prefix="feed_forward.",
        choice_bias="expert_bias" if config.flag("use_expert_bias") else None,
    )
    dense, mlp = config.count("num_dense_layers", 2), _mlp(config.size("intermediate_size"))
    return _decoder(config, "Lfm2MoeAttention", lambda index: mlp if index < dense else mixture)


def _mlp(width: int) -> Mlp:
    return Mlp(width, SWIGLU, prefix="feed_forward.", up=("w1", "w3"), down="w2")


def _decoder(config: Config, class_name: str, feed_forward: Callable[[int], Sublayer]) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=128000, rope_theta=1e6)
    config = config.with_defaults(tie_word_embeddings=True, norm_eps=1e-5)
    config = config.with_aliases(tie_word_embeddings="tie_embedding", rms_norm_eps="norm_eps")
    full = attention(config, class_name, head_norms=("q_layernorm", "k_layernorm"), out="out_proj")
    convolution = ShortConvolution(config.size("conv_L_cache", 3), config.flag("conv_bias"))
    listed = None if config.get("full_attn_idxs") is None else config.items("full_attn_idxs")
    kinds = layer_types(config, (FULL, "conv"), lambda index: FULL if listed is None or index in listed else "conv")
    norms = ("operator_norm", "ffn_norm")
    return decoder(
        config,
        lambda index: Block(full if kinds[index] == FULL else convolution, feed_forward(index), norms),
        names=Names(final_norm="embedding_norm"),
    )


FAMILIES = (lfm2, lfm2_moe)
