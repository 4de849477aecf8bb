"""The memory and speed of each tensor-parallel size, with the same threads in all.

python -m benchmarks.tensor_parallel [MODEL] [--sizes 1 2] [--layers 16]

With no model it is a 1B Llama on dummy 4-bit weights, with online Hadamard transforms.
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.ngpt import FOUR_BITS, tokens_per_second
from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import SamplingParams

ROTATED = {"targets": ["Linear"], "ignore": ["lm_head"]}
HADAMARD = {
    side: {"type": "hadamard", "head_dim": 128, "apply": [{**ROTATED, "location": side}]}
    for side in ("input", "output")
}
CONFIG = {  # Llama 3.2 1B's layers, with a small vocabulary
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 8192,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "quantization_config": {**FOUR_BITS, "transform_config": {"config_groups": HADAMARD}},
}
MIB = 2**20
ROUNDS, TOKENS, PROMPT = 5, 32, 128


def prompt_speed(engine: Engine) -> float:
    engine.submit(Request(0, list(range(PROMPT)), SamplingParams(max_tokens=1)))
    start = time.perf_counter()
    while engine.busy:
        engine.step()
    return PROMPT / (time.perf_counter() - start)


def load(model: str | None, layers: int, size: int) -> Engine:
    settings = {"tensor_parallel_size": size, "speculative_config": "none", "enable_prefix_caching": False}
    if model:
        return Engine(EngineOptions(model, **settings), grammars=False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": layers}))
        return Engine(EngineOptions(folder, load_format="dummy", **settings), grammars=False)


def compare(engines: dict[int, Engine]) -> None:
    for size, engine in engines.items():
        model = engine.runner.model
        shard, totals = (model, [model.weight_bytes]) if size == 1 else (model.shard, model.rank_bytes)
        by_rank = [total // MIB for total in totals]
        print(f"size {size}: {shard.block_bytes // MIB} MiB of layers on rank 0; all weights by rank {by_rank} MiB")
    for name, measure in {"decode": partial(tokens_per_second, tokens=TOKENS), "prefill": prompt_speed}.items():
        rounds = [[measure(engine) for engine in engines.values()] for _ in range(ROUNDS)]
        for place, size in enumerate(engines):
            speed, shares = median(speeds[place] for speeds in rounds), [speeds[place] / speeds[0] for speeds in rounds]
            spread = f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
            print(f"{name}, size {size}: {speed:.1f} tokens/s, {spread} of the first size")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--layers", type=int, default=16)
    args = parser.parse_args()
    with ExitStack() as stack:
        compare({size: stack.enter_context(closing(load(args.model, args.layers, size))) for size in args.sizes})


if __name__ == "__main__":
    main()
