"""Rounding with error feedback (GPTQ): each column's error moves the columns that are still to be rounded.

With `H = R Rᵀ` and `R` upper triangular, a row's loss `e H eᵀ` is the sum of squares of `e R`. Entry `j` of that
depends only on columns up to `j`, so each column in turn is rounded to make its entry small.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from paley_kernels.reference.rows import round_to_float_grid
from paley_kernels.weights import FP4_VALUES, INTEGER_KINDS, Codes

CANDIDATES = 12  # scales tried for each group
STRIP = 8  # columns whose errors are passed on one by one, and not by a matmul
LONGEST_RUN = 64  # columns


class Grid(ABC):
    """The values that weights may take. Columns go in runs that share a scale."""

    run: int

    @abstractmethod
    def candidates(self, targets: Tensor, run: int) -> tuple[Tensor, Tensor | float]:
        """For `targets` [run, rows]: scales [candidates, rows], and the level that stands for zero."""

    @abstractmethod
    def snap(self, levels: Tensor) -> Tensor:
        """The nearest on the grid. It may overwrite `levels`."""


class SearchedGrid(Grid):
    """Symmetric integers. A scale is signed, so that a group's largest weight falls on the side with one more code."""

    def __init__(self, bits: int, group: int, scale_dtype: torch.dtype) -> None:
        self.run = group
        self.half = 2 ** (bits - 1)
        self.scale_dtype = scale_dtype
        self.shrinkings = torch.linspace(1 - 1.2 / 2 ** (bits / 2), 1.05, CANDIDATES)

    def candidates(self, targets: Tensor, run: int) -> tuple[Tensor, float]:
        least, most = targets.aminmax(dim=0)
        peak = torch.where(most > -least, most, least)
        scales = (self.shrinkings.to(peak.device)[:, None] * peak / -self.half).to(self.scale_dtype).float()
        return scales.masked_fill_(scales.abs() < 1e-7, 2**-23), 0.0  # as for a row of zeros

    def snap(self, levels: Tensor) -> Tensor:
        return levels.round_().clamp_(-self.half, self.half - 1)


class GivenGrid(Grid):
    """The scales and zeros that a quantized matrix already has."""

    def __init__(self, codes: Codes) -> None:
        self.run = math.gcd(codes.group, LONGEST_RUN)
        self.codes = codes

    def candidates(self, targets: Tensor, run: int) -> tuple[Tensor, Tensor | float]:
        codes, group = self.codes, run * self.run // self.codes.group
        scale = codes.scale[:, group].float() * (1 if codes.row_scale is None else codes.row_scale)
        return scale[None].to(targets), codes.middle if codes.zero is None else codes.zero[:, group].to(targets)

    def snap(self, levels: Tensor) -> Tensor:
        if (kind := self.codes.kind) in ("fp4", "fp8"):
            limit = 6 if kind == "fp4" else 448
            return round_to_float_grid(levels.clamp_(-limit, limit), kind)
        return levels.round_().clamp_(0, 2**self.codes.bits - 1)


class Feedback:
    """What one input's Hessian gives the matrices that read it."""

    def __init__(self, hessian: Tensor, run: int) -> None:
        """Busy columns go first, while many are left to make up for them. Runs stay whole, so no order is stored."""
        energy = hessian.diagonal().view(-1, run)
        within = energy.argsort(dim=1, descending=True, stable=True)
        runs = energy.sum(dim=1).argsort(descending=True, stable=True)
        self.order = (within[runs] + run * runs[:, None]).flatten()
        backwards = self.order.flip(0)
        self.factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)  # R

    def solve(self, weight: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """The level of each weight, and the scale of each run."""
        levels = torch.empty_like(weight)
        scales = weight.new_empty(len(weight), weight.shape[1] // grid.run)
        errors = weight.T[self.order].contiguous()  # a column's weights, until it is rounded
        for index, run in enumerate((self.order[:: grid.run] // grid.run).tolist()):
            own = slice(index * grid.run, (index + 1) * grid.run)
            corner = self.factor[own, own]
            owed = self.factor[: own.start, own].T @ errors[: own.start]
            targets = errors[own] + torch.linalg.solve_triangular(corner.T, owed, upper=False)
            chosen, scales[:, run], zero = _round_run(targets, corner, grid, run)
            errors[own] -= (chosen - zero) * scales[:, run]
            levels[:, self.order[own]] = chosen.T
        return levels, scales


def _round_run(targets: Tensor, corner: Tensor, grid: Grid, run: int) -> tuple[Tensor, Tensor, Tensor | float]:
    """Every candidate scale is taken through the whole run, and each row keeps the one that ends best."""
    scales, zero = grid.candidates(targets, run)
    wanted = (targets[:, None] / scales + zero).flatten(1)  # [run, candidates * rows]
    shares = (corner / corner.diagonal()).T.contiguous()
    errors = torch.empty_like(wanted)
    for first in range(0, len(wanted), STRIP):
        strip = slice(first, first + STRIP)
        moved = torch.addmm(wanted[strip], shares[strip, :first], errors[:first])
        for column, values in enumerate(moved, start=first):
            values.addmv_(errors[first:column].T, shares[column, first:column])
            torch.sub(wanted[column], grid.snap(values), out=errors[column])
    loss = (corner.T @ errors).square_().sum(dim=0).view_as(scales) * scales.square()
    best = loss.argmin(dim=0) * targets.shape[1] + torch.arange(targets.shape[1], device=loss.device)
    return grid.snap(wanted[:, best] - errors[:, best]), scales.flatten()[best], zero


def searched(weight: Tensor, feedback: Feedback, bits: int, group: int, scale_dtype: torch.dtype) -> Codes:
    grid = SearchedGrid(bits, group, scale_dtype)
    levels, scales = feedback.solve(weight, grid)
    return Codes(INTEGER_KINDS[bits], levels.add_(grid.half).byte().cpu(), scales.to("cpu", scale_dtype), group)


def rounded_again(codes: Codes, weight: Tensor, hessian: Tensor) -> Codes:
    """`codes` with the same scales and zeros, and each code chosen anew."""
    grid = GivenGrid(codes)
    levels = Feedback(hessian, grid.run).solve(weight.to(hessian), grid)[0].cpu()
    if codes.kind == "fp4":
        return replace(codes, codes=fp4_codes(levels))
    return replace(
        codes, codes=levels.to(torch.float8_e4m3fn).view(torch.uint8) if codes.kind == "fp8" else levels.byte()
    )


def fp4_codes(levels: Tensor) -> Tensor:
    """Of values that lie on the grid."""
    return (torch.bucketize(levels.abs(), torch.tensor(FP4_VALUES[:8])) + 8 * (levels < 0)).byte()
