"""How long costly requests hold up other clients, each at a size that once did harm and at ten times that.

python -m benchmarks.bystander [--scales 1 10] [--only NAME...] [flags of paley serve]

Two bystanders run throughout: one reads a stream, and one sends short requests. A wait is the longest that either
went without a token or an answer, and it is judged by the CPU time that each of the server's two processes used in it.
The model is tiny, with random weights and a vocabulary of 151,936, so the costs are the server's and not the kernels'.
"""

import argparse
import json
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.serving import Server, copy_model, serve
from paley_server.protocol import limits

LIMIT_SECONDS = 0.5
RECEIVE_TIMEOUT = 2
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "The", "max_tokens": 4, "ignore_eos": True, "temperature": 0}

Outcomes = Counter[str]
Load = Callable[[Server], Outcomes]  # Its bodies are made beforehand, so that making them holds up no bystander.


def posts(bodies: list, path: str = COMPLETIONS, leave_after: float | None = None) -> Load:
    """All at once, each on a connection of its own."""
    bodies = [body if isinstance(body, bytes) else json.dumps(body).encode() for body in bodies]

    def send(port: int, body: bytes) -> str:
        with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            with suppress(ConnectionError):  # refused before it was all sent
                connection.request("POST", path, body)
            if leave_after is not None:
                time.sleep(leave_after)
                return "left"
            reply = connection.getresponse()
            while reply.read(1 << 20):
                pass
            return str(reply.status)

    def load(server: Server) -> Outcomes:
        with ThreadPoolExecutor(len(bodies)) as pool:
            return Counter(pool.map(lambda body: send(server.port, body), bodies))

    return load


def chain_of_refs(scale: int) -> Load:
    length = 1000 * scale
    links = {str(at): {"$ref": f"#/d/{at + 1}"} for at in range(length)} | {str(length): {"type": "integer"}}
    return posts([SHORT | {"guided_json": {"$ref": "#/d/0", "d": links}}])


def long_repeat(scale: int) -> Load:
    return posts([SHORT | {"guided_regex": f"a{{{200_000 * scale}}}", "n": 128}])


def abandoned_schemas(scale: int) -> Load:
    def schema(client: int) -> dict:
        fields = {f"c{client}f{at}": {"type": "string", "maxLength": 100 + at} for at in range(1000)}
        return {"type": "object", "properties": fields}

    abandon = posts([SHORT | {"guided_json": schema(client)} for client in range(20 * scale)], leave_after=0.2)

    def load(server: Server) -> Outcomes:
        """Grammars are tried in other processes, whose time only a request with a new one would feel."""
        outcomes = abandon(server)
        start = time.perf_counter()
        server.complete(**SHORT, guided_regex=f"b{{{scale}}}")
        return outcomes + Counter([f"the next grammar took {time.perf_counter() - start:.1f} s"])

    return load


def stop_strings(scale: int) -> Load:
    def load(server: Server) -> Outcomes:
        (token,) = server.http.post("/tokenize", json={"prompt": "a", "add_special_tokens": False}).json()["tokens"]
        stops = ["a" * (999 - at) + "b" for at in range(128)]
        return posts([SHORT | {"stop": stops, "logit_bias": {token: 100}, "max_tokens": 300 * scale}])(server)

    return load


def logit_bias(scale: int) -> Load:
    return posts([SHORT | {"logit_bias": dict.fromkeys(range(15_000 * scale), 1), "n": 128}])


def echo(scale: int) -> Load:
    return posts([SHORT | {"prompt": [50] * 400 * scale, "echo": True, "logprobs": 5, "n": 128}])


def large_bodies(scale: int) -> Load:
    parts = [{"type": "text", "text": "a"}] * 90_000
    shapes = [
        {"messages": [{"role": "user", "content": "word " * 1_600_000}]},
        {"messages": [{"role": "user", "content": parts}], "padding": " " * 5_000_000},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "unknown": [[]] * 2_000_000},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stop_token_ids": [1] * 2_600_000},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "allowed_token_ids": [1] * 2_600_000},
    ]
    encoded = [json.dumps(shape).encode() for shape in shapes]
    return posts([encoded[at % len(encoded)] for at in range(10 * scale)], CHAT)


def silent_connections(scale: int) -> Load:
    def load(server: Server) -> Outcomes:
        with ExitStack() as stack:
            address = "127.0.0.1", server.port
            connections = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(90 * scale)]
            return Counter("closed" if connection.recv(1) == b"" else "answered" for connection in connections)

    return load


def less_urgent(scale: int) -> Load:
    """They fill the batch, so a bystander gets in only by preempting."""
    return posts([SHORT | {"max_tokens": 5000, "n": 100, "priority": 1}] * 3 * scale, leave_after=5)


def many_choices(scale: int) -> Load:
    return posts([SHORT | {"prompt": ["The"] * 3 * scale, "max_tokens": 5000, "n": 128}], leave_after=5)


def many_prompts(scale: int) -> Load:
    return posts([SHORT | {"prompt": ["The rain"] * (limits.MAX_PROMPTS * scale // 10), "max_tokens": 1}])


def many_messages(scale: int) -> Load:
    messages = [{"role": "user", "content": "word " * 10}] * (limits.MAX_MESSAGES * scale // 10)
    return posts([{"messages": messages}], "/tokenize")


def many_tools(scale: int) -> Load:
    parameters = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    functions = [{"name": f"f{at}", "parameters": parameters} for at in range(limits.MAX_TOOLS * scale // 10)]
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "truncate_prompt_tokens": 500}
    return posts([body | {"tools": tools, "tool_choice": "required"}], CHAT)


def bad_words(scale: int) -> Load:
    words = [f"w{at}" for at in range(limits.MAX_BAD_WORDS * scale // 10)]
    return posts([SHORT | {"bad_words": words, "n": 128}])


LOADS = [chain_of_refs, long_repeat, abandoned_schemas, stop_strings, logit_bias, echo, large_bodies]
LOADS += [silent_connections, less_urgent, many_choices]
LOADS += [many_prompts, many_messages, many_tools, bad_words]  # Ten times these is the limit itself.


def stream(server: Server) -> Iterator[None]:
    while True:
        body = SHORT | {"max_tokens": 2000, "stream": True, "return_token_ids": True}
        with server.http.stream("POST", COMPLETIONS, json=body) as reply:
            yield from (None for line in reply.raise_for_status().iter_lines() if line.startswith("data:"))


def newcomers(server: Server) -> Iterator[None]:
    while True:
        time.sleep(0.02)
        server.complete(**SHORT | {"max_tokens": 1})
        yield


class Worst(NamedTuple):
    """The longest waits in seconds, and the most memory in bytes."""

    front_end: float = 0
    engine: float = 0
    clock: float = 0
    memory: float = 0


def watch(server: Server, progress: Iterator[None], done: threading.Event) -> Worst:
    processes = psutil.Process(server.process.pid), server.engine()

    def clocks() -> list[float]:
        return [*(sum(process.cpu_times()[:2]) for process in processes), time.perf_counter()]

    worst = Worst()
    last = clocks()
    with closing(progress):
        for _ in progress:
            now = clocks()
            waits = [new - old for new, old in zip(now, last, strict=True)]
            memory = sum(process.memory_info().rss for process in processes)
            worst = Worst(*map(max, worst, (*waits, memory)))
            last = now
            if done.is_set():
                break
    return worst


def measure(server: Server, load: Load) -> tuple[Outcomes, Worst]:
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(watch, server, bystander(server), done) for bystander in (stream, newcomers)]
        try:
            time.sleep(0.1)
            outcomes = load(server)
            time.sleep(0.5)  # for whatever a client that left has set going
        finally:
            done.set()
        worst = Worst(*map(max, *(watcher.result() for watcher in watchers)))
    server.wait_until_idle()
    return outcomes, worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--only", nargs="+", choices=[load.__name__ for load in LOADS])
    args, flags = parser.parse_known_args()
    held = False
    with tempfile.TemporaryDirectory() as folder:
        model = copy_model(Path(folder, "model"), vocab_size=151_936, max_position_embeddings=8192)
        with serve(
            model, "--load-format=dummy", "--threads=1", f"--receive-timeout={RECEIVE_TIMEOUT}", *flags
        ) as server:
            server.complete(**SHORT, guided_regex="a+")  # The first grammar builds the vocabulary's trie.
            print("| Load | Size | Outcomes | Front end, CPU s | Engine, CPU s | By the clock, s | Most memory, MB |")
            print("|---|---|---|---|---|---|---|")
            for load in (load for load in LOADS if load.__name__ in (args.only or [load.__name__])):
                for scale in args.scales:
                    outcomes, worst = measure(server, load(scale))
                    held |= max(worst.front_end, worst.engine) > LIMIT_SECONDS or "500" in outcomes
                    told = ", ".join(f"{outcome} ({count})" for outcome, count in sorted(outcomes.items()))
                    cells = load.__name__.replace("_", " "), f"{scale}x", told, *(f"{wait:.2f}" for wait in worst[:3])
                    print(f"| {' | '.join(cells)} | {worst.memory / 1e6:,.0f} |", flush=True)
    sys.exit(f"A bystander waited over {LIMIT_SECONDS} s of CPU time, or a request got a 500." if held else 0)


if __name__ == "__main__":
    main()
