"""What operations take besides activations and weights. Tensors here are contiguous and on the back end's device."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm if `centred`."""

    weight: Tensor  # float32 [width]
    epsilon: float
    centred: bool = False
    bias: Tensor | None = None


@dataclass(frozen=True)
class Activation:
    """`f(x)`; or, with a gate, `f(one half) * the other half`, which halves the width."""

    function: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "soft_cap"]
    gate: Literal["first", "second"] | None = None
    cap: float = 0.0  # "soft_cap" is cap * tanh(x / cap)

    def width_after(self, width: int) -> int:
        return width // 2 if self.gate else width


RowFunction = Norm | Activation


@dataclass(frozen=True, eq=False)
class Rotation:
    """Multiplies each block of `size` values by a matrix, in factors. The fields stand in the order they act.

    The core is `kron(dense, S)`, where S is the unnormalised Sylvester matrix of order `butterfly`. So a pure
    Walsh-Hadamard transform has no `dense`, and a matrix with no structure has `butterfly` 1.
    """

    size: int
    input_order: Tensor | None  # int32 [size]: x = x[input_order]
    input_signs: Tensor | None  # float32 [size]
    butterfly: int
    dense: Tensor | None  # float32 [size / butterfly, size / butterfly]
    scale: float
    output_signs: Tensor | None
    output_order: Tensor | None


@dataclass(frozen=True)
class Rounding:
    """Quantization of activations that a checkpoint asks for: `(round(clamp(x / s + z)) - z) * s`.

    `s` is stored ("static"), or found from each group of values: from its range ("dynamic"), as an FP8 number over
    `global_scale` ("nvfp4"), or as a power of two ("mx").
    """

    grid: Literal["int", "fp8", "fp4"]
    bits: int
    scaling: Literal["static", "dynamic", "nvfp4", "mx"]
    group: int | None = None  # None is the whole row, or the whole head in attention
    symmetric: bool = True  # for "dynamic" integers
    scales: tuple[float, ...] = ()  # for "static": one, or in attention one a head
    zeros: tuple[float, ...] = ()  # like `scales`, or empty
    global_scale: float = 1.0

    @property
    def limits(self) -> tuple[float, float]:
        if self.grid == "int":
            return -(2.0 ** (self.bits - 1)), 2.0 ** (self.bits - 1) - 1
        return (-448.0, 448.0) if self.grid == "fp8" else (-6.0, 6.0)


@dataclass(frozen=True, eq=False)
class Rope:
    """`y[i] = x[i] * cos[position, i] + x[partner(i)] * sin[position, i]` on the first `width` values of a head.

    The partner is `i ^ 1` if `interleaved`, else half of `width` away. Signs and scaling are folded into the tables.
    """

    cos: Tensor  # float32 [positions, width]
    sin: Tensor
    interleaved: bool = False

    @property
    def width(self) -> int:
        return self.cos.shape[1]


@dataclass(frozen=True, eq=False)
class HeadSteps:
    """What is done to each query or key head, in this order. RoPE comes right after `norm`."""

    norm: Norm | None = None
    unit_length: bool = False
    gain: Tensor | None = None  # float32 [heads, head size]
    rotation: Rotation | None = None
    rounding: Rounding | None = None


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's causal attention: `softmax(soft_cap(q · k * scale)) v`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    window: int | None = None  # how many positions a token sees, its own included
    soft_cap: float | None = None
    query: HeadSteps = HeadSteps()
    key: HeadSteps = HeadSteps()
    value_rounding: Rounding | None = None

    @property
    def rounds_cache_to_fp8(self) -> bool:
        """Whether an FP8 cache holds this layer's keys and values with no further loss."""
        return _is_static_fp8(self.key.rounding) and _is_static_fp8(self.value_rounding)

    def cache_scales(self, dtype: torch.dtype) -> Tensor:
        """float32 [2, kv_heads]: a cache of `dtype` holds keys and values divided by these."""
        scales = torch.ones(2, self.kv_heads)
        for row, rounding in enumerate((self.key.rounding, self.value_rounding)):
            if dtype == torch.float8_e4m3fn and rounding and _is_static_fp8(rounding):
                scales[row] = torch.tensor(rounding.scales)
        return scales


def _is_static_fp8(rounding: Rounding | None) -> bool:
    return rounding is not None and (rounding.grid, rounding.scaling) == ("fp8", "static") and not any(rounding.zeros)


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's paged keys and values, laid out as its back end likes. Cells never written may hold anything."""

    keys: Tensor
    values: Tensor
    scales: Tensor  # see Attention.cache_scales
    page_size: int


@dataclass(frozen=True, eq=False)
class Step:
    """The tokens of one forward pass, packed in rows. A sequence's rows are adjacent, at consecutive positions.

    A recorded program sees only the tensors' contents change, so on the CPU `starts` and `longest` go unread.
    """

    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]
    slots: Tensor  # int32 [rows]: the row of `page_table` that belongs to this token's sequence
    page_table: Tensor  # int32 [slots, pages]; entries past a sequence's end are stale
    starts: Tensor  # int32 [sequences + 1]: the first row of each sequence, then the number of rows
    longest: int  # the most rows that one sequence has


@dataclass(frozen=True)
class Routing:
    """A token goes to the `top_k` experts of highest softmax weight."""

    top_k: int
    renormalize: bool
    activation: Activation


@dataclass(frozen=True)
class Interpolation:
    """nGPT's residual step: `n(h + rate * (n(update) - h))`, where `n` scales to unit length."""

    rate: Tensor  # float32 [width]
    normalize_input: bool  # h = n(h) first
    epsilon: float = 0.0  # added to the length of the update


# The columns of the float32 settings that `Backend.sample` takes.
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = range(5)
SAMPLING_COLUMNS = 5
