"""Checkpoint formats. Each decodes into the run-time forms of `paley_kernels.weights`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from paley.checkpoint import Checkpoint
from paley.checkpoint.store import FLOATS, Store, dtype_name
from paley.errors import LoadError
from paley.formats.base import Format
from paley.formats.compressed.reader import CompressedTensors
from paley.formats.dummy import DummyCompressedTensors, DummyFloats, DummyHqq, Noise
from paley.formats.hqq import Hqq
from paley.formats.loader import Weights
from paley.options import EngineOptions
from paley_kernels.backend import Backend


class Readers(NamedTuple):
    stored: Callable[[Store, torch.device, Mapping[str, Any], Mapping[str, Any]], Format]  # settings, whole config
    dummy: Callable[[Store, torch.device, Mapping[str, Any]], DummyFloats]


FORMATS: dict[str | None, Readers] = {  # by quant_method
    None: Readers(Format.open, lambda store, device, _: DummyFloats(store, device)),
    "compressed-tensors": Readers(CompressedTensors.open, DummyCompressedTensors),
    "hqq": Readers(Hqq.open, DummyHqq),
}


def open_weights(checkpoint: Checkpoint, ops: Backend, options: EngineOptions) -> Weights:
    config = checkpoint.config
    method, settings = quantization_of(config)
    if options.load_format == "dummy":
        dummy = FORMATS[method].dummy(Store({}), ops.device, settings)
        named = config.get("dtype") or config.get("torch_dtype")
        dummy.noise = Noise(ops.device, next((d for d in FLOATS[:3] if dtype_name(d) == named), torch.bfloat16))
        return Weights(dummy, ops, options.quantization)
    store = checkpoint.tensors()
    if method is None and any(name.endswith(".W_q") for name in store.entries):
        method = "hqq"
    return Weights(FORMATS[method].stored(store, ops.device, settings, config), ops, options.quantization)


def quantization_of(config: Mapping[str, Any]) -> tuple[str | None, Mapping[str, Any]]:
    """The config's quantization method, and its settings."""
    raw = config.get("quantization_config") or config.get("compression_config")
    if not raw:
        if config.get("quantization"):
            raise LoadError("the config's `quantization` marks an MLX checkpoint, which is not supported")
        return None, {}
    if not isinstance(raw, Mapping):
        raise LoadError("quantization_config is not a JSON object")
    method = raw.get("quant_method", None if config.get("quantization_config") else "compressed-tensors")
    if not isinstance(method, str) or method not in FORMATS:
        raise LoadError(f"the quant_method {method!r} is not supported (only {', '.join(filter(None, FORMATS))})")
    return method, raw
