"""Decode speed of nGPT beside a Llama with as many parameters, on dummy weights.

python benchmarks/ngpt.py [--w4a16]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import SamplingParams

WIDTH, HEADS, LAYERS, VOCABULARY = 768, 12, 12, 32000
SHARED = {
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "head_dim": WIDTH // HEADS,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "dtype": "bfloat16",
}
# Each MLP has 12 * WIDTH² weights: in three matrices for Llama and ckpt.pt, and in two for the Hugging Face layout.
CONFIGS = {
    "Llama": {**SHARED, "model_type": "llama", "intermediate_size": 4 * WIDTH},
    "nGPT, Hugging Face": {**SHARED, "model_type": "ngpt", "intermediate_size": 6 * WIDTH, "initializer_range": 1.0},
    "nGPT, ckpt.pt": {
        "model_type": "ngpt_ckpt",
        "use_nGPT": 1,
        "n_embd": WIDTH,
        "n_head": HEADS,
        "n_layer": LAYERS,
        "vocab_size": VOCABULARY,
        "block_size": 1024,
        "base_scale": 1.0,
        "dtype": "bfloat16",
    },
}
FOUR_BITS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128},
        }
    },
}


def load(config: dict) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return Engine(
            EngineOptions(folder, load_format="dummy", kv_cache_memory_bytes=2**28, speculative_config="none")
        )


def tokens_per_second(engine: Engine, tokens: int) -> float:
    engine.submit(Request(0, list(range(64)), SamplingParams(temperature=0, max_tokens=tokens + 1, ignore_eos=True)))
    engine.step()
    start, outputs = time.perf_counter(), []
    while engine.busy:
        outputs += engine.step()
    assert outputs[-1].finish_reason == "length", outputs[-1]
    return sum(len(output.tokens) for output in outputs) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--w4a16", action="store_true", help="4-bit weights in place of bfloat16")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    extra = {"quantization_config": FOUR_BITS} if args.w4a16 else {}
    engines = {name: load(config | extra) for name, config in CONFIGS.items()}
    # In turns, so that a change in the machine's load falls on all of them.
    rounds = [{name: tokens_per_second(e, args.tokens) for name, e in engines.items()} for _ in range(args.rounds)]
    speeds = {name: median(speeds[name] for speeds in rounds) for name in engines}
    for name, speed in speeds.items():
        megabytes = engines[name].info.weight_bytes / 1e6
        print(f"{name:20} {megabytes:6.0f} MB {speed:7.1f} tokens/s {speed / speeds['Llama']:5.2f} x Llama")


if __name__ == "__main__":
    main()
