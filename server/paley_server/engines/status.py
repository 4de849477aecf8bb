"""What the log says of the engine: its choices at start-up, and its load from then on."""

import logging
import time

from paley_server.engines.client import EngineClient
from paley_server.options.settings import ApiSettings
from paley_server.telemetry import logs

log = logging.getLogger("paley.server")

STATUS_SECONDS = 10


def log_choices(settings: ApiSettings, client: EngineClient) -> None:
    info = client.info
    log.info(
        f"Model {settings.served_model_name[0]}: {info.model_impl}, {info.weight_bytes / 2**20:,.1f} MiB of weights, "
        f"context of {info.max_model_len:,} tokens"
    )
    ranks = f", {info.tensor_parallel_size} tensor-parallel ranks" if info.tensor_parallel_size > 1 else ""
    replicas = f", in each of {client.replicas} replicas" if client.replicas > 1 else ""
    log.info(
        f"Device {info.device}: {info.kernels} kernels, dtype {info.dtype}, threads {info.threads}{ranks}{replicas}"
    )
    log.info(
        f"KV cache: {info.pages * info.page_size:,} tokens in {info.pages:,} pages, {info.kv_cache_dtype}; "
        f"queue of {client.max_queued:,} requests"
    )


class StatusLine:
    """One line for every interval in which something happened."""

    def __init__(self, client: EngineClient, label: str | None = None) -> None:
        self._client = client
        self._label = label
        self._last = self._totals()

    def _totals(self) -> tuple[float, int, int]:
        return time.monotonic(), self._client.metrics.prompt_tokens, self._client.metrics.generated_tokens

    def tick(self) -> None:
        now = self._totals()
        seconds, prompt, generated = (new - old for new, old in zip(now, self._last, strict=True))
        if seconds < STATUS_SECONDS:
            return
        self._last, stats = now, self._client.load
        if prompt or generated or self._client.pending:
            fields = {
                "prompt_tokens_per_second": prompt / seconds,
                "generated_tokens_per_second": generated / seconds,
                "running": stats.running,
                "waiting": stats.waiting,
                "kv_cache_percent": 100 * stats.used_pages / max(self._client.info.pages, 1),
                "prefix_hit_percent": 100 * stats.total_prefix_hits / max(stats.total_prefix_queries, 1),
                "preemptions": stats.total_preemptions,
            }
            with logs.about(self._label):
                log.info(
                    "Prompt %.0f tokens/s, output %.0f tokens/s, %d running, %d waiting, "
                    "KV cache %.0f%%, prefix hits %.0f%%, %d preemptions",
                    *fields.values(),
                    extra={"fields": fields},
                )
