"""Paley beside another OpenAI-compatible server, in turns. Start both with the same threads and no speculation.

python -m benchmarks.cpu_race http://127.0.0.1:8000 http://127.0.0.1:8080
"""

import argparse
import asyncio
import random
import time
from statistics import median
from typing import NamedTuple

from paley_server.bench.load import Sample, Target


class Workload(NamedTuple):
    streams: int
    prompt: int
    output: int


WORKLOADS = {
    "decode": Workload(1, 16, 128),
    "prefill": Workload(1, 1024, 1),
    "serve": Workload(16, 128, 64),
    "long": Workload(1, 4096, 256),
}
SAMPLING = {"temperature": 0.7, "top_p": 0.95, "top_k": 40, "ignore_eos": True}


def random_prompt(length: int) -> list[int]:
    """New each time, so that no prefix cache helps."""
    return random.choices(range(1000, 30000), k=length)


async def complete(target: Target, prompt: list[int], output: int, **more: object) -> Sample:
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    sample = await target.send({"prompt": prompt, "max_tokens": output, **SAMPLING, **stream, **more})
    if sample.error or sample.output_tokens != output:
        raise SystemExit(f"{target.base} gave {sample.output_tokens} tokens of {output}: {sample.error}")
    return sample


async def race(urls: list[str], work: Workload, rounds: int) -> list[list[float]]:
    """Tokens a second of each server in each round. They are prompt tokens where one token is generated."""
    counted = work.streams * (work.output if work.output > 1 else work.prompt)
    rates: list[list[float]] = [[] for _ in urls]
    for _ in range(rounds):
        prompts = [random_prompt(work.prompt) for _ in range(work.streams)]
        for url, its_rates in zip(urls, rates, strict=True):
            async with Target(url, None, timeout=900) as target:
                await complete(target, random_prompt(8), 4)
                start = time.perf_counter()
                await asyncio.gather(*(complete(target, prompt, work.output) for prompt in prompts))
                its_rates.append(counted / (time.perf_counter() - start))
    return rates


def report(name: str, urls: list[str], rounds: int) -> None:
    ours, peers = asyncio.run(race(urls, WORKLOADS[name], rounds))
    ratios = [a / b for a, b in zip(ours, peers, strict=True)]
    print(
        f"{name:8} {median(ours):7.1f} and {median(peers):7.1f} tokens/s: "
        f"{median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def add_race_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["decode", "prefill", "serve"])
    parser.add_argument("--rounds", type=int, default=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs=2, metavar="URL", help="Paley's, then the peer's")
    add_race_arguments(parser)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        report(name, arguments.urls, arguments.rounds)


if __name__ == "__main__":
    main()
