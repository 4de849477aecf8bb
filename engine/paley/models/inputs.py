"""A step's tokens, positions and page table, kept in buffers that stay in place on the device."""

import numpy as np
import torch
from torch import Tensor

from paley.hardware.transfer import Buffer, upload
from paley.scheduling.sequence import Chunk, Sequence
from paley_kernels.operands import Step


class StepInputs:
    def __init__(self, max_rows: int, slots: int, pages_per_slot: int, device: torch.device) -> None:
        self.device = device
        self.tokens, self.positions, self.slots = (Buffer(max_rows, device) for _ in range(3))
        self.starts = Buffer(slots + 1, device)
        self.page_table = Buffer(slots * pages_per_slot, device)
        self.pages_per_slot = pages_per_slot
        self.sequences = self.longest = 1
        # Each slot's newest token, for a step that is launched before the host has seen it.
        self._newest = torch.zeros(slots, dtype=torch.int32, device=device)
        # The page list that each slot's row mirrors, and how much of it. A sequence gets a new list on admission.
        self._mirrored: list[tuple[list[int], int]] = [([], 0)] * slots

    def load(self, chunks: list[Chunk]) -> list[int]:
        """Returns the first row of each chunk, then the number of rows."""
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
        self.starts.fill(starts)
        self.sequences, self.longest = len(chunks), max(chunk.count + len(chunk.draft) for chunk in chunks)
        self._update_page_table(chunks)
        if unseen_rows:
            unseen = upload(unseen_rows, np.int64, self.device)
            self.tokens.tensor[unseen] = self._newest[self.slots.tensor[unseen]]
        return starts

    def remember(self, slots: list[int], tokens: Tensor) -> None:
        self._newest[upload(slots, np.int64, self.device)] = tokens.clamp(min=0)

    def step(self, rows: int) -> Step:
        return Step(
            tokens=self.tokens.tensor[:rows],
            positions=self.positions.tensor[:rows],
            slots=self.slots.tensor[:rows],
            page_table=self.page_table.tensor.view(-1, self.pages_per_slot),
            starts=self.starts.tensor[: min(self.sequences, rows) + 1],
            longest=self.longest,
        )

    def _update_page_table(self, chunks: list[Chunk]) -> None:
        cells: list[int] = []
        pages: list[int] = []
        for chunk in chunks:
            slot, held = chunk.sequence.slot, chunk.sequence.pages
            mirrored, count = self._mirrored[slot]
            first = count if mirrored is held else 0
            if first < len(held):
                cells += range(slot * self.pages_per_slot + first, slot * self.pages_per_slot + len(held))
                pages += held[first:]
                self._mirrored[slot] = held, len(held)
        if cells:
            self.page_table.scatter(cells, pages)


def one_step(pieces: list[tuple[int, int, list[int]]], pages_per_slot: int, device: torch.device) -> Step:
    """A step outside the engine. Each piece is a slot, a position and the tokens from there; slots own their pages."""
    chunks = []
    for slot, start, tokens in pieces:
        pages = list(range(slot * pages_per_slot, (slot + 1) * pages_per_slot))
        sequence = Sequence(slot, [0] * start + tokens, 0, (0, 0), slot=slot, pages=pages)
        chunks.append(Chunk(sequence, start, len(tokens), samples=False))
    rows = sum(chunk.count for chunk in chunks)
    inputs = StepInputs(rows, max(slot for slot, _, _ in pieces) + 1, pages_per_slot, device)
    inputs.load(chunks)
    return inputs.step(rows)
