"""The pool of KV cache pages, and the prefix cache over it. Pages are just numbers here."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def chain(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A full page's name, which stands for its tokens and all before them. A collision would be wrong text."""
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
        self._page_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_named[self._name_of.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        found = []
        for name in names:
            if name not in self._page_named:
                break
            found.append(self._page_named[name])
        return found

    def idle_among(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def publish(self, page: int, name: bytes) -> None:
        if self._page_named.setdefault(name, page) == page:
            self._name_of[page] = name

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._name_of:
            self._idle[page] = None
        else:
            self._blank.append(page)
