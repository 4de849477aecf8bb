"""Layers that span the ranks. Each runs this rank's share on the kernels, and sums over the ranks where it must."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from paley.parallel.cuts import shares, take_inputs, take_outputs
from paley.parallel.group import Group
from paley_kernels.backend import Backend, Experts
from paley_kernels.operands import RowFunction
from paley_kernels.reference.rows import quantize, rotate
from paley_kernels.weights import Projection

NEVER = -1e30  # a router logit that gets no weight; with -inf, a row of nothing else would give NaN


class SharedLinear(ABC):
    nbytes: int

    @abstractmethod
    def __call__(self, x: Tensor, before: RowFunction | None, residual: Tensor | None) -> Tensor: ...


class Summed(SharedLinear):
    """From this rank's share of the inputs to all outputs, by one sum."""

    def __init__(self, part: Projection, share: range, ops: Backend, group: Group) -> None:
        self.ops, self.group = ops, group
        self.layer = ops.pack([take_inputs(part, share)])
        self.nbytes = self.layer.nbytes

    def __call__(self, x: Tensor, before: RowFunction | None, residual: Tensor | None) -> Tensor:
        return self.group.sum(self.ops.linear(x, self.layer, before=before, residual=self.group.once(residual)))


class Gathered(SharedLinear):
    """For steps that span the ranks. Each rank multiplies the whole input by its share of the rows, and the steps on
    the output run on the whole of it.

    With `given`, a rank has only that range of the inputs; with `kept`, it is left with those ranges of the outputs.
    """

    def __init__(
        self,
        parts: Sequence[Projection],
        ops: Backend,
        group: Group,
        *,
        given: range | None = None,
        kept: Sequence[range] = (),
    ) -> None:
        self.ops, self.group, self.given, self.kept = ops, group, given, kept
        self.sizes = [part.outputs for part in parts]
        self.rows = [shares(size, group.size)[group.rank] for size in self.sizes]
        self.steps = [(part.output_rounding, part.output_rotation, part.output_scale) for part in parts]
        bare = [replace(part, output_rounding=None, output_rotation=None, output_scale=None) for part in parts]
        self.layer = ops.pack([take_outputs(part, [rows]) for part, rows in zip(bare, self.rows, strict=True)])
        self.nbytes = self.layer.nbytes

    def __call__(self, x: Tensor, before: RowFunction | None, residual: Tensor | None) -> Tensor:
        if self.given:
            x, before = self.ops.apply(x, before) if before else x, None
            [x] = self.group.gather(x, [self.given], [self.layer.inputs])
        outputs = []
        products = self.group.gather(self.ops.linear(x, self.layer, before=before, float32=True), self.rows, self.sizes)
        for y, (rounding, rotation, scale) in zip(products, self.steps, strict=True):
            y = quantize(y, rounding) if rounding else y
            y = rotate(y, rotation) if rotation else y
            outputs.append(y if scale is None else y * scale.to(y.device))
        y = torch.cat(outputs, dim=1)
        if self.kept:
            y = torch.cat([y[:, share.start : share.stop] for share in self.kept], dim=1)
        return (y if residual is None else y + residual).to(self.ops.dtype)


class SummedExperts:
    """Each rank has a share of the width of every expert."""

    def __init__(self, experts: Experts, ops: Backend, group: Group) -> None:
        self.experts, self.ops, self.group = experts, ops, group

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None) -> Tensor:
        return self.group.sum(self.ops.experts(x, router_logits, self.experts, residual=self.group.once(residual)))


class DealtExperts(SummedExperts):
    """Each rank has whole experts, for steps that span an expert's width. Its kernel renormalises among its own."""

    def __init__(
        self, experts: Experts, ops: Backend, group: Group, held: range, top_k: int, renormalize: bool
    ) -> None:
        super().__init__(experts, ops, group)
        self.held, self.top_k, self.renormalize = slice(held.start, held.stop), top_k, renormalize

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None) -> Tensor:
        best = router_logits.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        chosen = torch.zeros_like(router_logits, dtype=torch.bool).scatter_(1, best, True)
        logits = router_logits.where(chosen, NEVER)
        weights = (logits if self.renormalize else router_logits).softmax(dim=1) * chosen
        y = self.ops.experts(x, logits[:, self.held].contiguous(), self.experts)
        y = self.group.sum(y * weights[:, self.held].sum(dim=1, keepdim=True))
        return (y if residual is None else y + residual).to(self.ops.dtype)
