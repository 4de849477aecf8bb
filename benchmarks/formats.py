"""Perplexity, memory and speed of one model in several formats, as a Markdown table.

python -m benchmarks.formats --text wiki.txt BASE CHECKPOINT... BASE+hqq4

`MODEL+hqq4` quantizes while loading. All models stay loaded and take turns, so that a noisy machine slows each alike.
The reference is the same checkpoint on the reference kernels, which are plain PyTorch in float32.
"""

import argparse
import random
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.cpu_bandwidth import spread
from paley.checkpoint import Checkpoint
from paley.core.engine import Engine
from paley.hardware.device import choose_backend
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.tools.evaluate import evaluate
from paley.tools.survey import survey

PROMPT_TOKENS, NEW_TOKENS = 256, 32
COLUMNS = ["Format", "Perplexity", "Reference", "Weights, MiB", "Linears, memory / disk"]
COLUMNS += ["Decode, tokens/s", "Prefill, tokens/s", "Prefill / the first's"]


def options_of(name):
    model, _, quantization = name.partition("+")
    settings = {"max_model_len": 1024, "enable_prefix_caching": False, "speculative_config": "none"}
    return EngineOptions(model, quantization=quantization or None, **settings)


def memory(options):
    """The bytes of all weights, and the decoder linears' bytes in memory over their bytes on disk."""
    checkpoint = Checkpoint.open(options)
    model, layers = survey(checkpoint, choose_backend(options, checkpoint.config), options)
    entries = checkpoint.tensors().entries
    linears = {layer.module.name: layer.nbytes for layer in layers if layer.module.worth_quantizing}
    stored = sum(entry.nbytes for name, entry in entries.items() if name.rpartition(".")[0] in linears)
    return model.weight_bytes, sum(linears.values()) / stored


def seconds(engine, prompt_tokens, new_tokens):
    """To the first token, and from there to the last."""
    prompt = random.Random(0).choices(range(engine.info.vocab_size), k=prompt_tokens)
    engine.submit(Request(0, prompt, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)))
    times = [time.perf_counter()]
    while engine.busy:
        times += [time.perf_counter() for output in engine.step() if output.tokens]
    return times[1] - times[0], times[-1] - times[1]


def speeds(everyone, rounds):
    """Each model's tokens a second in every round, in decode and in prefill."""
    engines = [Engine(options) for options in everyone]
    runs = [
        [(seconds(e, 16, 1 + NEW_TOKENS)[1], seconds(e, PROMPT_TOKENS, 1)[0]) for e in engines]
        for _ in range(1 + rounds)
    ]
    for engine in engines:
        engine.close()
    return [
        ([NEW_TOKENS / decode for decode, _ in its], [PROMPT_TOKENS / prefill for _, prefill in its])
        for its in zip(*runs[1:], strict=True)
    ]


def perplexities(options, text, windows):
    both = options, replace(options, kernels="reference", dtype="float32")
    return [f"{evaluate(each, text, windows=windows)[0].figures['perplexity']:.2f}" if text else "" for each in both]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", type=Path, help="without one, perplexity is left out")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens")
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    args = parser.parse_args()
    everyone = [options_of(name) for name in args.models]
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    rates = speeds(everyone, args.rounds)
    for name, options, (decode, prefill) in zip(args.models, everyone, rates, strict=True):
        nbytes, ratio = memory(options)
        gains = [ours / first for ours, first in zip(prefill, rates[0][1], strict=True)]
        cells = [Path(name).name, *perplexities(options, args.text, args.windows), f"{nbytes / 2**20:.0f}"]
        cells += f"{ratio:.2f}", spread(decode, ",.0f"), spread(prefill, ",.0f"), spread(gains, ".2f")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
