"""Reads a checkpoint's files, names the one at fault, and notices when one is replaced."""

import json
import math
from collections.abc import Iterable
from io import BufferedReader
from pathlib import Path
from typing import Any

from paley.errors import LoadError

TEXT_FILES = (
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("tekken.json", "spiece.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*"),
    *("generation_config.json", "*processor_config.json"),
)
POOLING_FILES = ("modules.json", "*sentence_*.json", "[0-9]_*/config.json")  # sentence-transformers'
FLOAT_TAG = "__float__"  # JSON has no infinity, so transformers writes {"__float__": "Infinity"}
TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}


class Stamps:
    """What files were like when they were first seen."""

    def __init__(self) -> None:
        self._seen: dict[Path, tuple[int, ...] | None] = {}

    def note(self, files: Iterable[Path]) -> None:
        self._seen = {file: _stamp(file) for file in files} | self._seen

    def changed(self) -> Path | None:
        return next((file for file, stamp in self._seen.items() if _stamp(file) != stamp), None)


def opened(file: Path) -> BufferedReader:
    try:
        return file.open("rb")
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from None


def read_json(file: Path, kind: type = dict) -> Any:
    try:
        with opened(file) as stream:
            content = json.loads(stream.read().decode("utf-8-sig"), object_hook=_untagged)
    except ValueError as error:
        raise LoadError(f"{file} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(content, kind):
        raise LoadError(f"{file} does not hold a JSON {'object' if kind is dict else 'array'}")
    return content


def write_json(file: Path, content: dict[str, Any]) -> None:
    tagged = json.loads(json.dumps(content), parse_constant=lambda name: {FLOAT_TAG: name})
    file.write_text(json.dumps(tagged, indent=2) + "\n", encoding="utf-8")


def _untagged(value: dict[str, Any]) -> Any:
    return TAGGED_FLOATS.get(str(value.get(FLOAT_TAG)), value) if len(value) == 1 else value


def _stamp(file: Path) -> tuple[int, ...] | None:
    """A program that copies a file can keep its time of modification, but not its time of change."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
