"""Rounding with error feedback (GPTQ): each column's error moves the columns that are still to be rounded.

With `H = R Rᵀ` and `R` upper triangular, a row's loss `e H eᵀ` is the sum of squares of `e R`. Entry `j` of that
depends only on columns up to `j`, so each column in turn is rounded to make its entry small.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from paley.errors import PaleyError
from paley_kernels.reference.rows import round_to_float_grid
from paley_kernels.weights import FP4_VALUES, INTEGER_KINDS, Codes

CANDIDATES = 12  # scales tried for each group
STRIP = 8  # columns whose errors are passed on one by one, and not by a matmul
LONGEST_RUN = 64  # columns
ROWS = 512  # rounded together, so that their candidates stay in the cache
BATCHES, FEWEST_ROWS = 8, 144  # of rows that pass their errors on. Smaller ones gain little, and take longer


class Grid(ABC):
    """The values that weights may take. Columns go in runs that share a scale."""

    run: int

    @abstractmethod
    def candidates(self, targets: Tensor, run: int) -> tuple[Tensor, Tensor | float]:
        """For `targets` [run, rows]: scales [candidates, rows], and the level that stands for zero."""

    @abstractmethod
    def snap(self, levels: Tensor, out: Tensor) -> Tensor:
        """Writes the nearest on the grid into `out`."""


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

    def snap(self, levels: Tensor, out: Tensor) -> Tensor:
        return torch.round(levels, out=out).clamp_(-self.half, self.half - 1)


class GivenGrid(Grid):
    """The scales and zeros that a quantized matrix already has."""

    def __init__(self, codes: Codes) -> None:
        self.run = math.gcd(codes.group, LONGEST_RUN)
        self.codes = codes

    def candidates(self, targets: Tensor, run: int) -> tuple[Tensor, Tensor | float]:
        codes, group = self.codes, run * self.run // self.codes.group
        scale = codes.scale[:, group].float() * (1 if codes.row_scale is None else codes.row_scale)
        return scale[None].to(targets), codes.middle if codes.zero is None else codes.zero[:, group].to(targets)

    def snap(self, levels: Tensor, out: Tensor) -> Tensor:
        if (kind := self.codes.kind) in ("fp4", "fp8"):
            limit = 6 if kind == "fp4" else 448
            return out.copy_(round_to_float_grid(levels.clamp(-limit, limit), kind))
        return torch.round(levels, out=out).clamp_(0, 2**self.codes.bits - 1)


class Feedback:
    """What one input's Hessian gives the matrices that read it."""

    def __init__(self, hessian: Tensor, run: int) -> None:
        """Busy columns go first, while many are left to make up for them. Runs stay whole, so no order is stored."""
        energy = hessian.diagonal().view(-1, run)
        within = energy.argsort(dim=1, descending=True, stable=True)
        runs = energy.sum(dim=1).argsort(descending=True, stable=True)
        self.order = (within[runs] + run * runs[:, None]).flatten()
        self._runs = runs.tolist()
        self._steps = _steps(hessian, self.order, run)

    def solve(self, weight: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """The level of each weight, and the scale of each run."""
        errors = weight.T[self.order].contiguous()  # a column's weights, until it is rounded
        levels = torch.empty_like(errors)
        scales = weight.new_empty(len(weight), len(self._runs))
        for run, step in zip(self._runs, self._steps, strict=True):
            chosen, scales[:, run], zero = _round_run(step.targets(errors), step, grid, run)
            errors[step.own] -= (chosen - zero) * scales[:, run]
            levels[self.order[step.own]] = chosen
        return levels.T.contiguous(), scales


class _Step(NamedTuple):
    """A stretch of the order, and what it takes from `R`."""

    own: slice
    earlier: Tensor  # [own, all before]: how much of each earlier error its members make up for
    shares: Tensor  # [own, own]: likewise within it, of what each missed its moved target by
    costs: Tensor  # of the square of such a miss

    def targets(self, errors: Tensor) -> Tensor:
        return torch.addmm(errors[self.own], self.earlier, errors[: self.own.start])


def _steps(hessian: Tensor, order: Tensor, length: int) -> list[_Step]:
    backwards = order.flip(0)
    hessian = hessian.index_select(0, backwards).index_select(1, backwards)
    while (found := torch.linalg.cholesky_ex(hessian)).info:  # sums in bfloat16 can leave it short of definite
        if not (hessian.isfinite().all() and (hessian.diagonal() > 0).all()):  # no damping would mend it
            raise PaleyError("a layer's inputs or gradients on the samples are not finite, so it cannot be calibrated")
        hessian.diagonal().mul_(1.1)
    factor, steps = found.L.T.flip(0, 1), []  # Rᵀ
    for first in range(0, len(order), length):
        own = slice(first, first + length)
        corner = factor[own, own]
        identity = torch.eye(len(corner), device=corner.device)
        inverse = torch.linalg.solve_triangular(corner, identity, upper=False)
        shares = (identity - inverse * corner.diagonal()).contiguous()
        steps.append(_Step(own, inverse @ factor[own, :first], shares, corner.diagonal().square()))
    return steps


def _round_run(targets: Tensor, step: _Step, grid: Grid, run: int) -> tuple[Tensor, Tensor, Tensor | float]:
    """Every candidate scale is taken through the whole run, and each row keeps the one that ends best."""
    scales, zero = grid.candidates(targets, run)
    misses = (targets[:, None] / scales).add_(zero).flatten(1)  # [run, candidates * rows]: wanted, until it is rounded
    levels = torch.empty_like(misses)
    for first in range(0, len(misses), STRIP):
        own = slice(first, first + STRIP)
        strip = misses[own].addmm_(step.shares[own, :first], misses[:first])
        across = strip.T
        for values, level, shares in zip(strip, levels[own], step.shares[own, own].tril(-1), strict=True):
            moved = torch.addmv(values, across, shares)
            torch.sub(moved, grid.snap(moved, level), out=values)
    loss = (step.costs @ misses.square_()).view_as(scales) * scales.square()
    best = loss.argmin(dim=0) * targets.shape[1] + torch.arange(targets.shape[1], device=loss.device)
    return levels.index_select(1, best), scales.flatten()[best], zero


def searched(
    weight: Tensor, feedback: Feedback, bits: int, group: int, scale_dtype: torch.dtype, outputs: Tensor | None = None
) -> Codes:
    """With `outputs`, the Hessian of the rows, each batch of rows also makes up for the errors of those before."""
    grid = SearchedGrid(bits, group, scale_dtype)
    if outputs is None:
        levels, scales = map(torch.cat, zip(*(feedback.solve(rows, grid) for rows in weight.split(ROWS)), strict=True))
    else:
        order = (outputs.diagonal() * weight.square().sum(dim=1)).argsort(descending=True, stable=True)
        errors, levels, scales = weight[order], torch.empty_like(weight), torch.empty_like(weight[:, ::group])
        for step in _steps(outputs, order, max(FEWEST_ROWS, len(weight) // BATCHES)):
            rows = order[step.own]
            levels[rows], scales[rows] = chosen, scale = feedback.solve(step.targets(errors), grid)
            errors[step.own] -= (chosen.unflatten(1, (-1, group)) * scale[..., None]).flatten(1)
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
