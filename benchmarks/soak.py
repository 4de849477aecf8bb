"""A mixed load on a real server with a tiny model and a cache small enough to preempt.

python -m benchmarks.soak [--requests 20000] [--clients 256] [flags of paley serve]
"""

import argparse
import asyncio
import io
import json
import random
import statistics
import sys
import threading
import time
from collections import Counter
from http.client import HTTPConnection, HTTPResponse
from types import SimpleNamespace

import psutil
import uvloop

from benchmarks.serving import TINY, Server, events, serve

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
WARM_UP = 0.25  # the share of the requests after which memory should be level
MALFORMED = (
    b'{"prompt": "The", ',
    b"\xff\xfe\x00",
    b"[" * 5000,
    b'{"prompt": ""}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": [1, 99999]}',
    b'{"prompt": "The", "n": 0, "stream": true}',
    b'{"prompt": "The", "temperature": NaN}',
    b'{"prompt": "The", "logit_bias": {"cat": 1}}',
    b'{"prompt": "The", "structured_outputs": {"regex": "("}}',
    json.dumps({"prompt": [5] * 2000, "stream": True}).encode(),
)
EXTRAS = (
    {},
    {"temperature": 0},
    {"n": 2, "seed": 1},
    {"stop": ["e ", "\n"]},
    {"top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1},
    {"structured_outputs": {"choice": ["yes", "no"]}},
)


class Soak:
    def __init__(self, server: Server, requests: int) -> None:
        self.server, self.requests = server, requests
        self.numbers = iter(range(requests))
        self.outcomes: Counter[str] = Counter()
        self.answered = self.abandoned = 0  # choices
        self.memory: list[int] = []

    async def client(self) -> None:
        for number in self.numbers:
            if number >= self.requests * WARM_UP and number % 100 == 0:
                self.memory.append(resident_bytes(self.server))
            try:
                self.outcomes[await asyncio.wait_for(self.request(number), 120)] += 1
            except (OSError, ValueError) as error:
                self.outcomes[f"WRONG: {error!r}"] += 1

    async def request(self, number: int) -> str:
        rng = random.Random(number)
        path, body = well_formed(rng)
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        try:
            if number % 10 == 0:
                writer.write(frame(COMPLETIONS, rng.choice(MALFORMED)))
                status, _ = parse(await reader.read())
                return "refused with 400" if status == 400 else f"WRONG: {status} for a malformed request"
            if number % 10 == 1:
                writer.write(frame(path, json.dumps(body | {"max_tokens": 500}).encode()))
                self.abandoned += body.get("n", 1)
                if body["stream"] and rng.random() < 0.5:
                    await reader.readuntil(b"data: ")
                else:
                    await asyncio.sleep(rng.random() * 0.5)
                return "abandoned"
            writer.write(frame(path, json.dumps(body).encode()))
            status, text = parse(await reader.read())
            if status != 200:
                return f"WRONG: status {status}"
            self.answered += body.get("n", 1)
            return "answered" if ends_once(body, text) else "WRONG: a choice did not end exactly once"
        finally:
            writer.close()


def well_formed(rng: random.Random) -> tuple[str, dict]:
    body = {"max_tokens": rng.randint(1, 16), "stream": rng.random() < 0.5, **rng.choice(EXTRAS)}
    text = rng.choice(["", "The history of the city , in short : "]) + str(rng.getrandbits(rng.randint(1, 60)))
    if rng.random() < 0.4:
        return CHAT, body | {"messages": [{"role": "user", "content": text}]}
    return COMPLETIONS, body | {"prompt": text} | ({"echo": True, "logprobs": 2} if rng.random() < 0.1 else {})


def frame(path: str, content: bytes) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: soak\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
    return head.encode() + content


def parse(raw: bytes) -> tuple[int, str]:
    reply = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(raw)))
    reply.begin()
    return reply.status, reply.read().decode()


def ends_once(body: dict, text: str) -> bool:
    *chunks, done = events(text.split("\n")) if body["stream"] else (json.loads(text), "[DONE]")
    ends = [choice["index"] for chunk in chunks for choice in chunk.get("choices", ()) if choice["finish_reason"]]
    return done == "[DONE]" and sorted(ends) == list(range(body.get("n", 1)))


def resident_bytes(server: Server) -> int:
    front = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in (front, *front.children()))


def probe_health(port: int, stop: threading.Event, waits: list[float]) -> None:
    connection = HTTPConnection("127.0.0.1", port)
    while not stop.wait(0.02):
        start = time.perf_counter()
        connection.request("GET", "/health")
        reply = connection.getresponse()
        reply.read()
        waits.append(time.perf_counter() - start if reply.status == 200 else float("inf"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=256)
    args, flags = parser.parse_known_args()
    with serve(TINY, "--num-gpu-blocks-override=40", "--threads=1", *flags) as server:
        soak, stop, waits = Soak(server, args.requests), threading.Event(), []

        async def clients() -> None:
            await asyncio.gather(*(soak.client() for _ in range(args.clients)))

        threading.Thread(target=probe_health, args=(server.port, stop, waits), daemon=True).start()
        start = time.perf_counter()
        uvloop.run(clients())
        print(f"{args.requests:,} requests in {time.perf_counter() - start:.0f} s: {dict(soak.outcomes)}")
        stop.set()
        server.wait_until_idle()

        replies, faults = (server.metric("paley:http_requests_total", **only) for only in ({}, {"status": "500"}))
        # A request may be abandoned before the engine has it.
        ends, fewest = server.metric("vllm:request_success_total"), soak.answered
        errors = server.metric("vllm:request_success_total", finished_reason="error")
        preemptions, held = server.metric("vllm:num_preemptions_total"), server.metric("vllm:kv_cache_usage_perc")
        growth = max(*soak.memory, resident_bytes(server)) / soak.memory[0] - 1
        health = statistics.quantiles(waits, n=100)[98]
        checks = {
            "every reply was right": not any(outcome.startswith("WRONG") for outcome in soak.outcomes),
            f"the server ended {replies:,.0f} requests": replies == args.requests,
            f"the engine ended {ends:,.0f} choices: {fewest:,} answered, and at most {soak.abandoned:,} abandoned": (
                fewest <= ends <= fewest + soak.abandoned
            ),
            f"{faults:.0f} replies of 500, {errors:.0f} engine errors": not faults and not errors,
            "no traceback in the log": "Traceback" not in server.log(),
            f"{preemptions:,.0f} preemptions": preemptions > 0,
            f"{held:.0%} of the pages held at the end": held == 0,
            f"memory grew {growth:.1%} from {soak.memory[0] / 1e6:.0f} MB after warm-up (limit 5%)": growth < 0.05,
            f"/health took {health * 1000:.0f} ms at the 99th percentile (limit 250)": health < 0.25,
        }
    for claim, holds in checks.items():
        print("ok  " if holds else "FAIL", claim)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
