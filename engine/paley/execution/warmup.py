"""Made-up steps at start-up, so that no request waits for a kernel to compile, meets a wrong one, or lacks memory."""

import gc
from collections.abc import Sequence

import torch

from paley.errors import LoadError
from paley.execution.memory import Capacity
from paley.execution.runner import Launched, Runner
from paley.execution.state import RequestState
from paley.messages import Request
from paley.models.interface import Model, Predictor
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.sampling.sampler import Sampling
from paley.scheduling.sequence import Chunk
from paley_kernels.arithmetic import ceil_div
from paley_kernels.backend import Backend, KernelFault

REHEARSED_POSITIONS = 4096  # the context is not known yet, and tables for a whole one may not fit
MOST_UNPAGED_ROWS = 256  # such a model may take its prompts a token at a time


def warm(runner: Runner, options: EngineOptions) -> Runner:
    list(_launch(runner, [1]).collect())
    if runner.ops.records_graphs and runner.model.recordable and not options.enforce_eager:
        runner.record_graphs()
    return runner


def rehearse(models: Sequence[Model], ops: Backend, capacity: Capacity) -> int:
    """The profiling pass on a GPU. Returns the most bytes that a step takes besides the KV cache."""
    gc.collect()  # an engine that was dropped without being closed still has its cache
    for model in models:
        model.set_context(min(model.max_length, max(capacity.max_rows, REHEARSED_POSITIONS)))
        if isinstance(model, Predictor):
            model.previous = torch.zeros(capacity.max_rows, model.width, dtype=ops.dtype, device=ops.device)
    runners = [Runner(model, ops, capacity) for model in models]
    try:
        if ops.compiles_by_rows:
            compile_and_check(runners)
        torch.cuda.reset_peak_memory_stats(ops.device)
        before = torch.cuda.memory_allocated(ops.device)
        for runner in runners:
            _launch(runner, _prompts(runner, _most_rows(runner)))
            _launch(runner, [1] * capacity.slots)
    except torch.OutOfMemoryError:
        raise LoadError(
            f"too little GPU memory for a step of {capacity.max_rows} tokens: lower --max-num-batched-tokens"
        ) from None
    return torch.cuda.max_memory_allocated(ops.device) - before


def compile_and_check(runners: Sequence[Runner]) -> None:
    try:
        with runners[0].ops.checking():
            for runner in runners:
                run_every_size(runner)
    except KernelFault as error:
        raise LoadError(f"{error} on this GPU; serve with --kernels reference instead") from error


def run_every_size(runner: Runner) -> None:
    """Kernels are compiled for the number of rows rounded up to a power of two, for prompts and for decode."""
    most = _most_rows(runner)
    for rows in sorted({min(1 << power, most) for power in range(most.bit_length() + 1)}):
        _launch(runner, _prompts(runner, rows))
    _launch(runner, [1] * runner.capacity.slots)


def _most_rows(runner: Runner) -> int:
    most = min(runner.capacity.max_rows, runner.capacity.slots * runner.longest)
    return most if runner.model.paged else min(most, MOST_UNPAGED_ROWS)


def _prompts(runner: Runner, rows: int) -> list[int]:
    longest = runner.longest
    return [min(longest, rows - first) for first in range(0, rows, longest)]


def _launch(runner: Runner, lengths: list[int]) -> Launched:
    """Prompts that ask for every log-probability. All their pages are page 0, whose contents nobody will read."""
    sampling = Sampling(Request(0, [0], SamplingParams(logprobs=1, prompt_logprobs=1)), seed=0)
    chunks = []
    for slot, length in enumerate(lengths):
        pages = [0] * ceil_div(length, runner.capacity.page_size)
        sequence = RequestState(0, [0] * length, length + 1, (0, 0), slot=slot, pages=pages, sampling=sampling)
        chunks.append(Chunk(sequence, 0, length, samples=True, scores=range(length - 1)))
    launched = runner.launch(chunks)
    for slot in range(len(lengths)):
        runner.model.release(slot)
    return launched
