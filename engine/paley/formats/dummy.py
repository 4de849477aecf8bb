"""`--load-format dummy`: random weights in the config's format, sized so that activations stay near 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paley.checkpoint.store import Store, dtype_name
from paley.formats.base import Format, Loaded, Module
from paley.formats.compressed.config import Transform
from paley.formats.compressed.matrices import Cells, cell_shape, kind_of, label_of, run_time_form
from paley.formats.compressed.reader import CompressedTensors
from paley.formats.compressed.rotations import Rotations
from paley.formats.hqq import AXIS_0
from paley.formats.quantizers import HQQ_GROUP
from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Rotation
from paley_kernels.weights import MIDDLE_CODE, CodeKind, Codes

POOL = 1_000_003  # a prime, so that no two rows start at the same place in it


class Noise:
    """Tiles a pool of random values, which is many times faster than drawing billions."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device if device.type == "meta" else torch.device("cpu")
        self.dtype = dtype
        self.random = np.random.default_rng(0)
        self._normal = torch.from_numpy(self.random.standard_normal(POOL, dtype=np.float32))
        self._floats = self._normal.to(dtype)
        self._codes: dict[tuple[CodeKind, int], Tensor] = {}

    def floats(self, shape: tuple[int, ...], spread: float) -> Tensor:
        return self._tile(self._floats, shape).mul_(spread)

    def codes(self, shape: tuple[int, int], kind: CodeKind, bits: int) -> tuple[Tensor, float]:
        """Codes of mean 0, and the scale that gives their matrix a gain of 1."""
        deviation = {"fp4": 2.9, "fp8": 64.0}.get(kind, max(1.0, 2**bits / 8))
        if (kind, bits) not in self._codes:
            self._codes[kind, bits] = self._round(self._normal * deviation, kind, max(1, 2 ** (bits - 1) - 1))
        return self._tile(self._codes[kind, bits], shape), shape[1] ** -0.5 / deviation

    def full(self, shape: tuple[int, ...], value: float, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full(shape, value, dtype=dtype or self.dtype, device=self.device)

    def _round(self, values: Tensor, kind: CodeKind, limit: int) -> Tensor:
        if kind == "fp8":
            return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        if kind == "fp4":
            return torch.from_numpy(self.random.integers(16, size=POOL, dtype=np.uint8))
        return (values.round().clamp(-limit, limit) + MIDDLE_CODE[kind]).to(torch.uint8)

    def _tile(self, pool: Tensor, shape: tuple[int, ...]) -> Tensor:
        result = torch.empty(shape, dtype=pool.dtype, device=self.device)
        for piece in () if result.is_meta else result.view(-1).split(POOL // 2):
            first = int(self.random.integers(POOL // 2))
            piece.copy_(pool[first : first + len(piece)])
        return result


class DummyFloats(Format):
    noise: Noise

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) > 1 and shape[-1] > 1:
            return self.noise.floats(shape, shape[-1] ** -0.5)
        return self.noise.floats(shape, 0.02).float() + (not name.endswith("bias"))

    def matrix(self, module: Module) -> Loaded:
        weight = self.noise.floats(module.shape, module.inputs**-0.5)
        return Loaded(weight, module=module, format=dtype_name(weight.dtype))


class DummyHqq(DummyFloats):
    names = ("hqq",)
    quantized = True

    def __init__(self, store: Store, device: torch.device, raw: Mapping[str, Any]) -> None:
        super().__init__(store, device)
        self.settings = raw.get("quant_config") or {}
        self.skipped = raw.get("skip_modules") or ()

    def matrix(self, module: Module) -> Loaded:
        by_kind = (value for kind, value in self.settings.items() if module.name.endswith(kind))
        settings = (next(by_kind, self.settings) or {}).get("weight_quant_params")
        if not settings or not module.worth_quantizing or any(part in module.name for part in self.skipped):
            return super().matrix(module)
        shape, bits = module.shape, int(settings["nbits"])
        label = f"hqq{settings['nbits']}"
        if settings.get("axis", 1) == 0:
            values = self.noise.floats(shape, module.inputs**-0.5).float()
            return Loaded(values, module=module, format=label, expanded_because=AXIS_0)
        kind: CodeKind = "int4" if bits <= 4 else "int8"
        group = min(settings.get("group_size", HQQ_GROUP) or module.inputs, module.inputs)
        codes, size = self.noise.codes(shape, kind, bits)
        grid = (module.outputs, ceil_div(module.inputs, group))
        scale, zero = self.noise.full(grid, size), self.noise.full(grid, MIDDLE_CODE[kind])
        return Loaded(Codes(kind, codes, scale, group, zero), module=module, format=label)


class DummyCompressedTensors(DummyFloats, CompressedTensors):
    def __init__(self, store: Store, device: torch.device, raw: Mapping[str, Any]) -> None:
        super().__init__(store, device, raw, linear_routers=False)
        self.rotations = DummyRotations(self.config.transforms, store, device)

    def matrix(self, module: Module) -> Loaded:
        numbers = self.scheme(module).weights
        if numbers is None:
            return super().matrix(module)
        shape, kind = module.shape, kind_of(numbers)
        height, width = cell_shape(numbers, shape)
        codes, size = self.noise.codes(shape, kind, numbers.bits)
        grid = (ceil_div(module.outputs, height), ceil_div(module.inputs, width))
        if numbers.strategy == "tensor_group":
            cells = Cells(kind, codes, self.noise.full(grid, 1.0, torch.float16), None, height, width, size)
        else:
            scale = self.noise.full(grid, size, torch.bfloat16 if numbers.scale_dtype == "uint8" else None)
            zero = None if numbers.symmetric else self.noise.full(grid, MIDDLE_CODE.get(kind, 0))
            cells = Cells(kind, codes, scale, zero, height, width)
        order = None
        if numbers.ordered:  # modules with the same input have the same order
            order = torch.from_numpy(np.random.default_rng(0).permutation(shape[1])).to(codes.device, torch.int32)
        return run_time_form(cells, module, label_of(numbers, cells.zero is not None), order)

    def _has_scales(self, module: Module) -> bool:
        return not module.is_router

    def calibrated_scales(self, name: str, count: int) -> tuple[float, ...]:
        return (1.0 if name.endswith("global_scale") else 1 / 16,) * count

    def calibrated_zeros(self, name: str, count: int, symmetric: bool) -> tuple[float, ...]:
        return () if symmetric else (1.0,) * count


class DummyRotations(Rotations):
    """Orthogonal matrices with the factors that the library's would have."""

    def make(self, transform: Transform, module: str, size: int) -> Rotation:
        key = (transform.group, transform.inverse, size)
        if key not in self._made:
            self._made[key] = self._draw(transform, size)
        return self._made[key]

    def _draw(self, transform: Transform, size: int) -> Rotation:
        random = np.random.default_rng(size)
        butterfly = size & -size
        if transform.type == "random-matrix" or (transform.type, size) == ("random-hadamard", 32):
            butterfly = 1
        elif butterfly < size:
            while butterfly > 1 and size // butterfly <= 128:
                butterfly //= 2
        core = size // butterfly
        dense = None
        if core > 1:
            dense = torch.empty(core, core, device=self.device)
            if not dense.is_meta:  # a reflection, which is orthogonal at any size
                normal = torch.from_numpy(random.standard_normal(core)).float()
                dense.copy_(torch.eye(core) - 2 * torch.outer(normal, normal) / normal.square().sum())
        signs = before = after = None
        if transform.type == "random-hadamard" and butterfly > 1:
            signs = torch.from_numpy(random.choice([-1, 1], size)).to(self.device, torch.float32)
        if transform.permuted:
            order = torch.from_numpy(random.permutation(size))
            before, after = (tensor.to(self.device, torch.int32) for tensor in (order.argsort(), order))
        first, last = (None, signs) if transform.inverse else (signs, None)
        return Rotation(size, before, first, butterfly, dense, butterfly**-0.5, last, after)
