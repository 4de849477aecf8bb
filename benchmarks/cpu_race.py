"""Paley beside another OpenAI-compatible server, in turns. Start both with the same threads and no speculation.

python -m benchmarks.cpu_race http://127.0.0.1:8000 http://127.0.0.1:8080
"""

import argparse
import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from benchmarks.serving import events
from paley_server.bench.load import Sample, Target
from paley_server.http.calling import base_url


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
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def random_prompt(length: int) -> list[int]:
    """New each time, so that no prefix cache helps."""
    return random.choices(range(1000, 30000), k=length)


async def complete(target: Target, prompt: list[int], output: int, **more: object) -> Sample:
    sample = await target.send({"prompt": prompt, "max_tokens": output, **SAMPLING, **STREAM, **more})
    if sample.error or sample.output_tokens != output:
        raise SystemExit(f"{target.base} gave {sample.output_tokens} tokens of {output}: {sample.error}")
    return sample


def over_http(url: str) -> Timer:
    """Replies are streamed, but parsed afterwards: `Target` would take a tenth of a small model's time on two cores."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def reply(prompt: list[int], output: int) -> bytes:
        body = json.dumps({"prompt": prompt, "max_tokens": output, **SAMPLING, **STREAM}).encode()
        request = urllib.request.Request(f"{base_url(url)}/completions", body, {"Content-Type": "application/json"})
        try:
            with opener.open(request, timeout=900) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            return error.read()

    def seconds(work: Workload, prompts: list[list[int]]) -> float:
        reply(random_prompt(8), 4)
        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            replies = list(pool.map(reply, prompts, [work.output] * len(prompts)))
            elapsed = time.perf_counter() - start
        for text in map(bytes.decode, replies):
            usages = filter(None, (event.get("usage") for event in events(text.split("\n")) if event != "[DONE]"))
            if [(each["prompt_tokens"], each["completion_tokens"]) for each in usages] != [(work.prompt, work.output)]:
                raise SystemExit(f"{url} did not do the work of {work}: {text[-500:]}")
        return elapsed

    return seconds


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
