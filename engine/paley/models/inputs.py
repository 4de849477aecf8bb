"""A step's tokens, positions, page tables and states, kept in buffers that stay in place on the device."""

import numpy as np
import torch
from torch import Tensor

from paley.hardware.transfer import Buffer, upload
from paley.scheduling.sequence import NO_STATE, Chunk, Sequence
from paley_kernels.operands import Step


class PageTable:
    """A row for each slot. Only the pages that a sequence has gained are sent to the device."""

    def __init__(self, slots: int, pages_per_slot: int, device: torch.device) -> None:
        self._cells = Buffer(slots * pages_per_slot, device)
        self.tensor = self._cells.tensor.view(slots, pages_per_slot)
        self._width = pages_per_slot
        # The page list that each row mirrors, and how much of it. A sequence gets a new list on admission.
        self._mirrored: list[tuple[list[int], int]] = [([], 0)] * slots

    def update(self, rows: list[tuple[int, list[int]]]) -> None:
        cells: list[int] = []
        pages: list[int] = []
        for slot, held in rows:
            mirrored, count = self._mirrored[slot]
            first = count if mirrored is held else 0
            if first < len(held):
                cells += range(slot * self._width + first, slot * self._width + len(held))
                pages += held[first:]
                self._mirrored[slot] = held, len(held)
        if cells:
            self._cells.scatter(cells, pages)


class StepInputs:
    def __init__(
        self,
        max_rows: int,
        slots: int,
        pages_per_slot: int,
        device: torch.device,
        *,
        windows: bool = False,
        states: bool = False,
    ) -> None:
        self.device = device
        self.tokens, self.positions, self.slots = (Buffer(max_rows, device) for _ in range(3))
        self.starts = Buffer(slots + 1, device)
        self.page_table = PageTable(slots, pages_per_slot, device)
        self.window_table = PageTable(slots, pages_per_slot, device) if windows else None
        self.state_reads = Buffer(max_rows, device) if states else None
        self.state_writes = Buffer(max_rows, device) if states else None
        self.sequences = self.longest = 1
        # Each slot's newest token, for a step that is launched before the host has seen it.
        self._newest = torch.zeros(slots, dtype=torch.int32, device=device)

    def load(self, chunks: list[Chunk], sequences: int = 0) -> list[int]:
        """Returns the first row of each chunk, then the number of rows. Empty ones make the step up to `sequences`."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts, unseen_rows = [0], []
        for chunk in chunks:
            sequence, rows = chunk.sequence, chunk.count + len(chunk.draft)
            if chunk.start == len(sequence.tokens):
                unseen_rows.append(len(tokens))
                tokens.append(0)
            else:
                tokens += sequence.tokens[chunk.start : chunk.start + chunk.count] + chunk.draft
            positions += range(chunk.start, chunk.start + rows)
            slots += [sequence.slot] * rows
            starts.append(len(tokens))
        self.tokens.fill(tokens)
        self.positions.fill(positions)
        self.slots.fill(slots)
        self.starts.fill(starts + starts[-1:] * (sequences - len(chunks)))
        self.sequences = max(sequences, len(chunks))
        self.longest = max(chunk.count + len(chunk.draft) for chunk in chunks)
        self.page_table.update([(chunk.sequence.slot, chunk.sequence.pages) for chunk in chunks])
        if self.window_table:
            self.window_table.update([(chunk.sequence.slot, chunk.sequence.window_pages) for chunk in chunks])
        if self.state_reads and self.state_writes:
            reads, writes = _states_by_row(chunks, starts)
            self.state_reads.fill(reads)
            self.state_writes.fill(writes)
        if unseen_rows:
            unseen = upload(unseen_rows, np.int64, self.device)
            self.tokens.tensor[unseen] = self._newest[self.slots.tensor[unseen]]
        return starts

    def remember(self, slots: list[int], tokens: Tensor) -> None:
        self._newest[upload(slots, np.int64, self.device)] = tokens
        self._newest.relu_()  # a failed draw is negative, and the next step embeds it before the host knows

    def step(self, rows: int) -> Step:
        return Step(
            tokens=self.tokens.tensor[:rows],
            positions=self.positions.tensor[:rows],
            slots=self.slots.tensor[:rows],
            page_table=self.page_table.tensor,
            starts=self.starts.tensor[: min(self.sequences, rows) + 1],
            longest=self.longest,
            state_reads=self.state_reads.tensor[:rows] if self.state_reads else None,
            state_writes=self.state_writes.tensor[:rows] if self.state_writes else None,
            window_table=self.window_table.tensor if self.window_table else None,
        )


def _states_by_row(chunks: list[Chunk], starts: list[int]) -> tuple[list[int], list[int]]:
    reads, writes = [NO_STATE] * starts[-1], [NO_STATE] * starts[-1]
    for chunk, first_row in zip(chunks, starts, strict=False):
        reads[first_row] = chunk.state_read
        for tokens, state in chunk.state_writes.items():
            writes[first_row + tokens - 1 - chunk.start] = state
    return reads, writes


def one_step(pieces: list[tuple[int, int, list[int]]], pages_per_slot: int, device: torch.device) -> Step:
    """A step outside the engine. Each piece is a slot, a position and the tokens from there.

    A slot has the state of its own number, and its own run of pages.
    """
    chunks = []
    for slot, start, tokens in pieces:
        pages = list(range(slot * pages_per_slot, (slot + 1) * pages_per_slot))
        sequence = Sequence(slot, [0] * start + tokens, 0, (0, 0), slot=slot, pages=pages)
        read, writes = slot if start else NO_STATE, {start + len(tokens): slot}
        chunks.append(Chunk(sequence, start, len(tokens), samples=False, state_read=read, state_writes=writes))
    rows = sum(chunk.count for chunk in chunks)
    inputs = StepInputs(rows, max(slot for slot, _, _ in pieces) + 1, pages_per_slot, device, states=True)
    inputs.load(chunks)
    return inputs.step(rows)
