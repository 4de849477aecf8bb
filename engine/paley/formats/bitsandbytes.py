"""bitsandbytes' 4-bit checkpoints. Codes index a stored table, and blocks run over the flattened matrix."""

import json
import math
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint.store import FLOATS
from paley.errors import LoadError
from paley.formats.base import Loaded, Module, Quantized
from paley.formats.cells import Cells, run_time_form
from paley.formats.noise import Noise
from paley.formats.settings import Settings
from paley_kernels.arithmetic import ceil_div

TYPES = ("nf4", "fp4")
USUAL_BLOCK = 64
LONGEST_STATE = 10_000  # bytes of JSON
DUMMY_TABLE = tuple(NormalDist(0, 0.537).inv_cdf((code + 0.5) / 16) for code in range(16))


class BitsAndBytes(Quantized):
    names = ("bitsandbytes",)
    marks = ("weight.absmax", "weight.quant_map")

    def configure(self) -> None:
        if self.settings.get("load_in_8bit", "_load_in_8bit"):
            raise self.settings.refusal("load_in_8bit", "_load_in_8bit", reason="is not supported (only load_in_4bit)")
        self.type = self.settings.choice("bnb_4bit_quant_type", among=TYPES, default="fp4")

    def read(self, module: Module) -> Loaded:
        name, count = f"{module.name}.weight", math.prod(module.shape)
        state = self._state(name, module)
        block = _positive(state, "blocksize", count)
        if (stored := self.store.entry(name).nbytes) != ceil_div(count, 2):
            raise LoadError(f"the tensor {name} has {stored} bytes, but {count} codes take {ceil_div(count, 2)}")
        group = math.gcd(block, module.inputs)  # a block can straddle two rows
        per_block = self._scales(name, state, ceil_div(count, block))
        scale = per_block.repeat_interleave(block // group)[: count // group].view(module.outputs, -1)
        table = tuple(self.store.take_finite(f"{name}.quant_map", (16,)).tolist())
        data = self.store.take(name, None, (torch.uint8, *FLOATS)).flatten().view(torch.uint8)  # under any label
        codes = torch.stack([data >> 4, data & 15], dim=1).flatten()[:count].view(module.shape)
        label = f"bitsandbytes {state.choice('quant_type', among=TYPES)}, groups of {block}"
        return run_time_form(Cells("table4", codes, scale, None, 1, group, table=table), module, label)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        if not module.worth_quantizing or self.settings.lists(module.name, "llm_int8_skip_modules"):
            return None
        weight = noise.matrix(module.shape, "table4", USUAL_BLOCK, torch.float32, table=DUMMY_TABLE)
        return Loaded(weight, module=module, format=f"bitsandbytes {self.type}, groups of {USUAL_BLOCK}")

    def _state(self, weight: str, module: Module) -> Settings:
        names = [f"{weight}.quant_state.bitsandbytes__{kind}" for kind in (self.type, *TYPES)]
        name = next((name for name in names if name in self.store), names[0])
        try:
            values = json.loads(self.store.take(name, None, (torch.uint8,)).numpy().tobytes()[:LONGEST_STATE])
        except (ValueError, RecursionError):
            raise LoadError(f"the tensor {name} does not hold JSON") from None
        state = Settings(values, name)
        if state.get("shape") != list(module.shape):
            raise state.refusal("shape", reason=f"is not the {list(module.shape)} that the config calls for")
        return state

    def _scales(self, name: str, state: Settings, count: int) -> Tensor:
        """With double quantization they are codes themselves."""
        if state.get("nested_blocksize") is None:
            return self.store.take_finite(f"{name}.absmax", (count,)).float()
        block = _positive(state, "nested_blocksize", count)
        offset: Any = state.get("nested_offset")
        if type(offset) not in (int, float) or not math.isfinite(offset):
            raise state.refusal("nested_offset", reason="is not a number")
        codes = self.store.take(f"{name}.absmax", (count,), (torch.uint8,))
        table = self.store.take_finite(f"{name}.nested_quant_map", (256,)).float()
        scales = self.store.take_finite(f"{name}.nested_absmax", (ceil_div(count, block),)).float()
        return table[codes.long()] * scales.repeat_interleave(block)[:count] + offset


def _positive(state: Settings, key: str, most: int) -> int:
    if type(size := state.get(key)) is not int or size < 1:
        raise state.refusal(key, reason="is not a positive integer")
    return min(size, most)
