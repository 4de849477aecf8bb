"""Turns a stored matrix into a `Rotation`, with as much of it in butterflies as its values allow."""

import torch
from torch import Tensor

from paley_kernels.operands import Rotation


def sylvester(size: int) -> Tensor:
    """The int8 Hadamard matrix `(-1) ** popcount(i & j)`, whose product is the fast Walsh-Hadamard transform."""
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.int8)
    return torch.kron(pair, sylvester(size // 2)) if size > 1 else pair[:1, :1]


def rotated(matrix: Tensor, block: int) -> Tensor:
    """Each run of `block` columns times the orthonormal Sylvester matrix, which is its own inverse."""
    if block == 1:
        return matrix
    return (matrix.reshape(-1, block) @ (sylvester(block).to(matrix) * block**-0.5)).view(matrix.shape)


def rotation_of(
    matrix: Tensor, device: torch.device, *, scale: float = 1.0, order: Tensor | None = None, transposed: bool = False
) -> Rotation:
    """Multiplies on the right by `scale * matrix[order][:, order]`, or by the transpose of that."""

    def placed(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        return None if tensor is None else tensor.to(device, dtype).contiguous()

    signs, core, butterfly = _factor(matrix)
    return Rotation(
        size=len(matrix),
        input_order=None if order is None else placed(order.argsort(), torch.int32),
        input_signs=None if transposed else placed(signs, torch.float32),
        butterfly=butterfly,
        dense=None if butterfly == len(matrix) > 1 else placed(core.T if transposed else core, torch.float32),
        scale=scale,
        output_signs=placed(signs, torch.float32) if transposed else None,
        output_order=placed(order, torch.int32),
    )


def _factor(matrix: Tensor) -> tuple[Tensor | None, Tensor, int]:
    """`matrix` as `diag(signs) @ kron(core, sylvester(butterfly))`, with the largest butterfly that fits."""
    if not ((matrix == 1) | (matrix == -1)).all():
        return None, matrix, 1
    signs = matrix[:, 0].to(torch.int8)
    unsigned = signs[:, None] * matrix.to(torch.int8)
    butterfly = len(matrix) & -len(matrix)
    while butterfly > 1:
        core = unsigned[::butterfly, ::butterfly].contiguous()
        if torch.equal(unsigned, torch.kron(core, sylvester(butterfly))):
            return (None if (signs == 1).all() else signs), core, butterfly
        butterfly //= 2
    return None, matrix, 1
