"""A checkpoint's tensors by name: read one at a time, checked, and each accounted for."""

import json
import logging
import math
import pickle
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint.hub import PROGRESS_SECONDS
from paley.errors import LoadError

logger = logging.getLogger(__name__)

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SAFETENSORS_DTYPES = dict(
    zip(
        ("BF16", "F16", "F32", "F64", "U8", "I8", "I16", "I32", "I64", "BOOL", "F8_E4M3", "F8_E5M2"),
        (*FLOATS, *INTEGERS, torch.bool, torch.float8_e4m3fn, torch.float8_e5m2),
        strict=True,
    )
)
LONGEST_HEADER = 100_000_000  # the limit of the safetensors format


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
        self.modules = {name[:end] for name in entries for end, letter in enumerate(name) if letter == "."}
        self.unread = {name: entry.nbytes for name, entry in entries.items()}
        self._total = sum(self.unread.values())
        self._reported = time.monotonic()

    def __contains__(self, name: str) -> bool:
        return name in self.entries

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
        if time.monotonic() > self._reported + PROGRESS_SECONDS:
            self._reported = time.monotonic()
            done = self._total - sum(self.unread.values())
            logger.info("Loading weights: %d%% of %.0f MiB", 100 * done // self._total, self._total / 2**20)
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
        self.entries.clear()  # lets go of a mapped .pt file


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


def read_pickle(file: Path) -> dict[str, Any]:
    """The dictionary in a file of `torch.save`, which may hold tensors and plain values but no code."""
    with _opened(file) as stream:
        zipped = stream.read(2) == b"PK"
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError):
        raise LoadError(f"{file} is damaged, or holds more than tensors and plain values") from None
    if not isinstance(content, dict):
        raise LoadError(f"{file} does not hold a dictionary of tensors")
    return content


def read_safetensors(file: Path) -> dict[str, Entry]:
    """Only the header is read now. Tensors are read and not mapped, so no page of the file stays in the process."""
    with _opened(file) as stream:
        size, start = file.stat().st_size, stream.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise LoadError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if 8 + length > min(size, LONGEST_HEADER):
            raise LoadError(f"{file} is truncated or damaged: its header does not fit in its {size:,} bytes")
        header = stream.read(length)
    entries, spans = {}, []
    try:
        for name, about in json.loads(header).items():
            if name == "__metadata__":
                continue
            if about["dtype"] not in SAFETENSORS_DTYPES:
                raise LoadError(f"the tensor {name} has the type {about['dtype']}, which Paley does not read")
            shape, dtype = tuple(about["shape"]), SAFETENSORS_DTYPES[about["dtype"]]
            first, last = about["data_offsets"]
            entries[name] = Entry(shape, dtype, partial(_read_tensor, file, 8 + length + first, shape, dtype))
            if any(type(n) is not int or n < 0 for n in (first, *shape)) or last - first != entries[name].nbytes:
                raise ValueError(name)
            spans.append((first, last))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LoadError(f"{file} is damaged: its header is not that of a safetensors file") from None
    end = 0
    for first, last in sorted(spans):
        if first != end:
            raise LoadError(f"{file} is damaged: its tensors overlap or leave a gap")
        end = last
    if size != 8 + length + end:
        raise LoadError(f"{file} is truncated or damaged: it has {size:,} bytes, not {8 + length + end:,}")
    return entries


def _read_tensor(file: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(math.prod(shape), dtype=dtype, device="cpu")
    with _opened(file) as stream:
        stream.seek(offset)
        if stream.readinto(tensor.view(torch.uint8).numpy().data) != tensor.nbytes:
            raise LoadError(f"{file} was truncated while it was being read")
    return tensor.view(shape)


def _opened(file: Path) -> BufferedReader:
    try:
        return file.open("rb")
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from None
