"""Which steps become CUDA graphs, and how a step is padded to one. Launched from Python, it would keep the GPU idle.

A graph fixes the numbers of rows and of sequences. Each sequence's rows and length are read on the device.
"""

from collections.abc import Iterable
from typing import NamedTuple

from paley.execution.memory import Capacity
from paley.scheduling.sequence import Chunk, Sequence
from paley_kernels.arithmetic import ceil_div

# Matmuls work on 16 rows at a time, and on 128 in a large step, so that much padding costs little.
DECODE_ROWS = (1, 2, 4, 8, *range(16, 513, 16))
MIXED_ROWS = (
    4,
    8,
    16,
    32,
    48,
    64,
    96,
    128,
    192,
    *range(256, 1024, 128),
    *range(1024, 2048, 256),
    *range(2048, 4097, 512),
)
# An empty sequence costs programs that start and end at once, which matters only beside a small step's work.
SEQUENCES = (8, 32, 128)
SMALL_STEP = 1024


class Shape(NamedTuple):
    rows: int
    sequences: int
    decode: bool  # each sequence has one row


def _up_to(most: int, sizes: Iterable[int]) -> list[int]:
    return sorted({min(size, most) for size in sizes})


class Graphs:
    def __init__(self, capacity: Capacity, longest: int) -> None:
        """No sequence may have more than `longest` positions."""
        most_rows = min(capacity.max_rows, capacity.slots * longest)
        self._decode = [Shape(rows, rows, True) for rows in _up_to(capacity.slots, DECODE_ROWS)]
        self._mixed = []
        for rows in _up_to(most_rows, MIXED_ROWS):
            most = min(capacity.slots + 1, rows)  # one is for the padding
            counts = _up_to(most, (*SEQUENCES, most)) if rows <= SMALL_STEP else [most]
            self._mixed += [Shape(rows, count, False) for count in counts if 1 < rows <= count * longest]
        # On a slot and a page that no sequence has. All its positions share that page, and it has no state.
        length = min(longest, most_rows)
        pages = ceil_div(length, capacity.page_size)
        self._scratch = Sequence(
            0,
            [0] * length,
            length,
            (0, 0),
            slot=capacity.slots,
            pages=[capacity.pages] * pages,
            window_pages=[capacity.window_pages] * pages,
        )

    @property
    def shapes(self) -> list[Shape]:
        """The largest first, so that the rest fit in its memory."""
        return sorted(self._decode + self._mixed, reverse=True)

    def fit(self, chunks: list[Chunk]) -> tuple[Shape, list[Chunk]] | None:
        """The smallest graph that can run the chunks, and the chunks made up to its rows; or None."""
        rows = sum(chunk.count + len(chunk.draft) for chunk in chunks)
        for shape in self._decode if rows == len(chunks) <= self._decode[-1].rows else self._mixed:
            if shape.rows >= rows:
                padded = chunks + self.padding(shape, shape.rows - rows)
                if len(padded) <= shape.sequences:
                    return shape, padded
        return None

    def padding(self, shape: Shape, rows: int) -> list[Chunk]:
        most = 1 if shape.decode else len(self._scratch.tokens)
        return [Chunk(self._scratch, 0, min(most, rows - first), samples=False) for first in range(0, rows, most)]
