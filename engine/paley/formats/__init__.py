"""Checkpoint formats. Each decodes into the run-time forms of `paley_kernels.weights`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint.hub import weight_files
from paley.checkpoint.store import FLOATS, Entry, Store, dtype_name, entries_of, read_pickle, read_safetensors
from paley.errors import LoadError
from paley.formats.base import Format
from paley.formats.compressed.reader import CompressedTensors
from paley.formats.dummy import DummyCompressedTensors, DummyFloats, DummyHqq, Noise
from paley.formats.hqq import Hqq, flatten_native
from paley.formats.interface import Weights
from paley.formats.loader import Loader
from paley.options import EngineOptions
from paley_kernels.backend import Backend

NATIVE_HQQ_FILE = "qmodel.pt"


def open_weights(path: Path, config: Mapping[str, Any], ops: Backend, options: EngineOptions) -> Weights:
    """`path` comes from `paley.checkpoint.hub.locate`, and `config` is its config.json."""
    method, raw = quantization_of(config)
    source: Format
    if options.load_format == "dummy":
        source = _dummy(method, raw, config, ops.device)
    else:
        store = open_store(Path(path))
        if method == "compressed-tensors":
            source = CompressedTensors(store, ops.device, raw, _has_linear_routers(config))
        elif method == "hqq" or any(name.endswith(".W_q") for name in store.entries):
            source = Hqq(store, ops.device)
        else:
            source = Format(store, ops.device)
    return Loader(source, ops, options.quantization)


def weights_from_tensors(tensors: Mapping[str, Tensor], ops: Backend, options: EngineOptions) -> Weights:
    """A plain state dict."""
    if options.load_format == "dummy":
        return Loader(_dummy(None, {}, {}, ops.device), ops, options.quantization)
    return Loader(Format(Store(entries_of(tensors)), ops.device), ops, options.quantization)


def open_store(path: Path) -> Store:
    entries: dict[str, Entry] = {}
    for file in weight_files(path):
        if file.suffix == ".safetensors":
            shard = read_safetensors(file)
        else:
            content = read_pickle(file)
            shard = entries_of(flatten_native(content) if file.name == NATIVE_HQQ_FILE else content)
        if repeated := entries.keys() & shard.keys():
            raise LoadError(f"the tensor {min(repeated)} is in {file} and in another shard too")
        entries.update(shard)
    return Store(entries)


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
    if method not in ("compressed-tensors", "hqq"):
        raise LoadError(f"the quant_method {method!r} is not supported (only compressed-tensors and hqq)")
    return method, raw


def _has_linear_routers(config: Mapping[str, Any]) -> bool:
    """From release 5 on, transformers gives these routers a class of their own, which `Linear` does not match."""
    recent = not str(config.get("transformers_version", "4.")).startswith("4.")
    return not (recent and config.get("model_type") in ("mixtral", "qwen3_moe"))


def _dummy(method: str | None, raw: Mapping[str, Any], config: Mapping[str, Any], device: torch.device) -> Format:
    store = Store({})
    if method is None:
        source = DummyFloats(store, device)
    else:
        source = (DummyHqq if method == "hqq" else DummyCompressedTensors)(store, device, raw)
    named = config.get("dtype") or config.get("torch_dtype")
    source.noise = Noise(device, next((dtype for dtype in FLOATS[:3] if dtype_name(dtype) == named), torch.bfloat16))
    return source
