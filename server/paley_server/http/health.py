"""The routes that orchestrators and Prometheus poll. None of them waits for the engine."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from paley_server.engines.client import EngineClient, NotReady
from paley_server.protocol.errors import error_response
from paley_server.telemetry.metrics import CONTENT_TYPE


def router(client: EngineClient) -> APIRouter:
    routes = APIRouter(tags=["operations"])
    not_ready: dict = {503: {"description": "Loading, draining, stalled or dead."}}

    @routes.head("/ping", include_in_schema=False)
    @routes.head("/health", include_in_schema=False)
    @routes.get("/ping", responses=not_ready)
    @routes.get("/health", responses=not_ready)
    async def health() -> Response:
        """200 only while the server is ready to generate."""
        if client.state == "ready":
            return JSONResponse({"status": "ready"})
        return error_response("/health", 503, str(NotReady(client.state)), NotReady.code)

    @routes.head("/metrics", include_in_schema=False)
    @routes.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """Metrics in Prometheus's text format, under vLLM's names."""
        return Response(client.metrics.render(client.info, client.load), media_type=CONTENT_TYPE)

    return routes
