"""Plans at start-up how large a step and the KV cache may be, so that no request can run out of memory."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from paley.errors import LoadError
from paley.execution.layout import CONCURRENCY_SHARE, Costs, Pools
from paley.hardware.host import free_memory
from paley.hardware.neighbours import Need, Neighbours
from paley.models.interface import Model
from paley.options import EngineOptions
from paley_kernels.arithmetic import ceil_div
from paley_kernels.backend import Backend
from paley_kernels.operands import Attention

log = logging.getLogger(__name__)

GIB = 2**30
# A CPU shares its memory with other programs, and the prefix cache fills whatever it is given.
USUAL_CPU_CACHE = 4 * GIB
CPU_RESERVE = GIB // 2  # activations, logits, and the front end
GPU_RESERVE = GIB // 2  # CUDA graphs, and the penalties of running requests
SHORTEST_STRIDE = 256  # tokens between a long prompt's snapshots
GPU_SLACK = 1.5  # blocks of the allocator that a step of another size cannot reuse


@dataclass(frozen=True)
class Capacity:
    max_length: int
    max_rows: int  # tokens in a step
    logit_rows: int
    slots: int
    pages: int
    page_size: int
    cache_dtype: torch.dtype
    window: int = 0  # the widest, in tokens
    window_pages: int = 0
    states: int = 0
    snapshot_stride: int = 0  # in pages

    @property
    def pools(self) -> Pools:
        return Pools(self.pages, self.window_pages, self.states)


def plan_capacity(
    models: Sequence[Model],
    ops: Backend,
    options: EngineOptions,
    rehearse: Callable[[Sequence[Model], Backend, Capacity], int] = lambda *_: 0,
    neighbours: Neighbours | None = None,
) -> Capacity:
    """For loaded models that share page numbers: the served one, then its draft if it has one.

    On a GPU, `rehearse` runs the largest steps on a cache of one page, and gives the bytes that they took.
    """
    on_cpu, page_size = ops.device.type == "cpu", options.block_size
    max_rows = options.max_num_batched_tokens or max(256 if on_cpu else 4096, 2 * models[0].whole_rows)
    slots = min(options.max_num_seqs, max_rows)
    length = options.max_model_len or models[0].max_length
    if length > models[0].max_length:
        raise LoadError(f"--max-model-len {length} is more than the {models[0].max_length} positions of this model")

    cache_dtype = cache_dtype_of(models[0], ops, options)
    costs = Costs.of(models, ops, page_size, cache_dtype)
    trial = Capacity(length, max_rows, 64 if on_cpu else 256, slots, 1, page_size, cache_dtype)
    step_bytes = 0 if on_cpu else rehearse(models, ops, trial)
    if options.num_gpu_blocks_override:
        pools = costs.around(options.num_gpu_blocks_override, length)
        if neighbours:  # They must leave this much alone.
            sized = replace(options, kv_cache_memory_bytes=costs.nbytes(pools))
            _cache_bytes(ops, sized, 0, step_bytes, 0, neighbours)
    else:
        wanted = costs.nbytes(costs.for_one(length))
        if costs.window or costs.state:
            wanted = int(wanted / (1 - CONCURRENCY_SHARE))
        tables = sum(model.position_bytes for model in models) * length
        budget = _cache_bytes(ops, options, wanted, step_bytes, tables, neighbours)
        pools = costs.share_out(budget, length, slots, length_is_fixed=bool(options.max_model_len))

    fits = pools.pages * page_size
    if pools.pages < 1:
        least = costs.nbytes(costs.for_one(1))
        with_states = ", with its recurrent states," if costs.state else ""
        raise LoadError(
            f"too little memory: after the weights, not one KV cache page{with_states} of {least:,} bytes fits"
        )
    if fits < length:
        if options.max_model_len and not options.num_gpu_blocks_override:
            raise LoadError(
                f"too little memory for --max-model-len {length}: the KV cache holds {fits} tokens. "
                "Lower it, or try --kv-cache-dtype fp8"
            )
        log.warning("The KV cache holds %d tokens, so the context is limited to that instead of %d", fits, length)
    if pools.states and slots > pools.states // 2:
        slots = pools.states // 2  # a working state and a snapshot each
        log.info("The cache holds %d recurrent states, so at most %d requests run at once", pools.states, slots)
    return replace(
        trial,
        max_length=min(length, fits),
        slots=slots,
        pages=pools.pages,
        window=costs.window,
        window_pages=pools.window_pages,
        states=pools.states,
        snapshot_stride=max(costs.pages_per_state, ceil_div(SHORTEST_STRIDE, page_size)),
    )


def cache_dtype_of(model: Model, ops: Backend, options: EngineOptions) -> torch.dtype:
    layers = [spec for spec in model.cache_specs if isinstance(spec, Attention)]
    if options.kv_cache_dtype == "int8":
        if not ops.has_int8_cache:
            raise LoadError(f"--kv-cache-dtype int8 is not implemented for the {ops.name} kernels; use fp8")
        if not all(layer.has_even_heads for layer in layers):
            raise LoadError("--kv-cache-dtype int8 needs heads of an even size; use fp8")
        return torch.int8
    if options.kv_cache_dtype != "auto" or (layers and all(layer.rounds_cache_to_fp8 for layer in layers)):
        return torch.float8_e4m3fn
    return ops.cache_dtype


def _cache_bytes(
    ops: Backend, options: EngineOptions, one_context: int, step_bytes: int, tables: int, neighbours: Neighbours | None
) -> int:
    def beside_tables(room: int) -> int:
        """The rotary tables, which are built later, shrink with the context."""
        return max(room - tables, room * one_context // (one_context + tables or 1))

    if ops.device.type == "cuda":
        torch.cuda.empty_cache()
    if neighbours:
        neighbours.wait_for_weights()
    if ops.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(ops.device)
        working = int(step_bytes * GPU_SLACK) + GPU_RESERVE
        allowed = int(total * options.gpu_memory_utilization) - torch.cuda.memory_reserved(ops.device)
        free = beside_tables(free - working)
        planned = min(free, beside_tables(allowed - working))
        most, unseen = planned, working + torch.cuda.memory_reserved(ops.device)
    else:
        free = beside_tables(free_memory() - CPU_RESERVE)
        most, unseen = int(free * 0.9), CPU_RESERVE
        planned = min(max(one_context, min(USUAL_CPU_CACHE, free // 2)), most)
    asked = options.kv_cache_memory_bytes
    if neighbours:
        fixed = bool(options.max_model_len)
        return neighbours.share(Need(str(ops.device), one_context, fixed, asked, planned, most, unseen + tables))
    if asked and asked > free:
        raise LoadError(f"too little memory for --kv-cache-memory-bytes {asked:,}: {max(free, 0):,} bytes are free")
    return asked or planned
