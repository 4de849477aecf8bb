"""gpt-oss's `mxfp4`: the experts are E2M1 codes, with a power of two for each block of 32."""

import torch

from paley.formats.base import Loaded, Module, Quantized
from paley.formats.cells import as_scale
from paley.formats.noise import Noise
from paley.formats.packing import unpack_stream
from paley_kernels.arithmetic import ceil_div
from paley_kernels.weights import Codes

BLOCK = 32
LABEL = f"mxfp4, groups of {BLOCK}"


class Mxfp4(Quantized):
    names = ("gpt_oss_mxfp4", "mxfp4")
    marks = ("blocks", "scales")

    def read(self, module: Module) -> Loaded:
        name, grid = module.name, (module.outputs, ceil_div(module.inputs, BLOCK))
        scale = as_scale(self.store.take(f"{name}.scales", grid, (torch.uint8,)), f"{name}.scales")
        blocks = self.store.take(f"{name}.blocks", (*grid, BLOCK // 2), (torch.uint8,))
        codes = unpack_stream(blocks.flatten(1), 4, module.inputs)
        return Loaded(Codes("fp4", codes, scale, BLOCK), module=module, format=LABEL)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        if ".experts." not in module.name or self.settings.lists(module.name, "modules_to_not_convert"):
            return None
        return Loaded(noise.matrix(module.shape, "fp4", BLOCK, torch.bfloat16), module=module, format=LABEL)
