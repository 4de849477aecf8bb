"""gpt-oss."""

from paley.models.config import Config
from paley.models.families.common import attention, biases, decoder, expert_count, partly_windowed
from paley.models.layers.block import Block
from paley.models.layers.feed_forward import Mixture
from paley.models.spec import DecoderSpec
from paley_kernels.operands import Activation, Routing

ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Config) -> DecoderSpec:
    config = config.with_defaults(head_dim=64, num_key_value_heads=8, sliding_window=128, attention_bias=True)
    config = config.with_defaults(max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1.5e5)
    config = config.with_values(rope_parameters=config.get("rope_parameters") or ROPE)
    mixer = attention(config, "GptOssAttention", sinks=True, **biases(config))
    mixers = partly_windowed(config, mixer, lambda index: index % 2 == 0)
    limit, sharpness = config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)
    routing = Routing(
        config.size("num_experts_per_tok", 4), True, Activation("clamped_swiglu", "first", limit, sharpness)
    )
    width = config.size("intermediate_size")
    mixture = Mixture(expert_count(config, 128), width, routing, router=("router",), bias=True, interleaved=True)
    return decoder(config, lambda index: Block(mixers[index], mixture))


FAMILIES = (gpt_oss,)
