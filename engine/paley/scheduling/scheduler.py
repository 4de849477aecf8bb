"""Decides which tokens each step computes."""

import heapq
from collections.abc import Callable
from typing import Generic, TypeVar

from paley.scheduling.cache import CacheManager
from paley.scheduling.sequence import Chunk, Sequence

S = TypeVar("S", bound=Sequence)

# While streams run, a step's prompt tokens are held to `prompt_share` times their number, or times this if fewer.
FEWEST_STREAMS = 16
# The depth into a prompt at which a small model's attention costs as much as its matmuls. The share shrinks to match.
DOUBLING_DEPTH = 2048
SMALLEST_SHARE = 16  # tokens; with fewer, reading the weights would take most of the time


class Scheduler(Generic[S]):
    def __init__(
        self,
        cache: CacheManager,
        *,
        slots: int,
        budget: int,
        prompt_share: int | None = None,
        on_vacate: Callable[[int], None] = lambda slot: None,
    ) -> None:
        self.cache = cache
        self.budget = budget
        self.prompt_share = prompt_share
        self.preemptions = self.prefix_queries = self.prefix_hits = 0
        self._slot_count = slots
        self._on_vacate = on_vacate
        self.reset()

    def reset(self) -> None:
        """Forget every sequence and every cached page."""
        self.cache.pool.reset()
        self.running: list[S] = []  # in order of admission, so only the last can be part-way through a prompt
        self.waiting = 0
        self._queue: list[tuple[tuple[int, int], S]] = []  # a heap; ended sequences are dropped lazily
        self._slots = list(reversed(range(self._slot_count)))

    def add(self, sequence: S) -> None:
        heapq.heappush(self._queue, (sequence.rank, sequence))
        self.waiting += 1

    def end(self, sequence: S) -> None:
        sequence.ended = True
        if sequence.slot >= 0:
            self._vacate(sequence)
            return
        self.waiting -= 1
        if len(self._queue) > 2 * self.waiting:
            self._queue = sorted(entry for entry in self._queue if not entry[1].ended)

    def plan(self) -> list[Chunk[S]]:
        """The next step. It may be asked for while the last one is still in flight."""
        budget = self.budget
        streams = sum(sequence.length - sequence.computed == 1 for sequence in self.running)
        if streams and self.prompt_share:
            last = self.running[-1]
            depth = last.computed if last.length - last.computed > 1 else 0
            share = self.prompt_share * max(streams, FEWEST_STREAMS) * DOUBLING_DEPTH // (DOUBLING_DEPTH + depth)
            budget = min(budget, streams + max(share, SMALLEST_SHARE))
        preemptions = self.preemptions
        chunks = []
        index = 0
        while budget:
            # After a preemption there is no room, and its victim may still have a token in flight.
            if index >= len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            sequence = self.running[index]
            index += 1
            take = min(sequence.length - sequence.computed, budget)
            last_token_in_flight = sequence.in_flight and sequence.length >= sequence.limit
            if take and not last_token_in_flight and self._make_room(sequence, sequence.computed + take):
                chunks.append(self._advance(sequence, take))
                budget -= take
        return chunks

    def reserve_draft(self, sequence: S, wanted: int) -> int:
        """How many guesses a sampling chunk may carry. They never preempt."""
        spare = self.cache.room(sequence) - sequence.computed
        granted = max(0, min(wanted, spare, sequence.limit - sequence.length))
        self.cache.grow(sequence, sequence.computed + granted)
        return granted

    def commit(self, chunk: Chunk, sampled: list[int]) -> list[int]:
        """Take a chunk's tokens, one for its last row and one for each guess, up to the first wrong guess."""
        right = 0
        while right < len(chunk.draft) and chunk.draft[right] == sampled[right]:
            right += 1
        sequence = chunk.sequence
        sequence.tokens += sampled[: right + 1]
        sequence.computed += right
        sequence.in_flight -= 1
        return sampled[: right + 1]

    def _admit(self) -> bool:
        while self._queue and self._queue[0][1].ended:
            heapq.heappop(self._queue)
        if not self._queue or not self._slots or not self.cache.admit(self._queue[0][1]):
            return False
        _, sequence = heapq.heappop(self._queue)
        self.waiting -= 1
        sequence.slot = self._slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.prefix_queries += len(sequence.tokens)
            self.prefix_hits += sequence.computed
        self.running.append(sequence)
        return True

    def _make_room(self, sequence: S, tokens: int) -> bool:
        """Preempt the newest until `sequence` has pages for `tokens`, or has itself been preempted."""
        while self.cache.room(sequence) < tokens:
            victim = self.running[-1]
            self._vacate(victim)
            self.add(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        self.cache.grow(sequence, tokens)
        return True

    def _advance(self, sequence: S, take: int) -> Chunk[S]:
        start, end = sequence.computed, sequence.computed + take
        chunk = Chunk(sequence, start, take, samples=end == sequence.length and end < sequence.limit)
        if unscored := sequence.unscored:
            reached = max(0, end - unscored.start)
            chunk.scores, sequence.unscored = unscored[:reached], unscored[reached:]
        sequence.computed = end
        sequence.in_flight += chunk.samples
        self.cache.publish(chunk)
        return chunk

    def _vacate(self, sequence: S) -> None:
        self.cache.release(sequence)
        self.running.remove(sequence)
        self._slots.append(sequence.slot)
        self._on_vacate(sequence.slot)
        sequence.slot = -1
