"""The `paley bench` command."""

import asyncio
import json
import random
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from paley.errors import PaleyError
from paley_server.options import flag_values

PLOT_TYPES = (".png", ".svg", ".pdf")


def bench(
    url: Annotated[str, Argument(metavar="URL", help="The server, such as http://localhost:8000.")],
    model: Annotated[str | None, Option(help="By default the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="PALEY_API_KEY", help="Sent as a bearer token.")] = None,
    chat: Annotated[bool, Option("--chat", help="Use /v1/chat/completions in place of /v1/completions.")] = False,
    concurrency: Annotated[str | None, Option(help="Requests at once: 8 by default, or a list such as 1,4,16.")] = None,
    rate: Annotated[str | None, Option(help="Poisson arrivals a second: one rate, or a list such as 0.5,1,2.")] = None,
    sweep: Annotated[bool, Option("--sweep", help="Double the concurrency until throughput stops rising.")] = False,
    requests: Annotated[int | None, Option(min=1, help="At each level; by default 4 a client, or 30 s worth.")] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of a random prompt.")] = 128,
    prefix_tokens: Annotated[int, Option(min=0, help="How much of a random prompt is a shared prefix.")] = 0,
    prefixes: Annotated[int, Option(min=1, help="How many shared prefixes there are.")] = 1,
    prompts: Annotated[Path | None, Option(help='JSONL with "prompt" or "messages" on each line.')] = None,
    output_tokens: Annotated[int, Option(min=1, help="Each request's max_tokens.")] = 64,
    ignore_eos: Annotated[bool, Option(help="Ask for answers of exactly that length.")] = True,
    extra_body: Annotated[str, Option(help="A JSON object of further request fields.")] = "{}",
    seed: Annotated[int | None, Option(help="Repeat the prompts and arrivals, which a prefix cache may hold.")] = None,
    timeout: Annotated[float, Option(min=0, help="Seconds after which a request counts as failed.")] = 600,
    json_file: Annotated[Path | None, Option("--json", help="Write the figures here; - is standard output.")] = None,
    plot: Annotated[Path | None, Option(help="Draw latency against throughput in this .png, .svg or .pdf.")] = None,
) -> None:
    """Load-test any OpenAI-compatible server. Exits with 1 if a request fails."""
    from rich.console import Console

    from paley_server.bench import load, report, run
    from paley_server.bench import prompts as sources
    from paley_server.descriptors import allow_many_connections

    if sum(map(bool, (concurrency, rate, sweep))) > 1:
        raise PaleyError("Choose one of --concurrency, --rate and --sweep.")
    _check_outputs(json_file, plot)
    seed = random.getrandbits(32) if seed is None else seed
    rng = random.Random(seed)
    fields: dict[str, Any] = {"max_tokens": output_tokens} | ({"ignore_eos": True} if ignore_eos else {})
    plan = run.Plan(
        model=model,
        chat=chat,
        fields=fields | _parse("--extra-body", flag_values.json_object, extra_body),
        prompts=sources.from_file(prompts)
        if prompts
        else sources.synthetic(rng, prompt_tokens, prefix_tokens, prefixes),
        requests=requests,
        concurrencies=[] if rate else _levels("--concurrency", flag_values.integer(1), concurrency or "8"),
        rates=_levels("--rate", flag_values.positive, rate) if rate else [],
        sweep=sweep,
        rng=rng,
    )
    allow_many_connections()
    target = load.Target(url, api_key, timeout)
    model, stages = asyncio.run(run.run(target, plan))

    to_stdout = json_file == Path("-")
    report.show(stages, Console(stderr=to_stdout))
    figures = json.dumps({"model": model, "seed": seed, "stages": [asdict(stage) for stage in stages]}, indent=2)
    try:
        if to_stdout:
            print(figures)
        elif json_file:
            json_file.write_text(figures + "\n")
        if plot:
            report.plot(stages, model, plot)
    except OSError as error:
        raise PaleyError(f"Cannot write {error.filename}: {error.strerror}") from error
    raise Exit(int(any(stage.failed for stage in stages)))


def _check_outputs(json_file: Path | None, plot: Path | None) -> None:
    """Before the test, not after it."""
    for path in filter(None, (json_file, plot)):
        if not path.parent.is_dir():
            raise PaleyError(f"Cannot write {path}: its folder does not exist.")
    if plot and plot.suffix.lower() not in PLOT_TYPES:
        raise PaleyError(f"--plot must end in one of {', '.join(PLOT_TYPES)}.")
    if plot and not find_spec("matplotlib"):
        raise PaleyError("--plot needs matplotlib: pip install matplotlib")


def _levels(flag: str, parse: Callable[[str], Any], text: str) -> list:
    return [_parse(flag, parse, word) for word in text.split(",")]


def _parse(flag: str, parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except ValueError as expected:
        raise PaleyError(f"{flag} must be {expected}, not {text!r}.") from None
