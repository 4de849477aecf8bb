"""What replicas gain: prefix hits against random routing, and throughput against one engine.

python -m benchmarks.replicas prefixes
python -m benchmarks.replicas throughput MODEL
"""

import json
import subprocess
import sys
import time
from statistics import median

from benchmarks.serving import PALEY, TINY, Server, serve

ROUNDS = 3
RANDOM_ROUTING = """
import random
from paley_server.cli import main
from paley_server.replicas.routing import Routes
Routes.choose = lambda self, prompt, salt, replicas, page_size, pages: random.choice(sorted(replicas))
main()
"""


def bench(server: Server, flags: str) -> dict:
    done = subprocess.run([*PALEY, "bench", server.url, "--json=-", *flags.split()], capture_output=True, check=True)
    return json.loads(done.stdout)["stages"][0]


def hit_rate(command: list[str]) -> float:
    # The tiny model's tokenizer makes about 29 pages of such a prefix, so a cache holds 4 of the 8 and not 5.
    with serve(TINY, "--replicas=2", "--num-gpu-blocks-override=140", command=command) as server:
        stage = bench(
            server,
            "--prefixes=8 --prefix-tokens=200 --prompt-tokens=204 --output-tokens=4 "
            "--concurrency=2 --requests=400 --seed=0",
        )
        time.sleep(2)  # for the replicas' last reports
        print(f"  prompts of {stage['prompt_tokens'] / stage['requests']:.0f} tokens")
        return server.metric("vllm:prefix_cache_hits_total") / server.metric("vllm:prefix_cache_queries_total")


def prefixes() -> float:
    routed, scattered = hit_rate(PALEY), hit_rate([sys.executable, "-c", RANDOM_ROUTING])
    print(f"Prefix hit rate: {routed:.1%} routed, {scattered:.1%} at random")
    return routed / scattered


def throughput(model: str) -> float:
    rates = []
    for replicas in (1, 2):
        with serve(model, f"--replicas={replicas}", "--threads=1") as server:
            stage = bench(server, "--prompt-tokens=128 --output-tokens=32 --concurrency=32 --requests=64")
        rates.append(stage["output_tokens_per_second"])
        print(f"--replicas {replicas} --threads 1: {rates[-1]:.1f} output tokens a second")
    return rates[1] / rates[0]


if __name__ == "__main__":
    measure = {"prefixes": prefixes, "throughput": throughput}[sys.argv[1]]
    ratio = median(measure(*sys.argv[2:]) for _ in range(ROUNDS))
    print(f"Median ratio {ratio:.2f} (at least 1.5 is wanted)")
    sys.exit(ratio < 1.5)
