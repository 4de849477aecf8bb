"""Keeps each finished step of a long job on disk, so that the same command goes on after an interruption."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import load_file, save_file
from torch import Tensor

from paley.tools.destination import STAGING_PREFIX

T = TypeVar("T")


class Workspace:
    def __init__(self, out: Path, job: Any) -> None:
        """`job` is all that the results depend on. What another job left for the same `out` is removed."""
        name = f"{STAGING_PREFIX}{out.name}"
        self._root = out / name if out.exists() else out.with_name(name)
        self._folder = self._root / hashlib.sha256(repr(job).encode()).hexdigest()[:16]
        self.resumed = self._folder.exists()
        if self._root.exists() and not self.resumed:
            self.remove()
        self._folder.mkdir(parents=True, exist_ok=True)

    def json(self, name: str, make: Callable[[], T]) -> T:
        if not (file := self._folder / f"{name}.json").exists():
            file.with_suffix(".part").write_text(json.dumps(make()), encoding="utf-8")
            file.with_suffix(".part").rename(file)
        return json.loads(file.read_bytes())

    def has(self, stage: int) -> bool:
        return self._file(stage).exists()

    def keep(self, stage: int, tensors: dict[str, Tensor]) -> None:
        save_file(tensors, self._file(stage).with_suffix(".part"))
        self._file(stage).with_suffix(".part").rename(self._file(stage))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Of all stages, with each module's together."""
        for file in sorted(self._folder.glob("*.safetensors")):
            yield from sorted(load_file(file).items())

    def put_inputs(self, block: int, inputs: list[Tensor]) -> None:
        save_file({str(number): each for number, each in enumerate(inputs)}, self._folder / f"{block}.inputs")

    def inputs(self, block: int) -> list[Tensor]:
        stored = load_file(self._folder / f"{block}.inputs")
        return [stored[str(number)] for number in range(len(stored))]

    def remove(self) -> None:
        shutil.rmtree(self._root)

    def _file(self, stage: int) -> Path:
        return self._folder / f"{stage:05d}.safetensors"
