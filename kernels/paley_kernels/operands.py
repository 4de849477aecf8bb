"""What operations take besides activations and weights. Tensors here are contiguous and on the back end's device."""

import math
from dataclasses import dataclass, replace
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
    """`f(x)`; or, with a gate, `f(one half) * the other half`, which halves the width.

    "soft_cap" is `cap * tanh(x / cap)`. "clamped_swiglu" is gpt-oss's `g * sigmoid(sharpness * g) * (u + 1)`, where
    the gate `g` is at most `cap`, and the other half `u` is within `cap` of zero.
    """

    function: Literal["silu", "sigmoid", "gelu", "gelu_tanh", "relu", "relu2", "soft_cap", "clamped_swiglu"]
    gate: Literal["first", "second"] | None = None
    cap: float = 0.0
    sharpness: float = 1.702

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
    position_gain: Tensor | None = None  # float32 [positions], which acts with `gain`
    norm_spans_heads: bool = False  # `norm` takes all heads as one row, and has weights for them all


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's causal attention: `softmax(soft_cap(q · k * scale)) v`.

    A row of its input is all queries, then all keys, then all values, less what the fields below leave out.
    """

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
    value_norm: Norm | None = None  # of each head, before its rounding
    sinks: Tensor | None = None  # float32 [heads]: one more score in each softmax, unscaled, with no value
    gated: bool = False  # each query head is followed by as many values, whose sigmoids multiply its output
    keys_as_values: bool = False  # the input has no values: they are its keys, before any step
    read_only: bool = False  # the input has only queries: an earlier layer has written this step's rows to the cache
    looks_ahead: bool = False  # as far as `Step.lookahead` says
    latent: int | None = None  # the input and the cache have no values: they are this many at the end of a cached key

    def __post_init__(self) -> None:
        if self.latent and (self.gated or self.keys_as_values or self.value_norm or self.value_rounding):
            raise ValueError("latent attention has no gate, and no steps for its values")

    @property
    def value(self) -> HeadSteps:
        return HeadSteps(self.value_norm, rounding=self.value_rounding)

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def input_widths(self) -> list[int]:
        """Of the queries with their gates, the keys and the values."""
        keys = 0 if self.read_only else self.kv_heads * self.head_size
        return [self.heads * self.head_size * (1 + self.gated), keys, 0 if self.keys_as_values or self.latent else keys]

    @property
    def rounds_cache_to_fp8(self) -> bool:
        """Whether an FP8 cache holds this layer's keys and values with no further loss."""
        return _is_static_fp8(self.key.rounding) and _is_static_fp8(self.value_rounding)

    @property
    def has_even_heads(self) -> bool:
        """As a cache of integers needs."""
        return self.int8_butterfly > 1

    @property
    def int8_butterfly(self) -> int:
        """The order of the Walsh-Hadamard transform that spreads a head's outliers before an int8 cache rounds it."""
        sizes = self.head_size | self.value_size
        return sizes & -sizes

    def cached_width(self, dtype: torch.dtype) -> int:
        """The elements of a key or a value in a cache. In int8, the last four are the bytes of its float32 scale."""
        return self.head_size + 4 * (dtype == torch.int8)

    def cache_scales(self, dtype: torch.dtype) -> Tensor:
        """float32 [2, kv_heads]: a cache of `dtype` holds keys and values divided by these."""
        scales = torch.ones(2, self.kv_heads)
        for row, rounding in enumerate((self.key.rounding, self.key.rounding if self.latent else self.value_rounding)):
            if dtype == torch.float8_e4m3fn and rounding and _is_static_fp8(rounding):
                scales[row] = torch.tensor(rounding.scales)
        return scales


def _is_static_fp8(rounding: Rounding | None) -> bool:
    return rounding is not None and (rounding.grid, rounding.scaling) == ("fp8", "static") and not any(rounding.zeros)


SMALLEST_CACHE_SCALE = 1e-20  # of a key or a value in a cache of integers


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's paged keys and values, laid out as its back end likes. Cells never written may hold anything."""

    keys: Tensor
    values: Tensor  # in latent attention, `keys` again
    scales: Tensor  # see Attention.cache_scales
    page_size: int
    pages: int


@dataclass(frozen=True)
class State:
    """What a recurrent layer keeps for a sequence: float32 numbers, in an order that its back end chooses."""

    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution of each channel by itself. The last tap is on the token itself."""

    weight: Tensor  # float32 [taps, channels], with two taps or more
    bias: Tensor | None = None
    silu: bool = False  # of the result
    gated: bool = False  # the input is B, C and x side by side, and the result is `C * convolution(B * x)`

    @property
    def taps(self) -> int:
        return self.weight.shape[0]

    @property
    def channels(self) -> int:
        return self.weight.shape[1]

    @property
    def state(self) -> State:
        """The latest inputs, oldest first."""
        return State(((self.taps - 1) * self.channels,))


@dataclass(frozen=True, eq=False)
class Scan:
    """Gated DeltaNet or Mamba-2, from its input projections to its output projection.

    Each head keeps a matrix S of [key size, value size], and adjacent heads share a key head. For each token:

        dt = clamp(softplus(dt + dt_bias), *dt_limits)
        S *= exp(-decay_rate * dt)
        "delta":  S += outer(k, sigmoid(b) * (v - Sᵀk));  y = norm(Sᵀq) * silu(z)
        "mamba":  S += outer(k, dt * v);                  y = norm((Sᵀq + skip * v) * silu(z))

    The delta rule first scales q and k to unit length, and q further by `key_size ** -0.5`. Mamba-2 calls q, k and v
    C, B and x. Those three pass the convolution, side by side as they lie in the input: see `columns`.
    """

    rule: Literal["delta", "mamba"]
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    convolution: Convolution
    decay_rate: Tensor  # float32 [heads]: exp(A_log)
    dt_bias: Tensor  # float32 [heads]
    norm: Norm  # an RMSNorm with weights for all heads: [heads * value size]
    norm_group: int  # how many adjacent values it takes together
    skip: Tensor | None = None  # float32 [heads]: Mamba-2's D
    dt_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def widths(self) -> dict[str, int]:
        """The parts of a row of its input, in their order."""
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        if self.rule == "delta":
            return {"q": keys, "k": keys, "v": values, "z": values, "b": self.heads, "dt": self.heads}
        return {"z": values, "v": values, "k": keys, "q": keys, "dt": self.heads}

    def columns(self, x: Tensor) -> dict[str, Tensor]:
        """The parts of its input by name, and as "qkv" the three that pass the convolution."""
        first = 0 if self.rule == "delta" else self.widths["z"]
        parts = dict(zip(self.widths, x.split(list(self.widths.values()), dim=1), strict=True))
        return {**parts, "qkv": x[:, first : first + self.convolution.channels]}

    def split_convolved(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values."""
        widths = {name: width for name, width in self.widths.items() if name in ("q", "k", "v")}
        parts = dict(zip(widths, qkv.split(list(widths.values()), dim=1), strict=True))
        return parts["q"], parts["k"], parts["v"]

    @property
    def state(self) -> State:
        return State((self.convolution.state.shape[0] + self.heads * self.key_size * self.value_size,))

    def split_states(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The convolution's part of each state, and the matrices."""
        (inputs,) = self.convolution.state.shape
        return states[:, :inputs], states[:, inputs:]


UNIT_LENGTH_EPSILON = 1e-6  # the delta rule adds it to the sum of squares of a query or a key


@dataclass(frozen=True, eq=False)
class Step:
    """The tokens of one forward pass, packed in rows. A sequence's rows are adjacent, at consecutive positions.

    A recorded program sees only the tensors' contents change, so on the CPU `starts` and `longest` go unread.
    """

    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]
    slots: Tensor  # int32 [rows]: the row of `page_table` that belongs to this token's sequence
    page_table: Tensor  # int32 [slots, pages]; entries past a sequence's end are stale
    starts: Tensor  # int32 [sequences + 1]: each one's first row, then the number of rows. A graph's may be empty
    longest: int  # the most rows that one sequence has
    # A sequence starts from the state that its first row reads, or from zeros at -1. The state as of each row is
    # stored where that row writes, unless that is -1. It may overwrite the one that its sequence read, but no other
    # that this step reads or writes.
    state_reads: Tensor | None = None  # int32 [rows]
    state_writes: Tensor | None = None  # int32 [rows]
    # Like `page_table`, for layers with a window. Entries wholly behind the window of a sequence's first row are
    # stale too, and their pages may hold anything.
    window_table: Tensor | None = None
    rope_offsets: Tensor | None = None  # int32 [rows]: added to a position to give its row of the rotary tables
    # int32 [rows]: how many of the next rows of its sequence a row sees too. No row sees further than a later one.
    lookahead: Tensor | None = None

    def seen_by(self, layer: Attention) -> "Step":
        """With the layer's own `page_table` and `lookahead`. `Backend.attention` does this itself."""
        step = self if layer.looks_ahead or self.lookahead is None else replace(self, lookahead=None)
        if layer.window is None or self.window_table is None:
            return step
        return replace(step, page_table=self.window_table)


@dataclass(frozen=True, eq=False)
class Routing:
    """A token goes to the `top_k` experts of highest `score + choice_bias`, and their scores weigh their results.

    With `groups` of adjacent experts, only those in the `top_groups` groups whose best two add up highest compete.
    Of equals, the lower index is chosen.
    """

    top_k: int
    renormalize: bool  # the chosen scores are divided by their sum plus `epsilon`
    activation: Activation
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Tensor | None = None  # float32 [experts]
    groups: int = 1
    top_groups: int = 1
    epsilon: float = 0.0
    scale: float = 1.0  # of every weight, at the end
    expert_scales: Tensor | None = None  # float32 [experts]: likewise

    @property
    def chooses_by_logits(self) -> bool:
        """Where they are in the order of the scores, logits decide: they have no ties that rounding made."""
        return self.choice_bias is None and self.groups == 1


@dataclass(frozen=True)
class Interpolation:
    """nGPT's residual step: `n(h + rate * (n(update) - h))`, where `n` scales to unit length."""

    rate: Tensor  # float32 [width]
    normalize_input: bool  # h = n(h) first
    epsilon: float = 0.0  # added to the length of the update


# The columns of the float32 settings that `Backend.sample` takes.
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = range(5)
SAMPLING_COLUMNS = 5
