"""Layers that span the ranks. Each runs this rank's share on the kernels, and sums over the ranks where it must."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paley.models.modules import Modules, Operation
from paley.parallel.cuts import shares, take_outputs
from paley.parallel.group import Group
from paley_kernels.operands import Routing, RowFunction
from paley_kernels.reference.routing import route
from paley_kernels.weights import Projection

NEVER = -1e30  # a router logit that gets no weight; with -inf, a row of nothing else would give NaN


def summed(share: Operation, group: Group) -> Operation:
    """From this rank's share of the inputs to all outputs, by one sum. Rank 0 alone adds the residual."""

    def run(*inputs: Tensor, residual: Tensor | None = None, **steps: Any) -> Tensor:
        return group.sum(share(*inputs, residual=None if group.rank else residual, **steps))

    return run


class Gathered:
    """For steps that span the ranks. Each rank multiplies the whole input by its share of the rows, and the steps on
    the output run on the whole of it.

    With `given`, a rank has only that range of the inputs; with `kept`, it is left with those ranges of the outputs.
    """

    def __init__(
        self,
        parts: Sequence[Projection],
        modules: Modules,
        group: Group,
        *,
        given: range | None = None,
        kept: Sequence[range] = (),
    ) -> None:
        self.ops = modules.ops
        self.group = group
        self.given, self.kept = given, kept
        self.inputs, self.sizes = parts[0].inputs, [part.outputs for part in parts]
        self.rows = [shares(size, group.size)[group.rank] for size in self.sizes]
        self.steps = [(part.output_rounding, part.output_rotation, part.output_scale) for part in parts]
        bare = [replace(part, output_rounding=None, output_rotation=None, output_scale=None) for part in parts]
        self.linear = modules.replicated([take_outputs(p, [rows]) for p, rows in zip(bare, self.rows, strict=True)])

    def __call__(self, x: Tensor, *, before: RowFunction | None = None, residual: Tensor | None = None) -> Tensor:
        if self.given:
            x, before = self.ops.apply(x, before) if before else x, None
            [x] = self.group.gather(x, [self.given], [self.inputs])
        products = self.group.gather(self.linear(x, before=before, float32=True), self.rows, self.sizes)
        return self.group.finish(products, self.steps, self.kept, residual).to(self.ops.dtype)


@dataclass(frozen=True)
class DealtExperts:
    """Each rank has whole experts, for steps that span an expert's width.

    The kernel gets the logarithms of the weights of this rank's experts, whose softmax is those weights over their sum.
    """

    experts: Operation
    group: Group
    held: slice
    routing: Routing

    def __call__(self, x: Tensor, router_logits: Tensor, *, residual: Tensor | None = None) -> Tensor:
        weights = torch.zeros_like(router_logits).scatter_(1, *route(router_logits, self.routing))[:, self.held]
        y = self.experts(x, weights.log().clamp(min=NEVER))
        y = self.group.sum(y * weights.sum(dim=1, keepdim=True))
        return (y if residual is None else y + residual).to(x.dtype)
