"""The HTTP API as an ASGI application."""

from fastapi import FastAPI, Request, Response, Security
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from paley.errors import InvalidRequest
from paley_server.api import info
from paley_server.api.reply import OUR_FAULT
from paley_server.api.routers import routers
from paley_server.engines.client import Unavailable
from paley_server.http import health, page
from paley_server.http.auth import RequireKey
from paley_server.pipeline.generation import GenerationFailed
from paley_server.pipeline.service import Service
from paley_server.pipeline.services import Services
from paley_server.protocol.errors import UnknownModel, error_response

EXPECTED = (InvalidRequest, UnknownModel, Unavailable, GenerationFailed, HTTPException)


def create_app(*services: Service) -> FastAPI:
    """The first model's settings give those of the whole server, such as its keys."""
    settings = services[0].settings
    app = FastAPIOffline(
        title="Paley",
        summary="An OpenAI-compatible server for compressed language models",
        version=info.VERSION,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # The page would send its address to swagger.io.
    )
    app.state.services = Services(services)
    # This only documents the key. RequireKey checks it, for routes added later too.
    security = [Security(HTTPBearer(auto_error=False))] if settings.api_key else []
    for router in routers(settings):
        app.include_router(router, dependencies=security)
    app.include_router(health.router([service.client for service in services]))
    app.include_router(page.router(settings.root_path))

    for kind in (*EXPECTED, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    if settings.api_key:
        app.add_middleware(RequireKey, keys=settings.api_key)
    if settings.root_path:
        app.add_middleware(_under, root_path=settings.root_path)
    # Added last, so outermost: a preflight needs no key, and a browser can read a 401.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "retry-after"],
    )
    return app


def _under(app: ASGIApp, root_path: str) -> ASGIApp:
    """Routes answer with or without the prefix, so a proxy may strip it or leave it."""

    async def prefixed(scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = root_path
        await app(scope, receive, send)

    return prefixed


async def _report(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case InvalidRequest():
            return error_response(path, 400, str(error), error.code, error.param)
        case ClientDisconnect():
            return error_response(path, 400, "The request ended before its body did.")
        case UnknownModel():
            return error_response(path, 404, str(error), "model_not_found", "model")
        case Unavailable():
            return error_response(path, 503, str(error), error.code)
        case HTTPException():
            response = error_response(path, error.status_code, f"{error.detail}: {request.method} {path:.200}")
            response.headers.update(error.headers or {})
            return response
    return error_response(path, 500, str(error) if isinstance(error, GenerationFailed) else OUR_FAULT)
