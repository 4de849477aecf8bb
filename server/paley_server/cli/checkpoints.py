"""The commands `paley inspect`, `paley quantize` and `paley eval`."""

import json
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from paley.options import EngineOptions
from paley_server.telemetry import logs

Model = Annotated[str, Argument(metavar="MODEL", help="A Hub id or a folder.")]
Revision = Annotated[str | None, Option(envvar="PALEY_REVISION", help="A branch, tag or commit on the Hub.")]
DownloadDir = Annotated[str | None, Option(envvar="PALEY_DOWNLOAD_DIR", help="Where Hub downloads are cached.")]
TokenizerName = Annotated[str | None, Option(envvar="PALEY_TOKENIZER", help="Another model's tokenizer.")]
Device = Annotated[str, Option(envvar="PALEY_DEVICE", help="auto, cpu or cuda.")]
Kernels = Annotated[str, Option(envvar="PALEY_KERNELS", help="auto, cpu, triton or reference.")]
Dtype = Annotated[str, Option(envvar="PALEY_DTYPE", help="auto, bfloat16, float16, or float32 for the exact mode.")]
CacheDtype = Annotated[str, Option(envvar="PALEY_KV_CACHE_DTYPE", help="auto or fp8.")]
Quantization = Annotated[
    str | None, Option(envvar="PALEY_QUANTIZATION", help="hqq8, hqq4, hqq3 or hqq2, while loading.")
]
ModelImpl = Annotated[str, Option(envvar="PALEY_MODEL_IMPL", help="auto, native or transformers.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def inspect(
    model: Model,
    revision: Revision = None,
    download_dir: DownloadDir = None,
    tokenizer: TokenizerName = None,
    device: Device = "auto",
    kernels: Kernels = "auto",
    dtype: Dtype = "auto",
    kv_cache_dtype: CacheDtype = "auto",
    quantization: Quantization = None,
    model_impl: ModelImpl = "auto",
    as_json: AsJson = False,
) -> None:
    """Show each layer's format, transforms, kernel and bytes. Exits with 1 if Paley cannot serve the model."""
    options = _start(locals())
    from paley.tools import inspect as tool

    report = tool.inspect(options)
    lines = (line.translate(logs.ESCAPES) for line in tool.as_text(report))
    print(json.dumps(report, indent=2) if as_json else "\n".join(lines))
    raise Exit(0 if report["servable"] else 1)


def quantize(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.")],
    scheme: Annotated[str, Option(help="w4a16, w8a16, w8a8, fp8, hqq8, hqq4, hqq3 or hqq2.")],
    hadamard: Annotated[bool, Option("--hadamard", help="Rotate each layer on both sides, as QuIP does.")] = False,
    group_size: Annotated[int | None, Option(help="Weights to a scale; by default a size that fits the model.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the checkpoint in OUT.")] = False,
    revision: Revision = None,
    download_dir: DownloadDir = None,
) -> None:
    """Write a compressed-tensors or HQQ checkpoint of a float model. No calibration data is needed."""
    options = _start(locals())
    from paley.tools import quantize as tool

    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the unfinished folder is removed
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    track = _progress("Quantizing")
    print(
        tool.quantize(options, out, scheme, group_size=group_size, hadamard=hadamard, overwrite=overwrite, track=track)
    )


def evaluate(
    model: Model,
    text: Annotated[Path, Option(metavar="FILE", help="A UTF-8 text.")],
    against: Annotated[str | None, Option(metavar="BASE", help="Compare each prediction with this model's.")] = None,
    window: Annotated[int | None, Option(min=2, help="Tokens that are scored together; 512 by default.")] = None,
    windows: Annotated[int | None, Option(min=1, help="Stop after this many; by default the whole text.")] = None,
    revision: Revision = None,
    download_dir: DownloadDir = None,
    tokenizer: TokenizerName = None,
    device: Device = "auto",
    threads: Annotated[int | None, Option(envvar="PALEY_THREADS", help="By default the usable cores.")] = None,
    kernels: Kernels = "auto",
    dtype: Dtype = "auto",
    kv_cache_dtype: CacheDtype = "auto",
    quantization: Quantization = None,
    model_impl: ModelImpl = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure perplexity on a text; against a base model, also KL divergence and top-1 agreement."""
    options = _start(locals())
    from paley.tools import evaluate as tool

    result = tool.evaluate(options, text, against=against, window=window, windows=windows, track=_progress("Scoring"))
    if as_json:
        print(json.dumps(result, indent=2))
        return
    print(f"Perplexity: {result['perplexity']:.3f}")
    if against:
        print(f"Base perplexity: {result['base_perplexity']:.3f}")
        print(f"KL divergence: {result['kl_divergence']:.5f} nats a token")
        print(f"Top-1 agreement: {result['top1_agreement']:.2%}")
    print(f"Tokens scored: {result['tokens']}, in {result['windows']} windows of up to {result['window']}")


def _start(arguments: dict[str, Any]) -> EngineOptions:
    """Sets up logging, and gathers those of a command's arguments that are engine options."""
    logs.configure(logs.LogOptions())
    return EngineOptions(**{name: arguments[name] for name in arguments.keys() & EngineOptions.__dataclass_fields__})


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
