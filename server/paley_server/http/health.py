"""The routes that orchestrators and Prometheus poll. None of them waits for the engine."""

from collections.abc import Sequence

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from paley_server.engines.client import EngineClient, NotReady
from paley_server.protocol.errors import error_response
from paley_server.telemetry.metrics import CONTENT_TYPE, render


def router(clients: Sequence[EngineClient]) -> APIRouter:
    routes = APIRouter(tags=["operations"])
    not_ready: dict = {503: {"description": "Loading, draining, stalled or dead."}}

    @routes.head("/ping", include_in_schema=False)
    @routes.head("/health", include_in_schema=False)
    @routes.get("/ping", responses=not_ready)
    @routes.get("/health", responses=not_ready)
    async def health() -> Response:
        """200 only while every model is ready."""
        for client in clients:
            if client.state != "ready":
                return error_response("/health", 503, str(NotReady(client.state)), NotReady.code)
        return JSONResponse({"status": "ready"})

    @routes.head("/metrics", include_in_schema=False)
    @routes.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """Metrics in Prometheus's text format, under vLLM's names."""
        families = (family for client in clients for family in client.metrics.families(client.info, client.load))
        return Response(render(families), media_type=CONTENT_TYPE)

    return routes
