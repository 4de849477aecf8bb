"""UQFF, the format of mistral.rs. Each layer says which format it has, in tensors under its weight's name."""

import math

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from paley.checkpoint.containers.gguf.entries import FLOAT_TYPES, GgufEntry
from paley.checkpoint.store import INTEGERS, Store
from paley.errors import LoadError
from paley.formats.base import Loaded, Module
from paley.formats.cells import require_shape
from paley.formats.gguf import Gguf, random_ggml
from paley.formats.hqq import PACKINGS, hqq_matrix, random_hqq, unpack_codes
from paley.formats.noise import Noise

MAJOR, NEWEST_MINOR = 1, 2
GGML, PLAIN, HQQ = 0, 1, 2
OTHER_FORMATS = {3: "FP8", 4: "AFQ", 5: "F8Q8", 6: "MXFP4"}
HQQ_WORDS = dict(PACKINGS.values())  # by bits
WHOLE = (*INTEGERS, torch.uint32)
IDLE_FIELDS = ("optimization_steps", "round_zeros", "channel_wise")  # they say how an HQQ layer was made


class Uqff(Gguf):
    names = ("uqff",)

    def configure(self) -> None:
        major, minor, patch = (self._number(f"uqff.version.{part}") for part in ("major", "minor", "patch"))
        if major != MAJOR or minor > NEWEST_MINOR:
            only = f"{MAJOR}.0 to {MAJOR}.{NEWEST_MINOR}"
            raise LoadError(f"uqff.version is {major}.{minor}.{patch}, which is not supported (only {only})")
        self.hqq_weights = set()
        for name in [name.removesuffix(".format") for name in self.store.entries if name.endswith(".weight.format")]:
            number = self._number(f"{name}.format")
            if number == GGML:
                self.store.add({name: self._blocks(name)})
            elif number == HQQ:
                self.hqq_weights.add(name)
            elif number != PLAIN:
                kind = OTHER_FORMATS.get(number, "unknown")
                raise LoadError(f"{name}.format is {number} ({kind}), which is not supported (only GGML and HQQ)")
        super().configure()
        self.quantized |= bool(self.hqq_weights)

    def matrix(self, module: Module) -> Loaded:
        name, store = f"{module.name}.weight", self.store
        if name not in self.hqq_weights:
            return super().matrix(module)
        require_shape(store, f"{name}.shape", module.shape)
        for field in IDLE_FIELDS:
            store.ignore(f"{name}.{field}")
        bits, group, axis = self._hqq_scheme(name)
        codes = unpack_codes(store, name, bits, HQQ_WORDS[bits], math.prod(module.shape))
        if axis not in (0, 1) or codes.shape[axis] != group:
            raise LoadError(f"the tensor {name} does not hold groups of {group} on axis {axis}")
        return hqq_matrix(store, module, codes, bits, axis, f"{name}.scales", f"{name}.zeros", f"hqq{bits}")

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        name = f"{module.name}.weight"
        if name in self.hqq_weights:
            return random_hqq(module, noise, *self._hqq_scheme(name), torch.float32)
        entry = self.store.entries.get(name)
        return random_ggml(module, noise, entry.type) if isinstance(entry, GgufEntry) else None

    def _hqq_scheme(self, name: str) -> tuple[int, int, int]:
        bits, group, axis = (self._number(f"{name}.{field}") for field in ("bits", "group_size", "axis"))
        if bits not in HQQ_WORDS:
            raise LoadError(f"{name}.bits is {bits}, which is not supported")
        return bits, group, axis

    def _blocks(self, name: str) -> GgufEntry:
        """The flat bytes, given the rows that they have in a GGUF file."""
        number, entry = self._number(f"{name}.dtype"), self.store.entry(name)
        if number not in GGML_QUANT_SIZES:
            raise LoadError(f"{name}.dtype is {number}, which is not a type of GGML's")
        block_type = GGMLQuantizationType(number)
        weights, nbytes = GGML_QUANT_SIZES[block_type]
        *rows, inputs = self.store.take(f"{name}.shape", None, WHOLE).flatten().tolist() or [0]
        row_bytes = inputs // weights * nbytes
        if inputs % weights or entry.dtype != torch.uint8 or not 0 < entry.nbytes == math.prod(rows) * row_bytes:
            raise LoadError(f"the tensor {name} does not hold {[*rows, inputs]} weights in {block_type.name}")
        dtype = FLOAT_TYPES.get(block_type, torch.uint8)
        shape = (*rows, row_bytes // dtype.itemsize)
        return GgufEntry(shape, dtype, lambda: entry.read().view(dtype).view(shape), block_type, name)

    def _number(self, name: str) -> int:
        return int(self.store.take(name, (), WHOLE).item())


def is_uqff(store: Store) -> bool:
    return any(name.startswith("uqff.version.") or name.endswith(".weight.format") for name in store.entries)
