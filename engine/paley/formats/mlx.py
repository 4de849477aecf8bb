"""MLX's affine format, and the changes that mlx-lm makes to a model's other tensors."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from paley.checkpoint.store import FLOATS, Entry, Store
from paley.errors import LoadError
from paley.formats.base import Loaded, Module, Quantized
from paley.formats.cells import as_scale
from paley.formats.noise import Noise
from paley.formats.packing import unpack_stream
from paley.formats.settings import Settings
from paley_kernels.weights import INTEGER_KINDS, Codes

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)
NORMS_PLUS_ONE = re.compile(r"(input_layernorm|post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight$")
LFM2_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class Mlx(Quantized):
    names = ("mlx",)
    marks = ("scales", "biases")

    def configure(self) -> None:
        settings = self.settings
        self.quantized = bool(settings.values)
        self.usual = _scheme(settings) if self.quantized else None
        self.own: dict[str, tuple[int, int] | None] = {  # by module
            name: _scheme(settings.section(name)) if value else None
            for name, value in settings.values.items()
            if isinstance(value, dict) or value is False
        }
        self.schemes = {self.usual, *self.own.values()}
        self._restore(str(self.model_config.get("model_type")))

    def read(self, module: Module) -> Loaded:
        weight = self._codes(module.name, module.shape)
        return Loaded(weight, module=module, format=_label(weight))

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        scheme = self.own.get(re.sub(r"experts\.\d+", "switch_mlp", module.name), self.usual)
        if scheme is None or module.inputs % scheme[1]:
            return None
        weight = noise.matrix(module.shape, INTEGER_KINDS[scheme[0]], scheme[1], offset=True)
        return Loaded(weight, module=module, format=_label(weight))

    def _codes(self, module: str, shape: tuple[int, ...]) -> Codes:
        """MLX's names for modules are not always transformers', so the shapes choose among the config's schemes."""
        *rows, inputs = shape
        stored = [self.store.entry(f"{module}.{part}").shape[-1:] for part in ("weight", "scales")]
        fitting = (s for s in self.schemes if s and stored == [(inputs * s[0] / 32,), (inputs / s[1],)])
        scheme = next(fitting, self.own.get(module) or self.usual)
        if scheme is None or inputs % scheme[1]:
            raise LoadError(f"the tensor {module}.scales fits no `quantization` that the config has")
        bits, group = scheme
        scale, offset = (
            as_scale(self.store.take(name, (*rows, inputs // group)), name).flatten(0, -2)
            for name in (f"{module}.scales", f"{module}.biases")
        )
        if scale.dtype != offset.dtype:
            scale, offset = scale.float(), offset.float()
        words = self.store.take(f"{module}.weight", (*rows, inputs * bits // 32), (torch.uint32,))
        codes = unpack_stream(words.view(torch.int32).flatten(0, -2), bits, inputs)
        return Codes(INTEGER_KINDS[bits], codes, scale, group, offset=offset)

    def _restore(self, model_type: str) -> None:
        store = self.store
        for name, entry in list(store.entries.items()):
            if is_turned_convolution(name, entry):
                store.add({name: _changed(entry, lambda weight: weight.mT, (entry.shape[0], 1, entry.shape[1]))})
            elif model_type.startswith(("qwen3_next", "qwen3_5")) and NORMS_PLUS_ONE.search(name):
                entry = _changed(entry, lambda weight: weight.float() - 1, entry.shape)
                store.add({name: replace(entry, dtype=torch.float32)})
            elif name.endswith(".embed_q.weight"):
                self._join_latent(name.removesuffix(".embed_q.weight"))
            elif model_type == "lfm2_moe" and (dense := re.search(r"(?<=feed_forward\.)(gate|up|down)_proj", name)):
                store.add({name.replace(dense[0], LFM2_NAMES[dense[1]]): _removed(store, name)})
            elif model_type == "granitemoehybrid" and ".mlp.down_proj." in name:
                _restore_granite_mlp(store, *name.split(".mlp.down_proj."))

    def _join_latent(self, attention: str) -> None:
        """`kv_b_proj` is stored as each head's two halves, the keys' transposed."""
        config = self.model_config.get("text_config") or self.model_config
        keys = ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
        heads, rank, key_size, value_size = (Settings(config, "config").group(key) for key in keys)

        def values(module: str, *shape: int) -> Tensor:
            if f"{module}.scales" in self.store:
                return self._codes(module, shape).decode().view(shape)
            return self.store.take(f"{module}.weight", shape).float()

        def read() -> Tensor:
            for_keys = values(f"{attention}.embed_q", heads, rank, key_size).mT
            return torch.cat([for_keys, values(f"{attention}.unembed_out", heads, value_size, rank)], 1).flatten(0, 1)

        shape = (heads * (key_size + value_size), rank)
        self.store.add({f"{attention}.kv_b_proj.weight": Entry(shape, torch.float32, read)})


def is_turned_convolution(name: str, entry: Entry) -> bool:
    """MLX has [channels, taps, 1] for PyTorch's [channels, 1, taps]. It marks a checkpoint that is not quantized."""
    convolution = name.endswith((".conv1d.weight", ".conv.conv.weight")) and entry.dtype in FLOATS
    return convolution and len(entry.shape) == 3 and entry.shape[1] > entry.shape[2] == 1


def _scheme(settings: Settings) -> tuple[int, int]:
    settings.choice("mode", among=("affine",), default="affine")
    return settings.choice("bits", among=WIDTHS, default=4), settings.choice("group_size", among=GROUPS, default=64)


def _label(weight: Codes) -> str:
    return f"mlx int{weight.bits}, groups of {weight.group}, offsets"


def _restore_granite_mlp(store: Store, layer: str, part: str) -> None:
    gate, up, down = (_removed(store, f"{layer}.mlp.{name}_proj.{part}") for name in ("gate", "up", "down"))
    if (gate.shape, gate.dtype) != (up.shape, up.dtype):
        raise LoadError(f"the tensor {layer}.mlp.up_proj.{part} differs from its gate's in shape or type")
    joined = _changed(gate, lambda first: torch.cat([first, up.read()]), (2 * gate.shape[0], *gate.shape[1:]))
    store.add({f"{layer}.shared_mlp.input_linear.{part}": joined, f"{layer}.shared_mlp.output_linear.{part}": down})


def _changed(entry: Entry, change: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> Entry:
    return Entry(shape, entry.dtype, lambda: change(entry.read()).contiguous())


def _removed(store: Store, name: str) -> Entry:
    entry = store.entry(name)
    store.ignore(name)
    del store.entries[name]
    return entry
