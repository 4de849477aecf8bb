"""The native architectures, each by how it differs from Llama. Defaults are those of transformers' config classes."""

from collections.abc import Callable
from dataclasses import replace

from paley.errors import LoadError
from paley.models.config import Config
from paley.models.rope import read_rotary, rope_settings
from paley.models.spec import DecoderSpec, LayerSpec, Mixture, Names
from paley_kernels.operands import Activation, Routing

ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "relu", "relu2")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def standard(config: Config, attention_class: str, *, partial_rotary: bool = False) -> DecoderSpec:
    """Llama with no biases."""
    config = config.with_defaults(hidden_act="silu", rms_norm_eps=1e-6, rope_theta=1e4)
    if config.get("per_layer_config"):
        raise config.not_native("per_layer_config")
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", width // heads)
    rotary = read_rotary(rope_settings(config), head_size, partial=partial_rotary)
    return DecoderSpec(
        attention_class=attention_class,
        vocab_size=config.size("vocab_size"),
        width=width,
        mlp_width=config.size("intermediate_size"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        max_length=max(config.size("max_position_embeddings"), rotary.reach),
        layers=(LayerSpec(head_size**-0.5, rotary),) * config.size("num_hidden_layers"),
        activation=Activation(config.choice("hidden_act", ACTIVATIONS), gate="first"),
        tied=config.flag("tie_word_embeddings"),
        norm_epsilon=config.number("rms_norm_eps"),
    )


def llama(config: Config) -> DecoderSpec:
    spec = standard(config.with_defaults(max_position_embeddings=2048), "LlamaAttention")
    return replace(_with_attention_bias(spec, config), mlp_bias=config.flag("mlp_bias"))


def mistral(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return _with_windows(standard(config, "MistralAttention"), config, _sliding_layers(config, lambda index: True))


def qwen2(config: Config) -> DecoderSpec:
    return replace(_qwen(config, "Qwen2Attention"), qkv_bias=True)


def qwen3(config: Config) -> DecoderSpec:
    spec = _qwen(config.with_defaults(head_dim=128), "Qwen3Attention")
    return _with_attention_bias(spec, config).with_names(head_norms=HEAD_NORMS)


def gemma2(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_hidden_layers=26,
        vocab_size=256000,
        max_position_embeddings=8192,
        final_logit_softcapping=30.0,
        attn_logit_softcapping=50.0,
    )
    spec = _gemma(config, "Gemma2Attention", _sliding_layers(config, lambda index: index % 2 == 0))
    return replace(spec, attention_cap=config.optional_number("attn_logit_softcapping"))


def gemma3_text(config: Config) -> DecoderSpec:
    config = config.with_defaults(vocab_size=262208, max_position_embeddings=131072, num_hidden_layers=26)
    period = config.size("sliding_window_pattern", 6)
    sliding = _sliding_layers(config, lambda index: (index + 1) % period != 0)
    by_type = config.section("rope_parameters")
    full = {**config.values, "rope_parameters": by_type.get("full_attention")}
    spec = _gemma(Config(full).with_defaults(rope_theta=1e6), "Gemma3Attention", sliding)
    local = {
        "rope_parameters": by_type.get("sliding_attention"),
        "rope_theta": config.number("rope_local_base_freq", 1e4),
        "max_position_embeddings": spec.max_length,
    }
    near, far = read_rotary(rope_settings(Config(local)), spec.head_size), spec.layers[0].rotary
    return spec.with_layers(rotary=[near if slides else far for slides in sliding]).with_names(head_norms=HEAD_NORMS)


def gemma3(config: Config) -> DecoderSpec:
    """The text decoder of a Gemma 3 that also reads images."""
    spec = gemma3_text(config.section("text_config"))
    spec = spec.with_names(root="language_model.model.", head="language_model.lm_head")
    tied = config.with_defaults(tie_word_embeddings=True).flag("tie_word_embeddings")
    return replace(spec, tied=tied, logit_cap=None, unused=("vision_tower", "multi_modal_projector"))


def phi3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope = rope_settings(config.with_defaults(rope_theta=1e4))
    if rope.get("rope_type") in ("su", "yarn"):  # the first Phi-3 releases called longrope by these names
        config = Config({**config.values, "rope_scaling": {**rope.values, "rope_type": "longrope"}})
    spec = _with_windows(standard(config, "Phi3Attention", partial_rotary=True), config)
    return spec.with_names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))


def mixtral(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6
    )
    spec = _with_windows(standard(config, "MixtralAttention"), config)
    routing = Routing(config.size("num_experts_per_tok", 2), True, spec.activation)
    mixture = Mixture(_expert_count(config, 8), spec.mlp_width, routing, "block_sparse_moe", ("w1", "w3"), "w2")
    return spec.with_layers(mixture=[mixture] * len(spec.layers))


def qwen3_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=4, max_position_embeddings=32768, sliding_window=4096)
    spec = _with_attention_bias(standard(config, "Qwen3MoeAttention"), config).with_names(head_norms=HEAD_NORMS)
    if config.flag("use_sliding_window"):
        spec = _with_windows(spec, config)
    routing = Routing(config.size("num_experts_per_tok", 8), config.flag("norm_topk_prob"), spec.activation)
    mixture = Mixture(_expert_count(config, 128), config.size("moe_intermediate_size", 768), routing)
    period, dense = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers")
    return spec.with_layers(
        mixture=[None if index in dense or (index + 1) % period else mixture for index in range(len(spec.layers))]
    )


def gpt2(config: Config) -> DecoderSpec:
    config = config.with_defaults(activation_function="gelu_new", scale_attn_weights=True, tie_word_embeddings=True)
    if config.flag("add_cross_attention"):
        raise config.not_native("add_cross_attention")
    width, heads = config.size("n_embd", 768), config.size("n_head", 12)
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights") else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx")
    return DecoderSpec(
        attention_class="GPT2Attention",
        vocab_size=config.size("vocab_size", 50257),
        width=width,
        mlp_width=config.size("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        max_length=config.size("n_positions", 1024),
        layers=tuple(LayerSpec(scale / (i + 1) if by_depth else scale) for i in range(config.size("n_layer", 12))),
        activation=Activation(config.choice("activation_function", ACTIVATIONS)),
        tied=config.flag("tie_word_embeddings"),
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        transposed=True,
        names=Names(
            root="transformer.",
            embedding="wte",
            positions="wpe",
            layers="h",
            final_norm="ln_f",
            attention="attn",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            out="attn.c_proj",
            mlp_norm="ln_2",
            up=("mlp.c_fc",),
            down="mlp.c_proj",
            unused=("attn.bias", "attn.masked_bias"),
        ),
    )


def _qwen(config: Config, attention_class: str) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096, max_window_layers=28
    )
    spec = standard(config, attention_class)
    if not config.flag("use_sliding_window"):
        return spec
    return _with_windows(
        spec, config, _sliding_layers(config, lambda index: index >= config.index("max_window_layers"))
    )


def _gemma(config: Config, attention_class: str, sliding: list[bool]) -> DecoderSpec:
    config = config.with_defaults(
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_size=2304,
        intermediate_size=9216,
        sliding_window=4096,
        tie_word_embeddings=True,
        hidden_activation="gelu_pytorch_tanh",
    )
    spec = standard(Config({**config.values, "hidden_act": config.get("hidden_activation")}), attention_class)
    spec = _with_windows(_with_attention_bias(spec, config), config, sliding)
    spec = spec.with_layers(scale=[config.number("query_pre_attn_scalar", 256) ** -0.5] * len(spec.layers))
    return replace(
        spec,
        norm_offset=1.0,
        embedding_scale=spec.width**0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
    ).with_names(
        mlp_norm="pre_feedforward_layernorm", update_norms=("post_attention_layernorm", "post_feedforward_layernorm")
    )


def _with_attention_bias(spec: DecoderSpec, config: Config) -> DecoderSpec:
    return replace(spec, qkv_bias=config.flag("attention_bias"), out_bias=config.flag("attention_bias"))


def _with_windows(spec: DecoderSpec, config: Config, sliding: list[bool] | None = None) -> DecoderSpec:
    window = config.optional_size("sliding_window")
    return spec.with_layers(window=[window if slides else None for slides in sliding or [True] * len(spec.layers)])


def _sliding_layers(config: Config, by_default: Callable[[int], bool]) -> list[bool]:
    count, kinds = config.size("num_hidden_layers"), config.items("layer_types")
    if not kinds:
        return [by_default(index) for index in range(count)]
    if len(kinds) != count:
        raise LoadError(f"the config has {len(kinds)} layer_types for its {count} layers")
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise config.not_native("layer_types")
    return [kind == "sliding_attention" for kind in kinds]


def _expert_count(config: Config, default: int) -> int:
    return config.optional_size("num_local_experts") or config.size("num_experts", default)


ARCHITECTURES: dict[str, Callable[[Config], DecoderSpec]] = {  # by model_type
    describe.__name__: describe
    for describe in (llama, mistral, qwen2, qwen3, gemma2, gemma3_text, gemma3, phi3, mixtral, qwen3_moe, gpt2)
}
