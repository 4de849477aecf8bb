"""What LoRA adapters of rank 16 on every projection cost, beside the same model with none loaded.

python -m benchmarks.lora MODEL [ROUNDS]
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from paley import SamplingParams
from paley.checkpoint import Checkpoint
from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions

RANK = 16
NAMES = ("a", "b", "c", "d")
# Each stream's adapter, and the tokens of its prompt and of its answer.
LOADS = {
    "decode, the base": ([None], 16, 24),
    "decode, one adapter": (["a"], 16, 24),
    "8 streams, 4 adapters": (NAMES * 2, 4, 8),
    "a prompt, one adapter": (["a"], 128, 1),
}


def write_adapter(folder: Path, config: dict) -> None:
    """Random values, for a model with Llama's modules."""
    width, wide, heads = (config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads"))
    head = config.get("head_dim") or width // heads
    queries, keys = heads * head, config["num_key_value_heads"] * head
    shapes = {"self_attn.q": (queries, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    shapes |= {"self_attn.o": (width, queries), "mlp.gate": (wide, width), "mlp.up": (wide, width)}
    shapes |= {"mlp.down": (width, wide)}
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.{layer}.{name}_proj"
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs) * inputs**-0.5
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def submit(engine: Engine, adapters: list[str | None], prompt: int, answer: int) -> None:
    params = SamplingParams(max_tokens=answer, temperature=0)
    for number, adapter in enumerate(adapters):
        engine.submit(Request(number, range(100 + number, 100 + number + prompt), params, adapter=adapter))


def seconds_of_a_step(engine: Engine) -> float:
    start = time.perf_counter()
    engine.step()
    return time.perf_counter() - start


def main() -> None:
    model, rounds = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 9
    options = {"speculative_config": "none", "enable_prefix_caching": False, "max_model_len": 512}
    plain = Engine(EngineOptions(model, **options), grammars=False)
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), Checkpoint.open(EngineOptions(model)).config)
        modules = dict.fromkeys(NAMES, folder)
        adapted = Engine(EngineOptions(model, enable_lora=True, lora_modules=modules, **options), grammars=False)
    for name, (adapters, prompt, answer) in LOADS.items():
        tokens, rates = len(adapters) * (prompt if answer == 1 else 1), []
        for _ in range(rounds):
            submit(adapted, adapters, prompt, answer)
            submit(plain, [None] * len(adapters), prompt, answer)
            while adapted.busy or plain.busy:  # step by step, so that both meet the same noise
                with_them, without = (tokens / seconds_of_a_step(engine) for engine in (adapted, plain))
                rates.append((with_them, without, 1 - with_them / without))
        line = "{:22} {:7.1f} with and {:7.1f} without, tokens/s: costs {:.1%}"
        print(line.format(name, *map(median, zip(*rates, strict=True))))


if __name__ == "__main__":
    main()
