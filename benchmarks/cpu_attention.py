"""How fast one stream's attention reads a long cache, against a plain read of memory by the same threads.

python -m benchmarks.cpu_attention [TOKENS]

Each case has enough layers to overflow the processor's caches. Its pages lie in random order.
"""

import sys
from functools import partial
from statistics import median

import torch

from benchmarks.cases import step_of
from benchmarks.cpu_bandwidth import READ_BYTES, reader, seconds
from paley_kernels.cpu import CpuBackend
from paley_kernels.operands import Attention

LAYERS = {
    "SmolLM2-360M": Attention(15, 5, 64, 64**-0.5),
    "Llama-3.1-8B": Attention(32, 8, 128, 128**-0.5),
    "Gemma-3-1B": Attention(4, 1, 256, 256**-0.5),
}
DTYPES = (torch.int16, torch.int8, torch.float16, torch.float8_e4m3fn)
FLOAT16_BYTES = 256 << 20
PAGE = 16
ROUNDS = 5
STEPS = 9


def decoder(ops, layer, dtype, tokens):
    """A step's attention at the end of `tokens`, and the bytes that it reads."""
    pages = -(-tokens // PAGE)
    count = -(-FLOAT16_BYTES // (pages * ops.page_bytes(layer, PAGE, torch.float16)))
    caches = [ops.allocate_cache(layer, pages, PAGE, dtype) for _ in range(count)]
    table, qkv = torch.randperm(pages).int()[None], torch.randn(PAGE, sum(layer.input_widths))
    ops.attention(qkv, layer, caches[0], step_of({0: (0, PAGE)}, table))
    for cache in caches:  # every page is a copy of that one
        for store, written in ((cache.keys, caches[0].keys), (cache.values, caches[0].values)):
            store.view(torch.uint8)[:] = written.view(torch.uint8)[table[0, 0]].clone()
    step = step_of({0: (tokens - 1, 1)}, table)
    replay = ops.record(lambda _: [ops.attention(qkv[:1], layer, cache, step) for cache in caches][-1], 1)
    return partial(replay, 1), count * pages * ops.page_bytes(layer, PAGE, dtype)


def spread(figures, form):
    return f"{median(figures):{form}} ({min(figures):{form}} to {max(figures):{form}})"


def compare(name, decoders, read):
    """A round is the median of `STEPS` turns."""
    works = [read, *(work for work, _ in decoders)]
    times = torch.tensor([[[seconds(work) for work in works] for _ in range(STEPS)] for _ in range(ROUNDS)])
    speeds = torch.tensor([READ_BYTES, *(size for _, size in decoders)]) / times
    shares, gains = (
        (ratios).median(dim=1).values.T.tolist() for ratios in (speeds / speeds[..., :1], times[..., 1:2] / times)
    )
    print(f"{name}, where memory gives {speeds[..., 0].median() / 1e9:.1f} GB/s")
    for dtype, share, gain in zip(DTYPES, shares[1:], gains[1:], strict=True):
        print(f"  {dtype!s:20} {spread(share, '.0%')} of that, {spread(gain, '.2f')} times as fast as float16")


def main(tokens="16000"):
    threads = torch.get_num_threads()
    ops, read = CpuBackend(exact=False, threads=threads), reader(threads)
    for name, layer in LAYERS.items():
        compare(name, [decoder(ops, layer, dtype, int(tokens)) for dtype in DTYPES], read)


if __name__ == "__main__":
    main(*sys.argv[1:])
