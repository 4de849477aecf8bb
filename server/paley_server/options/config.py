"""All that `paley serve` was told. Each field of each part is set by the flag of that name."""

from collections.abc import Sequence
from dataclasses import dataclass

from paley.errors import LoadError
from paley.option_types import Choice, count, integer, number, option, positive, size, switch, text, texts
from paley.options import EngineOptions
from paley_server.options.settings import ApiSettings


@dataclass(frozen=True)
class HttpOptions:
    host: str = option("127.0.0.1", text, "The address to listen on. `0.0.0.0` or `::` is every interface")
    port: int = option(8000, integer(0, 65535), "The port to listen on. 0 is any free one, which the log names")
    ssl_keyfile: str | None = option(None, text, "The private key for HTTPS")
    ssl_certfile: str | None = option(None, text, "The certificate chain for HTTPS")
    max_request_bytes: int = option(8 << 20, size, "The largest request body", "`8M`")
    max_request_bytes_in_flight: int = option(256 << 20, size, "The most bytes of large bodies held at once", "`256M`")
    receive_timeout: float = option(30, positive, "Seconds to send a request's head, or 64 KiB of its body")
    send_timeout: float = option(60, positive, "Seconds that a client may go without reading its answer")
    disable_uvicorn_access_log: bool = option(False, switch, "Drop the log's line for each request")


@dataclass(frozen=True)
class ServiceOptions:
    config: str | None = option(None, text, "A YAML file of flags")
    also: Sequence[str] = option((), texts, "[Further models](deployment.md#several-models), each as `NAME=MODEL`")
    max_num_queued_reqs: int = option(4096, count, "The most requests waiting or running, for each model")
    stall_timeout: float = option(300, positive, "Seconds without a step, with work pending, before the server exits")
    # Within the 30 s that Kubernetes allows by default.
    shutdown_timeout: float = option(25, number, "Seconds that open requests get to end after SIGTERM")
    disable_log_stats: bool = option(False, switch, "Drop the periodic status line. `/metrics` stays on")
    replicas: int = option(1, count, "Engines behind this server, [on Ray Serve](scaling.md)")
    ray_address: str | None = option(None, text, "An existing cluster for the replicas", "A local Ray")


@dataclass(frozen=True)
class LogOptions:
    log_level: str = option("info", Choice("debug", "info", "warning", "error"), "The least level that is logged")
    uvicorn_log_level: str | None = option(
        None,
        Choice("debug", "info", "warning", "error", "critical", trace="debug"),
        "The same for the HTTP server. Above `info` there is no line for each request",
        "Its warnings, and that line",
    )
    log_format: str = option("text", Choice("text", "json"), "`json` writes one object a line")


@dataclass(frozen=True)
class Setup:
    engine: EngineOptions
    api: ApiSettings
    http: HttpOptions
    service: ServiceOptions
    logs: LogOptions
    alone: bool = True
    others: tuple["Setup", ...] = ()  # the models of --also

    def __post_init__(self) -> None:
        if taken := self.engine.adapters.keys() & set(self.api.served_model_name):
            raise LoadError(f"--lora-modules: {min(taken)!r} is the model's own name")

    @property
    def models(self) -> tuple["Setup", ...]:
        return (self, *self.others)

    @property
    def label(self) -> str | None:
        """What tells this model from the others in logs and failures, if there are others."""
        return None if self.alone else self.api.served_model_name[0]
