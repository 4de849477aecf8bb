"""The header of a GGUF file. `gguf.GGUFReader` makes an array of every token, which takes it seconds."""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from paley.errors import LoadError
from paley_kernels.arithmetic import round_up

# The code in `struct` of each type of number.
NUMBERS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
LENGTH = struct.Struct("<Q")
MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in PyTorch's order, which is the file's reversed
    type: GGMLQuantizationType
    file: Path
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        weights, nbytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]  # numbers, strings and lists of them
    tensors: dict[str, TensorInfo]


def read_gguf(files: Sequence[Path]) -> GgufFile:
    """`files` are all the parts of one model, in order. Only the first has the model's metadata."""
    parts = [_read_part(file) for file in files]
    tensors: dict[str, TensorInfo] = {}
    for index, (file, part) in enumerate(zip(files, parts, strict=True)):
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if (number, count) != (index, len(files)):
            raise LoadError(f"{file} has split.no {number} and split.count {count}, not {index} and {len(files)}")
        if repeated := tensors.keys() & part.tensors.keys():
            raise LoadError(f"the tensor {min(repeated)} is in {file} and in another part too")
        tensors.update(part.tensors)
    if (expected := parts[0].metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise LoadError(f"{files[0]} announces {expected} tensors, but its parts hold {len(tensors)}")
    return GgufFile(parts[0].metadata, tensors)


def _read_part(file: Path) -> GgufFile:
    try:
        with file.open("rb") as stream:
            _check_start(file, stream.read(8))
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(file, data).parse()
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from None
    except (struct.error, ValueError, KeyError, OverflowError, RecursionError):
        raise LoadError(f"{file} is truncated or damaged: its header is not that of a GGUF file") from None


def _check_start(file: Path, start: bytes) -> None:
    if start == b"version ":
        raise LoadError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
    if len(start) < 8 or not start.startswith(b"GGUF"):
        raise LoadError(f"{file} is not a GGUF file")
    if int.from_bytes(start[4:], "big") in (2, 3):
        raise LoadError(f"{file} is big-endian, which is not supported")
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        raise LoadError(f"{file} has GGUF version {version}, which is not supported (only 2 and 3)")


class _Parser:
    """Every length is checked against the file's before anything of that length is made."""

    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self.file = file
        self.data = data
        self.position = 8

    def parse(self) -> GgufFile:
        tensor_count, key_count = self.numbers("Q", 2)
        metadata = {self.string(): self.values(self.numbers("I")[0], 1)[0] for _ in range(key_count)}
        listed = [self.listing() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(alignment)
        start = round_up(self.position, alignment)
        tensors = [TensorInfo(name, shape, kind, self.file, start + offset) for name, shape, kind, offset in listed]
        self.check(sorted(tensors, key=lambda tensor: tensor.offset))
        return GgufFile(metadata, {tensor.name: tensor for tensor in tensors})

    def listing(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name = self.string()
        shape = self.numbers("Q", *self.numbers("I"))[::-1] or (1,)
        (number,), (offset,) = self.numbers("I"), self.numbers("Q")
        if not name.isprintable() or len(shape) > MOST_DIMENSIONS:
            raise ValueError(name)
        if number not in GGML_QUANT_SIZES:
            raise LoadError(f"the tensor {name} has GGML's type number {number}, which is not supported")
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise LoadError(f"the tensor {name} has shape {list(shape)}, which is not whole blocks of {kind.name}")
        return name, shape, kind, offset

    def check(self, tensors: list[TensorInfo]) -> None:
        size = len(self.data)
        seen = set()
        for tensor in tensors:
            if (end := tensor.offset + tensor.nbytes) > size:
                raise LoadError(
                    f"{self.file} is truncated or damaged: it has {size:,} bytes, "
                    f"and the tensor {tensor.name} ends at {end:,}"
                )
            if tensor.name in seen:
                raise LoadError(f"{self.file} is damaged: it lists the tensor {tensor.name} twice")
            seen.add(tensor.name)
        for first, second in pairwise(tensors):
            if first.offset + first.nbytes > second.offset:
                raise LoadError(f"{self.file} is damaged: the tensors {first.name} and {second.name} overlap")

    def values(self, kind: int, count: int) -> list[Any]:
        if count > len(self.data) - self.position:
            raise ValueError(count)
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            return [self.values(*self.numbers("I"), *self.numbers("Q")) for _ in range(count)]
        return list(self.numbers(NUMBERS[GGUFValueType(kind)], count))

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        self.position += layout.size
        return layout.unpack_from(self.data, self.position - layout.size)

    def string(self) -> str:
        start = self.position + LENGTH.size
        self.position = start + LENGTH.unpack_from(self.data, self.position)[0]
        if self.position > len(self.data):
            raise ValueError(self.position)
        return self.data[start : self.position].decode(errors="replace")
