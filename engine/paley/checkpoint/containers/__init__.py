"""The kinds of file that hold weights. Their readers are imported on use, since most of them need PyTorch."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from paley.checkpoint.store import Entry


@dataclass(frozen=True)
class Container:
    tensors_module: str  # has `read_tensors(files)`
    config_module: str | None = None  # has `read_config(files)`, if the files hold their own config
    file_names: tuple[str, ...] = ()  # an index among them names the shards that hold the weights
    suffix: str | None = None  # of files that may have any name, and that a user may name in place of a folder
    companions: tuple[str, ...] = ()  # files with further tensors

    def read_tensors(self, files: list[Path]) -> "dict[str, Entry]":
        return import_module(f"{__name__}.{self.tensors_module}").read_tensors(files)

    def read_config(self, files: list[Path]) -> dict[str, Any]:
        return import_module(f"{__name__}.{self.config_module}").read_config(files)


class Found(NamedTuple):
    container: Container
    names: list[str]


SAFETENSORS = Container("safetensors", file_names=("model.safetensors", "model.safetensors.index.json"))
NGPT = Container("ngpt", "ngpt", ("ckpt.pt",), ".pt")
UQFF = Container("uqff", suffix=".uqff", companions=("residual.safetensors",))
GGUF = Container("gguf.tensors", "gguf.config", suffix=".gguf")
CONTAINERS = (  # in order of preference
    SAFETENSORS,
    Container("hqq", file_names=("qmodel.pt",)),
    Container("pickle", file_names=("ckpt.pt", "pytorch_model.bin", "pytorch_model.bin.index.json")),
    UQFF,
    GGUF,
    NGPT,
)
WEIGHT_FILES = tuple(dict.fromkeys(name for container in CONTAINERS for name in container.file_names))
NAMED_SUFFIXES = {container.suffix: container for container in CONTAINERS if container.suffix}
FILE_PATTERNS = ", ".join((*WEIGHT_FILES, "*.uqff", "*.gguf"))
