"""Time to ready, the delay that a long prompt causes to running streams, and memory.

python -m benchmarks.cpu_service MODEL
"""

import asyncio
import re
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import pairwise
from statistics import median

import psutil

from benchmarks.cpu_race import complete, random_prompt
from benchmarks.serving import Server, serve
from paley_server.bench.load import Target

ROUNDS, STREAMS, LONG_PROMPT = 5, 16, 2000
START = "ready, s", "first answer, s", "MiB beyond the weights"
STREAM = "usual step, ms", "longest wait beside a prompt, ms", "the same in steps"


async def interrupt(server: Server) -> tuple[float, float, float]:
    """The streams' usual step and their longest wait beside a prompt, in milliseconds, and the ratio of the two."""
    generated = partial(server.metric, "vllm:generation_tokens_total")
    under_way = generated() + 80 * STREAMS
    async with Target(server.url, None, timeout=900) as target:
        # A token with no text would look like a delay: a broken character after a random prompt, or an end token.
        plain = server.http.post("/tokenize", json={"prompt": "Once upon a time there was a"}).json()["tokens"]
        streams = [complete(target, random_prompt(1) + plain, 240, skip_special_tokens=False) for _ in range(STREAMS)]
        running = asyncio.gather(*streams)
        while await asyncio.to_thread(generated) < under_way:
            await asyncio.sleep(0.3)
        long = await complete(target, random_prompt(LONG_PROMPT), 1)
        gaps = [(end, end - start) for sample in await running for start, end in pairwise(sample.arrivals)]
    usual = median(gap for end, gap in gaps if end < long.sent)
    worst = max(gap for end, gap in gaps if end > long.sent)
    return usual * 1e3, worst * 1e3, worst / usual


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


def report(label: str, names: tuple[str, ...], rounds: list[tuple[float, float, float]]) -> None:
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{label}: {name} {median(values):.1f} ({min(values):.1f} to {max(values):.1f})", flush=True)


def main() -> None:
    model = sys.argv[1]
    with tempfile.TemporaryDirectory() as kernel_cache:
        env = {"PALEY_CACHE_DIR": kernel_cache}
        report("nothing compiled", START, [start(model, env)])
        report("kernels cached", START, [start(model, env) for _ in range(ROUNDS)])
        with serve(model, "--speculative-config", "none", env=env) as server:
            report("streams", STREAM, [asyncio.run(interrupt(server)) for _ in range(ROUNDS)])


if __name__ == "__main__":
    main()
