"""The speed of a hybrid and of a model with experts beside a Llama's, at real shapes in W4A16 on dummy weights.

python -m benchmarks.families                     # decode against memory, and prefill against the Llama
python -m benchmarks.families --write FOLDER      # random bfloat16 checkpoints, to convert for a race

Each model keeps one in `--cut` of its layers. Its vocabulary is cut alike, so that the head keeps its share.
"""

import argparse
import random
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.configs import CHANGES, LLAMA_8B, QWEN_3_5_9B, W4
from benchmarks.cpu_bandwidth import compare_with_memory, dummy_engine, reader, seconds
from benchmarks.cpu_race import WORKLOADS
from benchmarks.workloads import finish
from paley import SamplingParams
from paley.core.engine import Engine
from paley.messages import Request

Config = dict[str, Any]

LLAMA = "Llama-3.1-8B"
MODELS: dict[str, Config] = {
    LLAMA: LLAMA_8B,
    "Qwen3.5-9B": LLAMA_8B | QWEN_3_5_9B,
    "Qwen3-30B-A3B": LLAMA_8B
    | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "vocab_size": 151936}
    | {"hidden_size": 2048, "intermediate_size": 6144}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
BYTES_A_WEIGHT = W4["num_bits"] / 8 + torch.bfloat16.itemsize / W4["group_size"]
PROMPT = WORKLOADS["prefill"].prompt
RACE_LAYERS = 4
RACE_TOKENIZER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def shortened(config: Config, cut: int) -> Config:
    return config | {key: config[key] // cut for key in ("num_hidden_layers", "vocab_size")}


def network(config: Config) -> torch.nn.Module:
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))


def count_weights(config: Config) -> tuple[float, float]:
    """Of the layers' matrices, as transformers has them: the weights that a token uses, and those that it leaves."""
    with torch.device("meta"):
        sizes = {name: weight.numel() for name, weight in network(config).model.layers.named_parameters()}
    matrices = sum(size for name, size in sizes.items() if "proj" in name)
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    idle = experts * (1 - config["num_experts_per_tok"] / config["num_experts"]) if experts else 0
    return matrices - idle, idle


def prefill_rate(engine: Engine) -> float:
    """Tokens a second, on a new prompt, so that no prefix cache helps."""
    request = Request(0, random.choices(range(engine.info.vocab_size), k=PROMPT), SamplingParams(max_tokens=1))
    return PROMPT / seconds(lambda: finish(engine, [request]))


def measure(cut: int, rounds: int) -> None:
    configs = {name: shortened(config, cut) for name, config in MODELS.items()}
    weights = {name: count_weights(config) for name, config in configs.items()}
    engines = {name: dummy_engine(config | CHANGES["w4a16"]) for name, config in configs.items()}
    read = reader(engines[LLAMA].info.threads)
    for name, (_, idle) in weights.items():
        print(f"{name:14} decode:  {compare_with_memory(engines[name], read, idle * BYTES_A_WEIGHT)}", flush=True)

    # Only the weights' multiply-adds count: attention, scans and routers are time spent on top of them.
    turns = [{name: used * prefill_rate(engines[name]) for name, (used, _) in weights.items()} for _ in range(rounds)]
    for name in configs:
        rate, share = median(turn[name] for turn in turns), median(turn[name] / turn[LLAMA] for turn in turns)
        print(f"{name:14} prefill: {rate / 1e9:.0f} billion multiply-adds a second: {share:.0%} of the Llama's")


def write(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(RACE_TOKENIZER)
    for name in MODELS.keys() - {LLAMA}:
        torch.manual_seed(0)
        config = MODELS[name] | {"num_hidden_layers": RACE_LAYERS, "vocab_size": len(tokenizer)}
        network(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cut", type=int, choices=(1, 2, 4, 8), default=8)
    parser.add_argument("--rounds", type=int, default=3, help="of prefill")
    parser.add_argument("--write", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    if arguments.write:
        write(arguments.write)
    else:
        measure(arguments.cut, arguments.rounds)


if __name__ == "__main__":
    main()
