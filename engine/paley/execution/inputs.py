"""A step's tokens, positions and page table, kept in buffers that stay in place on the device."""

import numpy as np
import torch
from torch import Tensor

from paley.hardware.transfer import Buffer, upload
from paley.scheduling.scheduler import Chunk
from paley_kernels.operands import Step


class StepInputs:
    def __init__(self, max_rows: int, seats: int, pages_per_seat: int, device: torch.device) -> None:
        self.device = device
        self.tokens, self.positions, self.seats = (Buffer(max_rows, device) for _ in range(3))
        self.starts = Buffer(seats + 1, device)
        self.page_table = Buffer(seats * pages_per_seat, device)
        self.pages_per_seat = pages_per_seat
        self.sequences = self.longest = 1
        # Each seat's newest token, for a step that is launched before the host has seen it.
        self._newest = torch.zeros(seats, dtype=torch.int32, device=device)
        # The page list that each seat's row mirrors, and how much of it. A sequence gets a new list on admission.
        self._mirrored: list[tuple[list[int], int]] = [([], 0)] * seats

    def load(self, chunks: list[Chunk]) -> list[int]:
        """Returns the first row of each chunk, then the number of rows."""
        tokens: list[int] = []
        positions: list[int] = []
        seats: list[int] = []
        starts, unseen_rows = [0], []
        for chunk in chunks:
            sequence, rows = chunk.sequence, chunk.count + len(chunk.draft)
            if chunk.start == len(sequence.tokens):
                unseen_rows.append(len(tokens))
                tokens.append(0)
            else:
                tokens += sequence.tokens[chunk.start : chunk.start + chunk.count] + chunk.draft
            positions += range(chunk.start, chunk.start + rows)
            seats += [sequence.seat] * rows
            starts.append(len(tokens))
        self.tokens.fill(tokens)
        self.positions.fill(positions)
        self.seats.fill(seats)
        self.starts.fill(starts)
        self.sequences, self.longest = len(chunks), max(chunk.count + len(chunk.draft) for chunk in chunks)
        self._update_page_table(chunks)
        if unseen_rows:
            unseen = upload(unseen_rows, np.int64, self.device)
            self.tokens.tensor[unseen] = self._newest[self.seats.tensor[unseen]]
        return starts

    def remember(self, seats: list[int], tokens: Tensor) -> None:
        self._newest[upload(seats, np.int64, self.device)] = tokens.clamp(min=0)

    def step(self, rows: int) -> Step:
        return Step(
            tokens=self.tokens.tensor[:rows],
            positions=self.positions.tensor[:rows],
            seats=self.seats.tensor[:rows],
            page_table=self.page_table.tensor.view(-1, self.pages_per_seat),
            starts=self.starts.tensor[: self.sequences + 1],
            longest=self.longest,
        )

    def _update_page_table(self, chunks: list[Chunk]) -> None:
        cells: list[int] = []
        pages: list[int] = []
        for chunk in chunks:
            seat, held = chunk.sequence.seat, chunk.sequence.pages
            mirrored, count = self._mirrored[seat]
            first = count if mirrored is held else 0
            if first < len(held):
                cells += range(seat * self.pages_per_seat + first, seat * self.pages_per_seat + len(held))
                pages += held[first:]
                self._mirrored[seat] = held, len(held)
        if cells:
            self.page_table.scatter(cells, pages)
