"""Ranks on the CPU kernels. Their collectives go through shared memory, and each replays a recorded step."""

import os
import tempfile
from collections.abc import Sequence
from itertools import accumulate
from typing import IO, TYPE_CHECKING, cast

from torch import Tensor

from paley.parallel.group import Group, OutputSteps
from paley_kernels.backend import Backend

if TYPE_CHECKING:
    from paley_kernels.cpu import CpuBackend

PATIENCE_SECONDS = 120  # for a rank that is stuck rather than gone. The longest honest wait is for kernels to compile


def shared_file(ranks: int) -> IO[bytes]:
    """It has no name and is not in /dev/shm, so it ends with the last process that has it, however that ends."""
    from paley_kernels.cpu.exchange import shared_bytes

    try:
        file: IO[bytes] = os.fdopen(os.memfd_create("paley-ranks"), "wb")
    except (AttributeError, OSError):  # not Linux, or a sandbox without that call
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(shared_bytes(ranks))
    return file


class SharedGroup(Group):
    recordable = True

    def share(self, file: int, ops: Backend) -> None:
        """In the place of `connect`. `file` is a descriptor of the one `shared_file`."""
        self._ops = cast("CpuBackend", ops)
        self.exchange = self._ops.exchange(file, self.rank, self.size, PATIENCE_SECONDS)

    def sum(self, tensor: Tensor) -> Tensor:
        return self.exchange.sum(tensor)

    def gather(self, x: Tensor, own: Sequence[range], widths: Sequence[int]) -> Sequence[Tensor]:
        firsts = accumulate(widths, initial=0)
        columns = [range(first + share.start, first + share.stop) for share, first in zip(own, firsts, strict=False)]
        return self.exchange.gather(x, columns, sum(widths)).split(list(widths), dim=1)

    def finish(
        self, products: Sequence[Tensor], steps: Sequence[OutputSteps], kept: Sequence[range], residual: Tensor | None
    ) -> Tensor:
        for product, its_steps in zip(products, steps, strict=True):
            self.exchange.finish(product, *its_steps)
        y = self._ops.join(products)
        y = self._ops.join([y[:, share.start : share.stop] for share in kept]) if kept else y
        return y if residual is None else self._ops.multiply(y, 1.0, residual=residual)

    def abort(self) -> None:
        self.exchange.abort()
