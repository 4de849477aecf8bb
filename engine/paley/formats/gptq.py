"""GPTQ checkpoints, as AutoGPTQ, GPTQModel and auto-round write them."""

import re

import torch
from torch import Tensor

from paley.formats.base import Loaded, Module, Quantized
from paley.formats.cells import Cells, as_scale, column_order, run_time_form
from paley.formats.noise import Noise
from paley.formats.packing import unpack_stream
from paley.formats.settings import Settings
from paley_kernels.arithmetic import ceil_div
from paley_kernels.weights import INTEGER_KINDS

ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Gptq(Quantized):
    names = ("gptq_marlin", "gptq")
    marks = ("qweight", "scales")

    def configure(self) -> None:
        settings = self.settings
        layout = settings.choice("checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq")
        self.zeros_less_one = layout == "gptq"
        for key in ("is_marlin_format", "adapter"):
            if settings.get(key):
                raise settings.refusal(key)
        self.overrides: list[tuple[re.Pattern[str], Settings | None]] = []
        dynamic = settings.section("dynamic")
        for key in dynamic.values:
            try:
                pattern = re.compile(key.removeprefix("+:").removeprefix("-:"))
            except re.error:
                raise settings.refusal("dynamic", reason=f"has the malformed regex {key!r:.80}") from None
            own = None if key.startswith("-:") else dynamic.section(key)
            self.overrides.append((pattern, own and Settings({**settings.values, **own.values}, own.name)))

    def read(self, module: Module) -> Loaded:
        name, store, (outputs, inputs) = module.name, self.store, module.shape
        bits, group = _bits_and_group(self._settings_of(module) or self.settings, inputs)
        groups = ceil_div(inputs, group)
        words = store.take(f"{name}.qweight", (ceil_div(inputs * bits, 32), outputs), (torch.int32,))
        zero_words = store.take(f"{name}.qzeros", (groups, ceil_div(outputs * bits, 32)), (torch.int32,))
        scale = as_scale(store.take(f"{name}.scales", (groups, outputs)), f"{name}.scales")
        codes = unpack_stream(words.T, bits, inputs)
        order = column_order(store, f"{name}.g_idx", inputs, group) if f"{name}.g_idx" in store else None
        if order is not None:
            codes = codes.index_select(1, order)
        if f"{name}.bias" in store and not store.entry(f"{name}.bias").read().any():
            store.ignore(f"{name}.bias")  # AutoGPTQ wrote one for every layer
        return integer_groups(module, "gptq", bits, group, codes, scale, self._zeros(zero_words, bits, outputs), order)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        settings = self._settings_of(module)
        if not settings or not (module.worth_quantizing or (module.role == "head" and settings.get("lm_head"))):
            return None
        bits, group = _bits_and_group(settings, module.inputs)
        zero = None if settings.get("sym", default=True) else torch.uint8
        weight = noise.matrix(module.shape, INTEGER_KINDS[bits], group, torch.float16, zero=zero)
        ordered = settings.get("desc_act") and group < module.inputs and not settings.get("static_groups")
        order = noise.order(module.inputs) if ordered else None
        return Loaded(weight, input_order=order, module=module, format=f"gptq int{bits}, groups of {group}")

    def _settings_of(self, module: Module) -> Settings | None:
        """None if `dynamic` skips the module."""
        return next((settings for pattern, settings in self.overrides if pattern.match(module.name)), self.settings)

    def _zeros(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        if not self.zeros_less_one:
            return unpack_stream(words, bits, outputs)
        if bits in ONE_IN_EACH_FIELD:  # the writer subtracts from whole words, so a zero of 0 borrows from the next
            return unpack_stream((words.long() + ONE_IN_EACH_FIELD[bits]).int(), bits, outputs)
        return (unpack_stream(words, bits, outputs) + 1) % 2**bits


def _bits_and_group(settings: Settings, inputs: int) -> tuple[int, int]:
    group = settings.group("group_size", default=-1)
    return settings.choice("bits", among=(2, 3, 4, 8)), inputs if group == -1 else min(group, inputs)


def integer_groups(
    module: Module,
    method: str,
    bits: int,
    group: int,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor,
    order: Tensor | None = None,
) -> Loaded:
    """`scale` and `zero` are [groups, outputs]. Zeros that all lie in the middle are dropped, which is faster."""
    centred = bool((zero == 2 ** (bits - 1)).all())
    cells = Cells(INTEGER_KINDS[bits], codes, scale.T, None if centred else zero.T, 1, group)
    label = f"{method} int{bits}, groups of {group}" + ", zero points" * (not centred)
    return run_time_form(cells, module, label, order)
