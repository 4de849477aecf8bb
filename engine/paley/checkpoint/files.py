"""Reads a checkpoint's files, and names the one at fault."""

import json
from io import BufferedReader
from pathlib import Path
from typing import Any

from paley.errors import LoadError


def opened(file: Path) -> BufferedReader:
    try:
        return file.open("rb")
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        with opened(file) as stream:
            content = json.loads(stream.read().decode("utf-8-sig"))
    except ValueError as error:
        raise LoadError(f"{file} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(content, dict):
        raise LoadError(f"{file} does not hold a JSON object")
    return content
