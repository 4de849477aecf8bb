"""From timed requests to figures, a table and a plot."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from paley_server.bench.load import Sample

PERCENTILES = (50, 90, 99)
LATENCIES = {
    "time_to_first_token_ms": "First token",
    "inter_token_latency_ms": "Between chunks",
    "time_per_output_token_ms": "Per output token",
    "end_to_end_ms": "End to end",
}

Spread = dict[str, float] | None  # the mean and the percentiles; None where there was nothing to time


@dataclass(frozen=True)
class Stage:
    """The result at one level of load. Rates and latencies count only the requests that succeeded."""

    concurrency: int | None
    rate: float | None
    requests: int
    failed: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    output_tokens: int
    tokens_from_usage: bool  # otherwise each chunk was counted as a token
    requests_per_second: float
    output_tokens_per_second: float
    time_to_first_token_ms: Spread
    inter_token_latency_ms: Spread
    time_per_output_token_ms: Spread
    end_to_end_ms: Spread

    @property
    def label(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"


def summarize(samples: Sequence[Sample], concurrency: int | None, rate: float | None) -> Stage:
    good = [sample for sample in samples if sample.error is None]
    spoke = [sample for sample in good if sample.arrivals]
    seconds = max(sample.ended for sample in samples) - min(sample.sent for sample in samples)
    output_tokens = sum(sample.output_tokens for sample in good)
    return Stage(
        concurrency=concurrency,
        rate=rate,
        requests=len(samples),
        failed=len(samples) - len(good),
        errors=dict(Counter(sample.error for sample in samples if sample.error).most_common()),
        seconds=seconds,
        prompt_tokens=sum((sample.usage or {}).get("prompt_tokens", 0) for sample in good),
        output_tokens=output_tokens,
        tokens_from_usage=all(sample.usage for sample in good),
        requests_per_second=len(good) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_ms=_spread(sample.arrivals[0] - sample.sent for sample in spoke),
        inter_token_latency_ms=_spread(b - a for sample in spoke for a, b in pairwise(sample.arrivals)),
        time_per_output_token_ms=_spread(
            (sample.arrivals[-1] - sample.arrivals[0]) / (sample.output_tokens - 1)
            for sample in spoke
            if sample.output_tokens > 1
        ),
        end_to_end_ms=_spread(sample.ended - sample.sent for sample in good),
    )


def _spread(seconds: Iterable[float]) -> Spread:
    values = np.fromiter(seconds, float) * 1000
    if not len(values):
        return None
    return {"mean": float(values.mean()), **{f"p{p}": float(np.percentile(values, p)) for p in PERCENTILES}}


def show(stages: Sequence[Stage], console: Console) -> None:
    rates = _table("Load", "Requests", "Failed", "Seconds", "Requests/s", "Tokens in", "Out", "Out/s")
    waits = _table("Load", "Milliseconds", "Mean", *(f"p{p}" for p in PERCENTILES))
    for stage in stages:
        counts = f"{stage.requests:,}", f"{stage.failed:,}", f"{stage.seconds:.1f}", f"{stage.requests_per_second:.2f}"
        tokens = f"{stage.prompt_tokens:,}", f"{stage.output_tokens:,}", f"{stage.output_tokens_per_second:,.1f}"
        rates.add_row(stage.label, *counts, *tokens)
        for name, title in LATENCIES.items():
            if spread := getattr(stage, name):
                waits.add_row(stage.label, title, *(f"{value:,.1f}" for value in spread.values()))
        waits.add_section()
    console.print(rates, waits)
    if not all(stage.tokens_from_usage for stage in stages):
        console.print("The server sent no usage, so each chunk was counted as one token.")
    for error, count in sum((Counter(stage.errors) for stage in stages), Counter[str]()).most_common(10):
        console.print(f"{count} failed: {error!r}", markup=False, emoji=False, highlight=False, soft_wrap=True)


def _table(*titles: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, justify="left" if title in ("Load", "Milliseconds") else "right", no_wrap=True)
    return table


def plot(stages: Sequence[Stage], title: str, path: Path) -> None:
    """Each latency against throughput, with a point for each level of load."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, heading) in zip(figure.subplots(2, 2).flat, LATENCIES.items(), strict=True):
        timed = [(stage, spread) for stage in stages if (spread := getattr(stage, name))]
        throughput = [stage.output_tokens_per_second for stage, _ in timed]
        for percentile in PERCENTILES:
            axes.plot(throughput, [spread[f"p{percentile}"] for _, spread in timed], "o-", label=f"p{percentile}")
        for x, (stage, spread) in zip(throughput, timed, strict=True):
            axes.annotate(stage.label, (x, spread["p99"]), (0, 6), textcoords="offset points", ha="center", size=8)
        axes.update_datalim([(x, 0) for x in throughput])
        axes.margins(0.12)
        axes.set(title=heading, xlabel="Output tokens a second", ylabel="Milliseconds", ylim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(PERCENTILES))
    figure.savefig(path)
