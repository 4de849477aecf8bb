"""Files of `torch.save`, which may hold tensors and plain values but no code."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from paley.checkpoint.files import opened
from paley.checkpoint.store import Entry, entries_of, join_shards
from paley.errors import LoadError


def read_tensors(files: list[Path]) -> dict[str, Entry]:
    return join_shards(files, lambda file: entries_of(read_pickle(file)))


def read_pickle(file: Path) -> dict[str, Any]:
    """It is mapped where it can be, so that what is not asked for, such as an optimizer's state, is never read."""
    with opened(file) as stream:
        zipped = stream.read(2) == b"PK"
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except UnpicklingError:
        raise LoadError(f"{file} is damaged or holds more than tensors and values, so it was not unpickled") from None
    except (RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError):
        raise LoadError(f"{file} is damaged, or was not written by torch.save") from None
    if not isinstance(content, dict):
        raise LoadError(f"{file} does not hold a dictionary of tensors")
    return content
