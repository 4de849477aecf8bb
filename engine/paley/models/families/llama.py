"""Llama and its close relatives."""

from paley.models.config import Config
from paley.models.families.common import attention, biases, decoder, expert_count, gated, mlp, partly_windowed, windowed
from paley.models.layers.block import Block
from paley.models.layers.feed_forward import Mixture
from paley.models.rope import QueryGrowth, rope_settings
from paley.models.spec import DecoderSpec
from paley_kernels.operands import Routing

# The inner config of a wrapper leaves out what has its default.
SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def llama(config: Config) -> DecoderSpec:
    config = config.with_defaults(**SIZES, intermediate_size=11008, max_position_embeddings=2048)
    block = Block(attention(config, "LlamaAttention", **biases(config)), mlp(config, bias=config.flag("mlp_bias")))
    return decoder(config, lambda index: block)


def mistral(config: Config) -> DecoderSpec:
    config = config.with_defaults(**SIZES, intermediate_size=14336)
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    mixers = partly_windowed(config, attention(config, "MistralAttention"), lambda index: True)
    return decoder(config, lambda index: Block(mixers[index], mlp(config)))


def ministral3(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, head_dim=128, max_position_embeddings=262144)
    config = config.with_defaults(rms_norm_eps=1e-5, rope_parameters=MINISTRAL_ROPE)
    rope = rope_settings(config)
    growth = None
    if rope.get("llama_4_scaling_beta"):
        growth = QueryGrowth(rope.number("llama_4_scaling_beta"), rope.size("original_max_position_embeddings"))
    block = Block(windowed(config, attention(config, "Ministral3Attention", query_growth=growth)), mlp(config))
    return decoder(config, lambda index: block)


def mixtral(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6
    )
    routing = Routing(config.size("num_experts_per_tok", 2), True, gated(config))
    mixture = Mixture(expert_count(config, 8), config.size("intermediate_size"), routing, "block_sparse_moe.")
    block = Block(windowed(config, attention(config, "MixtralAttention")), mixture)
    return decoder(config, lambda index: block)


def phi3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope = rope_settings(config.with_defaults(rope_theta=1e4))
    if rope.get("rope_type") in ("su", "yarn"):  # the first Phi-3 releases called longrope by these names
        config = config.with_values(rope_scaling={**rope.values, "rope_type": "longrope"})
    mixer = windowed(config, attention(config, "Phi3Attention", partial_rotary=True, qkv=("qkv_proj",)))
    return decoder(config, lambda index: Block(mixer, mlp(config, up=("gate_up_proj",))))


FAMILIES = (llama, mistral, ministral3, mixtral, phi3)
