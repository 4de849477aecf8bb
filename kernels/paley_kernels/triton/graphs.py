"""Captures programs as CUDA graphs, which share their memory."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from paley_kernels.backend import Program
from paley_kernels.triton.launch import Context
from paley_kernels.triton.rows import transform_rows


def capture(context: Context, programs: Iterable[Program]) -> list[Program]:
    """Results are copied to one buffer, since each graph would otherwise keep its own out of the shared memory."""

    def run(program: Program, out: Tensor) -> Tensor:
        return transform_rows(context, program(), out)

    record, replays, results = cuda_recorder(), [], None
    with _no_collection():
        for program in programs:
            result = program()  # nothing may be compiled during a capture
            if results is None:
                results = context.empty(*result.shape, dtype=result.dtype)
            out = transform_rows(context, result, results[: len(result)])
            replays.append(record(partial(run, program, out)))
    return replays


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might destroy an earlier engine's graph, a call that CUDA forbids during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def cuda_recorder() -> Callable[[Program], Program]:
    pool = torch.cuda.graph_pool_handle()

    def record(program: Program) -> Program:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            result = program()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return record
