"""Paley beside another OpenAI-compatible server, in turns. Start both with the same threads and no speculation.

python -m benchmarks.cpu_race http://127.0.0.1:8000 http://127.0.0.1:8080
"""

import argparse
import asyncio
import random
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from paley_server.bench.load import Sample, Target


class Workload(NamedTuple):
    streams: int
    prompt: int
    output: int


Timer = Callable[[Workload, list[list[int]]], float]  # the seconds that a program takes for these prompts

WORKLOADS = {
    "decode": Workload(1, 16, 128),
    "prefill": Workload(1, 1024, 1),
    "serve": Workload(16, 128, 64),
    "long": Workload(1, 4096, 256),
}
ROUNDS = 5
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


def over_http(url: str) -> Timer:
    async def seconds(work: Workload, prompts: list[list[int]]) -> float:
        async with Target(url, None, timeout=900) as target:
            await complete(target, random_prompt(8), 4)
            start = time.perf_counter()
            await asyncio.gather(*(complete(target, prompt, work.output) for prompt in prompts))
            return time.perf_counter() - start

    return lambda work, prompts: asyncio.run(seconds(work, prompts))


def race(timers: Sequence[Timer], work: Workload, rounds: int) -> list[list[float]]:
    """Tokens a second of each program in each round. They are prompt tokens where one token is generated."""
    counted = work.streams * (work.output if work.output > 1 else work.prompt)
    rates: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        prompts = [random_prompt(work.prompt) for _ in range(work.streams)]
        for timer, its_rates in zip(timers, rates, strict=True):
            its_rates.append(counted / timer(work, prompts))
    return rates


def span(values: Sequence[float], digits: int) -> str:
    return f"({min(values):.{digits}f}\N{EN DASH}{max(values):.{digits}f})"


def ratio(ours: Sequence[float], peers: Sequence[float]) -> str:
    """The median and the range of the rounds' ratios."""
    ratios = [a / b for a, b in zip(ours, peers, strict=True)]
    return f"**{median(ratios):.2f}\N{MULTIPLICATION SIGN}** {span(ratios, 2)}"


def lead(ours: Sequence[float], peers: Sequence[float]) -> str:
    return f"{median(ours):,.0f} / {median(peers):,.0f}: {ratio(ours, peers)}"


def report(timers: Sequence[Timer], arguments: argparse.Namespace) -> None:
    for name in arguments.workloads:
        print(f"{name:8}", lead(*race(timers, WORKLOADS[name], arguments.rounds)), flush=True)


def add_race_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["decode", "prefill", "serve"])
    parser.add_argument("--rounds", type=int, default=ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs=2, metavar="URL", help="Paley's, then the peer's")
    add_race_arguments(parser)
    arguments = parser.parse_args()
    report([over_http(url) for url in arguments.urls], arguments)


if __name__ == "__main__":
    main()
