"""The operations. Models call nothing else, so a model runs unchanged on every back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from paley_kernels.adapters import LowRank
from paley_kernels.operands import (
    Activation,
    Attention,
    Cache,
    Convolution,
    Interpolation,
    Routing,
    RowFunction,
    Scan,
    State,
    Step,
)
from paley_kernels.weights import Projection

Program = Callable[[], Tensor]


@dataclass(frozen=True, eq=False)
class Linear:
    """Projections of one input, with their outputs side by side, packed by the back end that will run them."""

    inputs: int
    outputs: int
    nbytes: int
    parts: Sequence[Any]


@dataclass(frozen=True, eq=False)
class Experts:
    routing: Routing
    nbytes: int
    packed: Any


class KernelFault(RuntimeError):
    """A kernel does not compile for this device, or gives wrong values on it."""


class Replay(Protocol):
    def __call__(self, rows: int, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """`meanwhile` is work for the host, with no operation in it, to do while the kernels run."""


def unrecorded(program: Callable[[int], Tensor], max_rows: int) -> Replay:
    def replay(rows: int, meanwhile: Callable[[], None] | None = None) -> Tensor:
        result = program(rows)
        if meanwhile:
            meanwhile()
        return result

    return replay


class Backend(ABC):
    """Activations are `[rows, width]` in `dtype`, contiguous along a row. Only `adapt` changes any."""

    name: str  # for people to read: the engine goes by the attributes below
    batch_invariant = False  # a row's result is the same bits whatever rows are beside it
    has_own_threads = False  # so PyTorch's idle ones must not spin on the cores
    mixes_dtypes = False  # `dtype` does not say how precisely it computes
    compiles_by_rows = False  # its kernels depend on the number of rows, rounded up to a power of two
    wants_int8_head = False  # a quantized model's float output head is worth rounding to 8 bits
    has_int8_cache = False  # `allocate_cache` takes torch.int8
    records_graphs = False  # `capture` saves the time of its launches

    def __init__(self, device: torch.device, dtype: torch.dtype, *, exact: bool) -> None:
        self.device = device
        self.dtype = dtype
        self.exact = exact  # no rounding but what the checkpoint asks for
        self.cache_dtype = dtype  # what keys and values are stored in, unless 8 bits are asked for

    @abstractmethod
    def pack(self, parts: Sequence[Projection]) -> Linear:
        """Lay weights out for the kernels. `parts` may lie on any device and stay unchanged."""

    def keep(self, weights: Tensor) -> Tensor:
        """Weights that need no packing, in the memory that kernels read fastest."""
        return weights.to(self.device)

    def pack_experts(self, experts: Iterable[tuple[Sequence[Projection], Projection]], routing: Routing) -> Experts:
        """Each expert is its way up (gate and up, side by side) and its way down."""
        packed = [(self.pack(up), self.pack([down])) for up, down in experts]
        return Experts(routing, sum(up.nbytes + down.nbytes for up, down in packed), packed)

    @abstractmethod
    def allocate_cache(self, layer: Attention, pages: int, page_size: int, dtype: torch.dtype) -> Cache: ...

    def page_bytes(self, layer: Attention, page_size: int, dtype: torch.dtype) -> int:
        return (1 if layer.latent else 2) * page_size * layer.kv_heads * layer.cached_width(dtype) * dtype.itemsize

    def allocate_states(self, state: State, count: int) -> Tensor:
        """float32 [count, *shape], with any contents. On a CPU they take memory only once they are written."""
        return torch.empty(count, *state.shape, dtype=torch.float32, device=self.device)

    @abstractmethod
    def embed(self, ids: Tensor, table: Linear, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        """`residual + scale * W[ids]`. The steps around the table's one matrix are left out, so it may be a head."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        before: RowFunction | None = None,
        residual: Tensor | None = None,
        float32: bool = False,
    ) -> Tensor:
        """`residual + layer(before(x))`, with the layer's rotations and roundings. Logits ask for `float32`."""

    @abstractmethod
    def adapt(
        self, out: Tensor, x: Tensor, modules: tuple[LowRank, ...], adapters: Tensor, before: RowFunction | None = None
    ) -> None:
        """Adds to `out`, the result of `linear`, what each row's adapter makes of `before(x)`. `adapters` is int32."""

    @abstractmethod
    def apply(self, x: Tensor, function: RowFunction, *, residual: Tensor | None = None) -> Tensor:
        """`residual + function(x)`, in the dtype of `x`."""

    @abstractmethod
    def multiply(
        self, x: Tensor, by: Tensor | float, *, before: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + x * before(by)`, in the dtype of `x`. `by` is like `x`, one column, or a bare number."""

    @abstractmethod
    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each head of `x` times its own matrix, of floats [heads, inputs, outputs].

        A head's values past `inputs` are kept, and come before its product, where RoPE turns them.
        """

    @abstractmethod
    def interpolate(self, hidden: Tensor, update: Tensor, how: Interpolation) -> Tensor: ...

    @abstractmethod
    def attention(self, qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
        """Prepare the heads of `qkv`, write all rows' keys and values to the cache, then attend to the cache."""

    @abstractmethod
    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, step: Step) -> Tensor:
        """`states` are of `layer.state`, and are read and written as `step` says."""

    @abstractmethod
    def scan(self, x: Tensor, layer: Scan, states: Tensor, step: Step) -> Tensor:
        """[rows, heads * value size]. `states` are as in `convolve`."""

    @abstractmethod
    def experts(self, x: Tensor, router_logits: Tensor, layer: Experts, *, residual: Tensor | None = None) -> Tensor:
        """`residual` + the weighted sum of each row's experts."""

    @abstractmethod
    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`, for int32 `rows`."""

    @abstractmethod
    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        """`x[:, columns]`, for int32 `columns`."""

    @abstractmethod
    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """An int32 token for each row of float32 logits, which may hold -inf. See `reference.sampling`."""

    def record(self, program: Callable[[int], Tensor], max_rows: int) -> Replay:
        """A faster way to call `program(rows)`, whose result holds until the next call.

        The program calls only this back end's operations, all on `rows` rows, and takes its input from tensors that
        stay in place.
        """
        return unrecorded(program, max_rows)

    def capture(self, programs: Iterable[Program]) -> list[Program]:
        """Like `record`, for programs of fixed sizes whose results differ only in their rows, the most rows first.

        A program's input must be ready when it is taken from `programs`. A result holds until any of them runs.
        """
        return list(programs)

    def checking(self) -> AbstractContextManager[None]:
        """Within it, a back end that checks its kernels on the device raises `KernelFault` for a bad one."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027 (most back ends hold nothing but tensors)
        """Stop any threads."""
