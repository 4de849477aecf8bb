"""Collectives between processes as kernel calls, so that a recorded step holds them too."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from paley_kernels.cpu.jit.atomics import LINE
from paley_kernels.cpu.ops import exchange
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.operands import Rotation, Rounding

SLOT_FLOATS = 1 << 20  # more rows than fit take several meetings
ABORTED = -1


def shared_bytes(ranks: int) -> int:
    return (ranks + 1) * LINE * 8 + 2 * ranks * SLOT_FLOATS * 4


class Exchange:
    """All ranks must make the same calls, on as many rows. After a failure they return at once, with wrong values."""

    def __init__(
        self, tapes: Callable[[int], AbstractContextManager[Tape]], file: int, rank: int, ranks: int, seconds: float
    ) -> None:
        """`file` is a descriptor of `shared_bytes` zeros. A rank that keeps the others waiting for `seconds` fails."""
        self._tape, self._rank, self._ranks = tapes, rank, ranks
        self._naps = int(seconds * 1e6 / exchange.NAP_MICROSECONDS)
        memory = torch.frombuffer(mmap.mmap(file, shared_bytes(ranks)), dtype=torch.int32)
        lines, slots = memory.tensor_split([(ranks + 1) * LINE * 2])
        self._lines, self._slots = lines.view(ranks + 1, -1), slots.view(torch.float32).view(2, ranks, -1)
        self._words = self._lines.view(torch.int64)[:, 0].numpy()

    @property
    def meetings(self) -> int:
        return int(self._words[1 + self._rank])

    @property
    def failure(self) -> int:
        """0, ABORTED, or the number plus 1 of a rank that did not come."""
        return int(self._words[0])

    def abort(self) -> None:
        self._words[0] = self.failure or ABORTED

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        with self._tape(len(x)) as tape:
            return self._exchange(tape, x, [range(x.shape[1])], self._rank, self._ranks, x)

    def gather(self, x: Tensor, columns: Sequence[range], width: int) -> Tensor:
        """Rows of `width`, of which `x` has these columns side by side, and the other ranks the rest."""
        with self._tape(len(x)) as tape:
            return self._exchange(tape, x, columns, 0, 1, tape.empty(len(x), width))

    def finish(self, y: Tensor, rounding: Rounding | None, rotation: Rotation | None, scale: Tensor | None) -> None:
        if rounding or rotation or scale is not None:
            with self._tape(len(y)) as tape:
                tape.add(exchange.finish, tape.rows, rounding, rotation, scale, y)

    def _exchange(self, tape: Tape, x: Tensor, columns: Sequence[range], slot: int, terms: int, out: Tensor) -> Tensor:
        width, lines = out.shape[1], self._lines
        borders, most_rows = tuple((share.start, share.stop) for share in columns), SLOT_FLOATS // width
        for first in range(0, len(x), most_rows):
            limits = torch.tensor([first, first + most_rows, self._naps], dtype=torch.int32)
            meeting = exchange.Meeting(lines[0], lines[1:], lines[1 + self._rank], limits, self._ranks)
            tape.add(exchange.post, tape.rows, meeting, x, borders, width, self._slots[:, slot])
            tape.add(exchange.meet, tape.rows, meeting)
            tape.add(exchange.collect, tape.rows, meeting, self._slots, terms, out)
        return out
