"""A whole load test: its stages, in order."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from paley_server.bench.load import Sample, Target, at_concurrency, at_rate
from paley_server.bench.prompts import Body
from paley_server.bench.report import Stage, summarize

SWEEP = tuple(2**power for power in range(11))
SWEEP_GAIN = 1.05  # a sweep ends at the first doubling that adds less throughput than this
WARM_UP = {"prompt": "Hello", "max_tokens": 2}


@dataclass(frozen=True)
class Plan:
    model: str | None
    chat: bool
    fields: Body  # laid under each prompt's own
    prompts: Iterator[Body]
    requests: int | None  # at each stage
    concurrencies: Sequence[int]
    rates: Sequence[float]
    sweep: bool
    rng: random.Random

    def body(self, model: str, own: Body) -> Body:
        body = self.fields | own | {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        if self.chat and "messages" not in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        return body


async def run(target: Target, plan: Plan) -> tuple[str, list[Stage]]:
    """The model that was tested, and the result of each stage."""
    stages: list[Stage] = []
    async with target:
        model = plan.model or await target.first_model()
        await target.send(plan.body(model, WARM_UP))
        for clients in SWEEP if plan.sweep else plan.concurrencies:
            stages.append(await _stage(target, plan, model, clients, None))
            if plan.sweep and _saturated(stages):
                break
        for rate in plan.rates:
            stages.append(await _stage(target, plan, model, None, rate))
    return model, stages


def _saturated(stages: Sequence[Stage]) -> bool:
    best = max((stage.output_tokens_per_second for stage in stages[:-1]), default=0)
    return stages[-1].failed > 0 or stages[-1].output_tokens_per_second < SWEEP_GAIN * best


async def _stage(target: Target, plan: Plan, model: str, clients: int | None, rate: float | None) -> Stage:
    count = plan.requests or max(16, 4 * clients if clients else round(30 * (rate or 0)))
    bodies = [plan.body(model, own) for own in islice(plan.prompts, count)]
    samples: list[Sample] = []
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(f"{clients} at once" if clients else f"{rate:g}/s", total=count)

        def done(sample: Sample) -> None:
            samples.append(sample)
            progress.advance(bar)

        if clients:
            await at_concurrency(target, bodies, clients, done)
        elif rate:
            await at_rate(target, bodies, rate, plan.rng, done)
    return summarize(samples, clients, rate)
