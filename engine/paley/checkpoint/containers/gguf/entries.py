"""A GGUF tensor as a store's entry, and the ways in which entries are cut, reordered and joined, blocks intact."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from paley.checkpoint.containers.gguf.header import TensorInfo
from paley.checkpoint.store import Entry
from paley.errors import LoadError

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


@dataclass(frozen=True)
class GgufEntry(Entry):
    """Unless `type` is a float, the last axis counts the bytes of a row of blocks."""

    type: GGMLQuantizationType
    source: str  # the tensor's name in the file
    input_order: Tensor | None = None  # as a projection's, where blocks prevent moving columns

    @property
    def quantized(self) -> bool:
        return self.type not in FLOAT_TYPES

    @property
    def weights_shape(self) -> tuple[int, ...]:
        weights, nbytes = GGML_QUANT_SIZES[self.type]
        return (*self.shape[:-1], self.shape[-1] // nbytes * weights) if self.quantized else self.shape

    def changed(self, change: Callable[[Tensor], Tensor], shape: Sequence[int] | None = None) -> "GgufEntry":
        return replace(self, shape=tuple(shape or self.shape), read=lambda: change(self.read()).contiguous())

    def reshaped(self, *shape: int) -> "GgufEntry":
        return self.floats().changed(lambda tensor: tensor.view(shape), shape)

    def rows(self, index: Tensor, total: int) -> "GgufEntry":
        """Those of `index`, out of the `total` that there must be."""
        self.require(0, total)
        return self.changed(lambda tensor: tensor[index], (len(index), *self.shape[1:]))

    def split(self, *sizes: int) -> list["GgufEntry"]:
        return [self.rows(index, sum(sizes)) for index in torch.arange(sum(sizes)).split(sizes)]

    def columns(self, index: Tensor) -> "GgufEntry":
        """The matrix whose column `i` is column `index[i]` of this one."""
        self.require(1, len(index))
        if self.quantized:
            return replace(self, input_order=index.argsort().int())
        return self.changed(lambda tensor: tensor[:, index])

    def floats(self) -> "GgufEntry":
        if not self.quantized:
            return self
        values = self.changed(
            lambda data: torch.from_numpy(gguf.dequantize(data.numpy(), self.type)), self.weights_shape
        )
        return replace(values, dtype=torch.float32, type=GGMLQuantizationType.F32)

    def require(self, axis: int, size: int) -> None:
        if self.weights_shape[axis : axis + 1] != (size,):
            shape = list(self.weights_shape)
            raise LoadError(
                f"the tensor {self.source} has shape {shape}, but the metadata call for {size} on axis {axis}"
            )


def entry_of(tensor: TensorInfo) -> GgufEntry:
    dtype = FLOAT_TYPES.get(tensor.type, torch.uint8)
    shape = (*tensor.shape[:-1], tensor.row_bytes // dtype.itemsize)
    return GgufEntry(shape, dtype, partial(_read, tensor, shape, dtype), tensor.type, tensor.name)


def expert_of(stack: TensorInfo, index: int) -> GgufEntry:
    """It is read alone, since a layer's experts can take gigabytes."""
    return entry_of(replace(stack, shape=stack.shape[1:], offset=stack.offset + index * stack.nbytes // stack.shape[0]))


def join(first: GgufEntry, second: GgufEntry) -> GgufEntry:
    if (first.type, first.shape[1:]) != (second.type, second.shape[1:]):
        raise LoadError(f"the tensors {first.source} and {second.source} are one matrix, but differ in type or width")
    shape = (first.shape[0] + second.shape[0], *first.shape[1:])
    return first.changed(lambda tensor: torch.cat([tensor, second.read()]), shape)


def _read(tensor: TensorInfo, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    data = np.fromfile(tensor.file, np.uint8, tensor.nbytes, offset=tensor.offset)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise LoadError(f"{tensor.file} was truncated while the tensor {tensor.name} was being read")
    return torch.from_numpy(data).view(dtype).view(shape)
