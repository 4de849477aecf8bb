"""Gemma 2, 3 and 4."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from paley.models.config import Config
from paley.models.families.common import FULL, SLIDING, attention, biases, decoder, gated, sliding_layers, windowed
from paley.models.layers.attention import HEAD_NORMS, SelfAttention
from paley.models.layers.block import Block
from paley.models.layers.feed_forward import Mixture, Mlp
from paley.models.layers.gemma import Gemma4Block, LayerInputs, MlpBesideExperts
from paley.models.spec import DecoderSpec
from paley_kernels.operands import Routing

NORMS = ("input_layernorm", "pre_feedforward_layernorm")
UPDATE_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
DEFAULTS = {
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
}
GEMMA4_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def gemma2(config: Config) -> DecoderSpec:
    config = config.with_defaults(**DEFAULTS, vocab_size=256000, max_position_embeddings=8192)
    config = config.with_defaults(final_logit_softcapping=30.0, attn_logit_softcapping=50.0)
    mixer = _attention(config, "Gemma2Attention", soft_cap=config.optional_number("attn_logit_softcapping"))
    return _decoder(config, mixer, mixer, sliding_layers(config, lambda index: index % 2 == 0))


def gemma3_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(**DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    by_type = config.section("rope_parameters")
    full = {"rope_theta": 1e6, **config.values, "rope_parameters": by_type.get("full_attention")}
    local = {"rope_parameters": by_type.get("sliding_attention"), "rope_scaling": None}
    local = {**config.values, **local, "rope_theta": config.number("rope_local_base_freq", 1e4)}
    changes = {"head_norms": HEAD_NORMS, "looks_ahead": True}
    near, far = (_attention(Config(values), "Gemma3Attention", **changes) for values in (local, full))
    period = config.size("sliding_window_pattern", 6)
    return _decoder(config, near, far, sliding_layers(config, lambda index: (index + 1) % period != 0))


def gemma4_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=131072, sliding_window=512, hidden_size_per_layer_input=256)
    return _gemma4(config, "Gemma4TextAttention")


def gemma4_unified_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    config = config.with_defaults(use_bidirectional_attention="vision")
    config = config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False)
    return _gemma4(config, "Gemma4UnifiedTextAttention")


def _gemma4(config: Config, class_name: str) -> DecoderSpec:
    config = config.with_defaults(num_hidden_layers=30, vocab_size=262144).with_defaults(**DEFAULTS)
    sliding = [*sliding_layers(config, lambda index: (index + 1) % 6 != 0)[:-1], False]
    first_sharing = len(sliding) - config.count("num_kv_shared_layers")
    activation = gated(config, "hidden_activation")

    @cache  # layers of one kind share their rotary tables
    def mixer(slides: bool, head_size: int, kv_heads: int) -> SelfAttention:
        rope = config.section("rope_parameters").values or GEMMA4_ROPE
        own = config.with_values(head_dim=head_size, num_key_value_heads=kv_heads, rope_scaling=None)
        own = own.with_values(rope_parameters=rope.get(SLIDING if slides else FULL))
        plain = attention(own, class_name, scale=1.0, head_norms=HEAD_NORMS, value_norm=True, **biases(config))
        if slides:
            return replace(windowed(config, plain), looks_ahead=config.get("use_bidirectional_attention") == "vision")
        return replace(plain, keys_as_values=config.flag("attention_k_eq_v"))

    def block(index: int) -> Block:
        shares = index >= first_sharing
        attending = replace(mixer(sliding[index], *_head_shape(config, index, sliding[index])), shares_keys=shares)
        doubled = shares and config.flag("use_double_wide_mlp")
        mlp = Mlp(config.size("intermediate_size") * (2 if doubled else 1), activation)
        if not config.flag("enable_moe_block"):
            return Gemma4Block(attending, mlp, NORMS, UPDATE_NORMS, index=index)
        routing = Routing(config.size("top_k_experts"), True, activation)
        mixture = Mixture(config.size("num_experts"), config.size("moe_intermediate_size"), routing)
        return Gemma4Block(attending, MlpBesideExperts(mlp, mixture), NORMS, UPDATE_NORMS, index=index)

    layer_inputs = None
    if width := config.count("hidden_size_per_layer_input"):
        rows = config.size("vocab_size_per_layer_input", 262144)
        if rows < config.size("vocab_size"):
            raise config.not_native("vocab_size_per_layer_input")
        layer_inputs = LayerInputs(rows, width, replace(activation, gate=None))
    return decoder(config.with_values(per_layer_config=None), block, layer_inputs=layer_inputs, **_scales(config))


def _head_shape(config: Config, index: int, slides: bool) -> tuple[int, int]:
    """A layer's head size and key heads. The first configs give those of full layers keys of their own."""
    own: Mapping[str, Any] = {}
    if "per_layer_config" in config.values:
        by_layer = config.section("per_layer_config")
        if not all(str(key).isdigit() for key in by_layer.values):
            raise config.not_native("per_layer_config")
        own = next((by_layer.section(key).values for key in by_layer.values if int(key) == index), {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.not_native("per_layer_config")
    elif not slides:
        own = {"head_dim": config.size("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own = {**own, "num_key_value_heads": config.size("num_global_key_value_heads")}
    layer = config.with_values(**own)
    return layer.size("head_dim"), layer.size("num_key_value_heads")


def _scales(config: Config) -> dict[str, Any]:
    cap = config.optional_number("final_logit_softcapping")
    return {"embedding_scale": config.size("hidden_size") ** 0.5, "logit_cap": cap}


def _attention(config: Config, class_name: str, **changes: Any) -> SelfAttention:
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return attention(config, class_name, scale=scale, **biases(config), **changes)


def _decoder(config: Config, near: SelfAttention, far: SelfAttention, sliding: list[bool]) -> DecoderSpec:
    mlp = Mlp(config.size("intermediate_size"), gated(config, "hidden_activation"))
    return decoder(
        config,
        lambda index: Block(windowed(config, near) if sliding[index] else far, mlp, NORMS, UPDATE_NORMS),
        norm_offset=1.0,
        **_scales(config),
    )


FAMILIES = (gemma2, gemma3_text, gemma4_text, gemma4_unified_text)
