"""A pool of numbered places in the cache, which stay findable by the hash of their contents until they are needed."""

from collections import OrderedDict
from collections.abc import Iterable

from paley_kernels.arithmetic import ceil_div


class PagePool:
    """Each page is held (by one or more sequences), idle (kept for its contents), or blank."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages = pages
        self.page_size = page_size
        self.reset()

    def reset(self) -> None:
        self._holders = [0] * self.pages
        # A stack, so that a page whose memory is already committed is used before an untouched one.
        self._blank = list(reversed(range(self.pages)))
        # The idle pages, least recently used first. The cold ones are unlikely to be wanted, and go before the rest.
        self._cold: OrderedDict[int, None] = OrderedDict()
        self._warm: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cold) + len(self._warm)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    def allocate(self) -> int:
        if not self._blank:
            self.discard(self._hash_of[next(iter(self._cold or self._warm))])
        page = self._blank.pop()
        self._holders[page] = 1
        return page

    def find(self, page_hash: bytes) -> int | None:
        return self._page_of.get(page_hash)

    def free_beside(self, pages: Iterable[int]) -> int:
        """How many would be free once these were shared."""
        return self.free - sum(not self._holders[page] for page in pages)

    def share(self, page: int) -> None:
        self._cold.pop(page, None)
        self._warm.pop(page, None)
        self._holders[page] += 1

    def publish(self, page: int, page_hash: bytes) -> None:
        """It replaces an idle twin, whose eviction would otherwise break the prefix that runs through it."""
        self.discard(page_hash)
        if self._page_of.setdefault(page_hash, page) == page:
            self._hash_of[page] = page_hash

    def discard(self, page_hash: bytes) -> None:
        """Forget these contents, unless a sequence holds them."""
        page = self._page_of.get(page_hash)
        if page is not None and not self._holders[page]:
            del self._page_of[page_hash], self._hash_of[page]
            self.share(page)
            self.release(page)

    def release(self, page: int, *, cold: bool = False) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._hash_of:
            (self._cold if cold else self._warm)[page] = None
        else:
            self._blank.append(page)
