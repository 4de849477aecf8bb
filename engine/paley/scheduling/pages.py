"""The pool of KV cache pages, and the prefix cache over it. Pages are just numbers here."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from paley_kernels.arithmetic import ceil_div


def chain(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A full page's hash, which stands for its tokens and all before them. A collision would be wrong text."""
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


def root(salt: str | None) -> bytes:
    return hashlib.sha256(ascii(salt).encode()).digest()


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
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        found = []
        for page_hash in hashes:
            if page_hash not in self._page_of:
                break
            found.append(self._page_of[page_hash])
        return found

    def idle_among(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def publish(self, page: int, page_hash: bytes) -> None:
        if self._page_of.setdefault(page_hash, page) == page:
            self._hash_of[page] = page_hash

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._hash_of:
            self._idle[page] = None
        else:
            self._blank.append(page)
