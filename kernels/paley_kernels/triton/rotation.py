"""Rotations that are more than a butterfly: with a dense factor or a permutation, they take a launch of their own."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Rotation
from paley_kernels.triton.launch import Context, Rows, at, rows_of
from paley_kernels.triton.numerics import butterfly, hadamard

WIDEST_BESIDE_DENSE = 128  # a tile holds a whole butterfly for each of several rows of the dense factor


class Factors(NamedTuple):
    input_order: Tensor | None
    input_signs: Tensor | None
    dense: Tensor | None  # float32 [ORDER, ORDER]
    scale: float
    output_signs: Tensor | None
    places: Tensor | None  # the inverse of the output order
    ORDER: tl.constexpr
    WIDTH: tl.constexpr  # of the butterfly


def inverse_order(order: Tensor) -> Tensor:
    return order.argsort().int()


def factorize(rotation: Rotation | None) -> Factors | None:
    """None for a plain butterfly."""
    if rotation is None or butterfly(rotation):
        return None
    dense, width = rotation.dense, rotation.butterfly
    while dense is not None and width > WIDEST_BESIDE_DENSE:
        dense, width = torch.kron(dense, dense.new_tensor([[1.0, 1.0], [1.0, -1.0]])), width // 2
    return Factors(
        rotation.input_order,
        rotation.input_signs,
        dense,
        float(rotation.scale),
        rotation.output_signs,
        None if rotation.output_order is None else inverse_order(rotation.output_order),
        tl.constexpr(rotation.size // width),
        tl.constexpr(width),
    )


def rotate(context: Context, x: Tensor, factors: Factors, out: Tensor) -> Tensor:
    order, width = factors.ORDER.value, factors.WIDTH.value
    lanes = x.numel() // order
    tile = context.target.rotation(order, width)
    _rotate[ceil_div(lanes, tile.columns), ceil_div(order, tile.rows)](
        rows_of(x),
        rows_of(out),
        factors,
        lanes,
        x.shape[1] // (order * width),
        tile.rows,
        tile.columns,
        "ieee" if context.dtype == torch.float32 else "tf32x3",
        num_warps=tile.warps,
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize=["lanes"])
def _rotate(
    source: Rows,
    out: Rows,
    factors: Factors,
    lanes: tl.tensor,
    BLOCKS: tl.constexpr,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A block is ORDER runs of one butterfly each. A lane is one place within the runs of one block.

    The dense factor mixes the runs and the butterfly mixes the lanes, so they may act in either order.
    """
    WIDTH: tl.constexpr = factors.WIDTH
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[None, :]
    block, within, live = lane // WIDTH, lane % WIDTH, lane < lanes
    row, first = block // BLOCKS, block % BLOCKS * (factors.ORDER * WIDTH)
    run = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    if factors.dense is None:
        x = _gather(at(source, row, first), within, live, factors)
    else:
        x = tl.full((RUNS, LANES), 0.0, tl.float32)
        for start in range(0, factors.ORDER, 16):
            inner = start + tl.arange(0, 16)
            real = inner < factors.ORDER
            weights = factors.dense + inner[None, :] * factors.ORDER + run
            weights = tl.load(weights, real[None, :] & (run < factors.ORDER), other=0.0)
            values = _gather(at(source, row, first), inner[:, None] * WIDTH + within, real[:, None] & live, factors)
            x = tl.dot(weights, values, x, input_precision=PRECISION)
    x = hadamard(x, WIDTH) * factors.scale
    index, mask = run * WIDTH + within, live & (run < factors.ORDER)
    if factors.output_signs is not None:
        x *= tl.load(factors.output_signs + index, mask, other=0.0)
    if factors.places is not None:
        index = tl.load(factors.places + index, mask, other=0)
    tl.store(at(out, row, first + index), x, mask)


@triton.jit
def _gather(block: tl.tensor, index: tl.tensor, mask: tl.tensor, factors: Factors) -> tl.tensor:
    origin = index
    if factors.input_order is not None:
        origin = tl.load(factors.input_order + index, mask, other=0)
    x = tl.load(block + origin, mask, other=0.0).to(tl.float32)
    if factors.input_signs is not None:
        x *= tl.load(factors.input_signs + index, mask, other=0.0)
    return x
