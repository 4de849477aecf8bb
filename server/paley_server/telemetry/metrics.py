"""Prometheus metrics, under the names that dashboards and routers made for vLLM read."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from paley.messages import EngineInfo, FinishReason, Output, Request, Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)] + [1000, 3600]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
PROCESS = ProcessCollector(registry=None)


@dataclass(slots=True)
class Choices:
    """The choices of one prompt, which vLLM calls a sequence group."""

    count: int = 0
    ended: int = 0
    longest: int = 0


@dataclass(slots=True)
class Progress:
    """How far one request has come. Times are from `time.monotonic`."""

    prompt_tokens: int
    max_tokens: int | None
    choices: Choices
    cached_tokens: int = 0
    submitted: float = field(default_factory=time.monotonic)
    queued_seconds: float = 0.0
    first_output: float | None = None
    last_output: float = 0.0
    generated: int = 0


def progress_of(requests: Sequence[Request]) -> Iterator[Progress]:
    choices = Choices()
    for request in requests:
        if request.choice == 0:
            choices = Choices()
        choices.count += 1
        yield Progress(len(request.prompt), request.params.max_tokens, choices)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self.labels = {"model_name": model_name, "engine": "0"}
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0

        self._replies = Counter(
            "paley:http_requests", "HTTP replies, by route and status.", ["route", "status"], registry=self.registry
        )
        ended = Counter(
            "vllm:request_success", "Requests ended.", [*self.labels, "finished_reason"], registry=self.registry
        )
        self._ended = {reason: ended.labels(**self.labels, finished_reason=reason) for reason in get_args(FinishReason)}
        self._first_token = self._histogram("time_to_first_token_seconds", "From submission to the first token.")
        self._between_tokens = [
            self._histogram(name, "Between one output of a request and its next.")
            for name in ("inter_token_latency_seconds", "time_per_output_token_seconds")
        ]
        self._per_token = self._histogram("request_time_per_output_token_seconds", "A request's mean time per token.")
        self._end_to_end = self._histogram("e2e_request_latency_seconds", "From submission to the end.")
        self._queue = self._histogram("request_queue_time_seconds", "From submission to first being scheduled.")
        self._prefill = self._histogram("request_prefill_time_seconds", "From being scheduled to the first token.")
        self._decode = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self._inference = self._histogram("request_inference_time_seconds", "From being scheduled to the last token.")
        self._prompt_length = self._histogram("request_prompt_tokens", "Prompt tokens of a request.", TOKENS)
        self._answer_length = self._histogram("request_generation_tokens", "Generated tokens of a request.", TOKENS)
        self._computed = self._histogram("request_prefill_kv_computed_tokens", "Prompt tokens not cached.", TOKENS)
        self._longest = self._histogram("request_max_num_generation_tokens", "A prompt's longest choice.", TOKENS)
        self._asked_n = self._histogram("request_params_n", "The choices of a prompt.", TOKENS[:8])
        self._asked_tokens = self._histogram("request_params_max_tokens", "A request's cap, if it has one.", TOKENS)
        self.step_tokens = self._histogram("iteration_tokens_total", "Tokens computed in one step.", TOKENS)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        family = Histogram(f"vllm:{name}", meaning, list(self.labels), registry=self.registry, buckets=buckets)
        return family.labels(**self.labels)

    def record_reply(self, route: str, status: int) -> None:
        self._replies.labels(route, status).inc()

    def record(self, progress: Progress, output: Output, now: float) -> None:
        if output.tokens or output.finish_reason in ("stop", "length"):
            if progress.first_output is None:
                progress.first_output = now
                progress.queued_seconds = output.queued_seconds
                progress.cached_tokens = output.cached_tokens
                self.cached_tokens += output.cached_tokens
                self.prompt_tokens += progress.prompt_tokens
                self._first_token.observe(now - progress.submitted)
            else:
                for histogram in self._between_tokens:
                    histogram.observe(now - progress.last_output)
            progress.last_output = now
            progress.generated += len(output.tokens)
            self.generated_tokens += len(output.tokens)
        if output.finish_reason:
            self.record_end(progress, output.finish_reason, now)

    def record_end(self, progress: Progress, reason: FinishReason, now: float) -> None:
        self._ended[reason].inc()
        choices = progress.choices
        choices.ended += 1
        choices.longest = max(choices.longest, progress.generated)
        if choices.ended == choices.count:
            self._longest.observe(choices.longest)
            self._asked_n.observe(choices.count)
        if progress.max_tokens is not None:
            self._asked_tokens.observe(progress.max_tokens)
        # The times of a request that was cut short would flatter the latencies.
        if reason in ("abort", "error") or progress.first_output is None:
            return
        scheduled = progress.submitted + progress.queued_seconds
        decode = progress.last_output - progress.first_output
        self._end_to_end.observe(now - progress.submitted)
        self._queue.observe(progress.queued_seconds)
        self._prefill.observe(progress.first_output - scheduled)
        self._decode.observe(decode)
        self._inference.observe(progress.last_output - scheduled)
        self._prompt_length.observe(progress.prompt_tokens)
        self._computed.observe(progress.prompt_tokens - progress.cached_tokens)
        self._answer_length.observe(progress.generated)
        if progress.generated > 1:
            self._per_token.observe(decode / (progress.generated - 1))

    def families(self, info: EngineInfo, stats: Stats) -> Iterator[Metric]:
        yield from self.registry.collect()
        usage = stats.used_pages / max(info.pages, 1)
        cache = {"block_size": str(info.page_size), "num_gpu_blocks": str(info.pages)}
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Requests in the running batch.", stats.running),
            (gauge, "num_requests_waiting", "Requests waiting to be scheduled.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "Share of the KV cache that requests hold, 0 to 1.", usage),
            (gauge, "gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.", usage),
            (gauge, "cache_config_info", "The size of the KV cache, in the labels.", 1),
            (counter, "prompt_tokens", "Prompt tokens processed.", self.prompt_tokens),
            (counter, "prompt_tokens_cached", "Prompt tokens that came from the prefix cache.", self.cached_tokens),
            (counter, "generation_tokens", "Tokens generated.", self.generated_tokens),
            (counter, "num_preemptions", "Requests that gave up their pages.", stats.total_preemptions),
            (counter, "spec_decode_num_drafts", "Runs of guesses that were checked.", stats.total_drafts),
            (counter, "spec_decode_num_draft_tokens", "Tokens that were guessed.", stats.total_draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Guesses that were right.", stats.total_accepted_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.total_prefix_queries),
            (counter, "prefix_cache_hits", "Tokens found in the prefix cache.", stats.total_prefix_hits),
        ):
            labels = self.labels | cache if name == "cache_config_info" else self.labels
            family = kind(f"vllm:{name}", meaning, labels=list(labels))
            family.add_metric(list(labels.values()), value)
            yield family


class _Scrape(CollectorRegistry):
    """Prometheus's format allows each family once, so those of several models are joined."""

    def __init__(self, families: Iterable[Metric]) -> None:
        super().__init__()
        self._families: dict[str, Metric] = {}
        for family in families:
            if (first := self._families.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return [*self._families.values(), *PROCESS.collect()]


def render(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Scrape(families))
