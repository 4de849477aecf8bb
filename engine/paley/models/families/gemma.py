"""Gemma 2 and 3."""

from dataclasses import replace
from typing import Any

from paley.models.config import Config
from paley.models.families.common import HEAD_NORMS, attention, biases, decoder, gated, sliding_layers, windowed
from paley.models.layers.attention import SelfAttention
from paley.models.layers.block import Block
from paley.models.layers.feed_forward import Mlp
from paley.models.spec import DecoderSpec, Names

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
    near, far = (_attention(Config(values), "Gemma3Attention", head_norms=HEAD_NORMS) for values in (local, full))
    period = config.size("sliding_window_pattern", 6)
    return _decoder(config, near, far, sliding_layers(config, lambda index: (index + 1) % period != 0))


def gemma3(config: Config) -> DecoderSpec:
    """The text decoder of a Gemma 3 that also reads images."""
    spec = gemma3_text(config.section("text_config"))
    names = Names(root="language_model.model.", head="language_model.lm_head")
    tied = config.with_defaults(tie_word_embeddings=True).flag("tie_word_embeddings")
    return replace(spec, names=names, tied=tied, logit_cap=None, unused=("vision_tower", "multi_modal_projector"))


def _attention(config: Config, class_name: str, **changes: Any) -> SelfAttention:
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return attention(config, class_name, scale=scale, **biases(config), **changes)


def _decoder(config: Config, near: SelfAttention, far: SelfAttention, sliding: list[bool]) -> DecoderSpec:
    mlp = Mlp(config.size("intermediate_size"), gated(config, "hidden_activation"))
    return decoder(
        config,
        lambda index: Block(windowed(config, near) if sliding[index] else far, mlp, NORMS, UPDATE_NORMS),
        norm_offset=1.0,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
    )


FAMILIES = (gemma2, gemma3_text, gemma3)
