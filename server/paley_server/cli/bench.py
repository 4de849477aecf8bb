"""The `paley bench` command."""

import asyncio
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from paley.errors import PaleyError
from paley.option_types import declared, fill
from paley_server.bench.options import BenchOptions
from paley_server.options.command import Command

SUMMARY = "Load-test any OpenAI-compatible server. Exits with 1 if a request fails."
BENCH = Command("bench", SUMMARY, ["url"], {"Flags": declared(BenchOptions)}, ["api_key"])


def bench(arguments: Sequence[str]) -> int:
    options = fill(BenchOptions, BENCH.read(arguments, os.environ))
    from rich.console import Console

    from paley_server.bench import report
    from paley_server.bench.run import LoadTest

    test = LoadTest(options)
    stages = asyncio.run(test.run())
    to_stdout = options.json == Path("-")
    report.show(stages, Console(stderr=to_stdout))
    figures = json.dumps({"model": test.model, "seed": test.seed, "stages": list(map(asdict, stages))}, indent=2)
    try:
        if to_stdout:
            print(figures)
        elif options.json:
            options.json.write_text(figures + "\n")
        if options.plot:
            report.plot(stages, test.model, options.plot)
    except OSError as error:
        raise PaleyError(f"Cannot write {error.filename}: {error.strerror}") from error
    return int(any(stage.failed for stage in stages))
