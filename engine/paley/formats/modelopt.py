"""Checkpoints of NVIDIA's Model Optimizer, in FP8 and NVFP4. Activations and the cache are not rounded."""

import torch

from paley.formats.base import Loaded, Module, Quantized
from paley.formats.cells import FP8, Cells, as_scale, run_time_form, take_grid
from paley.formats.fp8 import ignore_activation_scales, read_fp8
from paley.formats.noise import Noise
from paley.formats.packing import unpack_stream
from paley.formats.settings import Settings
from paley_kernels.arithmetic import ceil_div

KINDS = {"fp8": "fp8", "fp8_per_channel_per_token": "fp8", "nvfp4": "fp4", "w4a16_nvfp4": "fp4"}  # by quant_algo
NVFP4_GROUP = 16
NVFP4_LABEL = f"nvfp4, groups of {NVFP4_GROUP}"


class ModelOpt(Quantized):
    names = ("modelopt_fp4", "modelopt_mixed", "modelopt")
    marks = ("weight_scale", "weight_scale_2")

    def configure(self) -> None:
        if self.settings.get("quantization"):  # hf_quant_config.json, copied whole
            self.settings = self.settings.section("quantization")
        self.kind = KINDS.get(self.settings.choice("quant_algo", among=(*KINDS, "mixed_precision")))
        layers = self.settings.section("quantized_layers")
        self.kinds = {name: _kind_of(layers.section(name)) for name in layers.values}
        if self.kind:
            _kind_of(self.settings)
        ignore_activation_scales(self.store)

    def read(self, module: Module) -> Loaded:
        name, store, (outputs, inputs) = f"{module.name}.weight", self.store, module.shape
        if store.entry(name).dtype != torch.uint8 and f"{name}_scale_2" not in store:
            return read_fp8(store, module, f"{name}_scale", None)
        scale = as_scale(store.take(f"{name}_scale", (outputs, ceil_div(inputs, NVFP4_GROUP)), (FP8,)), f"{name}_scale")
        overall = as_scale(take_grid(store, f"{name}_scale_2", (), (torch.float32,)), f"{name}_scale_2")
        codes = unpack_stream(store.take(name, (outputs, ceil_div(inputs, 2)), (torch.uint8,)), 4, inputs)
        cells = Cells("fp4", codes, scale, None, 1, NVFP4_GROUP, row_scale=float(overall))
        return run_time_form(cells, module, NVFP4_LABEL)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        all_experts = module.name.rsplit(".", 2)[0]
        kind = self.kinds.get(module.name) or self.kinds.get(all_experts)
        if module.worth_quantizing and not self.settings.lists(module.name, "ignore", "exclude_modules"):
            kind = kind or self.kind
        if kind == "fp4":
            return Loaded(noise.matrix(module.shape, "fp4", NVFP4_GROUP, torch.half), module=module, format=NVFP4_LABEL)
        if kind == "fp8":
            weight = noise.matrix(module.shape, "fp8", module.inputs, torch.float32)
            return Loaded(weight, module=module, format="fp8, per tensor")
        return None


def _kind_of(settings: Settings) -> str:
    kind = KINDS[settings.choice("quant_algo", among=KINDS)]
    if kind == "fp4":
        settings.choice("group_size", among=(NVFP4_GROUP,), default=NVFP4_GROUP)
    return kind
