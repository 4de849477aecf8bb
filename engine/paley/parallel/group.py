"""The ranks' collectives, on torch.distributed. Ranks meet in a private file, and their traffic stays on loopback."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paley import compat
from paley_kernels.operands import Rotation, Rounding
from paley_kernels.reference.rows import quantize, rotate

OutputSteps = tuple[Rounding | None, Rotation | None, Tensor | None]  # the last is a scale

# For a rank that is stuck rather than gone. The longest honest wait is for a kernel to compile.
TIMEOUT = timedelta(minutes=10)
MEETING_TIMEOUT = timedelta(minutes=1)  # all ranks have loaded by then


class Group:
    """It is not torch.distributed's default group, so it can live beside a program's own."""

    recordable = False  # whether the layers that use it call nothing but the back end's operations

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._backend: Any = None

    def connect(self, meeting_file: str, device: torch.device) -> None:
        store = dist.FileStore(meeting_file, self.size)
        store.set_timeout(MEETING_TIMEOUT)
        self._backend = compat.process_group(store, self.rank, self.size, device, MEETING_TIMEOUT)
        self.sum(torch.zeros(1, device=device))  # NCCL connects at its first collective
        compat.set_timeout(self._backend, TIMEOUT)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        self._backend.allreduce([tensor]).wait()
        return tensor

    def gather(self, x: Tensor, own: Sequence[range], widths: Sequence[int]) -> Sequence[Tensor]:
        """Whole matrices of `widths`, of which `x` has this rank's columns side by side.

        It is a sum with zeros, which is exact and lets shares differ in size.
        """
        whole = x.new_zeros(len(x), sum(widths))
        for matrix, share, columns in zip(whole.split(list(widths), 1), own, x.split([*map(len, own)], 1), strict=True):
            matrix[:, share.start : share.stop] = columns
        return self.sum(whole).split(list(widths), dim=1)

    def finish(
        self, products: Sequence[Tensor], steps: Sequence[OutputSteps], kept: Sequence[range], residual: Tensor | None
    ) -> Tensor:
        """Takes gathered matrices through their steps, and joins them. With `kept`, only those columns are left."""
        outputs = []
        for y, (rounding, rotation, scale) in zip(products, steps, strict=True):
            y = quantize(y, rounding) if rounding else y
            y = rotate(y, rotation) if rotation else y
            outputs.append(y if scale is None else y * scale.to(y.device))
        y = torch.cat(outputs, dim=1)
        if kept:
            y = torch.cat([y[:, share.start : share.stop] for share in kept], dim=1)
        return y if residual is None else y + residual

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's values, in place."""
        self._backend.broadcast([tensor]).wait()
        return tensor

    def abort(self) -> None:
        """Ends a collective that waits for a lost rank, which NCCL would do only at its timeout."""
        if self._backend:
            self._backend.abort()
