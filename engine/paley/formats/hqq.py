"""HQQ checkpoints, in the transformers layout and the library's own. Each layer describes itself."""

import math

import torch
from torch import Tensor

from paley.checkpoint.store import FLOATS, INTEGERS, Store
from paley.errors import LoadError
from paley.formats.base import Format, Loaded, Module
from paley.formats.compressed.matrices import Cells, require_shape, run_time_form
from paley.formats.packing import unpack_slabs
from paley_kernels.arithmetic import ceil_div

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
AXIS_0 = "HQQ on axis 0 changes the scale with every input"


class Hqq(Format):
    quantized = True

    def __init__(self, store: Store, device: torch.device) -> None:
        super().__init__(store, device)
        widths = {self._number(name) for name in store.entries if name.endswith(".nbits")}
        self.names = ("hqq", f"hqq{widths.pop():g}") if len(widths) == 1 else ("hqq",)

    def matrix(self, module: Module) -> Loaded:
        name, store, shape = module.name, self.store, module.shape
        if f"{name}.W_q" not in store and f"{name}.scale" not in store:
            return super().matrix(module)
        for field in ("scale_q", "zero_q", "zero_scale"):
            if f"{name}.{field}" in store:
                raise LoadError(f"{name}.{field}: HQQ's deprecated quantized scales and zeros are not supported")
        require_shape(store, f"{name}.shape", shape)
        for field in IDLE_FIELDS:
            store.ignore(f"{name}.{field}")
        codes, bits = self._codes(name, math.prod(shape))
        axis = self._number(f"{name}.axis")
        whole = math.prod(store.entry(f"{name}.scale").shape) == 1
        grid = None if whole else (len(codes), 1) if axis == 1 else (1, codes.shape[1])
        scale = store.take_finite(f"{name}.scale", grid)
        zero = store.take_finite(f"{name}.zero", tuple(scale.shape))
        if scale.dtype != zero.dtype or scale.dtype == torch.float64:
            scale, zero = scale.float(), zero.float()

        stored_group = codes.numel() // scale.numel()
        label = f"hqq{self._number(f'{name}.nbits'):g}, groups of {stored_group}, axis {axis:g}"
        group = math.gcd(stored_group, module.inputs)  # a stored group can straddle two rows
        if axis != 1 and not whole:
            values = (codes.float() - zero.float()) * scale.float()
            return Loaded(values.view(shape), module=module, format=label, expanded_because=AXIS_0)
        scale, zero = (t.flatten().repeat_interleave(stored_group // group).view(shape[0], -1) for t in (scale, zero))
        cells = Cells("int4" if bits <= 4 else "int8", codes.view(shape), scale, zero, 1, group)
        return run_time_form(cells, module, label)

    def _codes(self, name: str, count: int) -> tuple[Tensor, int]:
        packing = bytes(self.store.take(f"{name}.packing", None, (torch.uint8,)).flatten().tolist()).decode("latin-1")
        if packing not in PACKINGS:
            raise LoadError(f"{name}.packing is {packing!r}, which is not supported (only {', '.join(PACKINGS)})")
        bits, dtype = PACKINGS[packing]
        packed = self.store.take(f"{name}.W_q", None, (dtype, *FLOATS))
        if packed.ndim == 2 and packed.numel() and packed.shape[1] * packed.itemsize % dtype.itemsize == 0:
            packed = packed.view(dtype)  # `view_as_float` labels the same bytes as floats
            rows, surplus = divmod(count, packed.shape[1])
            if not surplus and len(packed) == ceil_div(rows, 8 * dtype.itemsize // bits):
                return unpack_slabs(packed, bits, rows), bits
        raise LoadError(f"the tensor {name}.W_q has shape {list(packed.shape)}, which does not hold {count} codes")

    def _number(self, name: str) -> float:
        return float(self.store.take(name, (), (*INTEGERS, *FLOATS)))
