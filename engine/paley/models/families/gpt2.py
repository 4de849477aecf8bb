"""GPT-2."""

from dataclasses import replace

from paley.models.config import Config
from paley.models.families.common import ACTIVATIONS
from paley.models.layers.attention import SelfAttention
from paley.models.layers.block import Block
from paley.models.layers.feed_forward import Mlp
from paley.models.spec import DecoderSpec, Names
from paley_kernels.operands import Activation

NAMES = Names("lm_head", "transformer.", "wte", "wpe", "h", "ln_f", unused=("attn.bias", "attn.masked_bias"))


def gpt2(config: Config) -> DecoderSpec:
    config = config.with_defaults(activation_function="gelu_new", scale_attn_weights=True, tie_word_embeddings=True)
    if config.flag("add_cross_attention"):
        raise config.not_native("add_cross_attention")
    width, heads = config.size("n_embd", 768), config.size("n_head", 12)
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights") else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx")
    scales = [scale / (index + 1) if by_depth else scale for index in range(config.size("n_layer", 12))]
    mixer = SelfAttention("GPT2Attention", heads, heads, width // heads, scale, qkv_bias=True, out_bias=True)
    mixer = replace(mixer, prefix="attn.", qkv=("c_attn",), out="c_proj")
    activation = Activation(config.choice("activation_function", ACTIVATIONS))
    mlp = Mlp(config.size("n_inner", 4 * width), activation, bias=True, up=("c_fc",), down="c_proj")
    return DecoderSpec(
        vocab_size=config.size("vocab_size", 50257),
        width=width,
        max_length=config.size("n_positions", 1024),
        blocks=tuple(Block(replace(mixer, scale=scale), mlp, ("ln_1", "ln_2")) for scale in scales),
        tied=config.flag("tie_word_embeddings"),
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        names=NAMES,
        layer_norm=True,
        transposed=True,
    )


FAMILIES = (gpt2,)
