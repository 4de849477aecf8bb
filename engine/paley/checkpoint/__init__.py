"""A checkpoint: its files, its config and its tensors. PyTorch is imported only when tensors are asked for."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from paley.checkpoint import containers, hub
from paley.checkpoint.files import read_json
from paley.options import EngineOptions

if TYPE_CHECKING:
    from paley.checkpoint.store import Store


class Checkpoint:
    def __init__(self, path: Path, config: dict[str, Any] | None = None, options: EngineOptions | None = None) -> None:
        """`path` is a local folder or file. A `config` takes the place of the saved one."""
        self.path = path
        self.folder = path.parent if path.is_file() else path
        self.options = options or EngineOptions(str(path))
        if config is not None:
            self.config = config

    @classmethod
    def open(cls, options: EngineOptions, weights: bool = True) -> Self:
        weights = weights and options.load_format != "dummy"
        return cls(hub.locate(options.model, options.revision, options.download_dir, weights), options=options)

    @cached_property
    def container(self) -> containers.Container | None:
        return containers.find(self.path)

    @property
    def files(self) -> list[Path]:
        """Those that hold the weights."""
        return containers.weight_files(self.path)

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.container and self.container.config_module:
            return self.container.read_config(self.files)
        return read_json(self.folder / "config.json")

    def json(self, name: str) -> dict[str, Any]:
        """A file beside the weights, which is empty if it is absent."""
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def tensors(self) -> "Store":
        """Each call gives a new store, in which no tensor has been read."""
        from paley.checkpoint.store import Store

        files = self.files
        assert self.container
        return Store(self.container.read_tensors(files))

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(self.tensors().entries)
