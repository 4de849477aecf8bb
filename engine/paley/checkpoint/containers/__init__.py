"""The kinds of file that hold weights. Their readers are imported on use, since most of them need PyTorch."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paley.checkpoint.files import read_json
from paley.errors import LoadError

if TYPE_CHECKING:
    from paley.checkpoint.store import Entry


@dataclass(frozen=True)
class Container:
    file_names: tuple[str, ...]  # an index among them names the shards that hold the weights
    tensors_module: str  # has `read_tensors(files)`
    config_module: str | None = None  # has `read_config(files)`, if the files hold their own config

    def read_tensors(self, files: list[Path]) -> "dict[str, Entry]":
        return import_module(f"{__name__}.{self.tensors_module}").read_tensors(files)

    def read_config(self, files: list[Path]) -> dict[str, Any]:
        return import_module(f"{__name__}.{self.config_module}").read_config(files)


NGPT = Container(("ckpt.pt",), "ngpt", "ngpt")
CONTAINERS = (  # in order of preference
    Container(("model.safetensors", "model.safetensors.index.json"), "safetensors"),
    Container(("qmodel.pt",), "hqq"),
    Container(("ckpt.pt", "pytorch_model.bin", "pytorch_model.bin.index.json"), "pickle"),
)
WEIGHT_FILES = {name: container for container in CONTAINERS for name in container.file_names}


def find(path: Path) -> Container | None:
    if path.is_file() or ((path / "ckpt.pt").is_file() and not (path / "config.json").is_file()):
        return NGPT
    return next((container for name, container in WEIGHT_FILES.items() if (path / name).exists()), None)


def weight_files(path: Path) -> list[Path]:
    """Shards are listed whether or not they exist."""
    if (container := find(path)) is None:
        raise LoadError(f"{path} holds no weights: it has none of {', '.join(WEIGHT_FILES)}")
    found = path if path.is_file() else next(path / name for name in container.file_names if (path / name).exists())
    if found.suffix != ".json":
        return [found]
    shards = read_json(found).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and s == Path(s).name for s in shards.values()):
        raise LoadError(f"{found} has no weight_map from tensor names to files in its folder")
    return [path / name for name in sorted(set(shards.values()))]
