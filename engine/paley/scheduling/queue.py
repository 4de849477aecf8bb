"""The order in which waiting sequences are admitted and running ones are preempted."""

import heapq
from collections import Counter
from typing import Generic, TypeVar

from paley.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)


class FairQueue(Generic[S]):
    """By priority, then by how few of a call's sequences run, so that a large `n` starves nobody, then by arrival."""

    def __init__(self) -> None:
        self.running: Counter[int | None] = Counter()  # by group
        self._size = 0
        self._heaps: dict[int | None, list[tuple[tuple[int, int], S]]] = {}  # by group; the ended are dropped lazily

    def __len__(self) -> int:
        return self._size

    def standing(self, sequence: Sequence) -> tuple[int, int, int]:
        """The lowest is admitted first and preempted last."""
        priority, arrival = sequence.rank
        return priority, self.running[sequence.group], arrival

    def outranks(self, waiting: Sequence, running: Sequence) -> bool:
        """Whether it should take the other's place. Between calls, only if that leaves the other's no worse off."""
        priority, siblings, _ = self.standing(waiting)
        return (priority, siblings + 1) < self.standing(running)[:2]

    def add(self, sequence: S) -> None:
        heapq.heappush(self._heaps.setdefault(sequence.group, []), (sequence.rank, sequence))
        self._size += 1

    def first(self) -> S | None:
        return min((heap[0][1] for heap in self._heaps.values()), key=self.standing, default=None)

    def remove(self, sequence: S) -> None:
        """It is the first of its group, or it has ended."""
        self._size -= 1
        heap = self._heaps[sequence.group]
        if len(heap) > 2 * self._size + 1:
            heap[:] = sorted(entry for entry in heap if not entry[1].ended)
        while heap and (heap[0][1] is sequence or heap[0][1].ended):
            heapq.heappop(heap)
        if not heap:
            del self._heaps[sequence.group]

    def count_running(self, sequence: Sequence, change: int) -> None:
        if sequence.group is not None:
            self.running[sequence.group] += change
            if not self.running[sequence.group]:
                del self.running[sequence.group]
