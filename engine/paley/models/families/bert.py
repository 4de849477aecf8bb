"""BERT and RoBERTa, which differ in where their positions start and in their classifiers' names."""

from dataclasses import replace

from paley.errors import LoadError
from paley.models.config import Config
from paley.models.families.common import ACTIVATIONS
from paley.models.layers.attention import SelfAttention
from paley.models.layers.block import PostNormBlock
from paley.models.layers.feed_forward import Mlp
from paley.models.spec import EncoderSpec, Names
from paley_kernels.operands import Activation

NAMES = Names("cls", "bert.", "embeddings.word_embeddings", "embeddings.position_embeddings", "encoder.layer", None, ())
NORMS = ("attention.output.LayerNorm", "output.LayerNorm")


def bert(config: Config, class_name: str = "BertSelfAttention") -> EncoderSpec:
    config = config.with_defaults(hidden_act="gelu")
    config.expect(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    width = config.size("hidden_size", 768)
    heads = config.size("num_attention_heads", 12)
    if width % heads:
        raise LoadError(f"num_attention_heads ({heads}) must divide hidden_size ({width})")
    size = width // heads
    mixer = SelfAttention(class_name, heads, heads, size, size**-0.5, qkv_bias=True, out_bias=True, looks_ahead=True)
    mixer = replace(mixer, prefix="attention.", qkv=("self.query", "self.key", "self.value"), out="output.dense")
    activation = Activation(config.choice("hidden_act", ACTIVATIONS))
    mlp = Mlp(config.size("intermediate_size", 3072), activation, True, "", ("intermediate.dense",), "output.dense")
    return EncoderSpec(
        vocab_size=config.size("vocab_size", 30522),
        width=width,
        max_length=config.size("max_position_embeddings", 512),
        blocks=(PostNormBlock(mixer, mlp, NORMS),) * config.size("num_hidden_layers", 12),
        tied=True,
        norm_epsilon=config.number("layer_norm_eps", 1e-12),
        names=NAMES,
        layer_norm=True,
        token_types=config.size("type_vocab_size", 2),
        classifier=("{root}pooler.dense", "classifier"),
    )


def roberta(config: Config, class_name: str = "RobertaSelfAttention") -> EncoderSpec:
    spec = bert(config, class_name)
    padding = config.count("pad_token_id", 1)
    return replace(
        spec,
        max_length=spec.max_length - padding - 1,
        names=replace(NAMES, head="lm_head", root="roberta."),
        padding=padding,
        classifier=("classifier.dense", "classifier.out_proj"),
    )


def xlm_roberta(config: Config) -> EncoderSpec:
    return roberta(config, "XLMRobertaSelfAttention")
