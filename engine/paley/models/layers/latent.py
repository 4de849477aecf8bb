"""DeepSeek's latent attention. A token's cache is one latent vector and one rotary key, shared by all heads.

Each head's keys and values are linear in the latent, so those matrices move to its query and to its output.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paley.errors import LoadError
from paley.models.layers.block import Batch, Body
from paley.models.modules import Heads, Modules, Operation, width_of
from paley.models.rope import Rotary
from paley_kernels.operands import Attention, Norm
from paley_kernels.reference.rows import rotate
from paley_kernels.weights import Codes, Projection

EPSILON = 1e-6  # of the latents' norms, whatever the config says of the others


@dataclass(frozen=True)
class LatentAttention:
    class_name: str
    heads: int
    query_rank: int | None
    rank: int  # of the cached latent
    plain_size: int  # of a query or key head, before its rotary part
    rotary_size: int
    value_size: int
    scale: float
    rotary: Rotary
    bias: bool

    def load(self, modules: Modules, layer: str) -> Body:
        ops, prefix, width = modules.ops, layer + "self_attn.", modules.spec.width
        project = self._queries(modules, prefix)
        compress = modules.linear(prefix + "kv_a_proj_with_mqa", self.rank + self.rotary_size, width, self.bias)
        latent_norm = replace(modules.norm(prefix + "kv_a_layernorm", self.rank), epsilon=EPSILON)
        expand = modules.projection(prefix + "kv_b_proj", self.heads * (self.plain_size + self.value_size), self.rank)
        prepare = _input_steps(modules, expand)
        to_keys, to_values = self._matrices(modules, expand, prefix)
        attention = self._operand(modules, prefix)
        cache = modules.keep(attention)
        outputs = Heads(self.heads, self.value_size)
        out = modules.row_parallel(modules.projection(prefix + "o_proj", width, width_of(outputs), self.bias), outputs)

        def run(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            queries = ops.multiply_heads(project(x, before=norm), to_keys)  # each head: [rotary part, latent part]
            compressed = compress(x, before=norm)
            latent = prepare(ops.apply(compressed[:, : self.rank], latent_norm))
            rows = ops.join([queries, compressed[:, self.rank :], latent])
            attended = ops.attention(rows, attention, batch.caches[cache], batch.step)
            return out(ops.multiply_heads(attended, to_values), residual=residual)

        return run

    def _queries(self, modules: Modules, prefix: str) -> Operation:
        heads = Heads(self.heads, self.plain_size + self.rotary_size)
        if self.query_rank is None:
            return modules.column_parallel(modules.projections(prefix, ["q_proj"], [heads]), [heads])
        down = modules.linear(prefix + "q_a_proj", self.query_rank, modules.spec.width, self.bias)
        norm = replace(modules.norm(prefix + "q_a_layernorm", self.query_rank), epsilon=EPSILON)
        up = modules.column_parallel(
            [modules.projection(prefix + "q_b_proj", width_of(heads), self.query_rank)], [heads]
        )
        return lambda x, before: up(down(x, before=before), before=norm)

    def _matrices(self, modules: Modules, expand: Projection, prefix: str) -> tuple[Tensor, Tensor]:
        """[heads, plain size, rank] for queries, and [heads, rank, value size] for outputs."""
        if expand.output_rounding:
            raise LoadError(f"{prefix}kv_b_proj has quantized outputs, which latent attention never computes")
        matrix = (expand.weight.decode() if isinstance(expand.weight, Codes) else expand.weight).to(modules.ops.device)
        if expand.output_rotation:
            matrix = rotate(matrix.T.float(), expand.output_rotation).T
        if matrix.dtype == torch.float32 and not modules.ops.exact:
            matrix = matrix.half()
        by_head = modules.own(matrix.reshape(self.heads, -1, self.rank), Heads(self.heads, 1))
        modules.nbytes += by_head.nbytes
        return by_head[:, : self.plain_size].contiguous(), by_head[:, self.plain_size :].mT.contiguous()

    def _operand(self, modules: Modules, prefix: str) -> Attention:
        rope = modules.ropes.of(self.rotary)
        plain = Attention(self.heads, 1, self.rotary_size + self.rank, self.scale, rope)
        stored = modules.weights.attention(prefix.rstrip("."), self.class_name, plain)
        if stored.value_rounding or any(steps.rotation or steps.rounding for steps in (stored.query, stored.key)):
            raise LoadError(f"{prefix[:-1]} has quantized or transformed keys, which latent attention never computes")
        return modules.own_heads(replace(plain, latent=self.rank))


def _input_steps(modules: Modules, part: Projection) -> Operation:
    """What `part` does to its input before the product. The cache holds the result."""
    if part.input_rotation is part.input_rounding is part.input_order is None:
        return lambda x: x
    identity = torch.eye(part.inputs, dtype=torch.float16)
    return modules.replicated([Projection(identity, part.input_rotation, part.input_rounding, part.input_order)])
