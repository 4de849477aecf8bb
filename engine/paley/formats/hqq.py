"""HQQ checkpoints, in the transformers layout and the library's own. Each layer describes itself."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from paley.checkpoint.store import FLOATS, INTEGERS, Store
from paley.errors import LoadError
from paley.formats.base import Loaded, Module, Quantized
from paley.formats.cells import Cells, require_shape, run_time_form
from paley.formats.noise import Noise
from paley.formats.packing import unpack_slabs
from paley.formats.quantizers import HQQ_GROUP
from paley_kernels.arithmetic import ceil_div
from paley_kernels.weights import INTEGER_KINDS, CodeKind, Codes

# The bits of a field, and the dtype that holds the fields.
PACKINGS = {
    "8bit_u8": (8, torch.uint8),
    "4bit_u8": (4, torch.uint8),
    "3bit_32": (3, torch.int32),
    "2bit_u8": (2, torch.uint8),
    "1bit_u8": (1, torch.uint8),
}
# These say how a layer was made, or repeat what its other tensors show.
IDLE_FIELDS = (
    *("group_size", "compute_dtype", "unpack_view_dtype", "view_as_float", "channel_wise", "optimize", "round_zero"),
    *("quant_scale", "quant_zero", "offload_meta", "encoded_state_dict", "stores_quant_config"),
)
FEWEST_SHARING = 8  # outputs to a row of scales on axis 0; with fewer, floats are smaller
AXIS_0 = f"on HQQ's axis 0, fewer than {FEWEST_SHARING} of its outputs have the same scales"


class Hqq(Quantized):
    marks = ("W_q", "scale")

    def configure(self) -> None:
        widths = {self._number(name) for name in self.store.entries if name.endswith(".nbits")}
        self.names = ("hqq", f"hqq{widths.pop():g}") if len(widths) == 1 else ("hqq",)

    def read(self, module: Module) -> Loaded:
        name, store = module.name, self.store
        for field in ("scale_q", "zero_q", "zero_scale"):
            if f"{name}.{field}" in store:
                raise LoadError(f"{name}.{field}: HQQ's deprecated quantized scales and zeros are not supported")
        require_shape(store, f"{name}.shape", module.shape)
        for field in IDLE_FIELDS:
            store.ignore(f"{name}.{field}")
        packing = bytes(store.take(f"{name}.packing", None, (torch.uint8,)).flatten().tolist()).decode("latin-1")
        if packing not in PACKINGS:
            raise LoadError(f"{name}.packing is {packing!r}, which is not supported (only {', '.join(PACKINGS)})")
        codes = unpack_codes(store, f"{name}.W_q", *PACKINGS[packing], math.prod(module.shape))
        width, axis = self._number(f"{name}.nbits"), self._number(f"{name}.axis")
        if not 1 <= width <= PACKINGS[packing][0] or int(codes.max()) >> math.ceil(width):
            raise LoadError(f"the tensor {name}.W_q does not hold codes of {width:g} bits, as its nbits says")
        label = f"hqq{width:g}"
        return hqq_matrix(store, module, codes, math.ceil(width), int(axis), f"{name}.scale", f"{name}.zero", label)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        everywhere = self.settings.section("quant_config")
        kind = next((kind for kind in everywhere.values if module.name.endswith(kind)), None)
        settings = (everywhere.section(kind) if kind else everywhere).section("weight_quant_params")
        if not settings.values or not module.worth_quantizing or self.settings.lists(module.name, "skip_modules"):
            return None
        width = settings.choice("nbits", among=(1, 1.58, 2, 3, 4, 5, 6, 8))
        group = settings.values.get("group_size", HQQ_GROUP) or module.inputs
        return random_hqq(module, noise, width, group, settings.get("axis", default=1), noise.dtype)

    def _number(self, name: str) -> float:
        return float(self.store.take(name, (), (*INTEGERS, *FLOATS)))


def random_hqq(module: Module, noise: Noise, width: float, group: int, axis: int, dtype: torch.dtype) -> Loaded:
    weight = noise.matrix(module.shape, INTEGER_KINDS[math.ceil(width)], group, dtype, zero=dtype)
    if axis != 0:
        return Loaded(weight, module=module, format=f"hqq{width}")
    assert weight.zero is not None
    scale, zero = (t[0, :1].expand(ceil_div(weight.codes.numel(), group)) for t in (weight.scale, weight.zero))
    return _down_the_columns(module, weight.kind, weight.codes, scale, zero, f"hqq{width}")


def unpack_codes(store: Store, name: str, bits: int, dtype: torch.dtype, count: int) -> Tensor:
    """The matrix of `count` codes whose rows, or else columns, are the groups."""
    packed = store.take(name, None, (dtype, *FLOATS))
    if packed.ndim == 2 and packed.numel() and packed.shape[1] * packed.itemsize % dtype.itemsize == 0:
        packed = packed.view(dtype)  # `view_as_float` labels the same bytes as floats
        rows, surplus = divmod(count, packed.shape[1])
        if not surplus and len(packed) == ceil_div(rows, 8 * dtype.itemsize // bits):
            return unpack_slabs(packed, bits, rows)
    raise LoadError(f"the tensor {name} has shape {list(packed.shape)}, which does not hold {count} codes")


def hqq_matrix(
    store: Store, module: Module, codes: Tensor, bits: int, axis: int, scale_name: str, zero_name: str, label: str
) -> Loaded:
    whole = math.prod(store.entry(scale_name).shape) == 1
    scale = store.take_finite(scale_name, None if whole else (len(codes), 1) if axis == 1 else (1, codes.shape[1]))
    zero = store.take_finite(zero_name, tuple(scale.shape)).flatten()
    scale = scale.flatten()
    if scale.dtype != zero.dtype or scale.dtype == torch.float64:
        scale, zero = scale.float(), zero.float()
    stored_group = codes.numel() // len(scale)
    label += f", groups of {stored_group}, axis {axis}"
    codes = codes.view(module.shape)
    if axis != 1 and not whole:
        return _down_the_columns(module, INTEGER_KINDS[bits], codes, scale, zero, label)
    group = math.gcd(stored_group, module.inputs)  # a stored group can straddle two rows
    scale, zero = (t.repeat_interleave(stored_group // group).view(module.outputs, -1) for t in (scale, zero))
    return run_time_form(Cells(INTEGER_KINDS[bits], codes, scale, zero, 1, group), module, label)


def _down_the_columns(module: Module, kind: CodeKind, codes: Tensor, scale: Tensor, zero: Tensor, label: str) -> Loaded:
    """Weight `n` of the flattened matrix has scale `n % len(scale)`, so the rows' scales repeat with some period."""
    period = len(scale) // math.gcd(len(scale), module.inputs)
    scale, zero = (t.repeat(period * module.inputs // len(t)).view(period, -1) for t in (scale, zero))
    scale_row = torch.arange(module.outputs, dtype=torch.int32, device=codes.device) % period
    weight = Codes(kind, codes, scale, 1, zero, scale_row=scale_row)
    loaded = Loaded(weight, module=module, format=label)
    if module.outputs < FEWEST_SHARING * period:
        return replace(loaded, weight=weight.decode(), expanded_because=AXIS_0)
    return loaded
