"""The commands `paley inspect`, `paley quantize` and `paley eval`."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from paley.option_types import Option, count, declared, fill, integer, switch, text
from paley.options import EngineOptions
from paley_server.options.command import Command
from paley_server.options.config import LogOptions
from paley_server.telemetry import logs

TO_FETCH = ["revision", "download_dir"]
TO_RUN = [*TO_FETCH, "tokenizer", "device", "kernels", "dtype", "kv_cache_dtype", "quantization", "model_impl"]
TO_RUN += ["load_format", "hf_overrides"]
AS_JSON = Option(False, switch, "Print JSON")


def _command(name: str, summary: str, engine_options: Sequence[str], **own: Option) -> Command:
    shared = {name: declared(EngineOptions)[name] for name in ("model", *engine_options)}
    positionals = ["model", "out"] if "out" in own else ["model"]
    return Command(name, summary, positionals, {"Flags": own, "As for serve": shared}, engine_options)


INSPECT = _command(
    "inspect",
    "Show each layer's format, transforms, kernel and bytes. Exits with 1 if Paley cannot serve the model.",
    TO_RUN,
    json=AS_JSON,
)
QUANTIZE = _command(
    "quantize",
    "Write a compressed-tensors or HQQ checkpoint of a float model. No calibration data is needed.",
    TO_FETCH,
    out=Option(MISSING, Path, "The folder to write"),
    scheme=Option(MISSING, text, "`w4a16`, `w8a16`, `w8a8`, `fp8`, `hqq8`, `hqq4`, `hqq3` or `hqq2`"),
    hadamard=Option(False, switch, "Rotate each layer on both sides, as QuIP does"),
    group_size=Option(None, count, "Weights to a scale", "A size that fits the model"),
    overwrite=Option(False, switch, "Replace the checkpoint in `OUT`"),
)
EVAL = _command(
    "eval",
    "Measure perplexity on a text; against a base model, also KL divergence and top-1 agreement.",
    [*TO_RUN, "threads"],
    text=Option(MISSING, Path, "A file of UTF-8 text"),
    against=Option(None, text, "Compare each prediction with this model's"),
    window=Option(None, integer(2), "Tokens that are scored together", "`512`"),
    windows=Option(None, count, "Stop after this many", "The whole text"),
    json=AS_JSON,
)


def inspect(arguments: Sequence[str]) -> int:
    options, own = _start(INSPECT, arguments)
    from paley.tools import inspect as tool

    report = tool.inspect(options)
    lines = (line.translate(logs.ESCAPES) for line in tool.as_text(report))
    print(json.dumps(report, indent=2) if own.json else "\n".join(lines))
    return 0 if report["servable"] else 1


def quantize(arguments: Sequence[str]) -> int:
    options, own = _start(QUANTIZE, arguments)
    from paley.tools import quantize as tool

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unwind, so that the unfinished folder is removed
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    settings = {"group_size": own.group_size, "hadamard": own.hadamard, "overwrite": own.overwrite}
    print(tool.quantize(options, own.out, own.scheme, **settings, track=_progress("Quantizing")))
    return 0


def evaluate(arguments: Sequence[str]) -> int:
    options, own = _start(EVAL, arguments)
    from paley.tools import evaluate as tool

    track = _progress("Scoring")
    result = tool.evaluate(options, own.text, against=own.against, window=own.window, windows=own.windows, track=track)
    if own.json:
        print(json.dumps(result, indent=2))
        return 0
    print(f"Perplexity: {result['perplexity']:.3f}")
    if own.against:
        print(f"Base perplexity: {result['base_perplexity']:.3f}")
        print(f"KL divergence: {result['kl_divergence']:.5f} nats a token")
        print(f"Top-1 agreement: {result['top1_agreement']:.2%}")
    print(f"Tokens scored: {result['tokens']}, in {result['windows']} windows of up to {result['window']}")
    return 0


def _start(command: Command, arguments: Sequence[str]) -> tuple[EngineOptions, SimpleNamespace]:
    """Sets up logging, and gives the engine's options and the command's own."""
    given = command.read(arguments, os.environ)
    logs.configure(LogOptions())
    own = {name: given.get(name, option.default) for name, option in command.groups["Flags"].items()}
    return fill(EngineOptions, given), SimpleNamespace(**own)


def _progress(title: str) -> Callable[[Sequence[Any]], Iterable[Any]]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    from rich.console import Console
    from rich.progress import track

    def in_lines(items: Sequence[Any]) -> Iterator[Any]:
        for done, item in enumerate(items, start=1):
            yield item
            if 10 * done // len(items) > 10 * (done - 1) // len(items):
                print(f"{title}: {100 * done // len(items)}%", file=sys.stderr)

    console = Console(stderr=True)
    return (lambda items: track(items, title, console=console)) if console.is_terminal else in_lines
