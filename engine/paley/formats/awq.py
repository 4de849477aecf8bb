"""AWQ checkpoints in the GEMM layout. The activation scales are already folded into the weights and norms."""

import torch
from torch import Tensor

from paley.formats.base import Loaded, Module, Quantized
from paley.formats.cells import as_scale
from paley.formats.gptq import integer_groups
from paley.formats.noise import Noise
from paley.formats.packing import unpack_stream
from paley_kernels.arithmetic import ceil_div

BITS = 4


class Awq(Quantized):
    names = ("awq_marlin", "awq")
    marks = ("qweight", "scales")

    def configure(self) -> None:
        self.settings.choice("bits", "w_bit", among=(BITS,), default=BITS)
        for key in ("version", "format", "checkpoint_format"):
            self.settings.choice(key, among=("gemm",), default="gemm")
        self.group = self.settings.group("group_size", "q_group_size", default=128)

    def read(self, module: Module) -> Loaded:
        name, group = module.name, self._group(module)
        groups = ceil_div(module.inputs, group)
        scale = as_scale(self.store.take(f"{name}.scales", (groups, module.outputs)), f"{name}.scales")
        zero = self._unpack(f"{name}.qzeros", groups, module.outputs)
        codes = self._unpack(f"{name}.qweight", module.inputs, module.outputs).T.contiguous()
        return integer_groups(module, "awq", BITS, group, codes, scale, zero)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        if not module.worth_quantizing or self.settings.lists(module.name, "modules_to_not_convert"):
            return None
        weight = noise.matrix(module.shape, "int4", self._group(module), torch.float16, zero=torch.uint8)
        return Loaded(weight, module=module, format=f"awq int4, groups of {weight.group}, zero points")

    def _group(self, module: Module) -> int:
        return module.inputs if self.group == -1 else min(self.group, module.inputs)

    def _unpack(self, name: str, rows: int, outputs: int) -> Tensor:
        """A word holds eight outputs: the even ones, then the odd ones."""
        words = self.store.take(name, (rows, ceil_div(outputs, 8)), (torch.int32,))
        fields = unpack_stream(words, BITS, 8 * words.shape[1])
        return fields.view(rows, -1, 2, 4).transpose(2, 3).reshape(rows, -1)[:, :outputs]
