"""Sending the requests of a load test, and timing each."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import httpx

from paley_server.bench.prompts import Body
from paley_server.http.calling import Failed, base_url, bearer, chunks, first_model

DELTA_KEYS = ("content", "reasoning", "reasoning_content", "tool_calls")


@dataclass
class Sample:
    """One request. Times are from `time.perf_counter`."""

    sent: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of each chunk that carried output
    usage: dict[str, int] | None = None
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return (self.usage or {}).get("completion_tokens", len(self.arrivals))


class Target:
    """A server under test."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.base = base_url(url)
        self._headers = bearer(api_key)
        self._timeout = timeout
        self._tls = httpx.create_ssl_context()
        # A client for each connection: httpx walks a shared pool on every request, which would be timed too.
        self._idle: list[httpx.AsyncClient] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for client in self._idle:
            await client.aclose()

    def _client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(headers=self._headers, verify=self._tls, timeout=None)

    async def first_model(self) -> str:
        async with self._client() as client:
            return await first_model(client, self.base, self._timeout, "--model")

    async def send(self, body: Body) -> Sample:
        client = self._idle.pop() if self._idle else self._client()
        url = f"{self.base}/chat/completions" if "messages" in body else f"{self.base}/completions"
        sample = Sample(time.perf_counter())
        try:
            async with asyncio.timeout(self._timeout), client.stream("POST", url, json=body) as reply:
                await _read(reply, sample)
        except Failed as error:
            sample.error = str(error)
        except TimeoutError:
            sample.error = f"no end within {self._timeout:g} s"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, AttributeError) as error:
            sample.error = f"{type(error).__name__}: {error}"
        sample.ended = time.perf_counter()
        self._idle.append(client)
        return sample


async def _read(reply: httpx.Response, sample: Sample) -> None:
    async for chunk in chunks(reply):
        sample.usage = chunk.get("usage") or sample.usage
        for choice in chunk.get("choices") or ():
            if choice.get("text") or any(map((choice.get("delta") or {}).get, DELTA_KEYS)):
                sample.arrivals.append(time.perf_counter())


async def at_concurrency(target: Target, bodies: Sequence[Body], clients: int, done: Callable[[Sample], None]) -> None:
    """A closed loop: each client sends its next request when its last has ended."""
    remaining = iter(bodies)

    async def client() -> None:
        for body in remaining:
            done(await target.send(body))

    await asyncio.gather(*(client() for _ in range(min(clients, len(bodies)))))


async def at_rate(
    target: Target, bodies: Sequence[Body], rate: float, rng: random.Random, done: Callable[[Sample], None]
) -> None:
    """An open loop: Poisson arrivals, however far behind the server is."""

    async def arrive(body: Body) -> None:
        done(await target.send(body))

    due = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for body in bodies:
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(arrive(body))
            due += rng.expovariate(rate)
