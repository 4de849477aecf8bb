"""Perplexity, memory and speed of one model in several formats, as a Markdown table.

python -m benchmarks.formats --text wiki.txt BASE CHECKPOINT... BASE+hqq4

`MODEL+hqq4` quantizes while loading. All models stay loaded and take turns, so that a noisy machine slows each alike.
"""

import argparse
import random
import time
from pathlib import Path

from paley.checkpoint import Checkpoint
from paley.core.engine import Engine
from paley.hardware.device import choose_backend
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.tools.evaluate import evaluate
from paley.tools.survey import survey

PROMPT_TOKENS, NEW_TOKENS = 256, 32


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
    """Each model's best tokens a second, in decode and in prefill."""
    engines = [Engine(options) for options in everyone]
    runs = [
        [(seconds(e, 16, 1 + NEW_TOKENS)[1], seconds(e, PROMPT_TOKENS, 1)[0]) for e in engines] for _ in range(rounds)
    ]
    for engine in engines:
        engine.close()
    best = ([min(column) for column in zip(*its_runs, strict=True)] for its_runs in zip(*runs, strict=True))
    return [(NEW_TOKENS / decode, PROMPT_TOKENS / prefill) for decode, prefill in best]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", type=Path, help="without one, perplexity is left out")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    everyone = [options_of(name) for name in args.models]
    print("| Format | Perplexity | Weights, MiB | Linears, memory / disk | Decode, tokens/s | Prefill, tokens/s |")
    print("|---|---|---|---|---|---|")
    for name, options, (decode, prefill) in zip(args.models, everyone, speeds(everyone, args.rounds), strict=True):
        scores = evaluate(options, args.text, windows=args.windows) if args.text else []
        perplexity = "".join(f"{score.figures['perplexity']:.2f}" for score in scores)
        nbytes, ratio = memory(options)
        cells = Path(name).name, perplexity, f"{nbytes / 2**20:.0f}", f"{ratio:.2f}", f"{decode:.0f}", f"{prefill:.0f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
