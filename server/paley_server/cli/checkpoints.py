"""The commands `paley inspect`, `paley quantize` and `paley eval`."""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import MISSING
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from paley.errors import PaleyError
from paley.option_types import Option, between, byte_count, count, declared, fill, integer, switch, text, texts
from paley.options import EngineOptions
from paley_server.options.command import Command
from paley_server.options.config import LogOptions
from paley_server.options.outputs import check_plot
from paley_server.telemetry import logs

TO_FETCH = ["revision", "download_dir"]
TO_RUN = [*TO_FETCH, "tokenizer", "device", "kernels", "dtype", "kv_cache_dtype", "quantization", "model_impl"]
TO_RUN += ["load_format", "hf_overrides"]
AS_JSON = Option(False, switch, "Print JSON")


def _command(name: str, summary: str, engine_options: Sequence[str], **own: Option) -> Command:
    shared = {name: declared(EngineOptions)[name] for name in ("model", *engine_options)}
    positionals = ["model", *own.keys() & {"out", "others"}]
    return Command(name, summary, positionals, {"Flags": own, "As for serve": shared}, engine_options)


INSPECT = _command(
    "inspect",
    "Show each layer's format, transforms, kernel and bytes. Exits with 1 if Paley cannot serve the model.",
    TO_RUN,
    json=AS_JSON,
)
QUANTIZE = _command(
    "quantize",
    "Write the best checkpoint of a float model for a size, or one in a fixed scheme. It needs no data.",
    [*TO_FETCH, "device", "threads"],
    out=Option(MISSING, Path, "The folder to write"),
    bits=Option(None, between(2.5, 8.5), "The most bits for each weight, with the embedding and scales counted"),
    size=Option(None, byte_count, "The most bytes of weights, such as `4GiB`"),
    scheme=Option(None, text, "`w4a16`, `w8a16`, `w8a8`, `fp8`, `nvfp4`, `mxfp4`, `hqq8`, `hqq4`, `hqq3` or `hqq2`"),
    calibration=Option(None, Path, "A file of text, or of chats as JSON Lines", "Its own samples; none for a scheme"),
    hadamard=Option(None, switch, "Rotate each layer at run time", "On, but off for a scheme"),
    group_size=Option(None, count, "A scheme's weights to a scale", "A size that fits the model"),
    overwrite=Option(False, switch, "Replace the checkpoint in `OUT`"),
)
EVAL = _command(
    "eval",
    "Measure perplexity on a text; against a base model, also KL divergence and top-1 agreement.",
    [*TO_RUN, "threads"],
    others=Option((), texts, "More models, for one table"),
    text=Option(None, Path, "A file of UTF-8 text", "The base model's own samples"),
    against=Option(None, text, "Compare each prediction with this model's"),
    plot=Option(None, Path, "Draw KL divergence against size in this image file"),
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
    print(
        tool.quantize(options, **{name: value for name, value in vars(own).items() if value is not None}, track=_track)
    )
    return 0


def evaluate(arguments: Sequence[str]) -> int:
    options, own = _start(EVAL, arguments)
    if own.plot:
        check_plot(own.plot)
        if not own.against:
            raise PaleyError("--plot draws KL divergence, so it needs --against")
    from paley.tools import evaluate as tool
    from paley.tools import scores as showing

    settings = {name: getattr(own, name) for name in ("others", "against", "window", "windows")}
    scores = tool.evaluate(options, own.text, **settings, track=_track)
    if own.json:
        rows = [{"model": score.model, "bytes": score.nbytes, **score.figures} for score in scores]
        print(json.dumps(rows if own.others else scores[0].figures, indent=2))
    else:
        print("\n".join(line.translate(logs.ESCAPES) for line in showing.as_text(scores)))
    if own.plot:
        try:
            showing.plot(scores, f"Against {own.against}", own.plot)
        except OSError as error:
            raise PaleyError(f"Cannot write {own.plot}: {error.strerror}") from error
    return 0


def _start(command: Command, arguments: Sequence[str]) -> tuple[EngineOptions, SimpleNamespace]:
    """Sets up logging, and gives the engine's options and the command's own."""
    given = command.read(arguments, os.environ)
    logs.configure(LogOptions())
    own = {name: given.get(name, option.default) for name, option in command.groups["Flags"].items()}
    return fill(EngineOptions, given), SimpleNamespace(**own)


def _track(title: str, items: Sequence[Any]) -> Iterator[Any]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    from rich.console import Console
    from rich.progress import track

    if (console := Console(stderr=True)).is_terminal:
        yield from track(items, title, console=console)
        return
    for done, item in enumerate(items, start=1):
        yield item
        if 10 * done // len(items) > 10 * (done - 1) // len(items):
            print(f"{title}: {100 * done // len(items)}%", file=sys.stderr)
