"""The `paley batch` command."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import MISSING
from pathlib import Path

from paley.errors import PaleyError
from paley.option_types import Option, fill, text
from paley_server.options.config import LogOptions
from paley_server.options.flags import SERVE, without_server
from paley_server.telemetry import logs

BATCH = without_server(
    "batch",
    "Answer a file of requests in OpenAI's batch format, with no server. Exits with 1 if a line fails.",
    ["in", "out"],
    {
        "in": Option(MISSING, Path, "A JSONL file of requests"),
        "out": Option(MISSING, Path, "The JSONL file of results. If it exists, the run resumes"),
        "model": Option(None, text, "A Hub id, a folder or a GGUF file", "Those that the lines name, in turn"),
        "also": SERVE.options["also"],
    },
)


def batch(arguments: Sequence[str]) -> int:
    given = BATCH.read(arguments, os.environ)
    if "model" not in given and any(name.partition(".")[0] == "also" for name in given):
        raise PaleyError("--also needs --model.")
    logs.configure(fill(LogOptions, given))
    from paley_server.batch.run import Batch

    try:
        job = Batch(given["in"], given["out"], given)
        asyncio.run(job.run())
    except OSError as error:
        raise PaleyError(f"Cannot write {given['out']}: {error.strerror}.") from error
    return int(job.failed > 0)
