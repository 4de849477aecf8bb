"""Paley's half-quadratic solver against the hqq library's, on one core: mean weight error and time.

python benchmarks/hqq_solver.py HuggingFaceTB/SmolLM2-135M-Instruct    # needs `pip install hqq`
"""

import argparse
import time

import torch
from hqq.core.quantize import Quantizer

from paley.checkpoint import Checkpoint
from paley.formats.quantizers import HQQ_GROUP, half_quadratic
from paley.options import EngineOptions


def with_paley(weight, bits):
    return half_quadratic(weight, bits, HQQ_GROUP, torch.float32).decode


def with_library(weight, bits, optimize=True):
    codes, meta = Quantizer.quantize(
        weight, bits, group_size=HQQ_GROUP, optimize=optimize, round_zero=bits == 4, axis=1, bitpack=False, device="cpu"
    )
    return lambda: ((codes - meta["zero"]) * meta["scale"]).view(weight.shape)


def measure(weights, bits, solver):
    """A solver returns a function that decodes its result, which is not timed."""
    seconds = error = 0.0
    for weight in weights:
        started = time.process_time()
        decode = solver(weight, bits)
        seconds += time.process_time() - started
        error += float((decode() - weight).abs().sum())
    return error / sum(weight.numel() for weight in weights), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4, 3, 2, 1])
    parser.add_argument("--every", type=int, default=1, help="take only every Nth matrix")
    args = parser.parse_args()
    torch.set_num_threads(1)
    store = Checkpoint.open(EngineOptions(args.model)).tensors()
    names = sorted(name for name in store.entries if name.endswith("_proj.weight"))[:: args.every]
    weights = [store.take(name, None) for name in names]
    print("| Bits | Error, Paley | Error, hqq | Error, plain rounding | Seconds, Paley | Seconds, hqq |")
    print("|---|---|---|---|---|---|")
    for bits in args.bits:
        (ours, our_time), (theirs, their_time) = (measure(weights, bits, s) for s in (with_paley, with_library))
        plain, _ = measure(weights, bits, lambda weight, bits: with_library(weight, bits, optimize=False))
        print(f"| {bits} | {ours:.6f} | {theirs:.6f} | {plain:.6f} | {our_time:.2f} | {their_time:.2f} |", flush=True)


if __name__ == "__main__":
    main()
