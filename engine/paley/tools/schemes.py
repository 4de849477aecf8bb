"""What `paley quantize` stores for each scheme: a module's tensors, and the config that explains them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint.containers.hqq import encode_fields
from paley.checkpoint.store import Store
from paley.errors import PaleyError
from paley.formats.base import Module
from paley.formats.hqq import PACKINGS
from paley.formats.loader import HQQ_BITS
from paley.formats.packing import pack_slabs, pack_stream
from paley.formats.quantizers import half_quadratic, round_to_nearest
from paley.formats.transforms import rotated, sylvester
from paley.tools.compressed import compressed_config, hadamard_transform, weight_settings
from paley.tools.job import Job
from paley.tools.rounding import fp4_codes, rounded_again
from paley_kernels.reference.rows import round_to_float_grid
from paley_kernels.weights import GROUP_MULTIPLE, Codes

# The format, the number type and bits of the weights, and whether activations are quantized alike.
COMPRESSED = {
    "w4a16": ("pack-quantized", "int", 4, False),
    "w8a16": ("pack-quantized", "int", 8, False),
    "w8a8": ("int-quantized", "int", 8, True),
    "fp8": ("float-quantized", "float", 8, True),
    "nvfp4": ("nvfp4-pack-quantized", "float", 4, False),
    "mxfp4": ("mxfp4-pack-quantized", "float", 4, False),
}
# The group size, and how the config describes the scales.
FP4 = {
    "nvfp4": (16, {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}),
    "mxfp4": (32, {"scale_dtype": "torch.uint8"}),
}
SCHEMES = (*COMPRESSED, *HQQ_BITS)
LARGEST_HADAMARD = 128
SMALLEST_HADAMARD = 8
QUIP = {"input": "v", "output": "u"}  # the usual names of the rotations on each side


Pairs = Sequence[tuple[Module, Module | None]]  # each matrix's module, and the head that is tied to it


class Scheme(ABC):
    group: int | None  # None is a scale for each row
    input_block = 1  # of the Hadamard transform of a layer's inputs

    @abstractmethod
    def tensors(self, module: Module, weight: Tensor, hessian: Tensor | None = None) -> dict[str, Tensor]:
        """What replaces the module's float `weight`, [outputs, inputs], by name within the module.

        With the `hessian` of its transformed inputs, the scales are the same and the codes are chosen by GPTQ.
        """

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
    if group is not None and name in FP4:
        raise PaleyError(f"--group-size does not go with {name}, whose groups are of {FP4[name][0]}")
    if group is not None and (group < 1 or group % GROUP_MULTIPLE):
        raise PaleyError(f"--group-size must be a positive multiple of {GROUP_MULTIPLE}, not {group}")


def plan(job: Job, peaks: Mapping[Module, float]) -> Scheme:
    """`peaks` has the largest weight of each module to quantize."""
    name, group, hadamard = str(job.scheme), job.group_size, job.hadamard
    modules = list(peaks)
    common = math.gcd(*(module.inputs for module in modules))
    if name in FP4:
        if common % FP4[name][0]:
            raise PaleyError(f"--scheme {name} needs every layer's inputs to be a multiple of {FP4[name][0]}")
        return Fp4(name, peaks, hadamard)
    if group is None:
        group = math.gcd(common, 128 if name in COMPRESSED else 64)
        group = None if group % GROUP_MULTIPLE else group
    elif misfit := next((module for module in modules if module.inputs % group), None):
        raise PaleyError(
            f"--group-size {group} does not divide the {misfit.inputs} inputs of {misfit.name}; it must divide {common}"
        )
    return Compressed(name, modules, group, hadamard) if name in COMPRESSED else Hqq(HQQ_BITS[name], modules, group)


def describe(scheme: Scheme, job: Job, layers: int) -> str:
    cells = f"groups of {scheme.group}" if scheme.group else "one scale a row"
    return f"{layers} layers in {job.scheme}, {cells}" + ", rotated" * job.hadamard


def skipped(store: Store, pairs: Pairs) -> list[str]:
    """Every module that a reader could take for a quantized Linear and is not one, a tied head included."""
    seen = [module for pair in pairs for module in pair if module]
    matrices = (name for name, entry in store.entries.items() if name.endswith(".weight") and len(entry.shape) == 2)
    names = {name.removesuffix(".weight") for name in matrices} | {module.name for module in seen}
    return sorted(names - {module.name for module in seen if module.worth_quantizing or module.role == "embedding"})


def count_weights(store: Store, pairs: Pairs) -> int:
    """A tied matrix counts once, even if it is stored twice."""
    twice = {f"{head.name}.weight" for table, head in pairs if head and f"{table.name}.weight" in store}
    return sum(math.prod(entry.shape) for name, entry in store.entries.items() if name not in twice)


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
            self.input_block = self.blocks["input"]
        self.numbers: dict[str, Any] = {"num_bits": self.bits, "type": self.type}

    def tensors(self, module: Module, weight: Tensor, hessian: Tensor | None = None) -> dict[str, Tensor]:
        turned = self._rotate_outputs(weight)
        codes = self._nearest(module, turned, weight.dtype)
        if hessian is not None:
            codes = rounded_again(codes, rotated(turned.float(), self.input_block), hessian)
        tensors = self._stored(module, codes)
        if module == self.holder:
            tensors |= {f"{QUIP[at]}_{at}.weight": sylvester(size).float() for at, size in self.blocks.items()}
        return tensors

    def config(self, skipped: list[str]) -> dict[str, Any]:
        group = weight_settings(["Linear"], self.format, self.numbers, self.group)
        if self.activations:
            group["input_activations"] = {**self.numbers, "symmetric": True, "strategy": "token", "dynamic": True}
        transforms = {
            QUIP[at]: hadamard_transform(size, [(["Linear"], at)], skipped) for at, size in self.blocks.items()
        }
        return compressed_config([group], skipped, transforms)

    def _nearest(self, module: Module, weight: Tensor, dtype: torch.dtype) -> Codes:
        group = self.group or module.inputs
        return round_to_nearest(weight, self.bits, group, dtype, fp8=self.type == "float", hadamard=self.input_block)

    def _stored(self, module: Module, codes: Codes) -> dict[str, Tensor]:
        if self.format == "pack-quantized":
            packed = pack_stream(codes.codes, self.bits)
            return {"weight_scale": codes.scale, "weight_packed": packed, "weight_shape": torch.tensor(module.shape)}
        if self.type == "int":
            return {"weight_scale": codes.scale, "weight": (codes.codes ^ 0x80).view(torch.int8)}
        return {"weight_scale": codes.scale, "weight": codes.codes.view(torch.float8_e4m3fn)}

    def bias(self, bias: Tensor) -> Tensor:
        return self._rotate_outputs(bias).to(bias.dtype)

    def _rotate_outputs(self, tensor: Tensor) -> Tensor:
        if (size := self.blocks.get("output")) is None:
            return tensor
        blocks = tensor.float().view(len(tensor) // size, size, -1)
        return (sylvester(size) * size**-0.5 @ blocks).view(tensor.shape)


class Fp4(Compressed):
    """E2M1 weights. NVFP4 has FP8 scales under one for the matrix, and MXFP4 has powers of two."""

    def __init__(self, name: str, peaks: Mapping[Module, float], hadamard: bool) -> None:
        super().__init__(name, list(peaks), FP4[name][0], hadamard)
        self.numbers |= FP4[name][1]
        self.has_global_scale = name == "nvfp4"
        # vLLM joins a layer's projections, and needs one global scale for them.
        self.peaks: dict[str, float] = {}
        for module, peak in peaks.items():
            parent = module.name.rpartition(".")[0]
            self.peaks[parent] = max(self.peaks.get(parent, 1e-10), peak * (2 if hadamard else 1))

    def _nearest(self, module: Module, weight: Tensor, dtype: torch.dtype) -> Codes:
        assert self.group
        groups = rotated(weight.float(), self.input_block).unflatten(1, (-1, self.group))
        largest, row_scale = groups.abs().amax(dim=2), torch.ones(module.outputs)
        if self.has_global_scale:
            row_scale /= self._global_scale(module)
            scale = round_to_float_grid((largest / 6 / row_scale[:, None]).clamp(2**-9, 448), "fp8")
        else:
            fraction, exponent = torch.frexp(largest)
            scale = torch.exp2((exponent - 3 + (fraction >= 0.875)).clamp(min=-126).float())
        levels = round_to_float_grid((groups / (scale * row_scale[:, None])[..., None]).clamp(-6, 6), "fp4")
        return Codes("fp4", fp4_codes(levels.flatten(1)), scale, self.group, row_scale=row_scale)

    def _stored(self, module: Module, codes: Codes) -> dict[str, Tensor]:
        packed = {"weight_packed": codes.codes[:, 0::2] | codes.codes[:, 1::2] << 4}
        if not self.has_global_scale:
            return packed | {"weight_scale": (torch.frexp(codes.scale).exponent + 126).byte()}
        scales = codes.scale.to(torch.float8_e4m3fn)
        return packed | {"weight_scale": scales, "weight_global_scale": self._global_scale(module)}

    def _global_scale(self, module: Module) -> Tensor:
        return torch.tensor([448 * 6 / self.peaks[module.name.rpartition(".")[0]]])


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

    def tensors(self, module: Module, weight: Tensor, hessian: Tensor | None = None) -> dict[str, Tensor]:
        group, words = self.group or module.inputs, PACKINGS[self.packing][1]
        # The library casts scales and zeros to the dtype that it computes in, and bfloat16 is too coarse for a zero.
        dtype = torch.float32 if weight.dtype == torch.float32 else torch.float16
        solved = half_quadratic(weight, self.bits, group, dtype)
        if hessian is not None:
            solved = rounded_again(solved, weight, hessian)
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
