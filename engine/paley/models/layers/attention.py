"""Attention over pages of keys and values."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paley.errors import LoadError
from paley.models.layers.block import Batch, Body
from paley.models.modules import Heads, Modules, width_of
from paley.models.rope import QueryGrowth, Rotary
from paley_kernels.operands import Attention, HeadSteps, Norm

HEAD_NORMS = ("q_norm", "k_norm")
KEY_MODULES = ("k_proj", "v_proj", "k_norm", "v_norm")


@dataclass(frozen=True)
class SelfAttention:
    class_name: str  # transformers', by which a quantization config may target attention
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rotary: Rotary | None = None
    window: int | None = None
    soft_cap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # the projection of each query head also gives a gate for its output
    sinks: bool = False
    value_norm: bool = False  # with no weight
    keys_as_values: bool = False  # the keys' projection gives the values too
    shares_keys: bool = False  # it has only queries, and reads the cache of the latest layer with the same window
    norms_span_heads: bool = False
    looks_ahead: bool = False  # an image's tokens see each other both ways
    query_growth: QueryGrowth | None = None
    prefix: str = "self_attn."
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    head_norms: tuple[str, str] | None = None  # of each query and key head
    out: str = "o_proj"

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise LoadError(f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads ({self.heads})")

    def load(self, modules: Modules, layer: str) -> Body:
        ops, prefix = modules.ops, layer + self.prefix
        keys = Heads(self.kv_heads, self.head_size)
        sections = [Heads(self.heads, self.head_size * (1 + self.gated)), keys, keys]
        del sections[1 if self.shares_keys else 2 if self.keys_as_values else 3 :]
        parts = modules.projections(prefix, self.qkv[: len(sections)], sections, self.qkv_bias)
        qkv = modules.column_parallel(parts, sections)
        attention = modules.weights.attention(prefix.rstrip("."), self.class_name, self._operand(modules, prefix))
        attention = modules.own_heads(attention)
        cache = self._shared_cache(modules, prefix) if self.shares_keys else modules.keep(attention)
        outputs = Heads(self.heads, self.head_size)
        out_part = modules.projection(prefix + self.out, modules.spec.width, width_of(outputs), self.out_bias)
        out = modules.row_parallel(out_part, outputs)

        def run(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            attended = ops.attention(qkv(x, before=norm), attention, batch.caches[cache], batch.step)
            return out(attended, residual=residual)

        return run

    def head_steps(self, modules: Modules, prefix: str) -> tuple[HeadSteps, HeadSteps]:
        def normed(name: str, heads: int) -> HeadSteps:
            width = self.head_size * (heads if self.norms_span_heads else 1)
            return HeadSteps(modules.norm(prefix + name, width), norm_spans_heads=self.norms_span_heads)

        if self.head_norms is None:
            return HeadSteps(), HeadSteps()
        query, key = self.head_norms
        return normed(query, self.heads), HeadSteps() if self.shares_keys else normed(key, self.kv_heads)

    def _operand(self, modules: Modules, prefix: str) -> Attention:
        spec, device = modules.spec, modules.ops.device
        query, key = self.head_steps(modules, prefix)
        if self.query_growth:
            query = replace(query, position_gain=modules.ropes.gains(self.query_growth))
        return Attention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=self.scale,
            rope=modules.ropes.of(self.rotary) if self.rotary else None,
            window=self.window,
            soft_cap=self.soft_cap,
            query=query,
            key=key,
            value_norm=Norm(torch.ones(self.head_size, device=device), spec.norm_epsilon) if self.value_norm else None,
            sinks=modules.vector(prefix + "sinks", self.heads) if self.sinks else None,
            gated=self.gated,
            keys_as_values=self.keys_as_values,
            read_only=self.shares_keys,
            looks_ahead=self.looks_ahead,
        )

    def _shared_cache(self, modules: Modules, prefix: str) -> int:
        for name in KEY_MODULES:  # some checkpoints store them, unused
            modules.weights.ignore(prefix + name)
        for index, spec in reversed(list(enumerate(modules.cache_specs))):
            if isinstance(spec, Attention) and (spec.window, spec.head_size) == (self.window, self.head_size):
                return index
        raise LoadError(f"num_kv_shared_layers leaves {prefix[:-1]} no earlier layer of its type to share keys with")
