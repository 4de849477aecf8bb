"""One engine as a Ray Serve deployment."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from paley.messages import EngineInfo, Output, Request, Stats
from paley_server.compat import keep_replica_to_loopback
from paley_server.engines.process_client import ProcessClient
from paley_server.options.config import Setup

log = logging.getLogger("ray.serve")

# A message through Ray takes over a millisecond of CPU time, so a request's later tokens travel together, and more of
# them the more requests share the replica.
PAUSE_PER_REQUEST, LONGEST_PAUSE = 0.02, 0.25
UNLIMITED = 1_000_000  # the front end bounds the queue


@dataclass(frozen=True)
class Report:
    replica: str
    info: EngineInfo
    stats: Stats
    steps: list[int]  # the tokens of each step since the last report


class _Engine(ProcessClient):
    """The engine keeps a process of its own here too, away from Ray's threads."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.max_queued = UNLIMITED
        self.steps: deque[int] = deque(maxlen=10_000)

    def _count_step(self, tokens: int) -> None:
        self.steps.append(tokens)


class EngineReplica:
    async def __init__(self, setup: Setup) -> None:  # type: ignore[misc]  # Ray Serve awaits it
        keep_replica_to_loopback()
        self._engine = _Engine(setup)
        await self._engine.start()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._watching = asyncio.create_task(self._watch(setup.service.stall_timeout))

    async def _watch(self, stall_timeout: float) -> None:
        """A replica ends with its engine, so that every kind of loss looks the same to Ray and the front end."""
        while not self._engine.failure:
            await asyncio.sleep(0.1)
            self._engine.check_stall(stall_timeout)
        log.error(self._engine.failure)
        await self._engine.close()
        os._exit(1)

    async def generate(self, request: Request, preferred: str | None) -> AsyncIterator[Output]:
        """`preferred` is for `FollowPreference`. Cancelling the call aborts the request."""
        with self._engine.submit([request]) as stream:
            async for output in stream:
                if self._engine.failure:
                    await self._watching
                yield output
                await stream.linger(min(PAUSE_PER_REQUEST * self._engine.pending, LONGEST_PAUSE))

    async def report(self) -> Report:
        steps = list(self._engine.steps)
        self._engine.steps.clear()
        return Report(self._id, self._engine.info, self._engine.stats, steps)


class FollowPreference(RequestRouter):
    """The front end chooses, since it knows the prompts and the loads. If its choice is gone, any other will do."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        preferred = None
        if pending_request:
            preferred = pending_request.kwargs.get("preferred")
            pending_request.routing_context.should_backoff = True
        return [[one for one in candidate_replicas if one.replica_id.unique_id == preferred], candidate_replicas]


def engines(setup: Setup, threads: int | None, gpus: int) -> serve.Application:
    deployment = serve.deployment(
        EngineReplica,
        name="Engine",
        ray_actor_options={"num_cpus": threads or 1, "num_gpus": gpus},
        max_ongoing_requests=UNLIMITED,
        max_constructor_retry_count=2,
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_timeout_s=setup.service.shutdown_timeout,
        graceful_shutdown_wait_loop_s=0.2,
        request_router_config=RequestRouterConfig(request_router_class=FollowPreference),
        logging_config={"enable_access_log": False},
    )
    if setup.service.replicas > 1:  # left unset otherwise, so that a Serve config may autoscale
        deployment = deployment.options(num_replicas=setup.service.replicas)
    keyless = replace(setup.api, api_key=())  # Ray stores these arguments, and an engine has no use for the keys.
    return deployment.bind(replace(setup, engine=replace(setup.engine, threads=threads), api=keyless))
