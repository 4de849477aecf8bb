"""The pages of sliding-window layers. They have their own pool, so a sequence holds only those that it still sees."""

from collections.abc import Iterator

from paley.scheduling.pages import PagePool
from paley.scheduling.sequence import Sequence
from paley_kernels.arithmetic import ceil_div

# Held behind the window, since a chat's next turn may part from this one a little before its end.
SLACK_PAGES = 2


def pages_held(window: int, rows: int, page_size: int) -> int:
    """The most that a sequence holds in a step that gives it `rows` tokens."""
    return ceil_div(window + rows, page_size) + 1 + SLACK_PAGES


class Windows:
    def __init__(self, pool: PagePool, window: int) -> None:
        self.pool = pool
        self.window = window

    def resumable(self, hashes: list[bytes]) -> Iterator[bool]:
        """For each border, whether the window before it is cached."""
        run = 0
        for border, page_hash in enumerate(hashes, start=1):
            run = 0 if self.pool.find(page_hash) is None else run + 1
            yield border - run <= self._first_seen(border * self.pool.page_size)

    def has_room(self, sequence: Sequence, border: int) -> bool:
        pool, cached = self.pool, self._cached(sequence, border)
        to_the_end = pool.pages_for(len(sequence.tokens)) - border
        to_slide = pages_held(self.window, 1, pool.page_size) - len(cached)
        return min(to_the_end, to_slide) <= pool.free_beside(cached)

    def resume(self, sequence: Sequence, border: int) -> None:
        cached = self._cached(sequence, border)
        for page in cached:
            self.pool.share(page)
        sequence.window_start = border - len(cached)
        sequence.window_pages = [0] * sequence.window_start + cached

    def slide(self, sequence: Sequence) -> None:
        """Let go of what its next token does not see. A later prompt will want the window before a landmark."""
        size = self.pool.page_size
        while (index := sequence.window_start) < self._first_seen(sequence.computed) - SLACK_PAGES:
            wanted = any(self._first_seen(border * size) <= index < border for border in sequence.landmarks)
            self.pool.release(sequence.window_pages[index], cold=not wanted)
            sequence.window_start += 1

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.window_pages[sequence.window_start :]):
            self.pool.release(page)
        sequence.window_pages, sequence.window_start = [], 0

    def _first_seen(self, position: int) -> int:
        return max(0, position - self.window + 1) // self.pool.page_size

    def _cached(self, sequence: Sequence, border: int) -> list[int]:
        size = self.pool.page_size
        seen = range(self._first_seen(border * size), border)
        return [page for index in seen if (page := self.pool.find(sequence.hash_at(index + 1, size))) is not None]
