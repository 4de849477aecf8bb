"""A projection as kernel calls: stage the inputs, multiply, and finish the outputs."""

import torch
from torch import Tensor

from paley_kernels.backend import Linear
from paley_kernels.cpu import layout
from paley_kernels.cpu.ops import matmul
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.operands import Activation, RowFunction


def width_after(x: Tensor, function: RowFunction | None) -> int:
    if x.dtype != torch.float32:
        raise ValueError(f"activations are float32 on the CPU, not {x.dtype}")
    return function.width_after(x.shape[1]) if isinstance(function, Activation) else x.shape[1]


def project(
    tape: Tape,
    rows: Tensor,
    x: Tensor,
    layer: Linear,
    before: RowFunction | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if width_after(x, before) != layer.inputs:
        raise ValueError(f"{width_after(x, before)} inputs for a layer that takes {layer.inputs}")
    out, first = tape.empty(len(x), layer.outputs), 0
    for part in layer.parts:
        staged, columns = staging(tape, len(x), part), slice(first, first + part.tiles.outputs)
        its_residual = None if residual is None else residual[:, columns]
        tape.add(matmul.stage, rows, x, before, part, staged)
        tape.add(matmul.matmul, rows, staged, part, its_residual, out[:, columns])
        tape.lead_up_to(part.tiles.values)
        if not matmul.fuses_finish(part.steps):
            tape.add(matmul.finish, rows, part, its_residual, out[:, columns])
        first = columns.stop
    return out


def staging(tape: Tape, rows: int, part: layout.PackedProjection) -> matmul.Staged:
    tiles = part.tiles
    values = tape.empty(rows, tiles.blocks * tiles.block, dtype=getattr(torch, tiles.staged_as))
    if tiles.staged_as not in ("int8", "int16"):
        return matmul.Staged(values)
    scales, starts = tape.empty(rows, tiles.blocks), tape.empty(rows, tiles.blocks, dtype=torch.int32)
    shifted = tiles.zero is not None or tiles.has_offset
    return matmul.Staged(values, scales, starts, tape.empty(rows, tiles.blocks) if shifted else None)
