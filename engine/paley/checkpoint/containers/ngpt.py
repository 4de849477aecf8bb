"""The ckpt.pt that NVIDIA's nGPT training code writes: one pickle with the settings, weights and training state."""

from pathlib import Path
from typing import Any

import torch

from paley.checkpoint.containers.pickle import read_pickle
from paley.checkpoint.store import Entry, entries_of
from paley.compat import NUMPY_ARRAY_GLOBALS
from paley.errors import LoadError


class _StandIn:
    """Takes the place of the training script's config class, whose fields `model_args` repeats."""


def read_config(files: list[Path]) -> dict[str, Any]:
    return {**_open(*files)["model_args"], "model_type": "ngpt_ckpt", "dtype": "bfloat16"}


def read_tensors(files: list[Path]) -> dict[str, Entry]:
    # torch.compile puts this prefix on every name.
    return entries_of({name.removeprefix("_orig_mod."): tensor for name, tensor in _open(*files)["model"].items()})


def _open(file: Path) -> dict[str, Any]:
    # All that a real file holds besides tensors and plain values: that config, and the array of NumPy's random state.
    with torch.serialization.safe_globals([(_StandIn, "model.GPTConfig"), *NUMPY_ARRAY_GLOBALS]):
        contents = read_pickle(file)
    if not all(isinstance(contents.get(key), dict) for key in ("model", "model_args")):
        raise LoadError(f"{file} is not an nGPT checkpoint: it has no 'model' and 'model_args'")
    if "use_nGPT" not in contents["model_args"]:
        raise LoadError(f"{file} is not an nGPT checkpoint: its model_args have no use_nGPT")
    return contents
