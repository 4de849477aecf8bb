"""What `paley quantize` stores for each scheme: a module's tensors, and the config that explains them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint.containers.hqq import encode_fields
from paley.errors import PaleyError
from paley.formats.base import Module
from paley.formats.hqq import PACKINGS
from paley.formats.loader import HQQ_BITS
from paley.formats.packing import pack_slabs, pack_stream
from paley.formats.quantizers import half_quadratic, round_to_nearest
from paley.formats.transforms import sylvester
from paley_kernels.weights import GROUP_MULTIPLE

# The format, the number type and bits of the weights, and whether activations are quantized alike.
COMPRESSED = {
    "w4a16": ("pack-quantized", "int", 4, False),
    "w8a16": ("pack-quantized", "int", 8, False),
    "w8a8": ("int-quantized", "int", 8, True),
    "fp8": ("float-quantized", "float", 8, True),
}
SCHEMES = (*COMPRESSED, *HQQ_BITS)
LAYOUT_VERSION = "0.20.1"  # the release of compressed-tensors whose layout is written
LARGEST_HADAMARD = 128
SMALLEST_HADAMARD = 8
QUIP = {"input": "v", "output": "u"}  # the usual names of the rotations on each side


class Scheme(ABC):
    group: int | None  # None is a scale for each row

    @abstractmethod
    def tensors(self, module: Module, weight: Tensor) -> dict[str, Tensor]:
        """What replaces the module's float `weight`, [outputs, inputs], by name within the module."""

    @abstractmethod
    def config(self, skipped: list[str]) -> dict[str, Any]:
        """The `quantization_config`, given the linear modules that stay float."""

    def bias(self, bias: Tensor) -> Tensor:
        """What replaces a quantized module's bias."""
        return bias


def check_settings(name: str, group: int | None, hadamard: bool) -> None:
    if name not in SCHEMES:
        raise PaleyError(f"--scheme {name} is not one of {', '.join(SCHEMES)}")
    if hadamard and name not in COMPRESSED:
        raise PaleyError(f"--hadamard goes with {', '.join(COMPRESSED)}: HQQ's format has no transforms")
    if group is not None and name in COMPRESSED and COMPRESSED[name][3]:
        raise PaleyError(f"--group-size does not go with {name}, which has one scale for each row")
    if group is not None and (group < 1 or group % GROUP_MULTIPLE):
        raise PaleyError(f"--group-size must be a positive multiple of {GROUP_MULTIPLE}, not {group}")


def plan(name: str, modules: Sequence[Module], group: int | None, hadamard: bool) -> Scheme:
    common = math.gcd(*(module.inputs for module in modules))
    if group is None:
        group = math.gcd(common, 128 if name in COMPRESSED else 64)
        group = None if group % GROUP_MULTIPLE else group
    elif misfit := next((module for module in modules if module.inputs % group), None):
        raise PaleyError(
            f"--group-size {group} does not divide the {misfit.inputs} inputs of {misfit.name}; it must divide {common}"
        )
    return Compressed(name, modules, group, hadamard) if name in COMPRESSED else Hqq(HQQ_BITS[name], modules, group)


class Compressed(Scheme):
    def __init__(self, name: str, modules: Sequence[Module], group: int | None, hadamard: bool) -> None:
        self.format, self.type, self.bits, self.activations = COMPRESSED[name]
        self.group = None if self.activations else group
        self.holder = modules[0]  # of the Hadamard matrices, which all modules share
        self.blocks: dict[str, int] = {}  # by location
        if hadamard:
            self.blocks["input"] = math.gcd(LARGEST_HADAMARD, *(module.inputs for module in modules))
            self.blocks["output"] = math.gcd(LARGEST_HADAMARD, *(module.outputs for module in modules))
            if min(self.blocks.values()) < SMALLEST_HADAMARD:
                raise PaleyError(f"--hadamard needs every layer's widths to be multiples of {SMALLEST_HADAMARD}")

    def tensors(self, module: Module, weight: Tensor) -> dict[str, Tensor]:
        group, fp8, block = self.group or module.inputs, self.type == "float", self.blocks.get("input", 1)
        rounded = round_to_nearest(
            self._rotate_outputs(weight), self.bits, group, weight.dtype, fp8=fp8, hadamard=block
        )
        tensors = {"weight_scale": rounded.scale}
        if module == self.holder:
            tensors |= {f"{QUIP[at]}_{at}.weight": sylvester(size).float() for at, size in self.blocks.items()}
        if self.format == "pack-quantized":
            tensors["weight_packed"] = pack_stream(rounded.codes, self.bits)
            tensors["weight_shape"] = torch.tensor(module.shape)
        elif self.type == "int":
            tensors["weight"] = (rounded.codes ^ 0x80).view(torch.int8)
        else:
            tensors["weight"] = rounded.codes.view(torch.float8_e4m3fn)
        return tensors

    def config(self, skipped: list[str]) -> dict[str, Any]:
        numbers = {"num_bits": self.bits, "type": self.type, "symmetric": True}
        cells = {"strategy": "group", "group_size": self.group} if self.group else {"strategy": "channel"}
        group = {
            "targets": ["Linear"],
            "format": self.format,
            "weights": {**numbers, **cells, "dynamic": False},
            "input_activations": {**numbers, "strategy": "token", "dynamic": True} if self.activations else None,
            "output_activations": None,
        }
        transforms = {}
        for at, size in self.blocks.items():
            steps = (at, f"weight_{at}") if at == "input" else (f"weight_{at}", at)  # the second undoes the first
            apply = [{"targets": ["Linear"], "ignore": skipped, "location": s, "inverse": s == steps[1]} for s in steps]
            transforms[QUIP[at]] = {"type": "hadamard", "head_dim": size, "precision": "torch.float32", "apply": apply}
        return {
            "quant_method": "compressed-tensors",
            "version": LAYOUT_VERSION,
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": skipped,
            "kv_cache_scheme": None,
            "sparsity_config": {},
            "transform_config": {"config_groups": transforms} if transforms else {},
        }

    def bias(self, bias: Tensor) -> Tensor:
        return self._rotate_outputs(bias).to(bias.dtype)

    def _rotate_outputs(self, tensor: Tensor) -> Tensor:
        if (size := self.blocks.get("output")) is None:
            return tensor
        blocks = tensor.float().view(len(tensor) // size, size, -1)
        return (sylvester(size) * size**-0.5 @ blocks).view(tensor.shape)


class Hqq(Scheme):
    def __init__(self, bits: int, modules: Sequence[Module], group: int | None) -> None:
        self.bits, self.group = bits, group
        self.packing = next(name for name, (width, _) in PACKINGS.items() if width == bits)
        self.settings = {
            "nbits": bits,
            "group_size": group,
            "axis": 1,
            "channel_wise": True,
            "optimize": True,
            "round_zero": bits == 4,
            "view_as_float": False,
        }
        for module in modules:  # only the 3-bit packing is padded
            if bits != 3 and module.outputs * module.inputs // (group or module.inputs) % (8 // bits):
                raise PaleyError(
                    f"HQQ cannot pack {module.name}: its groups are not a multiple of {8 // bits} in number"
                )

    def tensors(self, module: Module, weight: Tensor) -> dict[str, Tensor]:
        group, words = self.group or module.inputs, PACKINGS[self.packing][1]
        # The library casts scales and zeros to the dtype that it computes in, and bfloat16 is too coarse for a zero.
        dtype = torch.float32 if weight.dtype == torch.float32 else torch.float16
        solved = half_quadratic(weight, self.bits, group, dtype)
        assert solved.zero is not None
        return encode_fields(
            {
                **self.settings,
                **dict.fromkeys(("quant_scale", "quant_zero", "offload_meta"), False),
                **dict.fromkeys(("encoded_state_dict", "stores_quant_config"), True),
                "W_q": pack_slabs(solved.codes.view(-1, group), self.bits, words),
                "scale": solved.scale.view(-1, 1),
                "zero": solved.zero.view(-1, 1),
                "shape": module.shape,
                "group_size": group,
                "packing": self.packing,
                "unpack_view_dtype": words,
                "compute_dtype": solved.scale.dtype,
            }
        )

    def config(self, skipped: list[str]) -> dict[str, Any]:
        unused = {"scale_quant_params": None, "zero_quant_params": None, "offload_meta": False}
        settings = {"weight_quant_params": self.settings, **unused}
        return {"quant_method": "hqq", "quant_config": settings, "skip_modules": skipped}
