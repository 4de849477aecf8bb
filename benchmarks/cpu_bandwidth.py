"""How near one stream's decoding comes to the speed at which these threads can read memory.

python -m benchmarks.cpu_bandwidth [MODEL]

With no model it is Llama-3.1-8B's shapes in W4A16, on dummy weights.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.configs import config
from paley import SamplingParams
from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import share
from paley_kernels.cpu.jit.ir import LANES, Cell, Pointer, Span, loop, zeros
from paley_kernels.cpu.jit.targets import host_target
from paley_kernels.cpu.layout import fresh_memory
from paley_kernels.cpu.runtime.pool import Pool
from paley_kernels.cpu.runtime.tape import Tape

READ_BYTES = 1 << 30
ROUNDS = 5
STEPS = 30


def read_all(words: Pointer, count: int, out: Pointer) -> None:
    """The fastest read that we know: it prefetches, on huge pages."""
    total = Cell(zeros("i32"))
    for vector in loop(*share(count // LANES)):
        simd.prefetch(words + (vector * LANES + 1024))
        total.value += words[Span(vector * LANES)]
    out[Span(0)] = total.value


def reader(threads: int) -> Callable[[], None]:
    tape = Tape(Pool(threads, host_target()), host_target())
    words = fresh_memory(READ_BYTES)[:READ_BYTES].view(torch.int32).fill_(1)
    tape.add(read_all, words, len(words), torch.empty(LANES, dtype=torch.int32))
    return lambda: tape.run(1)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(figures: Sequence[float], form: str) -> str:
    return f"{median(figures):{form}} ({min(figures):{form}} to {max(figures):{form}})"


def dummy_engine(settings: dict[str, Any], threads: int | None = None) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        options = EngineOptions(folder, load_format="dummy", speculative_config="none", threads=threads)
        return Engine(options, grammars=False)


def compare_with_memory(engine: Engine, read: Callable[[], None], idle_bytes: float = 0) -> str:
    """`idle_bytes` are those of the experts that a token does not choose."""
    # A step reads one row of the embedding, unless the head is the same matrix.
    decoder = engine.runner.model
    table = decoder.embedding.matrix
    step_bytes = decoder.weight_bytes - idle_bytes - (0 if table is decoder.head else table.nbytes)
    params = SamplingParams(max_tokens=STEPS + 1, temperature=0.7, top_k=40, top_p=0.95, ignore_eos=True)

    def one_round() -> list[float]:
        engine.submit(Request(0, [1000] * 16, params))
        engine.step()
        pairs = [(step_bytes / seconds(engine.step) / 1e9, READ_BYTES / seconds(read) / 1e9) for _ in range(STEPS)]
        return [*map(median, zip(*pairs, strict=True)), median(a / b for a, b in pairs)]

    ours, limits, shares = zip(*(one_round() for _ in range(ROUNDS)), strict=True)
    return (
        f"a step reads {step_bytes / 1e6:,.0f} MB at {spread(ours, '.1f')} GB/s; "
        f"memory gives {spread(limits, '.1f')} GB/s: {spread(shares, '.0%')}"
    )


def main() -> None:
    if len(sys.argv) > 1:
        engine = Engine(EngineOptions(sys.argv[1], speculative_config="none"), grammars=False)
    else:
        engine = dummy_engine(config("w4a16"))
    print(compare_with_memory(engine, reader(engine.info.threads)))


if __name__ == "__main__":
    main()
