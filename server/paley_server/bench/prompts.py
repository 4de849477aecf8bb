"""Where a load test's prompts come from. Each source is an endless run of partial request bodies."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paley.errors import PaleyError

Body = dict[str, Any]

# Words so common that tokenizers spend one token on each, which sets a prompt's length without the tokenizer.
WORDS = (  # noqa: SIM905
    "the of and to in is that for it as was with be by on not he this are or his from at which but have an had they "
    "you were their one all we can her has there been if more when will would who so no time year people way day man "
    "thing life child world school state family group country problem hand part place case week company system work "
    "number night point home water room mother area money story fact month right study book eye job word side kind "
    "head house service friend father power hour game line end law car city name team idea body back face level door"
).split()


def synthetic(rng: random.Random, tokens: int, prefix_tokens: int = 0, prefixes: int = 1) -> Iterator[Body]:
    """Random prompts of about `tokens` tokens, of which the first `prefix_tokens` are one of a few shared starts."""
    if prefix_tokens >= tokens:
        raise PaleyError(f"--prefix-tokens {prefix_tokens} must be less than --prompt-tokens {tokens}")
    starts = [rng.choices(WORDS, k=prefix_tokens) for _ in range(prefixes)]
    return (
        {"prompt": " ".join(rng.choice(starts) + rng.choices(WORDS, k=tokens - prefix_tokens))}
        for _ in itertools.count()
    )


def from_file(path: Path) -> Iterator[Body]:
    """The lines of a JSONL file in order, over and over."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise PaleyError(f"Cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise PaleyError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    bodies = [_body(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    if not bodies:
        raise PaleyError(f"{path} has no prompts")
    return itertools.cycle(bodies)


def _body(line: str, where: str) -> Body:
    try:
        body = json.loads(line)
    except ValueError as error:
        raise PaleyError(f"{where} is not JSON: {error}") from error
    if not isinstance(body, dict) or not (body.get("prompt") or body.get("messages")):
        raise PaleyError(f'{where} must be an object with "prompt" or "messages"')
    return body
