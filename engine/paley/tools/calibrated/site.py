"""The matrices that read one input, and what the gradients say of their errors."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from paley.formats.base import Loaded

# A few tokens, such as the first, matter thousands of times as much as the rest. What they cost beyond this many times
# the median is kept apart, so that it does not set the damping.
USUAL = 100.0
TEMPER = 0.5  # the power of a token's cost by which it counts. At 1, a few hundred tokens would stand for all
WAITING_ROWS = 4096
BAND = 512  # of a symmetric product's rows, computed together
SLAB = 2048  # outputs whose gradients are compared with each other


def coarse_dtype(device: torch.device) -> torch.dtype:
    """Statistics need no more than bfloat16, which doubles the speed of hardware that multiplies it."""
    fast = torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if fast else torch.float32


def squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square_()


class Moments:
    """XᵀX of the rows that it is given. An expert may never see as many as that matrix has, so they wait."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.diagonal = torch.zeros(width, device=device)
        self._sum: Tensor | None = None
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        if sum(map(len, self._waiting)) >= WAITING_ROWS:
            self._sum = self._lower()
        self._waiting.append(rows)
        self.diagonal += rows.square().sum(dim=0)

    def latest(self, width: int) -> Tensor:
        """The first columns of the rows that are waiting."""
        none = self.diagonal[:width].expand(0, -1)
        return torch.cat([none, *(rows[:, :width].float() for rows in self._waiting)])

    def take(self) -> Tensor:
        """The matrix. It is not kept."""
        lower, self._sum = self._lower().tril_(), None
        return lower.add_(lower.tril(-1).T)

    def _lower(self) -> Tensor:
        width = len(self.diagonal)
        total = self.diagonal.new_zeros(width, width) if self._sum is None else self._sum
        if self._waiting:
            rows = torch.cat(self._waiting)
            self._waiting.clear()
            for first in range(0, width, BAND):
                total[first : first + BAND, : first + BAND] += rows[:, first : first + BAND].T @ rows[:, : first + BAND]
        return total


class Site:
    def __init__(self, parts: Sequence[Loaded], device: torch.device) -> None:
        self.parts = parts
        self.width = parts[0].inputs
        self.outputs = sum(part.outputs for part in parts)
        self.device = device
        self.norm: str | None = None  # the module whose result it alone reads
        self.producer: tuple[Site, Tensor] | None = None  # a site, and the output that each input is proportional to
        self.forget()

    def forget(self) -> None:
        self.tokens = 0
        # Of the inputs, with each token weighted by its gradient. The two add up to the Hessian.
        self.usual, self.rare = Moments(self.width, self.device), Moments(self.width, self.device)
        self.costs = torch.zeros(self.outputs, device=self.device)  # of an error in each row, by the usual tokens
        # Of the gradients, for each slab of each part's rows. Many more rows than inputs have little in common.
        self.slabs = [
            [Moments(min(SLAB, part.outputs - first), self.device) for first in range(0, part.outputs, SLAB)]
            if part.outputs <= 2 * part.inputs
            else []
            for part in self.parts
        ]

    def note(self, x: Tensor, gradient: Tensor) -> None:
        """Of the product of `x` and the matrix."""
        squared, widths = gradient.square(), [part.outputs for part in self.parts]
        pairs = zip(squared.split(widths, dim=1), self._sizes.to(squared).split(widths), strict=True)
        pulls = torch.stack([piece @ sizes for piece, sizes in pairs]).float()  # [parts, tokens]
        self.costs += self._note_inputs(x, pulls.sum(dim=0)).to(squared) @ squared
        for slabs, piece, pull in zip(self.slabs, gradient.split(widths, dim=1), pulls, strict=True):
            if slabs:
                scaled = _reweighted(piece, pull, _shares(pull * squares(x))[1])
                for moments, columns in zip(slabs, scaled.split(SLAB, dim=1), strict=True):
                    moments.add(columns)

    def note_lookups(self, ids: Tensor, gradient: Tensor) -> None:
        """A looked-up row's error meets the gradient, as that of a row of the head meets the input."""
        counted = self._note_inputs(gradient, self._sizes[ids])
        self.costs.index_add_(0, ids, counted)

    def _note_inputs(self, x: Tensor, pull: Tensor) -> Tensor:
        """Returns the rows' squared lengths, less their rare share."""
        lengths = squares(x)
        costs = lengths * pull
        usual, tempered = _shares(costs)
        self.tokens += len(x)
        self.usual.add(_reweighted(x.to(coarse_dtype(self.device)), lengths, tempered))
        rare = costs > usual
        self.rare.add(_reweighted(x[rare].float(), lengths[rare], (costs - usual)[rare]))
        return lengths * (usual / costs).nan_to_num_(0.0)

    @cached_property
    def _sizes(self) -> Tensor:
        """A row's rounding errors are in proportion to its weights."""
        pieces = (rows for part in self.parts for rows in cast(Tensor, part.weight).split(SLAB))
        return torch.cat([squares(rows) for rows in pieces]).to(self.device)

    @cached_property
    def matrix(self) -> Tensor:
        weights = [cast(Tensor, part.weight).to(self.device, coarse_dtype(self.device)) for part in self.parts]
        return torch.cat(weights) if len(weights) > 1 else weights[0]

    def finish(self, product: Tensor) -> Tensor:
        """With the biases and the scales of the outputs."""
        if all(part.bias is None and part.output_scale is None for part in self.parts):
            return product
        pieces = []
        for part, piece in zip(self.parts, product.split([part.outputs for part in self.parts], dim=1), strict=True):
            piece = piece if part.bias is None else piece + part.bias.to(piece)
            pieces.append(piece if part.output_scale is None else piece * part.output_scale.to(piece))
        return torch.cat(pieces, dim=1)


def _shares(costs: Tensor) -> tuple[Tensor, Tensor]:
    """The usual share of each token's cost, and the same total spread more evenly."""
    usual = costs.clamp(max=USUAL * costs.where(costs > 0, torch.nan).nanmedian().nan_to_num())
    tempered = usual**TEMPER
    return usual, tempered * (usual.sum() / tempered.sum()).nan_to_num_(0.0)


def _reweighted(rows: Tensor, lengths: Tensor, wanted: Tensor) -> Tensor:
    """From these squared lengths to those."""
    return rows * (wanted / lengths).nan_to_num_(0.0, 0.0).sqrt_().to(rows.dtype)[:, None]
