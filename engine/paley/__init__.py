"""Paley's engine. The names in `__all__` are public; every module below is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paley.errors import InvalidRequest, LoadError, PaleyError
from paley.hardware.host import check_platform
from paley.messages import Logprob
from paley.params import SamplingParams

if TYPE_CHECKING:
    from paley.llm import LLM, Completion, Embedding, Generation

__all__ = [
    "LLM",
    "Completion",
    "Embedding",
    "Generation",
    "InvalidRequest",
    "LoadError",
    "Logprob",
    "PaleyError",
    "SamplingParams",
]


def __getattr__(name: str) -> Any:
    # These need PyTorch, which the front-end process and `paley --help` should not wait for.
    if name in __all__:
        check_platform()
        return getattr(import_module("paley.llm"), name)
    raise AttributeError(f"module 'paley' has no attribute {name!r}")
