"""A checkpoint: its files, its config and its tensors. PyTorch is imported only when tensors are asked for."""

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from paley.checkpoint import containers, hub
from paley.checkpoint.config import SIDE_FILES, complete
from paley.checkpoint.files import POOLING_FILES, TEXT_FILES, Stamps, read_json
from paley.checkpoint.finding import find_weights, names_in, with_shards
from paley.errors import LoadError
from paley.options import EngineOptions

if TYPE_CHECKING:
    from paley.checkpoint.store import Store

# What torch.compile, FSDP, activation checkpointing and PEFT put into a name, at any depth.
TRAINING_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
TRAINING_PREFIXES = ("module.", "base_model.model.")  # of DistributedDataParallel and PEFT


class Checkpoint:
    def __init__(
        self,
        path: Path,
        config: dict[str, Any] | None = None,
        options: EngineOptions | None = None,
        *,
        variant: str | None = None,
        snapshot: hub.Snapshot | None = None,
    ) -> None:
        """`path` is a local folder or file. A `config` takes the place of the saved one."""
        self.path = path
        self.folder = path.parent if path.is_file() else path
        self.options = options or EngineOptions(str(path))
        self._variant = variant
        self._snapshot = snapshot
        self._names = snapshot.names if snapshot else names_in(self.folder)
        self._stamps = Stamps()
        for pattern in ("config.json", "*.index.json", *SIDE_FILES, *TEXT_FILES, *POOLING_FILES):
            self._stamps.note(self.folder.glob(pattern))
        if config is not None:
            self.config = config

    @classmethod
    def open(cls, options: EngineOptions) -> Self:
        """Of a model on the Hub only the small files are downloaded now, so that its config can refuse it first."""
        name, variant = options.model, None
        if not Path(name).expanduser().exists() and ":" in Path(name).name:
            name, _, variant = name.rpartition(":")
        path = Path(name).expanduser()
        if name and path.exists():
            checkpoint = cls(path, options=options, variant=variant)
            if found := checkpoint._found:
                checkpoint._stamps.note(checkpoint.folder / file for file in found.names)
            return checkpoint
        if name.startswith((".", "/", "~")) or name.count("/") > 1 or path.suffix in containers.NAMED_SUFFIXES:
            raise LoadError(f"{options.model} does not exist")
        snapshot = hub.open_snapshot(name, variant, options.revision, options.download_dir)
        return cls(snapshot.folder, options=options, variant=variant, snapshot=snapshot)

    @property
    def container(self) -> containers.Container | None:
        """None if there are no weights, as in a tokenizer's folder."""
        return self._found.container if self._found else None

    @cached_property
    def files(self) -> list[Path]:
        """Those that hold the weights, which are downloaded now if need be."""
        if not self._found:
            self._refuse_adapter()
            if self._snapshot and self._snapshot.offline_because:
                raise LoadError(f"cannot load {self.options.model}: {self._snapshot.offline_because}")
            raise LoadError(f"{self.options.model} holds no weights: it has none of {containers.FILE_PATTERNS}")
        names = with_shards(self.folder, self._found.names)
        if self._snapshot:
            self._snapshot.fetch_weights(names)
        files = [self.folder / name for name in names]
        self._stamps.note(files)
        return files

    @property
    def downloaded(self) -> bool:
        return self._snapshot is None or self._snapshot.has_weights()

    @cached_property
    def config(self) -> dict[str, Any]:
        """With `--hf-overrides` applied, and `quantization_config` at the top wherever it was saved."""
        if self.container and self.container.config_module:
            return complete(self.container.read_config(self.files), {}, self.options.hf_overrides)
        self._refuse_adapter()
        side_files = {name: self.json(name) for name in SIDE_FILES}
        return complete(read_json(self.folder / "config.json"), side_files, self.options.hf_overrides)

    def json(self, name: str) -> dict[str, Any]:
        """A file beside the weights, which is empty if it is absent."""
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def tensors(self) -> "Store":
        """Each call gives a new store, in which no tensor has been read."""
        from paley.checkpoint.store import Store

        files = self.files
        assert self.container
        stored = self.container.read_tensors(files)
        entries = {TRAINING_WRAPPERS.sub("", name): entry for name, entry in stored.items()}
        if len(entries) < len(stored):
            raise LoadError("the checkpoint has the same tensor both inside and outside a training wrapper")
        for prefix in TRAINING_PREFIXES:
            if all(name.startswith(prefix) for name in entries):
                entries = {name.removeprefix(prefix): entry for name, entry in entries.items()}
        return Store(entries)

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(self.tensors().entries)

    def require_unchanged(self) -> None:
        """To call once all is read: files that were replaced meanwhile may have given a mix of two checkpoints."""
        if file := self._stamps.changed():
            raise LoadError(f"{file} changed while the model was loading: start again once it is fully written")

    @cached_property
    def _found(self) -> containers.Found | None:
        named = self.path.name if self.path.is_file() else None
        return find_weights(self._names, str(self.folder if named else self.options.model), self._variant, named)

    def _refuse_adapter(self) -> None:
        has_adapter = "adapter_config.json" in self._names and any(n.startswith("adapter_model.") for n in self._names)
        if not has_adapter or self.options.hf_overrides.get("ignore_adapter"):
            return
        problem = f"{self.options.model} holds a PEFT adapter (adapter_config.json)"
        flags = f"--enable-lora --lora-modules NAME={self.options.model}"
        if not self._found:
            base = self.json("adapter_config.json").get("base_model_name_or_path") or "its base model"
            raise LoadError(f"{problem}: serve {base} with {flags}")
        raise LoadError(
            f"{problem}: serve the weights beside it with --hf-overrides '{{\"ignore_adapter\": true}}', "
            f"and add {flags} to apply it"
        )
