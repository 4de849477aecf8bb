"""Time to ready, the delay that a long prompt causes to running streams, and memory.

python -m benchmarks.cpu_service MODEL
"""

import asyncio
import re
import sys
import tempfile
import time
from itertools import pairwise
from statistics import median

import psutil

from benchmarks.cpu_race import complete, random_prompt
from benchmarks.serving import Server, serve
from paley_server.bench.load import Target

STREAMS, LONG_PROMPT = 16, 2000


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


def main() -> None:
    with tempfile.TemporaryDirectory() as kernel_cache:
        for label in ("with nothing compiled", "with kernels cached"):
            start = time.perf_counter()
            with serve(sys.argv[1], "--speculative-config", "none", env={"PALEY_CACHE_DIR": kernel_cache}) as server:
                print(f"ready in {time.perf_counter() - start:.1f} s {label}")
                if label == "with kernels cached":
                    asyncio.run(interrupt(server))
                    processes = [psutil.Process(server.process.pid), server.engine()]
                    used = sum(process.memory_full_info().pss for process in processes)
                    print(f"PSS {used / 2**20:,.0f} MiB, with", *re.findall(r"\S+ MiB of weights", server.log()))


if __name__ == "__main__":
    main()
