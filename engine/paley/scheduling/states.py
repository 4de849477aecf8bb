"""The states of recurrent layers. A state cannot be rewound, so a prefix is reused only where a snapshot was taken.

A sequence updates its working state in place. A snapshot is a state that was written at a page border, is named by
the hash of the tokens before it, and is never written again. Nothing is copied: a row is told where to write.
"""

from collections.abc import Iterator

from paley.scheduling.pages import PagePool
from paley.scheduling.sequence import NO_STATE, Chunk, Sequence

# Of the snapshots of an answer. Two, since a template may rewrite the answer's end, and with it the newest border.
NEWEST_KEPT = 2


class States:
    def __init__(self, count: int, page_size: int, stride: int, *, snapshots: bool = True) -> None:
        """A long prompt gets a snapshot every `stride` pages."""
        self.pool = PagePool(count, page_size)
        self._page_size = page_size
        self._stride = stride
        self._snapshots = snapshots
        self.reset()

    def reset(self) -> None:
        self.pool.reset()
        # No sequence may read or write what another writes in the same step, so these wait for the next plan.
        self._in_use: list[int] = []
        self._unpublished: list[tuple[Sequence, int, int]] = []  # with a border and a state

    def settle(self) -> None:
        """The last step that was planned has been launched, so any step from now on comes after it."""
        for sequence, border, state in self._unpublished:
            if border * self._page_size <= len(sequence.tokens):  # else it ended with a token in flight
                self.pool.publish(state, sequence.hash_at(border, self._page_size))
                if border - NEWEST_KEPT > sequence.last_border:
                    self.pool.discard(sequence.hash_at(border - NEWEST_KEPT, self._page_size))
        for state in self._in_use:
            self.pool.release(state)
        self._in_use, self._unpublished = [], []

    def resumable(self, hashes: list[bytes]) -> Iterator[bool]:
        return (self.pool.find(page_hash) is not None for page_hash in hashes)

    def coming(self, hashes: list[bytes], after: int) -> bool:
        """Whether the step being planned takes a snapshot of this prefix past that border."""
        size = self._page_size
        return any(
            after < border <= min(len(hashes), len(sequence.tokens) // size)
            and sequence.hash_at(border, size) == hashes[border - 1]
            for sequence, border, _ in self._unpublished
        )

    def has_room(self, sequence: Sequence, border: int) -> bool:
        return self.pool.free_beside(self._cached(sequence, border)) > 0

    def resume(self, sequence: Sequence, border: int) -> None:
        for snapshot in self._cached(sequence, border):
            self.pool.share(snapshot)
            sequence.state = snapshot
        sequence.working_state = self.pool.allocate()

    def assign(self, chunk: Chunk) -> None:
        """Say what the chunk reads and writes. Snapshots never preempt, and the deepest come first."""
        sequence, size = chunk.sequence, self._page_size
        chunk.state_read = sequence.state
        for border in range(chunk.end // size, chunk.start // size, -1):
            wanted = border > sequence.last_border or border in sequence.landmarks or border % self._stride == 0
            if wanted and self._snapshots and self.pool.free:
                self._unpublished.append((sequence, border, self._write(chunk, border * size)))
        self._move(sequence, chunk.state_writes.setdefault(chunk.end, sequence.working_state))

    def assign_draft(self, chunk: Chunk) -> None:
        """Each guess writes a state of its own, since any of them may be the last that is right."""
        for guesses in range(1, len(chunk.draft) + 1):
            self._write(chunk, chunk.end + guesses)

    def accept(self, chunk: Chunk, right: int) -> None:
        sequence, size, end = chunk.sequence, self._page_size, chunk.end + right
        borders = range(chunk.end // size + 1, end // size + 1) if self._snapshots else range(0)
        self._unpublished += [(sequence, border, chunk.state_writes[border * size]) for border in borders]
        self._move(sequence, chunk.state_writes[end])
        if not (borders and end % size == 0):  # no snapshot, so it becomes the working state
            self.pool.release(sequence.working_state)
            sequence.working_state = sequence.state

    def release(self, sequence: Sequence) -> None:
        for state in {sequence.state, sequence.working_state} - {NO_STATE}:
            self.pool.release(state)
        sequence.state = sequence.working_state = NO_STATE

    def _write(self, chunk: Chunk, tokens: int) -> int:
        chunk.state_writes[tokens] = state = self.pool.allocate()
        self._in_use.append(state)
        return state

    def _move(self, sequence: Sequence, state: int) -> None:
        """A sequence holds its working state and, where that is another, the one that it goes on from."""
        if sequence.state not in (NO_STATE, sequence.working_state):
            self._in_use.append(sequence.state)
        if state != sequence.working_state:
            self.pool.share(state)
        sequence.state = state

    def _cached(self, sequence: Sequence, border: int) -> list[int]:
        snapshot = self.pool.find(sequence.hash_at(border, self._page_size)) if border else None
        return [] if snapshot is None else [snapshot]
