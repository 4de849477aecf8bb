"""The low-rank updates that LoRA adapters make to a linear module, in the one form that every back end takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

RANK_GROUP = 4  # each adapter's rank is padded to a multiple of this


class Update(NamedTuple):
    """One adapter's: it adds `x @ down.T @ up` to the module's outputs."""

    down: Tensor  # float32 [rank, inputs]
    up: Tensor  # float32 [rank, outputs]


@dataclass(frozen=True, eq=False)
class LowRank:
    """All adapters' updates of one module, end to end. Adapter `a` adds `x @ down[r].T * scale[r] @ up[r]`.

    `r` runs from `starts[a]` to `starts[a + 1]`. Adapter 0 is the base model, and its run is empty.
    """

    starts: Tensor  # int32 [adapters + 2]
    down: Tensor  # int8, float16 or float32 [ranks, inputs]
    up: Tensor  # likewise [ranks, outputs]
    scale: Tensor  # float32 [ranks]
    column: int  # of its first output, among those of the modules that it is joined with
    widest: int  # the longest run

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes + self.scale.nbytes


def stack_updates(
    updates: Sequence[Update | None], column: int, dtype: torch.dtype, keep: Callable[[Tensor], Tensor]
) -> LowRank:
    """`updates` are those of adapters 1 and up. Each row is scaled alone, so no adapter changes another's values."""
    padded = [[_padded(matrix) for matrix in update] if update else None for update in updates]
    ranks = [len(pair[0]) if pair else 0 for pair in padded]
    downs, ups = zip(*filter(None, padded), strict=True)
    down, down_scale = _narrowed(torch.cat(downs), dtype)
    up, up_scale = _narrowed(torch.cat(ups), dtype)
    starts = torch.tensor([0, *accumulate(ranks, initial=0)], dtype=torch.int32)
    return LowRank(keep(starts), keep(down), keep(up), keep(down_scale * up_scale), column, max(ranks))


def _padded(matrix: Tensor) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % RANK_GROUP))


def _narrowed(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rows that fill the range of `dtype`, and their scales. A trained `up` may be too small for float16 as it is."""
    largest = matrix.abs().amax(dim=1).clamp(min=1e-30)
    scale = largest if dtype.is_floating_point else largest / 127
    values = matrix / scale[:, None]
    return (values if dtype.is_floating_point else values.round()).to(dtype).contiguous(), scale
