"""The cache manager: it alone knows what a sequence holds in the cache, and what of that others may reuse."""

from collections.abc import Iterable

from paley.scheduling.pages import PagePool
from paley.scheduling.sequence import Chunk, Sequence
from paley.scheduling.states import States
from paley.scheduling.windows import Windows
from paley_kernels.arithmetic import ceil_div


class CacheManager:
    def __init__(
        self,
        pool: PagePool,
        windows: Windows | None = None,
        states: States | None = None,
        *,
        prefix_caching: bool = True,
    ) -> None:
        self.pool = pool
        self.windows = windows
        self.states = states
        self.prefix_caching = prefix_caching
        # These keep only some places in a sequence, so a prefix that is cached may still not be resumed from.
        self._partial = [part for part in (windows, states) if part]

    @property
    def used_pages(self) -> int:
        """As a share of `pool.pages`, it is that of the fullest pool of pages."""
        pools = [self.pool, self.windows.pool] if self.windows else [self.pool]
        return max(ceil_div((pool.pages - pool.free) * self.pool.pages, pool.pages) for pool in pools)

    def reset(self) -> None:
        self.pool.reset()
        if self.windows:
            self.windows.pool.reset()
        if self.states:
            self.states.reset()

    def begin_step(self, running: Iterable[Sequence]) -> None:
        """Take back what only the steps before this one needed."""
        if self.states:
            self.states.settle()
        if self.windows:
            for sequence in running:
                self._publish(sequence)
                self.windows.slide(sequence)

    def admit(self, sequence: Sequence) -> bool:
        """If there is room for it, give it the longest prefix that it can resume from."""
        pool, size = self.pool, self.pool.page_size
        pages = self._cached_pages(sequence)
        hashes = sequence.hashes[: len(pages)]
        verdicts = zip(range(1, len(pages) + 1), *(part.resumable(hashes) for part in self._partial), strict=True)
        border = max((border for border, *resumable in verdicts if all(resumable)), default=0)
        if self.states and self.states.coming(hashes, after=border):
            return False  # waiting one step is less work than reading the prompt again
        del pages[border:]
        if pool.pages_for(len(sequence.tokens)) - border > pool.free_beside(pages):
            return False
        if not all(part.has_room(sequence, border) for part in self._partial):
            return False

        for page in pages:
            pool.share(page)
        for part in self._partial:
            part.resume(sequence, border)
        sequence.pages, sequence.published = pages, border
        sequence.computed = border * size
        # A template rewrites the opening of the answer, so the next turn may part from this one before its last border.
        # Where it has itself parted from the cache, others with the same system prompt will too.
        sequence.last_border = last = (len(sequence.tokens) - 1) // size
        sequence.landmarks = frozenset((last, last - 1, len(hashes), sequence.first_turn // size))
        return True

    def room(self, sequence: Sequence) -> int:
        """The length that it could reach with what is free."""
        pages = len(sequence.pages) + self.pool.free
        if self.windows:
            pages = min(pages, len(sequence.window_pages) + self.windows.pool.free)
        return pages * self.pool.page_size

    def room_for_guesses(self, sequence: Sequence) -> int:
        spare = self.room(sequence) - sequence.computed
        # Half, so that guesses leave some of the snapshots.
        return min(spare, self.states.pool.free // 2) if self.states else spare

    def grow(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) * self.pool.page_size < tokens:
            sequence.pages.append(self.pool.allocate())
            if self.windows:
                sequence.window_pages.append(self.windows.pool.allocate())

    def advance(self, chunk: Chunk) -> None:
        """The chunk is now certain to run."""
        # Attention stores every row's keys before any row reads, so pages are shared in the step that fills them.
        self._publish(chunk.sequence)
        if self.states:
            self.states.assign(chunk)

    def add_draft(self, chunk: Chunk) -> None:
        if self.states:
            self.states.assign_draft(chunk)

    def accept(self, chunk: Chunk, right: int) -> None:
        """Wrong guesses need no undoing: their keys are overwritten before they are read, and their states dropped."""
        if self.states and right:
            self.states.accept(chunk, right)

    def release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        # Tail first: a shared prefix should be the last thing evicted.
        for page in reversed(sequence.pages):
            self.pool.release(page)
        for part in self._partial:
            part.release(sequence)
        sequence.pages, sequence.computed = [], 0

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, since its logits are needed.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        pages: list[int] = []
        while self.prefix_caching and len(pages) < reusable // self.pool.page_size:
            if (page := self.pool.find(sequence.hash_at(len(pages) + 1, self.pool.page_size))) is None:
                break
            pages.append(page)
        return pages

    def _publish(self, sequence: Sequence) -> None:
        size = self.pool.page_size
        full = min(sequence.computed, len(sequence.tokens)) // size if self.prefix_caching else 0
        for index in range(sequence.published, full):
            page_hash = sequence.hash_at(index + 1, size)
            self.pool.publish(sequence.pages[index], page_hash)
            if self.windows:
                self.windows.pool.publish(sequence.window_pages[index], page_hash)
            sequence.published += 1
