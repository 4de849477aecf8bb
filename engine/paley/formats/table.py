"""An embedding whose matrix stays as stored. What the checkpoint does to a row is done once it is looked up."""

import torch
from torch import Tensor

from paley_kernels.backend import Backend, Linear
from paley_kernels.reference.rows import rotate
from paley_kernels.weights import Projection


class Table:
    def __init__(self, ops: Backend, matrix: Linear, steps: Projection) -> None:
        """`matrix` may be a tied head, whose own steps a look-up leaves out."""
        self.ops = ops
        self.matrix = matrix
        self.columns = None if steps.input_order is None else steps.input_order.argsort().to(ops.device, torch.int32)
        self.rotations: Tensor | None = None  # [blocks, size, size]
        if rotation := steps.output_rotation:
            block = rotate(torch.eye(rotation.size, device=ops.device), rotation)
            self.rotations = block.repeat(matrix.inputs // rotation.size, 1, 1)

    def __call__(self, ids: Tensor, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        """`residual + scale * rows`."""
        if self.columns is self.rotations is None:
            return self.ops.embed(ids, self.matrix, scale=scale, residual=residual)
        rows = self.ops.embed(ids, self.matrix, scale=scale)
        if self.columns is not None:
            rows = self.ops.select_columns(rows, self.columns)
        if self.rotations is not None:
            rows = self.ops.multiply_heads(rows, self.rotations)
        return rows if residual is None else self.ops.multiply(rows, 1.0, residual=residual)
