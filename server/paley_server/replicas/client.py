"""The front end's client for a deployment of engines."""

import asyncio
import logging
import time
from contextlib import suppress
from contextvars import Context
from dataclasses import fields, replace
from functools import partial

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from paley.messages import Output, Request, Stats
from paley_server.engines.client import EngineClient
from paley_server.options.config import Setup
from paley_server.replicas.deployment import Report
from paley_server.replicas.routing import Routes

log = logging.getLogger("paley.replicas")

REPORT_SECONDS = 1
PATIENCE_SECONDS = 30  # with no report for this long, no replica is taken to be there
ATTEMPTS = 3  # a request that kills its replica must not go on to kill them all
TOTALS = [field.name for field in fields(Stats) if field.name.startswith("total_")]
LOST = "The replica that was answering was lost."


class ReplicaClient(EngineClient):
    def __init__(self, setup: Setup, handle: DeploymentHandle | None = None) -> None:
        super().__init__(setup.api.served_model_name[0], setup.service.max_num_queued_reqs)
        self._handle = handle
        self._routes = Routes()
        self._alive: set[str] = set()
        self._counted: dict[str, Stats] = {}  # each replica's last totals
        self._calls: dict[int, asyncio.Task] = {}
        self._polling: asyncio.Task | None = None

    async def start(self) -> None:
        assert self._handle
        self._generate = self._handle.options(method_name="generate", stream=True)
        self._polling = asyncio.create_task(self._poll(self._handle))
        while self.state == "loading":
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        for task in filter(None, (self._polling, *self._calls.values())):
            task.cancel()

    def _send(self, requests: list[Request]) -> None:
        for request in requests:
            # In a context of its own: calls would otherwise inherit their HTTP request's id from Serve's proxy, and
            # Serve's router spins for ever on two waiting calls with one id.
            self._calls[request.id] = call = asyncio.create_task(self._run(request), context=Context())
            call.add_done_callback(partial(self._end, request.id))

    def _abort(self, id: int) -> None:
        self._calls[id].cancel()

    def _end(self, id: int, call: asyncio.Task) -> None:
        """However a call ends, its request does. `_deliver` drops this if the last output came already."""
        del self._calls[id]
        if not call.cancelled() and (error := call.exception()):
            log.error("A call to a replica failed", exc_info=error)
        self._deliver([Output(id, finish_reason="error", error=LOST)])

    async def _run(self, request: Request) -> None:
        spoke = False
        for _ in range(ATTEMPTS):
            replica = self._choose(request)
            response = self._generate.remote(request, preferred=replica)
            self._routes.load[replica] += 1
            try:
                async for output in response:
                    spoke = True
                    self._deliver([output])
                return
            except RayActorError:
                self._alive.discard(replica)
                if spoke:
                    return
            except asyncio.CancelledError:
                response.cancel()
                raise
            finally:
                self._routes.load[replica] -= 1

    def _choose(self, request: Request) -> str:
        if not self._alive:
            return ""  # Ray holds the call until there is a replica.
        return self._routes.choose(
            request.prompt, request.cache_salt, self._alive, self.info.page_size, self.info.pages
        )

    async def _poll(self, handle: DeploymentHandle) -> None:
        heard = time.monotonic()
        while True:
            with suppress(TimeoutError, RayError, RayServeException):
                replies = await handle.broadcast("report").results_async(timeout_s=5, return_exceptions=True)
                self._take([reply for reply in replies if isinstance(reply, Report)])
                heard = time.monotonic()
            if time.monotonic() - heard > PATIENCE_SECONDS:
                self._take([])
            await asyncio.sleep(REPORT_SECONDS)

    def _take(self, reports: list[Report]) -> None:
        if self.state != "loading" and len(reports) != self.replicas:
            log.warning("%d replicas are running, in place of %d", len(reports), self.replicas)
        self._alive, self.replicas = {report.replica for report in reports}, len(reports)
        if self.state in ("loading", "ready"):
            self.state = "ready" if reports else "loading"
        # The totals carry on, so that counters do not fall when a replica goes.
        stats = replace(self.stats, running=0, waiting=0, used_pages=0)
        for report in reports:
            before, self._counted[report.replica] = self._counted.get(report.replica, Stats()), report.stats
            for name in ("running", "waiting", "used_pages", *TOTALS):
                added = getattr(report.stats, name) - (getattr(before, name) if name in TOTALS else 0)
                setattr(stats, name, getattr(stats, name) + added)
            for tokens in report.steps:
                self._count_step(tokens)
        self.stats = stats
        if reports:
            shortest = min((report.info for report in reports), key=lambda info: info.max_model_len)
            self.info = replace(shortest, pages=sum(report.info.pages for report in reports))
            self._deliver([])  # Each replica watches for its own stall, so any report is progress.
