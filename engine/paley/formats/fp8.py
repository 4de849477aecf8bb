"""FP8 checkpoints with a scale for each block, row or tensor. Activations and the cache are not rounded."""

import math

import torch

from paley.checkpoint.store import FLOATS, Store
from paley.formats.base import Loaded, Module, Quantized
from paley.formats.cells import FP8, Cells, as_scale, fp8_codes, run_time_form, take_grid
from paley.formats.noise import Noise
from paley_kernels.arithmetic import ceil_div

# These serve only to round activations and the cache.
ACTIVATION_SCALES = tuple(
    f"{part}_scale"
    for part in ("input", "activation", ".q", ".k", ".v", ".kv", ".prob", ".k_proj.output", ".v_proj.output")
)


class Fp8(Quantized):
    names = ("fp8",)
    marks = ("weight_scale_inv", "weight_scale")

    def configure(self) -> None:
        self.settings.choice("activation_scheme", among=("dynamic", "static"), default="dynamic")
        block = self.settings.get("weight_block_size")
        if block is not None and not (type(block) is list and [type(n) is int and n > 0 for n in block] == [True] * 2):
            raise self.settings.refusal("weight_block_size", reason="is not two positive integers")
        self.block = (block[0], block[1]) if block else None
        ignore_activation_scales(self.store)

    def read(self, module: Module) -> Loaded:
        name = f"{module.name}.weight_scale_inv"  # it multiplies, despite its name
        return read_fp8(self.store, module, name if name in self.store else f"{module.name}.weight_scale", self.block)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        if not module.worth_quantizing or self.settings.lists(module.name, "modules_to_not_convert", "ignored_layers"):
            return None
        weight = noise.matrix(module.shape, "fp8", self.block[1] if self.block else module.inputs, torch.float32)
        return Loaded(weight, module=module, format=_label(self.block, "tensor"))


def ignore_activation_scales(store: Store) -> None:
    for name in [name for name in store.unread if name.endswith(ACTIVATION_SCALES)]:
        store.ignore(name)


def read_fp8(store: Store, module: Module, scale_name: str, block: tuple[int, int] | None) -> Loaded:
    """The last blocks may be short, so their size cannot be had from the shapes."""
    by_row = math.prod(store.entry(scale_name).shape) > 1
    height, width = map(min, block or (1 if by_row else module.outputs, module.inputs), module.shape)
    grid = (ceil_div(module.outputs, height), ceil_div(module.inputs, width))
    scale = as_scale(take_grid(store, scale_name, grid, (*FLOATS, torch.uint8)), scale_name)
    name = f"{module.name}.weight"
    cells = Cells("fp8", fp8_codes(store.take(name, module.shape, (FP8,)), name), scale, None, height, width)
    return run_time_form(cells, module, _label(block, "channel" if by_row else "tensor"))


def _label(block: tuple[int, int] | None, otherwise: str) -> str:
    return "fp8, blocks of {}x{}".format(*block) if block else f"fp8, per {otherwise}"
