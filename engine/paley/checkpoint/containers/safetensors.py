"""safetensors files. Tensors are read and not mapped, so no page of a file stays in the process."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from paley.checkpoint.files import opened
from paley.checkpoint.store import FLOATS, INTEGERS, Entry, join_shards
from paley.errors import LoadError

DTYPES = {
    **dict(zip(("BF16", "F16", "F32", "F64", "U8", "I8", "I16", "I32", "I64"), FLOATS + INTEGERS, strict=True)),
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,
}


def read_tensors(files: list[Path]) -> dict[str, Entry]:
    return join_shards(files, _read_header)


def _read_header(file: Path) -> dict[str, Entry]:
    def read(name: str, dtype: torch.dtype) -> torch.Tensor:
        try:
            return handle.get_tensor(name).view(dtype)
        except SafetensorError:
            raise LoadError(f"{file} was truncated while it was being read") from None

    try:
        handle = safe_open(file, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{file} {_diagnosis(file)}: {error}") from None
    entries = {}
    for name in handle.offset_keys():
        about = handle.get_slice(name)
        if (dtype := DTYPES.get(about.get_dtype())) is None:
            raise LoadError(f"the tensor {name} has the type {about.get_dtype()}, which Paley does not read")
        entries[name] = Entry(tuple(about.get_shape()), dtype, partial(read, name, dtype))
    return entries


def _diagnosis(file: Path) -> str:
    """The library has one type of error, and a user needs to know whether a download is unfinished."""
    with opened(file) as stream:
        start = stream.read(8)
        if start == b"version ":
            raise LoadError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
        length = int.from_bytes(start, "little")
        room = file.stat().st_size - 8 - length  # for the tensors
        if room < 0:
            return "is truncated or damaged"
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            header = json.loads(stream.read(length))
            ends = {name: about["data_offsets"][1] for name, about in header.items() if name != "__metadata__"}
            _, name = min((end, name) for name, end in ends.items() if end > room)
            return f"is truncated or damaged at the tensor {name}"
    return "is damaged"
