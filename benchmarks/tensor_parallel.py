"""The memory and decode speed of each tensor-parallel size, on dummy 4-bit weights with online Hadamard transforms.

python -m benchmarks.tensor_parallel [--sizes 1 2] [--layers 16]
"""

import argparse
import json
import tempfile
from pathlib import Path

import psutil

from benchmarks.ngpt import FOUR_BITS, tokens_per_second
from paley.core.engine import Engine
from paley.options import EngineOptions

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--layers", type=int, default=16)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": args.layers}))
        for size in args.sizes:
            engine = Engine(
                EngineOptions(folder, load_format="dummy", tensor_parallel_size=size, speculative_config="none")
            )
            speed = max(tokens_per_second(engine, 32) for _ in range(3))
            model = engine.runner.model
            shard, totals = (model, [model.weight_bytes]) if size == 1 else (model.shard, model.rank_bytes)
            resident = [child.memory_info().rss // MIB for child in psutil.Process().children()]
            print(
                f"size {size}: {shard.block_bytes // MIB} MiB of layers on rank 0; all weights by rank "
                f"{[total // MIB for total in totals]} MiB; other ranks' resident memory {resident} MiB; "
                f"{speed:.1f} tokens/s"
            )
            engine.close()


if __name__ == "__main__":
    main()
