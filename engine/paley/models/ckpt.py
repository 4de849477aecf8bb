"""The ckpt.pt that NVIDIA's nGPT training code writes: one pickle with the settings, weights and training state."""

import pickle
from pathlib import Path
from typing import Any

import numpy
import tokenizers
import torch
from torch import Tensor

from paley.checkpoint import hub
from paley.errors import LoadError
from paley.options import EngineOptions

MODEL_TYPE = "ngpt_ckpt"
GPT2_TOKENS, GPT2_PADDED = 50257, 50304


class _StandIn:
    """Takes the place of the training script's config class, whose fields `model_args` repeats."""


_REBUILD_ARRAY = numpy.empty(0).__reduce__()[0]
# All that a real file holds besides tensors and plain values: that config, and the array of NumPy's random state.
ALLOWED: list[Any] = [
    (_StandIn, "model.GPTConfig"),
    (_REBUILD_ARRAY, "numpy._core.multiarray._reconstruct"),
    (_REBUILD_ARRAY, "numpy.core.multiarray._reconstruct"),
    numpy.ndarray,
    numpy.dtype,
    numpy.dtypes.UInt32DType,
]


def find(path: Path) -> Path | None:
    """The pickle that `path` stands for, if it is not a folder in the Hugging Face layout."""
    if path.is_file():
        return path
    return path / "ckpt.pt" if (path / "ckpt.pt").is_file() and not (path / "config.json").is_file() else None


def read_config(file: Path) -> dict[str, Any]:
    return {**_open(file)["model_args"], "model_type": MODEL_TYPE, "dtype": "bfloat16"}


def read_tensors(file: Path) -> dict[str, Tensor]:
    # torch.compile puts this prefix on every name.
    return {name.removeprefix("_orig_mod."): tensor for name, tensor in _open(file)["model"].items()}


def tokens_with_text(file: Path, vocab_size: int, options: EngineOptions) -> int:
    """Training pads the vocabulary to a round size, and only the tokenizer knows where the padding starts."""
    folder = hub.locate(options.tokenizer, None, options.download_dir, False) if options.tokenizer else file.parent
    if (folder / "tokenizer.json").is_file():
        tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8-sig"))
        return min(vocab_size, max(tokenizer.get_vocab().values()) + 1)
    return GPT2_TOKENS if vocab_size == GPT2_PADDED else vocab_size


def _open(file: Path) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals(ALLOWED):
            # Mapped, so that the optimizer's state, which is most of a real file, is never read.
            contents = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise LoadError(f"{file} holds objects that an nGPT checkpoint does not, so it was not unpickled") from error
    except (RuntimeError, OSError, EOFError) as error:
        raise LoadError(f"{file} is damaged, or was not written by torch.save") from error
    if not isinstance(contents, dict) or not all(isinstance(contents.get(k), dict) for k in ("model", "model_args")):
        raise LoadError(f"{file} is not an nGPT checkpoint: it has no 'model' and 'model_args'")
    if "use_nGPT" not in contents["model_args"]:
        raise LoadError(f"{file} is not an nGPT checkpoint: its model_args have no use_nGPT")
    return contents
