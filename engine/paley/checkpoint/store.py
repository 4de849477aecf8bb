"""A checkpoint's tensors by name: read one at a time, checked, and each accounted for."""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from paley.checkpoint.hub import PROGRESS_SECONDS
from paley.errors import LoadError

logger = logging.getLogger(__name__)

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # a new contiguous copy on the CPU

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Store:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = dict(entries)
        self.modules = _modules_of(entries)
        self.unread = {name: entry.nbytes for name, entry in entries.items()}
        self._total = sum(self.unread.values())
        self._reported = time.monotonic()
        self._percent = 0
        self.reports_progress = True

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def add(self, entries: Mapping[str, Entry]) -> None:
        """Tensors that are derived from stored ones, such as the experts of a stack."""
        self.entries |= entries
        self.modules |= _modules_of(entries)
        self.unread |= {name: entry.nbytes for name, entry in entries.items()}

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise LoadError(f"the checkpoint lacks the tensor {name}")
        return self.entries[name]

    def take(self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        entry = self.entry(name)
        if entry.dtype not in dtypes:
            expected = " or ".join(map(dtype_name, dtypes))
            raise LoadError(f"the tensor {name} is {dtype_name(entry.dtype)}, but the config calls for {expected}")
        if shape is not None and entry.shape != tuple(shape):
            raise LoadError(f"the tensor {name} has shape {list(entry.shape)}, but the config calls for {list(shape)}")
        self.unread.pop(name, None)
        if self.reports_progress and time.monotonic() > self._reported + PROGRESS_SECONDS:
            self._reported = time.monotonic()
            # Derived entries may stand for more bytes than the stored ones did.
            self._percent = max(self._percent, 100 - 100 * sum(self.unread.values()) // max(self._total, 1))
            logger.info("Loading weights: %d%% of %.0f MiB", self._percent, self._total / 2**20)
        return entry.read()

    def take_finite(self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        return require_finite(self.take(name, shape, dtypes), name)

    def ignore(self, name: str) -> None:
        """Account for a tensor, or for all the tensors under a module."""
        self.unread.pop(name, None)
        if name in self.modules:
            self.unread = {key: size for key, size in self.unread.items() if not key.startswith(name + ".")}

    def finish(self) -> None:
        if self.unread:
            names = sorted(self.unread)
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise LoadError(
                f"the checkpoint has tensors that its config does not explain: {', '.join(names[:3])}{more}"
            )
        self.entries.clear()  # lets go of the files


def _modules_of(names: Collection[str]) -> set[str]:
    return {name[:end] for name in names for end, letter in enumerate(name) if letter == "."}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_finite(tensor: Tensor, name: str) -> Tensor:
    values = tensor if tensor.dtype in FLOATS else tensor.float()
    if values.numel() and not all(map(math.isfinite, values.aminmax())):
        raise LoadError(f"the tensor {name} holds NaN or infinity")
    return tensor


def entries_of(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise LoadError(f"the checkpoint's entry {name} is not a tensor")
    return {name: Entry(tuple(t.shape), t.dtype, partial(copy, t)) for name, t in tensors.items()}


def join_shards(files: list[Path], read: Callable[[Path], dict[str, Entry]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for file in files:
        shard = read(file)
        if repeated := entries.keys() & shard.keys():
            raise LoadError(f"the tensor {min(repeated)} is in {file} and in another shard too")
        entries |= shard
    return entries
