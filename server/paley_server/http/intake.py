"""Bounds on the memory that request bodies take, over all connections.

A body as bytes costs its size. While it is parsed, rendered and tokenized it can cost thirty times that, so large
ones take turns at it. A small body is outside both bounds, so that large ones can never keep it waiting.
"""

import asyncio
import heapq
import itertools

from paley_server.options.config import HttpOptions

SMALL = 64 << 10


class Intake:
    def __init__(self, options: HttpOptions) -> None:
        self.limit = max(options.max_request_bytes_in_flight, options.max_request_bytes)
        self._held = 0
        # The largest body leaves room for ordinary ones beside it.
        self._room_to_prepare = options.max_request_bytes * 3 // 2
        self._waiting: list[tuple[int, int, Claim]] = []  # a heap: the smallest goes first
        self._arrivals = itertools.count()

    def _admit(self) -> None:
        while self._waiting and self._waiting[0][0] <= self._room_to_prepare:
            size, _, claim = heapq.heappop(self._waiting)
            if not claim._closed:
                self._room_to_prepare -= size
                claim._turn.set()


class Claim:
    """One request's part of an `Intake`."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._size = 0
        self._turn = asyncio.Event()
        self._closed = False

    def grow(self, size: int) -> bool:
        """Hold `size` bytes in all, if they fit. Only bytes that have arrived count: a stated length costs nothing."""
        if size > SMALL:
            if self._intake._held - self._size + size > self._intake.limit:
                return False
            self._intake._held += size - self._size
            self._size = size
        return True

    async def wait_for_turn(self) -> None:
        if self._size:
            heapq.heappush(self._intake._waiting, (self._size, next(self._intake._arrivals), self))
            self._intake._admit()
            await self._turn.wait()

    def end_turn(self) -> None:
        """Safe to call at any time, and twice."""
        if self._turn.is_set():
            self._turn.clear()
            self._intake._room_to_prepare += self._size
            self._intake._admit()

    def close(self) -> None:
        self._closed = True
        self.end_turn()
        self._intake._held -= self._size
