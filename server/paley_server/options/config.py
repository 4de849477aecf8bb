"""All that `paley serve` was told. Each field of each part is set by the flag of that name."""

from dataclasses import dataclass

from paley.options import EngineOptions
from paley_server.options.settings import ApiSettings
from paley_server.telemetry.logs import LogOptions


@dataclass(frozen=True)
class HttpOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    max_request_bytes: int = 8 << 20
    send_timeout: float = 60
    disable_uvicorn_access_log: bool = False


@dataclass(frozen=True)
class ServiceOptions:
    max_num_queued_reqs: int = 4096
    stall_timeout: float = 300
    shutdown_timeout: float = 25  # within the 30 s that Kubernetes allows by default
    disable_log_stats: bool = False
    replicas: int = 1
    ray_address: str | None = None


@dataclass(frozen=True)
class Setup:
    engine: EngineOptions
    api: ApiSettings
    http: HttpOptions
    service: ServiceOptions
    logs: LogOptions
