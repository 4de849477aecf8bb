"""What a GGUF file says of its model, in its metadata or by the tensors that it has."""

import math
import re
from array import array
from typing import Any

from gguf import GGMLQuantizationType

from paley.checkpoint.containers.gguf.header import GgufFile
from paley.errors import LoadError

BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
REQUIRED: Any = object()


class Settings:
    """Keys are given without the architecture's name, which prefixes them in the file."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture = file.metadata["general.architecture"]
        self.blocks: dict[str, set[int]] = {}  # the blocks that have each tensor
        for name in file.tensors:
            if match := BLOCK.fullmatch(name):
                self.blocks.setdefault(match[2], set()).add(int(match[1]))
        count = self.size("block_count") - self.count("nextn_predict_layers")  # draft heads follow the layers
        stored = set().union(*self.blocks.values())
        if (absent := next((layer for layer in range(count) if layer not in stored), None)) is not None:
            raise LoadError(f"the file's {self.architecture}.block_count calls for blk.{absent}, which has no tensor")
        self.layers = range(count)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.file.metadata.get(f"{self.architecture}.{key}", default)
        if value is REQUIRED:
            raise LoadError(f"the file lacks the key {self.architecture}.{key}")
        return value

    def count(self, key: str, default: Any = 0) -> int:
        """A list has a count for each layer, with 0 for the layers that have no such part."""
        value = self.get(key, default)
        counts = value if isinstance(value, list) else [value]
        if not all(type(count) is int and count >= 0 for count in counts) or len(set(counts) - {0}) > 1:
            raise self.refusal(key)
        return max(counts, default=0)

    def size(self, key: str, default: Any = REQUIRED) -> int:
        if not (size := self.count(key, default)):
            raise self.refusal(key)
        return size

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        value = self.get(key, default)
        if value is not default and (type(value) not in (int, float) or not math.isfinite(value)):
            raise self.refusal(key)
        return value

    def per_layer(self, key: str) -> list[int]:
        value = self.get(key, REQUIRED)
        values = value if isinstance(value, list) else [value] * len(self.layers)
        if len(values) < len(self.layers) or not all(isinstance(entry, int) for entry in values):
            raise self.refusal(key)
        return values[: len(self.layers)]

    def has(self, name: str, layer: int | None = None) -> bool:
        """Whether the file has this tensor: in that layer, or else in any or outside them."""
        layers = self.blocks.get(name, ())
        return bool(layers) or name in self.file.tensors if layer is None else layer in layers

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.file.tensors:
            raise LoadError(f"the file lacks the tensor {name}")
        return self.file.tensors[name].shape

    def floats(self, name: str) -> list[float]:
        """A short vector that belongs in the config."""
        if len(self.shape(name)) > 1 or (tensor := self.file.tensors[name]).type != GGMLQuantizationType.F32:
            raise LoadError(f"the tensor {name} is not a vector of F32")
        with tensor.file.open("rb") as stream:
            stream.seek(tensor.offset)
            return array("f", stream.read(tensor.nbytes)).tolist()

    def refusal(self, key: str) -> LoadError:
        return LoadError(f"the file's {self.architecture}.{key} is {self.get(key)!r:.80}, which is not supported")
