"""Whether the work around the model stays level for each token as queues, answers and scored prompts grow tenfold.

python -m benchmarks.overhead [time] [memory]
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from benchmarks.serving import Server, copy_model, serve
from benchmarks.soak import COMPLETIONS, ends_once, frame, parse
from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import SamplingParams

SLOTS = 32
SAMPLING = {"ignore_eos": True, "stop": ["never said"], "frequency_penalty": 0.1}
# Requests at once, and the tokens of each answer.
PAIRS = {"queue depth": ((200, 16), (2000, 16)), "output length": ((4, 400), (4, 4000))}
VOCABULARY = 151_936


def prompt(number: int) -> list[int]:
    return [1 + number % 500, 1 + number // 500, *range(1, 19)]


class EngineClock:
    """An engine in this process, and the CPU time that it spends anywhere but in the model."""

    def __init__(self, model: Path) -> None:
        self.engine = Engine(EngineOptions(str(model), threads=1, max_num_seqs=SLOTS))
        self.in_model = 0.0
        for name in ("_forward", "_logits"):
            setattr(self.engine.runner, name, self.timed(getattr(self.engine.runner, name)))

    def timed(self, function):
        def call(*arguments):
            start = time.process_time()
            result = function(*arguments)
            self.in_model += time.process_time() - start
            return result

        return call

    def seconds(self, requests: int, tokens: int) -> float:
        start = time.process_time() - self.in_model
        for id in range(requests):
            self.engine.submit(Request(id, prompt(id), SamplingParams(max_tokens=tokens, **SAMPLING)))
        made = 0
        while self.engine.busy:
            made += sum(len(output.tokens) for output in self.engine.step())
            self.engine.stats()
        assert made == requests * tokens
        return time.process_time() - self.in_model - start


def front_end_seconds(server: Server, requests: int, tokens: int) -> float:
    async def stream(number: int) -> None:
        body = {"prompt": prompt(number), "max_tokens": tokens, "stream": True, **SAMPLING}
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(frame(COMPLETIONS, json.dumps(body).encode()))
        assert ends_once(body, parse(await reader.read())[1])
        writer.close()

    async def all_at_once() -> None:
        await asyncio.gather(*map(stream, range(requests)))

    front = psutil.Process(server.process.pid)
    start = sum(front.cpu_times()[:2])
    uvloop.run(all_at_once())
    return sum(front.cpu_times()[:2]) - start


def check_time(folder: Path) -> bool:
    model = copy_model(folder / "long", max_position_embeddings=8192)
    clock, level = EngineClock(model), True
    with serve(model, "--threads=1", f"--max-num-seqs={SLOTS}") as server:
        clock.seconds(64, 16)
        front_end_seconds(server, 64, 16)
        for name, pair in PAIRS.items():
            totals = []
            for (requests, tokens), repeats in zip(pair, (3, 1), strict=True):
                scale = 1e6 / (requests * tokens * repeats)
                engine = scale * sum(clock.seconds(requests, tokens) for _ in range(repeats))
                front = scale * sum(front_end_seconds(server, requests, tokens) for _ in range(repeats))
                print(f"{requests:5} x {tokens:4} tokens: engine {engine:.0f} + front end {front:.0f} us a token")
                totals.append(engine + front)
            print(f"Ten times the {name}: {totals[1] / totals[0]:.2f} times the overhead (limit 1.5)")
            level &= totals[1] / totals[0] < 1.5
    return level


def peak_bytes(server: Server) -> int:
    """The sum of both processes' high-water marks since the last call. Linux only."""
    total = 0
    for pid in (server.process.pid, server.engine().pid):
        total += 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return total


def check_memory(folder: Path) -> bool:
    model = copy_model(folder / "wide", max_position_embeddings=8192, vocab_size=VOCABULARY)
    peaks = []
    with serve(model, "--load-format=dummy") as server:
        for length in (800, 8000):
            peak_bytes(server)
            reply = server.complete(prompt=[1 + i % 500 for i in range(length)], echo=True, logprobs=1, max_tokens=0)
            assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == length
            peaks.append(peak_bytes(server))
    added = (peaks[1] - peaks[0]) / 1e6
    print(f"Scoring 8,000 tokens in place of 800 adds {added:.0f} MB, its cache pages included (limit 200)")
    return added < 200


def main() -> None:
    checks = {"time": check_time, "memory": check_memory}
    with tempfile.TemporaryDirectory() as folder:
        results = [checks[name](Path(folder)) for name in sys.argv[1:] or checks]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
