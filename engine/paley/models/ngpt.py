"""nGPT, the normalized Transformer, in NVIDIA's two layouts. They are different networks with one kind of block."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paley.models.architectures import standard
from paley.models.config import Config
from paley.models.decoder import Decoder
from paley.models.modules import Modules, up_sizes
from paley.models.rope import Rotary, geometric_frequencies
from paley.models.spec import DecoderSpec, LayerSpec, Names
from paley_kernels.backend import Backend
from paley_kernels.operands import Activation, Cache, HeadSteps, Interpolation, Norm, Rope, Step


@dataclass(frozen=True, kw_only=True)
class NormalizedSpec(DecoderSpec):
    """A learned vector is stored divided by a constant. Each pair below is its name and that constant."""

    sqk: tuple[str, float]
    suv: tuple[str, float]
    sz: tuple[str, float]
    attention_rate: float
    mlp_rate: float
    columns: bool  # sqk, suv and sz are stored [n, 1]
    normalize_input: bool
    mlp_epsilon: float = 0.0


class NormalizedBlock:
    def __init__(self, spec: NormalizedSpec, modules: Modules, layer: str, settings: LayerSpec) -> None:
        def step(name: str, factor: float, epsilon: float) -> Interpolation:
            rate = modules.weights.tensor(layer + name, (spec.width,)) * factor
            return Interpolation(rate.abs(), spec.normalize_input, epsilon)

        # Queries and keys are both scaled by sqk. Its square goes on the query, since query heads may share a key.
        sqk = _learned(spec, modules, layer, spec.sqk, spec.heads * spec.head_size)
        query = HeadSteps(unit_length=True, gain=sqk.square().view(spec.heads, spec.head_size))
        self.qkv = modules.qkv(layer)
        self.attention = modules.attention(layer, settings, query, HeadSteps(unit_length=True))
        self.out = modules.out(layer)
        self.attention_step = step("attn_alpha", spec.attention_rate, 0.0)

        outputs = sum(up_sizes(spec.mlp_width, spec.activation))
        self.up = modules.up(layer, scale=_learned(spec, modules, layer, spec.suv, outputs))
        self.activation = spec.activation
        self.down = modules.down(layer)
        self.mlp_step = step("mlp_alpha", spec.mlp_rate, spec.mlp_epsilon)

    def __call__(self, ops: Backend, hidden: Tensor, cache: Cache, step: Step) -> Tensor:
        attended = ops.attention(ops.linear(hidden, self.qkv), self.attention, cache, step)
        hidden = ops.interpolate(hidden, ops.linear(attended, self.out), self.attention_step)
        update = ops.linear(ops.linear(hidden, self.up), self.down, before=self.activation)
        return ops.interpolate(hidden, update, self.mlp_step)


class NormalizedDecoder(Decoder):
    spec: NormalizedSpec

    def load_block(self, modules: Modules, layer: str, settings: LayerSpec) -> NormalizedBlock:
        return NormalizedBlock(self.spec, modules, layer, settings)

    def load_ending(self, modules: Modules, root: str) -> tuple[Norm | None, Tensor | None]:
        return None, _learned(self.spec, modules, "", self.spec.sz, self.vocab_size)


def _learned(spec: NormalizedSpec, modules: Modules, parent: str, vector: tuple[str, float], size: int) -> Tensor:
    name, factor = vector
    return modules.weights.tensor(parent + name, (size, 1) if spec.columns else (size,)).flatten() * factor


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
    spec = standard(config, "NGPTAttention", partial_rotary=True).with_names(up=("mlp.up_proj",))
    spec = replace(
        spec.with_layers(scale=[spec.head_size**0.5] * len(spec.layers)),
        activation=replace(spec.activation, gate=None),
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )
    unit = config.number("initializer_range", 0.014)
    suv = config.number("suv_init_value", 1) / config.number("suv_init_scaling", 1) * spec.width**0.5
    return NormalizedSpec(
        **vars(spec),
        sqk=("self_attn.sqk.weight", config.number("sqk_init_value", 1) / unit),
        suv=("mlp.suv.weight", suv),
        sz=("sz.weight", config.number("sz_init_value", 1) / unit),
        attention_rate=config.number("attn_alpha_init_value", 0.05) / unit,
        mlp_rate=config.number("mlp_alpha_init_value", 0.05) / unit,
        columns=True,
        normalize_input=False,
        mlp_epsilon=1e-6,  # relu² can leave nothing but zeros
    )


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
    head_size, normalized = width // heads, config.index("use_nGPT") == 1
    layer = LayerSpec(head_size ** (0.5 if normalized else -0.5), SwappedPairs(geometric_frequencies(1e4, head_size)))
    spec = DecoderSpec(
        attention_class="Block",
        vocab_size=config.size("vocab_size"),
        width=width,
        mlp_width=4 * width,
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        max_length=config.size("block_size"),
        layers=(layer,) * config.size("n_layer"),
        activation=Activation("silu", gate="second"),
        tied=False,
        norm_epsilon=1e-6,
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
        names=Names(
            root="",
            embedding="transformer.wte",
            layers="transformer.h",
            final_norm="rmsnorm_f",
            attention_norm="rmsnorm_att",
            qkv=("query", "key", "value"),
            out="att_c_proj",
            mlp_norm="rmsnorm_mlp",
            up=("c_fc",),
            down="mlp_c_proj",
        ),
    )
    if not normalized:
        return spec
    unit = config.number("base_scale")
    return NormalizedSpec(
        **vars(spec),
        sqk=("sqk", 1 / unit),
        suv=("suv", width**0.5),
        sz=("sz", 1 / unit),
        attention_rate=0.05 / unit,
        mlp_rate=0.05 / unit,
        columns=False,
        normalize_input=True,
    )
