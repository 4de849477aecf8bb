"""The signatures that take a path and a config, for callers that do not yet pass a `Checkpoint`."""

from dataclasses import replace
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from paley.checkpoint import Checkpoint


def takes_a_path(function: Any) -> Any:
    @wraps(function)
    def call(first: Any, *rest: Any, **named: Any) -> Any:
        if isinstance(first, Checkpoint):
            return function(first, *rest, **named)
        return function(Checkpoint(Path(first), rest[0], rest[2]), *rest[1:])

    return call


def for_models() -> Any:
    def load_native(path: Path, config: Any, ops: Any, options: Any, modules: Any) -> Any:
        from paley.models import load_model

        return load_model(path, config, ops, replace(options, model_impl="native"), modules)

    def read_config(path: Path) -> Any:
        return Checkpoint(path).config

    def read_tensors(path: Path) -> Any:
        return {name: entry.read() for name, entry in Checkpoint(path).tensors().entries.items()}

    ckpt = SimpleNamespace(read_config=read_config, read_tensors=read_tensors)
    return read_config, load_native, lambda config, ops: None, ckpt
