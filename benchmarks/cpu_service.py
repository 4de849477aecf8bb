"""Time to ready, the delay that a long prompt causes to running streams, and memory.

python -m benchmarks.cpu_service MODEL
"""

import asyncio
import re
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from statistics import median

import psutil

from benchmarks.cpu_race import complete, random_prompt
from benchmarks.serving import Server, serve
from paley_server.bench.load import Target

ROUNDS, STREAMS, LONG_PROMPT = 5, 16, 2000


async def interrupt(server: Server) -> None:
    async with Target(server.url, None, timeout=900) as target:
        # A token with no text would look like a delay: a broken character after a random prompt, or an end token.
        plain = server.http.post("/tokenize", json={"prompt": "Once upon a time there was a"}).json()["tokens"]
        streams = [complete(target, random_prompt(1) + plain, 240, skip_special_tokens=False) for _ in range(STREAMS)]
        running = asyncio.gather(*streams)
        while await asyncio.to_thread(server.metric, "vllm:generation_tokens_total") < 80 * STREAMS:
            await asyncio.sleep(0.3)
        long = await complete(target, random_prompt(LONG_PROMPT), 1)
        gaps = [(end, end - start) for sample in await running for start, end in pairwise(sample.arrivals)]
    usual = median(gap for end, gap in gaps if end < long.sent)
    worst = max(gap for end, gap in gaps if end > long.sent)
    print(f"usual step {usual * 1e3:.0f} ms; longest beside the prompt {worst * 1e3:.0f} ms: {worst / usual:.1f} steps")


def held_mib(server: Server) -> float:
    """The PSS that both processes would have with no other program sharing their libraries, less the weights."""
    own, files = 0, Counter[str]()
    for process in (psutil.Process(server.process.pid), server.engine()):
        maps = process.memory_maps()
        own += sum(mapped.anonymous for mapped in maps)
        files |= {mapped.path: mapped.rss - mapped.anonymous for mapped in maps}
    (weights,) = re.findall(r"(\S+) MiB of weights", server.log())
    return (own + files.total()) / 2**20 - float(weights.replace(",", ""))


def start(model: str, env: dict[str, str]) -> tuple[float, float, float]:
    """The seconds until a server is ready and until it has answered a chat, and the memory that it then holds."""
    started = time.perf_counter()
    with serve(model, env=env) as server:
        ready = time.perf_counter() - started
        server.chat(messages=[{"role": "user", "content": "Hello"}], max_tokens=16, ignore_eos=True)
        return ready, time.perf_counter() - started, held_mib(server)


def report(label: str, rounds: list[tuple[float, float, float]]) -> None:
    names = ("ready, s", "first answer, s", "MiB beyond the weights")
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{label}: {name} {median(values):.1f} ({min(values):.1f} to {max(values):.1f})", flush=True)


def main() -> None:
    model = sys.argv[1]
    with tempfile.TemporaryDirectory() as kernel_cache:
        env = {"PALEY_CACHE_DIR": kernel_cache}
        report("nothing compiled", [start(model, env)])
        report("kernels cached", [start(model, env) for _ in range(ROUNDS)])
        with serve(model, "--speculative-config", "none", env=env) as server:
            asyncio.run(interrupt(server))
            print(f"{held_mib(server):,.0f} MiB beyond the weights after that")


if __name__ == "__main__":
    main()
