"""The qmodel.pt of the HQQ library: a dictionary of modules, which is given the names of the transformers layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint.containers.pickle import read_pickle
from paley.checkpoint.store import Entry, entries_of
from paley.errors import LoadError


def encode_fields(fields: Mapping[str, Any]) -> dict[str, Tensor]:
    """Plain values as the transformers layout stores them."""

    def encode(value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, str | torch.dtype):
            return torch.tensor(list(str(value).encode()), dtype=torch.uint8)
        return torch.tensor(value, dtype={bool: torch.uint8, int: torch.int32}.get(type(value)))

    return {name: encode(value) for name, value in fields.items() if value is not None}


def read_tensors(files: list[Path]) -> dict[str, Entry]:
    tensors = {}
    for module, fields in read_pickle(*files).items():
        try:
            flat = {**fields, **(fields.get("meta") or {})}  # older files nest the fields
            plain = {field: value for field, value in flat.items() if not isinstance(value, dict)}
            tensors.update({f"{module}.{field}": tensor for field, tensor in encode_fields(plain).items()})
        except (TypeError, ValueError, AttributeError, RuntimeError):
            raise LoadError(f"the entry {module} of qmodel.pt is not a module as HQQ saves it") from None
    return entries_of(tensors)
