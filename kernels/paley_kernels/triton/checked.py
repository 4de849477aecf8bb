"""The back end for a real GPU: while the engine warms up, it compares each kernel in use with the reference.

Each new kind of call is repeated on random inputs, on both back ends. A model's own activations would not do, since
their outliers make rounding look like a fault.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from triton.errors import TritonError

from paley_kernels.adapters import LowRank
from paley_kernels.backend import Backend, Experts, KernelFault, Linear
from paley_kernels.operands import (
    Activation,
    Attention,
    Cache,
    Convolution,
    Interpolation,
    Routing,
    RowFunction,
    Scan,
    Step,
)
from paley_kernels.reference import ReferenceBackend
from paley_kernels.reference.attention import prepare_heads
from paley_kernels.reference.routing import route
from paley_kernels.triton.backend import TritonBackend
from paley_kernels.triton.linear import likeness
from paley_kernels.triton.tiles import power_of_two
from paley_kernels.weights import Projection

log = logging.getLogger(__name__)

# The error allowed in a row, over its length. Rounding to bfloat16 costs under 0.01, and a wrong kernel about 1.
LIMIT = 0.05
# Where that rounding then passes through a quantizer, which magnifies it.
LOOSE_LIMIT = 0.25
PROMPTS = (300, 37)  # long enough for several tiles, and for decode to split the first
RECURRENT_PROMPTS = (20, 2)  # longer than a tile of the convolution, and shorter than its taps


class CheckedBackend(TritonBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype, *, exact: bool, batch_invariant: bool = False) -> None:
        super().__init__(device, dtype, exact=exact, batch_invariant=batch_invariant)
        self._reference = ReferenceBackend(device, dtype, exact=exact)
        self._random = torch.Generator(device)
        self._seen: set[Hashable] | None = None  # None outside `checking`
        # The first layer of each kind stands for them all, and only its stored weights are kept.
        self._examples: dict[Hashable, tuple[Any, Callable[[], Any]]] = {}
        self._kinds: dict[Linear | Experts, Hashable] = {}
        self._reference_layer = lru_cache(maxsize=8)(lambda kind: self._examples[kind][1]())

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Operations called within raise `KernelFault`. It serves once, for the layers packed so far."""
        log.info("Compiling the kernels and comparing them with the reference")
        self._seen = set()
        try:
            yield
        except TritonError as error:  # such as a tile that is too large for this GPU's shared memory
            reason = str(error).strip().rpartition("\n")[2] or type(error).__name__
            raise KernelFault(f"Triton cannot compile a kernel ({reason})") from error
        finally:
            self._seen = None
            self._examples.clear()
            self._kinds.clear()
            self._reference_layer.cache_clear()

    def pack(self, parts: Sequence[Projection]) -> Linear:
        layer = super().pack(parts)
        self._kinds[layer] = kind = tuple(map(likeness, parts))
        self._examples.setdefault(kind, (layer, lambda: self._reference.pack(parts)))
        return layer

    def pack_experts(self, experts: Iterable[tuple[Sequence[Projection], Projection]], routing: Routing) -> Experts:
        experts = list(experts)
        layer = super().pack_experts(experts, routing)
        self._kinds[layer] = kind = _kind(routing), *(likeness(part) for up, down in experts for part in (*up, down))
        self._examples.setdefault(kind, (layer, lambda: self._reference.pack_experts(experts, routing)))
        return layer

    def embed(self, ids: Tensor, table: Linear, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        def trial(ops: Backend) -> Tensor:
            drawn = torch.randint(table.outputs, ids.shape, generator=self._random, dtype=ids.dtype, device=self.device)
            return ops.embed(drawn, self._example(ops, table), scale=scale, residual=self._small(residual))

        if self._seen is not None:
            self._check("embedding", (self._kinds[table], residual is None), trial)
        return super().embed(ids, table, scale=scale, residual=residual)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        before: RowFunction | None = None,
        residual: Tensor | None = None,
        float32: bool = False,
    ) -> Tensor:
        def trial(ops: Backend) -> Tensor:
            example = self._example(ops, layer)
            return ops.linear(self._like(x), example, before=before, residual=self._small(residual), float32=float32)

        if self._seen is not None:
            call = self._kinds[layer], _bucket(x), _kind(before), residual is None, float32
            limit = LOOSE_LIMIT if any(part.after.steps.early_rounding for part in layer.parts) else LIMIT
            self._check(f"{layer.outputs} x {layer.inputs} matmul of {len(x)} rows", call, trial, limit)
        return super().linear(x, layer, before=before, residual=residual, float32=float32)

    def adapt(
        self, out: Tensor, x: Tensor, modules: tuple[LowRank, ...], adapters: Tensor, before: RowFunction | None = None
    ) -> None:
        def trial(ops: Backend) -> Tensor:
            updates = torch.zeros_like(out)
            in_turn = self._column(1 + row % (len(modules[0].starts) - 2) for row in range(len(x)))
            ops.adapt(updates, self._like(x), modules, in_turn, before)
            return updates

        if self._seen is not None:
            self._check(f"adapters on {len(x)} rows", (_kind((out, modules, before)), _bucket(x)), trial)
        super().adapt(out, x, modules, adapters, before)

    def apply(self, x: Tensor, function: RowFunction, *, residual: Tensor | None = None) -> Tensor:
        if self._seen is not None:
            call = _kind(function), x.shape[1], x.dtype, residual is None
            name = type(function).__name__.lower()
            self._check(name, call, lambda ops: ops.apply(self._like(x), function, residual=self._small(residual)))
        return super().apply(x, function, residual=residual)

    def multiply(
        self, x: Tensor, by: Tensor | float, *, before: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        def trial(ops: Backend) -> Tensor:
            factors = self._like(by) if isinstance(by, Tensor) else by
            return ops.multiply(self._like(x), factors, before=before, residual=self._small(residual))

        if self._seen is not None:
            self._check("product", _kind((x, by, before, residual)), trial)
        return super().multiply(x, by, before=before, residual=residual)

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        if self._seen is not None:
            call = len(matrices), _kind(matrices), _bucket(x)
            self._check("product of heads", call, lambda ops: ops.multiply_heads(self._like(x), matrices))
        return super().multiply_heads(x, matrices)

    def interpolate(self, hidden: Tensor, update: Tensor, how: Interpolation) -> Tensor:
        if self._seen is not None:
            call = hidden.shape[1], how.normalize_input
            self._check("interpolation", call, lambda ops: ops.interpolate(self._like(hidden), self._like(update), how))
        return super().interpolate(hidden, update, how)

    def attention(self, qkv: Tensor, layer: Attention, cache: Cache, step: Step) -> Tensor:
        if self._seen is not None:
            call = _kind(layer), cache.keys.dtype
            self._check("attention", call, lambda ops: self._prompts_then_decode(ops, qkv, layer, cache), 2 * LIMIT)
        return super().attention(qkv, layer, cache, step)

    def convolve(self, x: Tensor, layer: Convolution, states: Tensor, step: Step) -> Tensor:
        if self._seen is not None:
            self._check("convolution", _kind(layer), lambda ops: self._with_states(ops, ops.convolve, x, layer))
        return super().convolve(x, layer, states, step)

    def scan(self, x: Tensor, layer: Scan, states: Tensor, step: Step) -> Tensor:
        if self._seen is not None:
            self._check("scan", _kind(layer), lambda ops: self._with_states(ops, ops.scan, x, layer))
        return super().scan(x, layer, states, step)

    def experts(self, x: Tensor, router_logits: Tensor, layer: Experts, *, residual: Tensor | None = None) -> Tensor:
        def trial(ops: Backend) -> Tensor:
            example = self._example(ops, layer)
            logits = self._like(router_logits)
            result = ops.experts(self._like(x), logits, example, residual=self._small(residual))
            return result if example.routing.chooses_by_logits else result * self._clear_cut(logits, example.routing)

        if self._seen is not None:
            rounds = any(group.down.before.steps.rounding for group in layer.packed.groups)
            call = self._kinds[layer], _bucket(x), residual is None
            self._check(f"mixture of experts on {len(x)} rows", call, trial, LOOSE_LIMIT if rounds else LIMIT)
        return super().experts(x, router_logits, layer, residual=residual)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        def trial(ops: Backend) -> Tensor:
            ways = [[0, 0, 1, 0, 0], [1, 0, 1, 0, 0.4], [2, 5, 1, 0, 0.8], [2, 0, 0.9, 0, 0.8], [2, 0, 1, 0.1, 0.6]]
            peaked = 10 * self._like(logits, len(ways))  # so that no draw falls within rounding of a border
            return ops.sample(peaked, torch.tensor(ways, device=self.device))[:, None] + 1

        if self._seen is not None:
            self._check("sampling", logits.shape[1], trial, 0.0)
        return super().sample(logits, settings)

    def _check(self, name: str, call: Hashable, trial: Callable[[Backend], Tensor], limit: float = LIMIT) -> None:
        seen, call = self._seen, (trial.__qualname__, call)
        if seen is None or call in seen:
            return
        seen.add(call)
        self._seen, results = None, []
        try:
            for ops in (self, self._reference):
                self._random.manual_seed(0)
                results.append(trial(ops).float())
        except torch.OutOfMemoryError:
            log.warning("Too little GPU memory is left to compare the %s with the reference", name)
            return
        finally:
            self._seen = seen
        ours, theirs = results
        lengths = theirs.norm(dim=1)
        error = ((ours - theirs).norm(dim=1) / lengths.clamp(min=lengths.mean().item() + 1e-30)).max().item()
        if not error <= limit and lengths.isfinite().all():  # damaged weights are not the kernel's fault
            raise KernelFault(f"the Triton kernel for the {name} differs from the reference by {error:.0%}")

    def _example(self, ops: Backend, layer: Linear | Experts) -> Any:
        kind = self._kinds[layer]
        return self._examples[kind][0] if ops is self else self._reference_layer(kind)

    def _like(self, x: Tensor, rows: int | None = None) -> Tensor:
        return torch.randn(rows or len(x), x.shape[1], generator=self._random, dtype=x.dtype, device=self.device)

    def _small(self, residual: Tensor | None) -> Tensor | None:
        return None if residual is None else self._like(residual) / 16

    def _with_mild_scores(self, layer: Attention) -> Attention:
        """A sharp softmax would turn the rounding of queries and keys into another choice of key."""
        heads = torch.randn(64, layer.heads, layer.head_size, generator=self._random, device=self.device)
        positions = self._column([0] * len(heads))
        queries = prepare_heads(heads, layer.query, None, positions)
        keys = prepare_heads(heads[:, : layer.kv_heads].flip(0), layer.key, None, positions)
        scores = queries.unflatten(1, (layer.kv_heads, -1)) @ keys[..., None]
        return replace(layer, scale=1 / (scores.std().item() or 1.0))

    def _clear_cut(self, logits: Tensor, routing: Routing) -> Tensor:
        """[rows, 1]: whether a row's choice of experts is too clear for rounding to change it."""
        nudge = self._like(logits).float() / 1000
        up, down = (route(logits + way, routing)[0].sort(dim=1).values for way in (nudge, -nudge))
        return (up == down).all(dim=1, keepdim=True)

    def _column(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def _steps(self, lengths: Sequence[int], table: Tensor) -> Iterator[Step]:
        """Prompts of these lengths, then a decode step. Each sequence keeps its state under its slot's number."""
        for spans in ([range(end) for end in lengths], [range(end, end + 1) for end in lengths]):
            positions = self._column(position for span in spans for position in span)
            slots = self._column(slot for slot, span in enumerate(spans) for _ in span)
            starts = self._column([0, *accumulate(map(len, spans))])
            reads = slots.where(positions > 0, -1)
            writes = self._column(slot if p == span[-1] else -1 for slot, span in enumerate(spans) for p in span)
            if len(positions):
                yield Step(positions, positions, slots, table, starts, len(spans[0]), reads, writes)

    def _with_states(self, ops: Backend, mix: Callable[..., Tensor], x: Tensor, layer: Convolution | Scan) -> Tensor:
        states = ops.allocate_states(layer.state, len(RECURRENT_PROMPTS))
        steps = self._steps(RECURRENT_PROMPTS, self._column([]))
        return torch.cat([mix(self._like(x, len(step.tokens)), layer, states, step) for step in steps])

    def _prompts_then_decode(self, ops: Backend, qkv: Tensor, layer: Attention, like: Cache) -> Tensor:
        layer = self._with_mild_scores(layer)
        tables = layer.rope.cos if layer.rope else None, layer.query.position_gain
        ends = [min([length, *(len(table) - 1 for table in tables if table is not None)]) for length in PROMPTS]
        pages = len(ends) * (max(ends) // like.page_size + 1)
        cache = ops.allocate_cache(layer, pages, like.page_size, like.keys.dtype)
        results = []
        for step in self._steps(ends, self._column(reversed(range(pages))).view(len(ends), -1)):
            if layer.read_only:
                writer = replace(layer, read_only=False)
                row = qkv.new_empty(1, sum(writer.input_widths))
                ops.attention(self._like(row, len(step.tokens)), writer, cache, step)
            results.append(ops.attention(self._like(qkv, len(step.tokens)), layer, cache, step))
        return torch.cat(results)


def _bucket(x: Tensor) -> int:
    return max(power_of_two(len(x)), 16)


def _kind(operand: Any) -> Hashable:
    """What a kernel is compiled for: all of an operand but its floats, and its tensors' contents and lengths."""
    if isinstance(operand, Tensor):
        return operand.dtype, operand.shape[1:]
    if is_dataclass(operand):
        return type(operand).__name__, _kind(tuple(vars(operand).values()))
    if isinstance(operand, tuple):
        return tuple(map(_kind, operand))
    return float if isinstance(operand, float) else operand
