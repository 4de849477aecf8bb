"""The description of a decoder: everything in which families differ. The defaults are Llama's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paley.messages import Pooling
    from paley.models.layers.block import Block
    from paley.models.layers.gemma import LayerInputs
    from paley.models.layers.normalized import Learned


@dataclass(frozen=True)
class Names:
    """Module names in the checkpoint."""

    head: str = "lm_head"
    root: str = "model."  # the usual one; a wrapper moves it
    # Under the root:
    embedding: str = "embed_tokens"
    positions: str | None = None  # a table of learned position embeddings
    layers: str = "layers"
    final_norm: str | None = "norm"
    # Under each layer:
    unused: tuple[str, ...] = ("self_attn.rotary_emb.inv_freq",)  # buffers that old releases of transformers saved


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    width: int
    max_length: int
    blocks: tuple[Block, ...]
    tied: bool
    norm_epsilon: float
    names: Names = Names()
    layer_norm: bool = False  # with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to every norm's weight
    transposed: bool = False  # matrices are stored [inputs, outputs]
    embedding_scale: float = 1.0
    layer_inputs: LayerInputs | None = None
    logit_scale: Learned | None = None  # a factor for each logit
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    mtp_block: Block | None = None  # of the multi-token prediction head, where the family may ship one
    wrapped: bool = False  # towers for images or sound may lie beside it
    pooling: Pooling | None = None  # it embeds or scores, and so has no use for its head


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(DecoderSpec):
    token_types: int
    classifier: tuple[str, str]  # a cross-encoder's two layers, with a tanh between them
    padding: int | None = None  # positions count on from this token's id, and pass over the token
