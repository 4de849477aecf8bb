"""CUDA graphs of the decode step, by padded batch size. Launched from Python, its kernels would keep the GPU idle."""

from bisect import bisect_left
from collections.abc import Iterable

from paley.scheduling.sequence import Chunk

MOST_ROWS = 512  # past this a step takes longer than launching it does


def graph_sizes(slots: int) -> list[int]:
    """Matmuls work on 16 rows at a time anyway, so that much padding costs little."""
    most = min(slots, MOST_ROWS)
    return [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]


class DecodeGraphs:
    def __init__(self, sizes: Iterable[int], padding: Chunk) -> None:
        """`padding` is one token, on a slot and a page that no sequence has, which reads and writes no state."""
        self._padding = padding
        self._sizes = sorted(sizes)

    def pad(self, chunks: list[Chunk]) -> list[Chunk] | None:
        """The chunks, made up to the size of a graph; or None if no graph can run them."""
        if len(chunks) > self._sizes[-1] or any(chunk.count > 1 or chunk.draft for chunk in chunks):
            return None
        size = self._sizes[bisect_left(self._sizes, len(chunks))]
        return chunks + [self._padding] * (size - len(chunks))
