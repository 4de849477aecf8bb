"""How fast one stream's attention reads a long cache, against a plain read of memory by the same threads.

python -m benchmarks.cpu_attention [--tokens 16000] [--model MODEL]

Each case has enough layers to overflow the processor's caches. Its pages lie in random order. With a model, it times
that model's whole decode step after so many tokens, with the default cache and with int8.
"""

import argparse
import random
from functools import partial
from statistics import median

import torch

from benchmarks.cases import step_of
from benchmarks.cpu_bandwidth import READ_BYTES, reader, seconds, spread
from paley import SamplingParams
from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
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
        print(f"  {dtype!s:20} {spread(share, '.0%')} of that, {spread(gain, '.2f')} times as fast as {DTYPES[0]}")


def compare_steps(model, tokens):
    engines, new_tokens = [], ROUNDS * STEPS + 1
    for cache in ("auto", "int8"):
        options = EngineOptions(model, kv_cache_dtype=cache, max_num_seqs=1, speculative_config="none")
        engines.append(engine := Engine(options, grammars=False))
        prompt = random.Random(0).choices(range(engine.info.vocab_size), k=tokens)
        engine.submit(Request(0, prompt, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)))
        while not any(output.tokens for output in engine.step()):
            pass
    turns = [[[1 / seconds(engine.step) for engine in engines] for _ in range(STEPS)] for _ in range(ROUNDS)]
    plain, int8 = (spread([median(turn[side] for turn in its) for its in turns], ".1f") for side in range(2))
    gain = spread([median(b / a for a, b in its) for its in turns], ".2f")
    print(f"tokens a second: {plain}, and {int8} with int8: {gain} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16000)
    parser.add_argument("--model")
    args = parser.parse_args()
    if args.model:
        compare_steps(args.model, args.tokens)
        return
    threads = torch.get_num_threads()
    ops, read = CpuBackend(exact=False, threads=threads), reader(threads)
    for name, layer in LAYERS.items():
        compare(name, [decoder(ops, layer, dtype, args.tokens) for dtype in DTYPES], read)


if __name__ == "__main__":
    main()
