"""Decides which tokens each step computes."""

from collections.abc import Callable, Container
from typing import Generic, TypeVar

from paley.scheduling.cache import CacheManager
from paley.scheduling.images import fewest_rows, most_rows
from paley.scheduling.queue import FairQueue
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
        self.embedded: Container[bytes] = ()  # the digests of the images that prompts may go on into
        self._slot_count = slots
        self._on_vacate = on_vacate
        self.reset()

    def reset(self) -> None:
        """Forget every sequence and every cached page."""
        self.cache.reset()
        self.running: list[S] = []
        self._queue = FairQueue[S]()
        self._slots = list(reversed(range(self._slot_count)))

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def add(self, sequence: S) -> None:
        self._queue.add(sequence)

    def end(self, sequence: S) -> None:
        sequence.ended = True
        if sequence.slot >= 0:
            self._vacate(sequence)
        else:
            self._queue.remove(sequence)

    def plan(self) -> list[Chunk[S]]:
        """The next step. It may be asked for while the last one is still in flight."""
        self.cache.begin_step(self.running)
        self._make_way()
        ready = [sequence for sequence in self.running if _has_work(sequence)]
        streams = [sequence for sequence in ready if sequence.length - sequence.computed == 1]
        prompts = sorted((sequence for sequence in ready if _in_prompt(sequence)), key=self._queue.standing)
        budget = self._budget(len(streams), prompts[0].computed if prompts else 0)
        if passing := self._passing(prompts):
            prompts = [passing, *(sequence for sequence in prompts if sequence is not passing)]

        # Room is made for all before any advances, since a sequence that has advanced can no longer be preempted.
        preemptions = self.preemptions
        takes: list[tuple[S, int]] = []
        for sequence in streams + prompts:
            share = budget - budget // 2 if sequence is passing else budget
            fewest = fewest_rows(sequence, self.embedded)
            if 0 < share < fewest:  # it goes over its share, or else nothing may pass it
                share = fewest if fewest + sum(take for _, take in takes) <= self.budget else 0
                budget = max(budget, share) if share else 0
            if share and sequence.slot >= 0 and (take := self._make_room(sequence, share, fewest)):
                takes.append((sequence, take))
                budget -= take
        chunks = [self._advance(sequence, take) for sequence, take in takes if sequence.slot >= 0]

        while budget and self.preemptions == preemptions and (admitted := self._admit()):
            if take := self._make_room(admitted, budget):
                chunks.append(self._advance(admitted, take))
                budget -= take
        return chunks

    def reserve_draft(self, sequence: S, wanted: int) -> int:
        """How many guesses a sampling chunk may carry. They never preempt."""
        granted = max(0, min(wanted, self.cache.room_for_guesses(sequence), sequence.limit - sequence.length))
        self.cache.grow(sequence, sequence.computed + granted)
        return granted

    def add_draft(self, chunk: Chunk, draft: list[int]) -> None:
        """No more guesses than were reserved."""
        chunk.draft = draft
        self.cache.add_draft(chunk)

    def commit(self, chunk: Chunk, sampled: list[int]) -> list[int]:
        """Take a chunk's tokens, one for its last row and at most one for each guess, up to the first wrong guess."""
        right = 0
        while right < len(sampled) - 1 and chunk.draft[right] == sampled[right]:
            right += 1
        sequence = chunk.sequence
        sequence.tokens += sampled[: right + 1]
        sequence.computed += right
        sequence.in_flight -= 1
        self.cache.accept(chunk, right)
        return sampled[: right + 1]

    def _budget(self, streams: int, depth: int) -> int:
        if not streams or not self.prompt_share:
            return self.budget
        share = self.prompt_share * max(streams, FEWEST_STREAMS) * DOUBLING_DEPTH // (DOUBLING_DEPTH + depth)
        return min(self.budget, streams + max(share, SMALLEST_SHARE))

    def _make_way(self) -> None:
        """Admit the first in the queue at the cost of those it outranks, unless a prompt as urgent is under way."""
        first = self._queue.first()
        if not first or first.in_flight:
            return
        if any(_in_prompt(sequence) and sequence.rank[0] <= first.rank[0] for sequence in self.running):
            return
        victims = []
        while self.running and self._queue.outranks(first, victim := self._least_deserving()):
            if self._admit():
                break
            self._vacate(victim)
            victims.append(victim)
        for victim in victims:
            self._requeue(victim)

    def _passing(self, prompts: list[S]) -> S | None:
        """A prompt of at most half of what the first has left. It gets half of each step, and so need not wait."""

        def is_short(sequence: S) -> bool:
            ahead = prompts[0]
            left = sequence.length - sequence.computed
            return sequence.rank[0] <= ahead.rank[0] and 2 * left <= ahead.length - ahead.computed

        if running := next(filter(is_short, prompts[1:]), None):
            return running
        waiting = self._queue.first() if prompts else None
        return self._admit() if waiting and is_short(waiting) else None

    def _admit(self) -> S | None:
        sequence = self._queue.first()
        # The token in flight of one that was preempted lies in its old slot, so it waits until that is collected.
        if not sequence or sequence.in_flight or not self._slots or not self.cache.admit(sequence):
            return None
        self._queue.remove(sequence)
        self._queue.count_running(sequence, 1)
        sequence.slot = self._slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.prefix_queries += len(sequence.tokens)
            self.prefix_hits += sequence.computed
        self.running.append(sequence)
        return sequence

    def _make_room(self, sequence: S, budget: int, fewest: int = 1) -> int:
        """How many tokens it can take. Others are preempted until `fewest` fit, or it is preempted itself."""
        if not (wanted := most_rows(sequence, min(sequence.length - sequence.computed, budget), self.embedded)):
            return 0
        while (room := self.cache.room(sequence) - sequence.computed) < fewest:
            victim = self._least_deserving()
            self._vacate(victim)
            self._requeue(victim)
            if victim is sequence:
                return 0
        take = most_rows(sequence, min(wanted, room), self.embedded)
        self.cache.grow(sequence, sequence.computed + take)
        return take

    def _least_deserving(self) -> S:
        return max(self.running, key=self._queue.standing)

    def _requeue(self, victim: S) -> None:
        self._queue.add(victim)
        self.preemptions += 1

    def _advance(self, sequence: S, take: int) -> Chunk[S]:
        start, end = sequence.computed, sequence.computed + take
        chunk = Chunk(sequence, start, take, samples=end == sequence.length and end < sequence.limit)
        if unscored := sequence.unscored:
            reached = max(0, end - unscored.start)
            chunk.scores, sequence.unscored = unscored[:reached], unscored[reached:]
        sequence.computed = end
        sequence.in_flight += chunk.samples
        self.cache.advance(chunk)
        return chunk

    def _vacate(self, sequence: S) -> None:
        self.cache.release(sequence)
        self.running.remove(sequence)
        self._queue.count_running(sequence, -1)
        self._slots.append(sequence.slot)
        self._on_vacate(sequence.slot)
        sequence.slot = -1


def _has_work(sequence: Sequence) -> bool:
    last_token_in_flight = sequence.in_flight and sequence.length >= sequence.limit
    return sequence.length > sequence.computed and not last_token_in_flight and not sequence.paused


def _in_prompt(sequence: Sequence) -> bool:
    return sequence.length - sequence.computed > 1
