"""Hybrids of Mamba-2 and attention: Granite 4 and Nemotron-H."""

from dataclasses import replace

from paley.errors import LoadError
from paley.models.config import Config
from paley.models.families import common
from paley.models.families.common import FULL, LINEAR, attention, biases, decoder, gated, layer_types
from paley.models.layers.block import Block, Sublayer
from paley.models.layers.feed_forward import Mixture, Mlp
from paley.models.layers.recurrent import Mamba2
from paley.models.spec import DecoderSpec, Names
from paley_kernels.operands import Activation, Routing

NEMOTRON_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
NEMOTRON_ALIASES = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "time_step_limit": "mamba_dt_limit",
    "use_conv_bias": "mamba_conv_bias",
    "rms_norm_eps": "layer_norm_epsilon",
}


def granitemoehybrid(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=2048, mamba_conv_bias=True)
    config = config.with_defaults(layer_types=config.get("layers_block_type"))
    full = attention(
        config, "GraniteMoeHybridAttention", scale=config.number("attention_multiplier", 1), **biases(config)
    )
    if config.get("position_embedding_type") != "rope":
        full = replace(full, rotary=None)
    kinds = layer_types(config, (FULL, LINEAR), lambda index: LINEAR)
    feed_forward, scale = _granite_feed_forward(config), config.number("residual_multiplier", 1)
    return decoder(
        config,
        lambda index: Block(full if kinds[index] == FULL else _granite_mamba(config), feed_forward, update_scale=scale),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_divisor=config.number("logits_scaling", 1),
    )


def _granite_mamba(config: Config) -> Mamba2:
    config.expect(hidden_act="silu")
    heads, width = config.size("mamba_n_heads", 128), config.size("mamba_expand", 2) * config.size("hidden_size")
    if width % heads:
        raise LoadError(f"mamba_n_heads ({heads}) must divide mamba_expand * hidden_size ({width})")
    return Mamba2(
        heads=heads,
        key_heads=config.size("mamba_n_groups", 1),
        key_size=config.size("mamba_d_state", 256),
        value_size=width // heads,
        taps=config.size("mamba_d_conv", 4),
        bias=config.flag("mamba_proj_bias"),
        convolution_bias=config.flag("mamba_conv_bias"),
        dt_limits=config.limits("time_step_limit"),
        prefix="mamba.",
    )


def _granite_feed_forward(config: Config) -> Mlp | Mixture:
    width = config.count("shared_intermediate_size", 1024)
    shared = Mlp(width, gated(config), prefix="shared_mlp.", up=("input_linear",), down="output_linear")
    experts = config.with_defaults(num_local_experts=8).count("num_local_experts")
    if not experts:
        return shared
    routing = Routing(config.size("num_experts_per_tok", 2), True, gated(config))
    mixture = Mixture(experts, config.size("intermediate_size"), routing, "block_sparse_moe.")
    return replace(mixture, router=("router.layer", "router"), shared=shared if width else None)


def nemotron_h(config: Config) -> DecoderSpec:
    """Each layer has one sublayer, named `mixer` whatever it is."""
    config = config.with_defaults(head_dim=128, num_key_value_heads=8, max_position_embeddings=4096)
    config = config.with_defaults(layer_norm_epsilon=1e-5, use_conv_bias=True, mlp_hidden_act="relu2")
    config = _with_nemotron_layers(config.with_aliases(**NEMOTRON_ALIASES))
    config.expect(mamba_hidden_act="silu")
    mamba = Mamba2(
        heads=config.size("mamba_num_heads", 128),
        key_heads=config.size("n_groups", 8),
        key_size=config.size("ssm_state_size", 128),
        value_size=config.size("mamba_head_dim", 64),
        taps=config.size("conv_kernel", 4),
        bias=config.flag("use_bias"),
        convolution_bias=config.flag("use_conv_bias"),
        dt_limits=config.limits("time_step_limit"),
        prefix="mixer.",
    )
    full = attention(config.with_values(partial_rotary_factor=None), "NemotronHAttention", rotary=None, prefix="mixer.")
    activation = Activation(config.choice("mlp_hidden_act", common.ACTIVATIONS))
    mlp = Mlp(config.size("intermediate_size"), activation, config.flag("mlp_bias"), "mixer.", up=("up_proj",))
    mixers: dict[str, Sublayer] = {LINEAR: mamba, FULL: full}
    kinds = layer_types(config, (*mixers, "mlp", "moe"), lambda index: "mlp")

    def block(index: int) -> Block:
        if mixer := mixers.get(kinds[index]):
            return Block(mixer, None, ("norm", "norm"))
        return Block(None, mlp if kinds[index] == "mlp" else _nemotron_mixture(config, mlp), ("norm", "norm"))

    return decoder(config, block, names=Names(root="backbone.", embedding="embeddings", final_norm="norm_f"))


def _with_nemotron_layers(config: Config) -> Config:
    kinds = config.items("layers_block_type") or config.items("layer_types")
    if not kinds:
        pattern = str(config.get("hybrid_override_pattern") or "ME*-")
        if set(pattern) - NEMOTRON_LETTERS.keys():
            raise config.not_native("hybrid_override_pattern")
        kinds = [NEMOTRON_LETTERS[letter] for letter in pattern]
    return config.with_values(layer_types=kinds, num_hidden_layers=len(kinds))


def _nemotron_mixture(config: Config, mlp: Mlp) -> Mixture:
    latent = config.optional_size("moe_latent_size")
    shared_width = config.size("moe_shared_expert_intermediate_size", 7688)
    return Mixture(
        experts=config.size("n_routed_experts", 8),
        width=config.size("moe_intermediate_size", 7688),
        routing=common.sigmoid_routing(config.with_defaults(num_experts_per_tok=2), mlp.activation),
        prefix="mixer.",
        choice_bias="gate.e_score_correction_bias",
        latent=(latent, mlp.bias) if latent else None,
        shared=replace(mlp, width=shared_width, prefix="mixer.shared_experts."),
    )


FAMILIES = (granitemoehybrid, nemotron_h)
