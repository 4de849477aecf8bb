"""Reads and packs the parts that layers are built of."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import NamedTuple, Self

from torch import Tensor

from paley.formats.loader import Weights
from paley.models.rope import RopeTables
from paley.models.spec import DecoderSpec
from paley_kernels.backend import Backend
from paley_kernels.operands import Attention, Norm, Routing, State
from paley_kernels.weights import Projection

Operation = Callable[..., Tensor]  # `Backend.linear` or `Backend.experts`, with its layer bound
Expert = tuple[list[Projection], Projection]  # its way up and its way down


class Heads(NamedTuple):
    number: int
    size: int


Section = Heads | int  # adjacent values that tensor parallelism shares out: by whole heads, or else anywhere


def width_of(section: Section) -> int:
    return section if isinstance(section, int) else section.number * section.size


class Modules:
    """Tensor parallelism overrides the methods from `column_parallel` on, to keep a rank's share of each layer."""

    def __init__(self, spec: DecoderSpec, weights: Weights, ops: Backend, max_model_len: int | None) -> None:
        self.spec = spec
        self.weights = weights
        self.ops = ops
        self.max_model_len = max_model_len
        self.ropes = RopeTables(ops.device)
        self.cache_specs: list[Attention | State] = []
        self.nbytes = 0  # of all that has been packed

    def afresh(self) -> Self:
        """For a second model of the same checkpoint, whose caches and bytes count apart."""
        second = copy(self)
        second.cache_specs, second.nbytes = [], 0
        return second

    def keep(self, spec: Attention | State) -> int:
        """Declares what a mixer keeps for a sequence, and gives its place among the caches."""
        self.cache_specs.append(spec)
        return len(self.cache_specs) - 1

    def find(self, prefix: str, *names: str) -> str:
        """The full name of a module that tools save under several names."""
        return prefix + next((name for name in names if self.weights.has((prefix + name).rstrip("."))), names[0])

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.tensor(name, (size,))

    def norm(self, module: str, width: int | None = None) -> Norm:
        spec, width = self.spec, width or self.spec.width
        bias = self.vector(f"{module}.bias", width) if spec.layer_norm else None
        weight = self.vector(f"{module}.weight", width) + spec.norm_offset
        return Norm(weight, spec.norm_epsilon, spec.layer_norm, bias)

    def projection(self, module: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        return self.weights.projection(module, outputs, inputs, bias=bias, transposed=self.spec.transposed)

    def projections(
        self, prefix: str, names: Sequence[str], sections: Sequence[Section], bias: bool = False
    ) -> list[Projection]:
        """Of the hidden state: a module for each section, or one that holds them all."""
        sizes = [width_of(section) for section in sections]
        return [
            self.projection(prefix + name, outputs, self.spec.width, bias)
            for name, outputs in zip(names, sizes if len(names) > 1 else [sum(sizes)], strict=True)
        ]

    def replicated(self, parts: Sequence[Projection]) -> Operation:
        packed = self.ops.pack(parts)
        self.nbytes += packed.nbytes
        return partial(self.ops.linear, layer=packed)

    def linear(self, module: str, outputs: int, inputs: int, bias: bool = False) -> Operation:
        return self.replicated([self.projection(module, outputs, inputs, bias)])

    def column_parallel(self, parts: Sequence[Projection], sections: Sequence[Section]) -> Operation:
        """From a whole input to this rank's share of each section of the outputs."""
        return self.replicated(parts)

    def row_parallel(self, part: Projection, section: Section) -> Operation:
        """From this rank's share of the inputs to the whole output."""
        return self.replicated([part])

    def experts(self, experts: Iterator[Expert], count: int, routing: Routing) -> Operation:
        packed = self.ops.pack_experts(experts, routing)
        self.nbytes += packed.nbytes
        return partial(self.ops.experts, layer=packed)

    def own_heads(self, layer: Attention) -> Attention:
        return layer

    def own(self, tensor: Tensor, *sections: Section) -> Tensor:
        """This rank's share of each section of the tensor's first axis."""
        return tensor
