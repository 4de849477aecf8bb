"""Packed weights inside a transformers model, whose code goes on treating them as tensors."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paley.compat import tree_map_only
from paley.formats.table import Table
from paley_kernels.backend import Backend, Linear

SHAPE = {"shape", "ndim", "size", "dim", "numel"}
METADATA = SHAPE | {"dtype", "device", "is_floating_point", "requires_grad", "__hash__"}


class PackedMatrix:
    def __init__(self, ops: Backend, layer: Linear | Table, *, has_bias: bool = False, float32: bool = False) -> None:
        self.ops, self.has_bias, self.float32 = ops, has_bias, float32
        self.layer: Linear = layer.matrix if isinstance(layer, Table) else layer
        self.look_up = layer if isinstance(layer, Table) else partial(ops.embed, table=layer)

    def linear(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.layer.inputs).to(self.ops.dtype).contiguous()
        if not len(rows):
            return x.new_empty(*x.shape[:-1], self.layer.outputs)
        product = self.ops.linear(rows, self.layer, float32=self.float32)
        return product.reshape(*x.shape[:-1], self.layer.outputs)

    def embedding(self, ids: Tensor) -> Tensor:
        rows = self.look_up(ids.flatten().int().contiguous())
        return rows.reshape(*ids.shape, self.layer.inputs)

    @cached_property
    def dense(self) -> Tensor:
        """The map that the layer computes, rotations included, for code that reads a weight itself (as Mamba does)."""
        basis = torch.eye(self.layer.inputs, dtype=self.ops.dtype, device=self.ops.device)
        return (self.linear(basis) - self.linear(basis[:1] * 0)).T.to(self.ops.dtype)


class PackedWeight(Tensor):
    """Stands in for a module's `weight`. Products and look-ups go to the kernels; any other use sees dense values."""

    matrix: PackedMatrix

    @staticmethod
    def of(matrix: PackedMatrix) -> "PackedWeight":
        ops, layer = matrix.ops, matrix.layer
        nothing = torch.full((), torch.nan, dtype=ops.dtype, device=ops.device)
        weight = nothing.expand(layer.outputs, layer.inputs).as_subclass(PackedWeight)
        weight.matrix = matrix
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func.__self__.__name__ if func.__name__ == "__get__" else func.__name__) in METADATA:
            return super().__torch_function__(func, types, tuple(args), kwargs)
        if func is F.embedding and len(args) > 1 and not kwargs.get("max_norm"):
            return args[1].matrix.embedding(args[0])
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls):
            matrix, bias = args[1].matrix, args[2] if len(args) > 2 else kwargs.get("bias")
            if matrix.has_bias == (bias is not None):
                return matrix.linear(args[0])
        args, kwargs = tree_map_only(cls, lambda weight: weight.matrix.dense, (args, kwargs))
        return func(*args, **kwargs)


class PackedExperts:
    """The `forward` of a module of experts. The model's own router has chosen the experts and their weights."""

    def __init__(self, up: list[PackedMatrix], activate: Callable[[Tensor], Tensor], down: list[PackedMatrix]) -> None:
        self.up, self.activate, self.down = up, activate, down

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            rows, rank = (top_k_index == expert).nonzero(as_tuple=True)
            output = self.down[expert].linear(self.activate(self.up[expert].linear(hidden_states[rows])))
            total.index_add_(0, rows, output.float() * top_k_weights[rows, rank, None])
        return total.to(hidden_states.dtype)
