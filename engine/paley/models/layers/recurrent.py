"""Mixers that keep a state of fixed size: gated DeltaNet, Mamba-2 and the short convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paley.errors import LoadError
from paley.models.layers.block import Batch, Body
from paley.models.modules import Heads, Modules, Operation, Section, width_of
from paley_kernels.operands import Convolution, Norm, Scan


@dataclass(frozen=True)
class Recurrence:
    """Adjacent heads share a key head, which Mamba-2 calls a group. Ranks share out whole key heads."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise LoadError(f"the config's {self.key_heads} recurrent key heads or groups must divide its {self.heads}")

    @property
    def keys(self) -> Heads:
        return Heads(self.key_heads, self.key_size)

    @property
    def values(self) -> Heads:
        return Heads(self.key_heads, self.heads // self.key_heads * self.value_size)

    @property
    def gates(self) -> Heads:
        return Heads(self.key_heads, self.heads // self.key_heads)

    def per_head(self, modules: Modules, name: str) -> Tensor:
        return modules.own(modules.vector(name, self.heads), self.gates)

    def scan(self, modules: Modules, prefix: str, convolution: Convolution, norm_weight: Tensor) -> Scan:
        """As the delta rule has it."""
        dt_bias = self.per_head(modules, prefix + "dt_bias")
        return Scan(
            rule="delta",
            heads=len(dt_bias),
            key_heads=len(dt_bias) // self.gates.size,
            key_size=self.key_size,
            value_size=self.value_size,
            convolution=replace(convolution, silu=True),
            decay_rate=self.per_head(modules, prefix + "A_log").exp(),
            dt_bias=dt_bias,
            norm=Norm(modules.own(norm_weight, self.values), modules.spec.norm_epsilon),
            norm_group=self.value_size,
        )

    def around(self, modules: Modules, prefix: str, project: Operation, scan: Scan, bias: bool = False) -> Body:
        out_part = modules.projection(prefix + "out_proj", modules.spec.width, width_of(self.values), bias)
        out = modules.row_parallel(out_part, self.values)
        ops, states = modules.ops, modules.keep(scan.state)

        def run(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            return out(ops.scan(project(x, before=norm), scan, batch.caches[states], batch.step), residual=residual)

        return run


@dataclass(frozen=True)
class DeltaNet(Recurrence):
    by_key_head: bool = False  # Qwen3-Next's two projections, whose outputs are ordered by key head

    def load(self, modules: Modules, layer: str) -> Body:
        prefix, qkv = layer + "linear_attn.", [self.keys, self.keys, self.values]
        convolution = _convolution(modules, prefix + "conv1d", qkv, self.taps, bias=False)
        norm_weight = modules.vector(prefix + "norm.weight", self.value_size).repeat(self.heads)
        scan = self.scan(modules, prefix, convolution, norm_weight)
        if self.by_key_head:
            return self.around(modules, prefix, self._reordered(modules, prefix, scan.key_heads), scan)
        names = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]
        rest = [self.values, self.gates, self.gates]
        parts = modules.projections(prefix, names, [sum(map(width_of, qkv)), *rest])
        return self.around(modules, prefix, modules.column_parallel(parts, [*qkv, *rest]), scan)

    def _reordered(self, modules: Modules, prefix: str, key_heads: int) -> Operation:
        """The outputs are reordered and not the rows, since a transform of the outputs may mix rows."""
        qkvz, ba = [self.key_size] * 2 + [self.values.size] * 2, [self.gates.size] * 2
        sections = [Heads(self.key_heads, sum(qkvz)), Heads(self.key_heads, sum(ba))]
        project = modules.column_parallel(
            modules.projections(prefix, ["in_proj_qkvz", "in_proj_ba"], sections), sections
        )
        columns = torch.arange(key_heads * sum(qkvz + ba), dtype=torch.int32, device=modules.ops.device)
        first, second = (part.view(key_heads, -1) for part in columns.tensor_split([key_heads * sum(qkvz)]))
        order = torch.cat([part.flatten() for part in (*first.split(qkvz, dim=1), *second.split(ba, dim=1))])
        ops = modules.ops
        return lambda x, before: ops.select_columns(project(x, before=before), order)


@dataclass(frozen=True)
class Mamba2(Recurrence):
    bias: bool
    convolution_bias: bool
    dt_limits: tuple[float, float]
    prefix: str

    def load(self, modules: Modules, layer: str) -> Body:
        prefix, xbc = layer + self.prefix, [self.values, self.keys, self.keys]
        sections = [self.values, *xbc, self.gates]
        project = modules.column_parallel(modules.projections(prefix, ["in_proj"], sections, self.bias), sections)
        convolution = _convolution(modules, prefix + "conv1d", xbc, self.taps, self.convolution_bias)
        scan = self.scan(modules, prefix, convolution, modules.vector(prefix + "norm.weight", width_of(self.values)))
        skip = self.per_head(modules, prefix + "D")
        scan = replace(scan, rule="mamba", norm_group=self.values.size, skip=skip, dt_limits=self.dt_limits)
        return self.around(modules, prefix, project, scan, self.bias)


@dataclass(frozen=True)
class ShortConvolution:
    taps: int
    bias: bool

    def load(self, modules: Modules, layer: str) -> Body:
        ops, prefix, width = modules.ops, layer + "conv.", modules.spec.width
        sections = [width] * 3
        project = modules.column_parallel(modules.projections(prefix, ["in_proj"], sections, self.bias), sections)
        convolution = replace(_convolution(modules, prefix + "conv", [width], self.taps, self.bias), gated=True)
        states = modules.keep(convolution.state)
        out = modules.row_parallel(modules.projection(prefix + "out_proj", width, width, self.bias), width)

        def run(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            mixed = ops.convolve(project(x, before=norm), convolution, batch.caches[states], batch.step)
            return out(mixed, residual=residual)

        return run


def _convolution(modules: Modules, module: str, sections: Sequence[Section], taps: int, bias: bool) -> Convolution:
    if taps < 2:
        raise LoadError(f"the config gives the convolution {module} one tap, and it needs two or more")
    channels = sum(map(width_of, sections))
    weight = modules.own(modules.weights.tensor(f"{module}.weight", (channels, 1, taps))[:, 0], *sections)
    offsets = modules.own(modules.vector(f"{module}.bias", channels), *sections) if bias else None
    return Convolution(weight.T.contiguous(), offsets)
