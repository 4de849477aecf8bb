"""`--load-format dummy`: random weights in the config's format."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paley.checkpoint.store import FLOATS, Store, dtype_name
from paley.formats.base import Format, Loaded, Module
from paley.formats.cells import Cells, run_time_form
from paley.formats.compressed.config import Transform
from paley.formats.compressed.matrices import cell_shape, kind_of, label_of
from paley.formats.compressed.reader import CompressedTensors
from paley.formats.compressed.rotations import Rotations
from paley.formats.noise import Noise
from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import Rotation
from paley_kernels.weights import MIDDLE_CODE


def dummy_of(source: Format, settings: Mapping[str, Any], config: Mapping[str, Any]) -> Format:
    dummy: Dummy
    if isinstance(source, CompressedTensors):
        dummy = DummyCompressedTensors(source.store, source.device, settings, linear_routers=False)
        dummy.rotations = DummyRotations(source.rotations.transforms, source.store, source.device)
        dummy.source = dummy
    else:
        dummy = Dummy(Store({}), source.device)
        dummy.source, dummy.names, dummy.quantized = source, source.names, source.quantized
    named = config.get("dtype") or config.get("torch_dtype")
    dummy.noise = Noise(source.device, next((d for d in FLOATS[:3] if dtype_name(d) == named), torch.bfloat16))
    return dummy


class Dummy(Format):
    source: Format  # the format that is imitated
    noise: Noise

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) > 1 and shape[-1] > 1:
            return self.noise.floats(shape, shape[-1] ** -0.5)
        return self.noise.floats(shape, 0.02).float() + (not name.endswith("bias"))

    def matrix(self, module: Module) -> Loaded:
        if quantized := self.source.imitate(module, self.noise):
            return quantized
        weight = self.noise.floats(module.shape, module.inputs**-0.5)
        return Loaded(weight, module=module, format=dtype_name(weight.dtype))


class DummyCompressedTensors(Dummy, CompressedTensors):
    """It makes up calibrated scales and transforms too."""

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        numbers = self.scheme(module).weights
        if numbers is None:
            return None
        kind = kind_of(numbers)
        height, width = cell_shape(numbers, module.shape)
        codes, size = noise.codes(module.shape, kind)
        grid = (ceil_div(module.outputs, height), ceil_div(module.inputs, width))
        if numbers.strategy == "tensor_group":
            cells = Cells(kind, codes, noise.full(grid, 1.0, torch.float16), None, height, width, size)
        else:
            scale = noise.full(grid, size, torch.bfloat16 if numbers.scale_dtype == "uint8" else None)
            zero = None if numbers.symmetric else noise.full(grid, MIDDLE_CODE.get(kind, 0), torch.uint8)
            cells = Cells(kind, codes, scale, zero, height, width)
        order = noise.order(module.inputs) if numbers.ordered else None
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
