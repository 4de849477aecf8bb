"""nGPT, the normalized Transformer, in NVIDIA's two layouts. They are different networks with one kind of block."""

from dataclasses import replace

import torch

from paley.models.config import Config
from paley.models.families.common import attention, biases, decoder, gated
from paley.models.layers.attention import SelfAttention
from paley.models.layers.block import Block
from paley.models.layers.feed_forward import Mlp
from paley.models.layers.normalized import Learned, NormalizedAttention, NormalizedBlock, NormalizedMlp
from paley.models.rope import Rotary, geometric_frequencies
from paley.models.spec import DecoderSpec, Names
from paley_kernels.operands import Activation, Rope

RATES = ("attn_alpha", "mlp_alpha")


def ngpt(config: Config) -> DecoderSpec:
    """The Hugging Face layout, `NGPTForCausalLM`."""
    config = config.with_defaults(
        vocab_size=131072,
        hidden_size=4096,
        intermediate_size=21504,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        hidden_act="relu2",
        max_position_embeddings=8192,
        rope_theta=1e6,
    )
    unit = config.number("initializer_range", 0.014)

    def learned(name: str, key: str, default: float, column: bool) -> Learned:
        return Learned(name, config.number(key, default) / unit, column)

    plain = attention(config, "NGPTAttention", partial_rotary=True, **biases(config))
    plain = replace(plain, scale=plain.head_size**0.5)
    mixer = NormalizedAttention(**vars(plain), sqk=learned("sqk.weight", "sqk_init_value", 1, column=True))
    suv = config.number("suv_init_value", 1) / config.number("suv_init_scaling", 1) * config.size("hidden_size") ** 0.5
    activation = replace(gated(config), gate=None)
    mlp = Mlp(config.size("intermediate_size"), activation, config.flag("mlp_bias"), up=("up_proj",))
    block = NormalizedBlock(
        mixer,
        NormalizedMlp(**vars(mlp), suv=Learned("suv.weight", suv, column=True)),
        rates=tuple(learned(name, f"{name}_init_value", 0.05, column=False) for name in RATES),
        normalize_input=False,
        mlp_epsilon=1e-6,  # relu² can leave nothing but zeros
    )
    sz = learned("sz.weight", "sz_init_value", 1, column=True)
    return decoder(config, lambda index: block, names=Names(final_norm=None), logit_scale=sz)


class SwappedPairs(Rotary):
    """The position function of NVIDIA's training code, which is not RoPE: it has no `x * cos` term.

    It swaps the values of each pair and multiplies them by entries of one table of alternating sines and cosines.
    """

    def tables(self, length: int, device: torch.device) -> Rope:
        angles = self.angles(length, device)
        first_half, second_half = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1).chunk(2, dim=1)
        factors = torch.stack([-second_half, first_half], dim=2).flatten(1)
        return Rope(torch.zeros_like(factors), factors, interleaved=True)


def ngpt_ckpt(config: Config) -> DecoderSpec:
    """The `model_args` of NVIDIA's ckpt.pt: nGPT, or the ordinary Transformer that it was compared with."""
    width, heads, bias = config.size("n_embd"), config.size("n_head"), config.flag("bias")
    head_size, layers = width // heads, config.size("n_layer")
    rotary = SwappedPairs(geometric_frequencies(1e4, head_size))
    mixer = SelfAttention("Block", heads, heads, head_size, head_size**-0.5, rotary, qkv_bias=bias, out_bias=bias)
    mixer = replace(mixer, prefix="", qkv=("query", "key", "value"), out="att_c_proj")
    mlp = Mlp(4 * width, Activation("silu", gate="second"), bias, prefix="", up=("c_fc",), down="mlp_c_proj")
    spec = DecoderSpec(
        vocab_size=config.size("vocab_size"),
        width=width,
        max_length=config.size("block_size"),
        blocks=(Block(mixer, mlp, ("rmsnorm_att", "rmsnorm_mlp")),) * layers,
        tied=False,
        norm_epsilon=1e-6,
        names=Names(root="", embedding="transformer.wte", layers="transformer.h", final_norm="rmsnorm_f"),
    )
    if config.index("use_nGPT") != 1:
        return spec
    unit = config.number("base_scale")
    block = NormalizedBlock(
        NormalizedAttention(**vars(replace(mixer, scale=head_size**0.5)), sqk=Learned("sqk", 1 / unit)),
        NormalizedMlp(**vars(mlp), suv=Learned("suv", width**0.5)),
        rates=tuple(Learned(name, 0.05 / unit) for name in RATES),
        normalize_input=True,
    )
    names = replace(spec.names, final_norm=None)
    return replace(spec, blocks=(block,) * layers, names=names, logit_scale=Learned("sz", 1 / unit))


FAMILIES = (ngpt, ngpt_ckpt)
