"""mistral.rs's UQFF: safetensors files of quantized layers, beside one with the tensors that are left."""

from pathlib import Path

from paley.checkpoint.containers import safetensors
from paley.checkpoint.store import Entry, join_shards


def read_tensors(files: list[Path]) -> dict[str, Entry]:
    version: dict[str, Entry] = {}

    def read(file: Path) -> dict[str, Entry]:
        """Each shard may state the version."""
        entries = safetensors.read_tensors([file])
        version.update({name: entries.pop(name) for name in list(entries) if name.startswith("uqff.version.")})
        return entries

    return join_shards(files, read) | version
