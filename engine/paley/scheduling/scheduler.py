"""Decides which tokens each step computes. It handles only integers.

A sequence knows its tokens and how many of them are computed. A prompt chunk, a decode, a cache hit and a resumed
request are then all the same thing: compute the next few.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from paley.scheduling.pages import PagePool, chain, root

# While streams run, a step's prompt tokens are held to `prompt_share` times their number, or times this if fewer.
FEWEST_STREAMS = 16
# The depth into a prompt at which a small model's attention costs as much as its matmuls. The share shrinks to match.
DOUBLING_DEPTH = 2048
SMALLEST_SHARE = 16  # tokens; with fewer, reading the weights would take most of the time


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, then the output
    limit: int  # it ends at this many tokens
    rank: tuple[int, int]  # priority and arrival: the lowest is admitted first
    salt: str | None = None
    unscored: range = range(0)  # positions whose logits have yet to score the prompt, so the cache may not skip them
    computed: int = 0  # counts the steps that are planned, finished or not
    in_flight: int = 0  # tokens being sampled, which `tokens` does not have yet
    slot: int = -1  # its row of the page table while it runs
    pages: list[int] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)  # of its full pages
    published: int = 0
    cached_tokens: int | None = None  # found in the prefix cache on first admission
    ended: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight


@dataclass(slots=True)
class Chunk:
    """A sequence's part in one step: `count` tokens from `start`, then guesses at those that follow."""

    sequence: Sequence
    start: int
    count: int
    samples: bool
    scores: range = range(0)  # positions whose logits score the next token of the prompt
    draft: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        *,
        slots: int,
        budget: int,
        prompt_share: int | None = None,
        prefix_caching: bool = True,
        on_vacate: Callable[[int], None] = lambda slot: None,
    ) -> None:
        self.pool = pool
        self.budget = budget
        self.prompt_share = prompt_share
        self.prefix_caching = prefix_caching
        self.preemptions = self.prefix_queries = self.prefix_hits = 0
        self._slot_count = slots
        self._on_vacate = on_vacate
        self.reset()

    def reset(self) -> None:
        """Forget every sequence and every cached page."""
        self.pool.reset()
        self.running: list[Sequence] = []  # in order of admission, so only the last can be part-way through a prompt
        self.waiting = 0
        self._queue: list[tuple[tuple[int, int], Sequence]] = []  # a heap; ended sequences are dropped lazily
        self._slots = list(reversed(range(self._slot_count)))

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._queue, (sequence.rank, sequence))
        self.waiting += 1

    def end(self, sequence: Sequence) -> None:
        sequence.ended = True
        if sequence.slot >= 0:
            self._vacate(sequence)
            return
        self.waiting -= 1
        if len(self._queue) > 2 * self.waiting:
            self._queue = sorted(entry for entry in self._queue if not entry[1].ended)

    def plan(self) -> list[Chunk]:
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

    def reserve_draft(self, sequence: Sequence, wanted: int) -> int:
        """How many guesses a sampling chunk may carry. They never preempt."""
        spare = (len(sequence.pages) + self.pool.free) * self.pool.page_size - sequence.computed
        granted = max(0, min(wanted, spare, sequence.limit - sequence.length))
        self._grow(sequence, sequence.computed + granted)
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
        if not self._queue or not self._slots:
            return False
        sequence, pool = self._queue[0][1], self.pool
        # The last token is always computed, since its logits are needed.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        cached = pool.find(self._names(sequence, reusable)) if self.prefix_caching else []
        if pool.pages_for(len(sequence.tokens)) - len(cached) > pool.free - pool.idle_among(cached):
            return False
        heapq.heappop(self._queue)
        self.waiting -= 1
        for page in cached:
            pool.share(page)
        sequence.pages, sequence.published, sequence.computed = cached, len(cached), len(cached) * pool.page_size
        sequence.slot = self._slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.prefix_queries += len(sequence.tokens)
            self.prefix_hits += sequence.computed
        self.running.append(sequence)
        return True

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Preempt the newest until `sequence` has pages for `tokens`, or has itself been preempted."""
        while self.pool.pages_for(tokens) - len(sequence.pages) > self.pool.free:
            victim = self.running[-1]
            self._vacate(victim)
            self.add(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        self._grow(sequence, tokens)
        return True

    def _grow(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) * self.pool.page_size < tokens:
            sequence.pages.append(self.pool.allocate())

    def _advance(self, sequence: Sequence, take: int) -> Chunk:
        start, end = sequence.computed, sequence.computed + take
        chunk = Chunk(sequence, start, take, samples=end == sequence.length and end < sequence.limit)
        if unscored := sequence.unscored:
            chunk.scores, sequence.unscored = (
                unscored[: max(0, end - unscored.start)],
                unscored[max(0, end - unscored.start) :],
            )
        sequence.computed = end
        sequence.in_flight += chunk.samples
        # Published before they are written: attention stores every row's keys before any row reads, so the choices
        # of one prompt share its pages within a step.
        known = min(end, len(sequence.tokens))
        if self.prefix_caching and known // self.pool.page_size > sequence.published:
            for name in self._names(sequence, known, first=sequence.published):
                self.pool.publish(sequence.pages[sequence.published], name)
                sequence.published += 1
        return chunk

    def _names(self, sequence: Sequence, tokens: int, first: int = 0) -> list[bytes]:
        names, size = sequence.names, self.pool.page_size
        for page in range(len(names), tokens // size):
            parent = names[-1] if names else root(sequence.salt)
            names.append(chain(parent, sequence.tokens[page * size : (page + 1) * size]))
        return names[first : tokens // size]

    def _vacate(self, sequence: Sequence) -> None:
        # Tail first: a shared prefix should be the last thing evicted.
        for page in reversed(sequence.pages):
            self.pool.release(page)
        self.running.remove(sequence)
        self._slots.append(sequence.slot)
        self._on_vacate(sequence.slot)
        sequence.pages, sequence.slot, sequence.computed = [], -1, 0
