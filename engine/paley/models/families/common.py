"""Reads the settings that most configs spell as Llama's does. `changes` are fields of what a function returns."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from paley.errors import LoadError
from paley.models.config import Config
from paley.models.layers.attention import SelfAttention
from paley.models.layers.block import Block
from paley.models.layers.feed_forward import Mlp
from paley.models.rope import read_rotary, rope_settings
from paley.models.spec import DecoderSpec
from paley_kernels.operands import Activation, Routing

ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "relu", "relu2")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
OLD_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}


def decoder(config: Config, block: Callable[[int], Block], **changes: Any) -> DecoderSpec:
    if config.get("per_layer_config"):
        raise config.not_native("per_layer_config")
    blocks = tuple(map(block, range(config.size("num_hidden_layers"))))
    reaches = [rotary.reach for block in blocks if (rotary := getattr(block.mixer, "rotary", None))]
    return DecoderSpec(
        vocab_size=config.size("vocab_size"),
        width=config.size("hidden_size"),
        max_length=max([config.size("max_position_embeddings"), *reaches]),
        blocks=blocks,
        tied=config.flag("tie_word_embeddings"),
        norm_epsilon=config.with_defaults(rms_norm_eps=1e-6).number("rms_norm_eps"),
        **changes,
    )


def attention(config: Config, class_name: str, *, partial_rotary: bool = False, **changes: Any) -> SelfAttention:
    heads = config.size("num_attention_heads")
    head_size = config.size("head_dim", config.size("hidden_size") // heads)
    rotary = read_rotary(rope_settings(config.with_defaults(rope_theta=1e4)), head_size, partial=partial_rotary)
    kv_heads = config.size("num_key_value_heads", heads)
    return replace(SelfAttention(class_name, heads, kv_heads, head_size, head_size**-0.5, rotary), **changes)


def biases(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.flag("attention_bias"))


def gated(config: Config, key: str = "hidden_act") -> Activation:
    return Activation(config.with_defaults(hidden_act="silu").choice(key, ACTIVATIONS), gate="first")


def mlp(config: Config, **changes: Any) -> Mlp:
    return Mlp(config.size("intermediate_size"), gated(config), **changes)


def windowed(config: Config, mixer: SelfAttention) -> SelfAttention:
    return replace(mixer, window=config.optional_size("sliding_window"))


def layer_types(config: Config, known: Collection[str], by_default: Callable[[int], str]) -> list[str]:
    count = config.size("num_hidden_layers")
    kinds = [OLD_LAYER_TYPES.get(kind, kind) for kind in map(str, config.items("layer_types"))]
    if not kinds:
        return [by_default(index) for index in range(count)]
    if len(kinds) != count:
        raise LoadError(f"the config has {len(kinds)} layer_types for its {count} layers")
    if any(kind not in known for kind in kinds):
        raise config.not_native("layer_types")
    return kinds


def sliding_layers(config: Config, by_default: Callable[[int], bool]) -> list[bool]:
    kinds = layer_types(config, (FULL, SLIDING), lambda index: SLIDING if by_default(index) else FULL)
    return [kind == SLIDING for kind in kinds]


def partly_windowed(config: Config, mixer: SelfAttention, by_default: Callable[[int], bool]) -> list[SelfAttention]:
    return [windowed(config, mixer) if slides else mixer for slides in sliding_layers(config, by_default)]


def expert_count(config: Config, default: int | None = None) -> int:
    return config.optional_size("num_local_experts") or config.size("num_experts", default)


def sigmoid_routing(config: Config, activation: Activation, **changes: Any) -> Routing:
    config.expect(scoring_func="sigmoid", topk_method="noaux_tc")
    routing = Routing(
        top_k=config.size("num_experts_per_tok"),
        renormalize=config.with_defaults(norm_topk_prob=True).flag("norm_topk_prob"),
        activation=activation,
        scoring="sigmoid",
        groups=config.size("n_group", 1),
        top_groups=config.size("topk_group", 1),
        epsilon=1e-20,
        scale=config.number("routed_scaling_factor", 1.0),
    )
    return replace(routing, **changes)
