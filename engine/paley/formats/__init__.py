"""Checkpoint formats. Each decodes into the run-time forms of `paley_kernels.weights`."""

from collections.abc import Mapping
from typing import Any

from paley.checkpoint import Checkpoint, containers
from paley.checkpoint.store import Store
from paley.formats.awq import Awq
from paley.formats.base import Format
from paley.formats.bitsandbytes import BitsAndBytes
from paley.formats.compressed.reader import CompressedTensors
from paley.formats.dummy import dummy_of
from paley.formats.fp8 import Fp8
from paley.formats.gguf import Gguf
from paley.formats.gptq import Gptq
from paley.formats.hqq import Hqq
from paley.formats.loader import Weights
from paley.formats.mlx import Mlx, is_turned_convolution
from paley.formats.modelopt import ModelOpt
from paley.formats.mxfp4 import Mxfp4
from paley.formats.settings import Settings
from paley.formats.uqff import Uqff, is_uqff
from paley.options import EngineOptions
from paley_kernels.backend import Backend

FORMATS: dict[str, type[Format]] = {  # by quant_method
    "compressed-tensors": CompressedTensors,
    "hqq": Hqq,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "bitsandbytes": BitsAndBytes,
    "mlx": Mlx,
    "gguf": Gguf,
}
# The keys of a config that hold a format's settings, with the method that each has if it names none.
IMPLIED_METHODS = {"quantization": "mlx", "quantization_config": None, "compression_config": "compressed-tensors"}


def open_weights(checkpoint: Checkpoint, ops: Backend, options: EngineOptions) -> Weights:
    config, dummy = checkpoint.config, options.load_format == "dummy"
    # Only its files say what a UQFF checkpoint holds, so dummy weights go by their headers if they are at hand.
    described_by_files = checkpoint.container is containers.UQFF and checkpoint.downloaded
    store = Store({}) if dummy and not described_by_files else checkpoint.tensors()
    # UQFF keeps the config of the checkpoint that it was made from, which may have had a format too.
    method, settings = (None, {}) if is_uqff(store) else quantization_of(config)
    source = (FORMATS[method] if method else _unnamed_format(store)).open(store, ops.device, settings, config)
    return Weights(dummy_of(source, settings, config) if dummy else source, ops, options.quantization)


def quantization_of(config: Mapping[str, Any]) -> tuple[str | None, Mapping[str, Any]]:
    """The config's quantization method, and its settings."""
    key = next((key for key in IMPLIED_METHODS if config.get(key)), None)
    if key is None:
        return None, {}
    settings = Settings(config[key], key)
    implied = "modelopt" if settings.get("quant_algo") else IMPLIED_METHODS[key]
    return settings.choice("quant_method", among=FORMATS, default=implied), settings.values


def _unnamed_format(store: Store) -> type[Format]:
    if is_uqff(store):
        return Uqff
    if any(name.endswith(".W_q") for name in store.entries):
        return Hqq
    return Mlx if any(is_turned_convolution(*item) for item in store.entries.items()) else Format
