"""The description of a decoder: everything in which architectures differ. The defaults are Llama's."""

from dataclasses import dataclass, replace
from typing import Self

from paley.errors import LoadError
from paley.models.rope import Rotary
from paley_kernels.operands import Activation, Routing


@dataclass(frozen=True)
class Names:
    """Module names in the checkpoint. Where a tuple has one name, the checkpoint holds those projections joined."""

    head: str = "lm_head"
    root: str = "model."
    # Under the root:
    embedding: str = "embed_tokens"
    positions: str | None = None  # a table of learned position embeddings
    layers: str = "layers"
    final_norm: str = "norm"
    # Under each layer:
    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] | None = None  # of each query and key head
    out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    update_norms: tuple[str, str] | None = None  # of what attention and the MLP add to the hidden state
    unused: tuple[str, ...] = ("self_attn.rotary_emb.inv_freq",)  # buffers that old releases of transformers saved


@dataclass(frozen=True)
class Mixture:
    """A layer of experts in place of the MLP. Its module has a router named `gate` and a list named `experts`."""

    experts: int
    width: int
    routing: Routing
    module: str = "mlp"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    def __post_init__(self) -> None:
        if self.routing.top_k > self.experts:
            raise LoadError(f"num_experts_per_tok is {self.routing.top_k}, but there are {self.experts} experts")


@dataclass(frozen=True)
class LayerSpec:
    scale: float  # of attention scores
    rotary: Rotary | None = None
    window: int | None = None
    mixture: Mixture | None = None


@dataclass(frozen=True)
class DecoderSpec:
    attention_class: str  # transformers' class name, by which a quantization config may target attention
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    layers: tuple[LayerSpec, ...]
    activation: Activation
    tied: bool
    norm_epsilon: float
    names: Names = Names()
    layer_norm: bool = False  # with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to every norm's weight
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    transposed: bool = False  # matrices are stored [inputs, outputs]
    embedding_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    unused: tuple[str, ...] = ()  # modules outside the decoder, such as a vision tower

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise LoadError(f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads ({self.heads})")

    def with_names(self, **names: object) -> Self:
        return replace(self, names=replace(self.names, **names))  # type: ignore[arg-type]

    def with_layers(self, **settings: list) -> Self:
        """Each setting is a list with a value for every layer."""
        changes = ({name: values[index] for name, values in settings.items()} for index in range(len(self.layers)))
        return replace(self, layers=tuple(replace(old, **new) for old, new in zip(self.layers, changes, strict=True)))
