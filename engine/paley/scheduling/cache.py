"""The cache manager: it alone knows what a sequence holds in the cache, and what of that others may reuse."""

from paley.scheduling.pages import PagePool, chain, root
from paley.scheduling.sequence import Chunk, Sequence


class CacheManager:
    def __init__(self, pool: PagePool, *, prefix_caching: bool = True) -> None:
        self.pool = pool
        self.prefix_caching = prefix_caching

    def admit(self, sequence: Sequence) -> bool:
        """If there is room for all its tokens, give it those that are cached."""
        pool = self.pool
        # The last token is always computed, since its logits are needed.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        cached = pool.find(self._hashes(sequence, reusable)) if self.prefix_caching else []
        if pool.pages_for(len(sequence.tokens)) - len(cached) > pool.free - pool.idle_among(cached):
            return False
        for page in cached:
            pool.share(page)
        sequence.pages, sequence.published = cached, len(cached)
        sequence.computed = len(cached) * pool.page_size
        return True

    def room(self, sequence: Sequence) -> int:
        """The length that it could reach with what is free."""
        return (len(sequence.pages) + self.pool.free) * self.pool.page_size

    def grow(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) * self.pool.page_size < tokens:
            sequence.pages.append(self.pool.allocate())

    def publish(self, chunk: Chunk) -> None:
        """Attention stores every row's keys before any row reads, so pages are shared in the step that fills them."""
        sequence = chunk.sequence
        known = min(chunk.start + chunk.count, len(sequence.tokens))
        if self.prefix_caching and known // self.pool.page_size > sequence.published:
            for page_hash in self._hashes(sequence, known, first=sequence.published):
                self.pool.publish(sequence.pages[sequence.published], page_hash)
                sequence.published += 1

    def release(self, sequence: Sequence) -> None:
        # Tail first: a shared prefix should be the last thing evicted.
        for page in reversed(sequence.pages):
            self.pool.release(page)
        sequence.pages, sequence.computed = [], 0

    def _hashes(self, sequence: Sequence, tokens: int, first: int = 0) -> list[bytes]:
        hashes, size = sequence.hashes, self.pool.page_size
        for page in range(len(hashes), tokens // size):
            parent = hashes[-1] if hashes else root(sequence.salt)
            hashes.append(chain(parent, sequence.tokens[page * size : (page + 1) * size]))
        return hashes[first : tokens // size]
