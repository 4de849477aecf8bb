"""Writes a checkpoint's files: its config, its shards, and the tokenizer and licence of its source."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.checkpoint.files import POOLING_FILES, TEXT_FILES, write_json

SHARD_BYTES = 2**31
COMPANIONS = (*TEXT_FILES, *POOLING_FILES, "*.py", "LICENSE*")


def write_checkpoint(
    folder: Path, source: Checkpoint, settings: Mapping[str, Any], tensors: Iterable[tuple[str, Tensor]]
) -> int:
    """`settings` are added to its config. Returns the bytes of the tensors."""
    write_json(folder / "config.json", {**source.config, **settings})
    nbytes = _write_shards(folder, tensors)
    for file in {file for pattern in COMPANIONS for file in source.folder.glob(pattern) if file.is_file()}:
        copy = folder / file.relative_to(source.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    source.require_unchanged()
    return nbytes


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = flushed = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        # Loaders expect a quantized module's tensors in one shard.
        if total - flushed >= SHARD_BYTES and name.rpartition(".")[0] != next(reversed(pending)).rpartition(".")[0]:
            flush()
            flushed = total
        pending[name] = tensor
        total += tensor.nbytes
    flush()
    files = [f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" for index in range(len(shards))]
    for index, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        shutil.copymode(folder / "config.json", (folder / str(index)).rename(folder / file))  # saved as private
    if len(files) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
        )
    return total
