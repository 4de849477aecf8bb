"""Attention over pages of keys and values."""

from dataclasses import dataclass

from torch import Tensor

from paley.errors import LoadError
from paley.models.layers.block import Batch, Body
from paley.models.modules import Heads, Modules, width_of
from paley.models.rope import Rotary
from paley_kernels.operands import Attention, HeadSteps, Norm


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
    prefix: str = "self_attn."
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    head_norms: tuple[str, ...] = ()  # of each query and key head
    out: str = "o_proj"

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise LoadError(f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads ({self.heads})")

    def head_steps(self, modules: Modules, prefix: str) -> list[HeadSteps]:
        return [HeadSteps(modules.norm(prefix + name, self.head_size)) for name in self.head_norms] or [HeadSteps()] * 2

    def load(self, modules: Modules, layer: str) -> Body:
        ops, prefix = modules.ops, layer + self.prefix
        queries, keys = Heads(self.heads, self.head_size), Heads(self.kv_heads, self.head_size)
        sections = [queries, keys, keys]
        qkv = modules.column_parallel(modules.projections(prefix, self.qkv, sections, self.qkv_bias), sections)
        query, key = self.head_steps(modules, prefix)
        rope = modules.ropes[self.rotary]
        plain = Attention(
            self.heads, self.kv_heads, self.head_size, self.scale, rope, self.window, self.soft_cap, query, key
        )
        attention = modules.own_heads(modules.weights.attention(prefix.rstrip("."), self.class_name, plain))
        cache = modules.keep(attention)
        out_part = modules.projection(prefix + self.out, modules.spec.width, width_of(queries), self.out_bias)
        out = modules.row_parallel(out_part, queries)

        def run(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            attended = ops.attention(qkv(x, before=norm), attention, batch.caches[cache], batch.step)
            return out(attended, residual=residual)

        return run
