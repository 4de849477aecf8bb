"""Copies rank 0's steps into tensors of the other ranks that stay in place, as a recorded step needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paley.parallel.shard import Plan, tables_of
from paley_kernels.operands import Cache, Step


class Frame(NamedTuple):
    """What the steps of one recording have in common."""

    most_rows: int
    has_states: bool
    plan: Plan


class Mirror:
    """The integers of a step whose contents change."""

    def __init__(self, step: Step, caches: Sequence[Cache | Tensor], context: int) -> None:
        self.frame = Frame(len(step.tokens), step.state_reads is not None, Plan.of(step, caches, context))
        by_row = step.slots, step.positions, step.tokens, step.state_reads, step.state_writes
        self._by_row = [column.numpy() for column in by_row if column is not None]
        self._tables = [table.numpy() for table in tables_of(step)]
        self._page_size = next((cache.page_size for cache in caches if isinstance(cache, Cache)), context)

    def read(self, rows: int) -> tuple[list[list[int]], list[bytes]]:
        """Of the page tables, only the rows of this step's sequences, and only as far as the longest goes."""
        by_row = [column[:rows].tolist() for column in self._by_row]
        slots, pages = self._used(by_row)
        return by_row, [table[slots, :pages].tobytes() for table in self._tables]

    def write(self, by_row: list[list[int]], tables: list[bytes]) -> int:
        """Gives the number of rows."""
        for column, values in zip(self._by_row, by_row, strict=True):
            column[: len(values)] = values
        slots, pages = self._used(by_row)
        for table, contents in zip(self._tables, tables, strict=True):
            table[slots, :pages] = np.frombuffer(contents, np.int32).reshape(len(slots), -1)
        return len(by_row[0])

    def _used(self, by_row: list[list[int]]) -> tuple[list[int], int]:
        return list(dict.fromkeys(by_row[0])), max(by_row[1]) // self._page_size + 1


def blank_step(frame: Frame) -> Step:
    tokens, positions, slots, *states = torch.zeros(5, frame.most_rows, dtype=torch.int32)
    reads, writes = states if frame.has_states else (None, None)
    table, *windows = (torch.zeros(shape, dtype=torch.int32) for shape in frame.plan.tables)
    starts = torch.zeros(2, dtype=torch.int32)  # the CPU kernels read neither it nor `longest`
    return Step(tokens, positions, slots, table, starts, 0, reads, writes, *windows)


def first_rows(step: Step, rows: int) -> Step:
    by_row = "tokens", "positions", "slots", "state_reads", "state_writes"
    return replace(step, **{name: column[:rows] for name in by_row if (column := getattr(step, name)) is not None})
