"""The options of `paley bench`."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from paley.errors import PaleyError
from paley.option_types import comma_separated, count, integer, json_object, number, option, positive, switch, text
from paley_server.options.outputs import check_folder, check_plot


@dataclass(frozen=True)
class BenchOptions:
    url: str = option(MISSING, text, "The server, such as `http://localhost:8000`")
    model: str | None = option(None, text, "The model to ask for", "The first that the server lists")
    api_key: str | None = option(None, str, "Sent as a bearer token")
    chat: bool = option(False, switch, "Use `/v1/chat/completions` in place of `/v1/completions`")
    concurrency: Sequence[int] = option((), comma_separated(count), "Requests at once: a number, or a list", "`8`")
    rate: Sequence[float] = option((), comma_separated(positive), "Poisson arrivals a second: a number, or a list")
    sweep: bool = option(False, switch, "Double the concurrency until throughput rises by under 5%, or a request fails")
    requests: int | None = option(None, count, "Requests at each level", "4 a client, or 30 s of arrivals; at least 16")
    prompt_tokens: int = option(128, count, "The length of a random prompt, in common English words")
    prefix_tokens: int = option(0, integer(0), "How much of a random prompt is a shared prefix")
    prefixes: int = option(1, count, "How many such prefixes there are")
    prompts: Path | None = option(None, Path, "A JSONL file with `prompt` or `messages` on each line")
    output_tokens: int = option(64, count, "Each request's `max_tokens`")
    ignore_eos: bool = option(True, switch, "Ask for exactly that length. Turn it off for a server that refuses to")
    extra_body: Mapping[str, Any] = option({}, json_object, "A JSON object of further request fields")
    seed: int | None = option(None, int, "Repeats the prompts and arrivals, which a prefix cache may hold", "Random")
    timeout: float = option(600, number, "Seconds after which a request counts as failed")
    json: Path | None = option(None, Path, "Write the figures to a file, or with `-` to standard output")
    plot: Path | None = option(None, Path, "Draw latency against throughput in a `.png`, `.svg` or `.pdf`")

    def __post_init__(self) -> None:
        if sum(map(bool, (self.concurrency, self.rate, self.sweep))) > 1:
            raise PaleyError("Choose one of --concurrency, --rate and --sweep.")
        if self.json:
            check_folder(self.json)
        if self.plot:
            check_plot(self.plot)
