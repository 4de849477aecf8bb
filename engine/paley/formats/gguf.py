"""The matrices of a GGUF file, which its container has already given transformers' names and row order."""

import re
from dataclasses import replace

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from paley.checkpoint.containers.gguf.entries import FLOAT_TYPES, GgufEntry
from paley.checkpoint.store import dtype_name, require_finite
from paley.errors import LoadError
from paley.formats import ggml
from paley.formats.base import Format, Loaded, Module
from paley.formats.noise import Noise

TYPES = {name.lower(): GGMLQuantizationType[name] for name in (*(kind.name for kind in FLOAT_TYPES), *ggml.DECODERS)}
# A head's inputs have a few very large columns. Rounded 32 at a time, they cause much of a whole model's error.
HEAD_INPUT_BLOCK = 16


class Gguf(Format):
    names: tuple[str, ...] = ("gguf",)

    def configure(self) -> None:
        in_blocks = [entry for entry in self.store.entries.values() if isinstance(entry, GgufEntry) and entry.quantized]
        for entry in in_blocks:
            ggml.require_supported(entry.type, entry.source)
        self.quantized = bool(in_blocks) or self.settings.get("type") in ggml.DECODERS

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if entry := self._entry(name, shape):
            self.store.ignore(name)
            return require_finite(entry.floats().read(), entry.source)
        return super().tensor(name, shape)

    def matrix(self, module: Module) -> Loaded:
        name = f"{module.name}.weight"
        entry = self._entry(name, module.shape)
        if entry is None:
            return super().matrix(module)
        if not entry.quantized:  # a file has no transposed matrices
            return replace(super().matrix(replace(module, role="linear")), module=module)
        weight = ggml.decode(self.store.take(name, None, (torch.uint8,)), entry.type, entry.source)
        if module.role in ("head", "embedding"):  # which may be the head too
            weight = replace(weight, input_block=HEAD_INPUT_BLOCK)
        return Loaded(weight, input_order=entry.input_order, module=module, format=entry.type.name)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        types, name = self.settings.section("types"), re.sub(r"(?<=experts\.)\d+", "{}", module.name)
        if name not in types.values and module.is_router:
            return None
        block_type = TYPES[types.choice(name, among=TYPES, default=self.settings.choice("type", among=TYPES))]
        return random_ggml(module, noise, block_type)

    def _entry(self, name: str, shape: tuple[int, ...]) -> GgufEntry | None:
        entry = self.store.entry(name)
        if not isinstance(entry, GgufEntry):
            return None
        if entry.weights_shape != shape:
            stored = list(entry.weights_shape)
            raise LoadError(f"the tensor {entry.source} has shape {stored}, but the model calls for {list(shape)}")
        return entry


def random_ggml(module: Module, noise: Noise, block_type: GGMLQuantizationType) -> Loaded:
    if block_type in FLOAT_TYPES or module.inputs % GGML_QUANT_SIZES[block_type][0]:
        weight = noise.floats(module.shape, module.inputs**-0.5).to(FLOAT_TYPES.get(block_type, torch.float16))
        return Loaded(weight, module=module, format=dtype_name(weight.dtype))
    return Loaded(ggml.imitate(module.shape, block_type, noise), module=module, format=block_type.name)
