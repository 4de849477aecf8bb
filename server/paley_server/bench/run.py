"""A whole load test: its stages, in order."""

import random
from collections.abc import Sequence
from itertools import islice

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from paley.hardware.host import allow_many_connections
from paley_server.bench.load import Sample, Target, at_concurrency, at_rate
from paley_server.bench.options import BenchOptions
from paley_server.bench.prompts import Body, from_file, synthetic
from paley_server.bench.report import Stage, summarize

SWEEP = tuple(2**power for power in range(11))
SWEEP_GAIN = 1.05  # a sweep ends at the first doubling that adds less throughput than this
WARM_UP = {"prompt": "Hello", "max_tokens": 2}


class LoadTest:
    def __init__(self, options: BenchOptions) -> None:
        self.model = options.model or ""
        self.seed = random.getrandbits(32) if options.seed is None else options.seed
        self._options = options
        self._rng = random.Random(self.seed)
        self._target = Target(options.url, options.api_key, options.timeout)
        lengths = options.prompt_tokens, options.prefix_tokens, options.prefixes
        self._prompts = from_file(options.prompts) if options.prompts else synthetic(self._rng, *lengths)

    async def run(self) -> list[Stage]:
        allow_many_connections()
        async with self._target:
            self.model = self.model or await self._target.first_model()
            await self._target.send(self._body(WARM_UP))
            if self._options.rate:
                return [await self._stage(None, rate) for rate in self._options.rate]
            stages: list[Stage] = []
            for clients in SWEEP if self._options.sweep else self._options.concurrency or [8]:
                stages.append(await self._stage(clients, None))
                if self._options.sweep and _saturated(stages):
                    break
            return stages

    def _body(self, own: Body) -> Body:
        options = self._options
        body: Body = {"max_tokens": options.output_tokens} | ({"ignore_eos": True} if options.ignore_eos else {})
        body |= {**options.extra_body, **own, "model": self.model}
        if options.chat and "messages" not in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    async def _stage(self, clients: int | None, rate: float | None) -> Stage:
        count = self._options.requests or max(16, 4 * clients if clients else round(30 * (rate or 0)))
        bodies = [self._body(own) for own in islice(self._prompts, count)]
        samples: list[Sample] = []
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task(f"{clients} at once" if clients else f"{rate:g}/s", total=count)

            def done(sample: Sample) -> None:
                samples.append(sample)
                progress.advance(bar)

            if clients:
                await at_concurrency(self._target, bodies, clients, done)
            elif rate:
                await at_rate(self._target, bodies, rate, self._rng, done)
        return summarize(samples, clients, rate)


def _saturated(stages: Sequence[Stage]) -> bool:
    best = max((stage.output_tokens_per_second for stage in stages[:-1]), default=0)
    return stages[-1].failed > 0 or stages[-1].output_tokens_per_second < SWEEP_GAIN * best
