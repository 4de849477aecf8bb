"""A list of kernel calls that is written once and replayed for any number of rows, much as a CUDA graph is."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paley_kernels.cpu.jit.compiler import Kernel, compile_kernel, flatten
from paley_kernels.cpu.jit.targets import Target
from paley_kernels.cpu.runtime.pool import Job, Pool, aligned_zeros


class Tape:
    def __init__(self, pool: Pool, target: Target) -> None:
        self._pool, self._target = pool, target
        self._row_count = np.zeros(1, np.int32)
        self.rows = torch.from_numpy(self._row_count)  # kernels read from it how many rows this run has
        self._calls: list[tuple[int, int]] = []  # the code's address, and where its arguments start in `_slots`
        self._weights: list[tuple[int, int, int]] = []  # for each call, what it or the next matmul reads
        self._slots: list[int] = []
        self._scratch_bytes = 0
        self._kept: list[Tensor] = []
        self._buffers: dict[int, np.ndarray] = {}  # by address
        self._spare: dict[int, list[np.ndarray]] = defaultdict(list)  # by size
        self._job: Job | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Calls run in order, so a tensor's memory serves later calls as soon as Python has dropped the tensor."""
        size = math.prod(shape) * dtype.itemsize
        spare = self._spare[size]
        buffer = spare.pop() if spare else aligned_zeros(size // 8 + 1).view(np.uint8)[:size]
        self._buffers[buffer.ctypes.data] = buffer
        lease = buffer.view()
        weakref.finalize(lease, spare.append, buffer)
        return torch.from_numpy(lease).view(dtype).view(shape)

    def add(self, kernel: Kernel, *arguments: Any) -> None:
        first = len(self._slots)
        tensors: list[Tensor] = []
        compiled = compile_kernel(kernel, arguments, flatten(arguments, self._slots, tensors), self._target)
        self._calls.append((compiled.address, first))
        self._scratch_bytes = max(self._scratch_bytes, compiled.scratch_bytes)
        self._kept += [tensor for tensor in tensors if tensor.untyped_storage().data_ptr() not in self._buffers]

    def lead_up_to(self, tiles: Tensor) -> None:
        """The last call reads these weights, a row for each item, so threads that wait before it may prefetch them."""
        weights = tiles.data_ptr(), len(tiles), tiles.nbytes // len(tiles)
        self._weights += [weights] * (len(self._calls) - len(self._weights))

    def run(self, rows: int, meanwhile: Callable[[], None] | None = None) -> None:
        if self._job is None:
            words = [call + weights for call, weights in zip_longest(self._calls, self._weights, fillvalue=(0,) * 3)]
            calls, self._arguments = np.array(words, np.int64).reshape(-1, 5), np.array(self._slots, np.int64)
            calls[:, 1] = self._arguments.ctypes.data + self._arguments.itemsize * calls[:, 1]
            self._job = Job(calls, self._scratch_bytes, self._pool.teams)
        self._row_count[0] = rows
        self._pool.run(self._job, meanwhile)
