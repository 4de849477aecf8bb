"""The fallback: transformers' model code on Paley's weights, run in the fastest way that passes a check at load."""

import logging
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch

from paley.errors import LoadError, PaleyError
from paley.formats.loader import Weights
from paley.models.fallback import library
from paley.models.fallback.check import Check
from paley.models.fallback.loading import Loader
from paley.models.fallback.network import LibraryModel, Network, Unfit
from paley.models.fallback.paged import PagedModel
from paley.models.fallback.plain import PlainModel, UncachedModel
from paley.options import EngineOptions
from paley_kernels.backend import Backend
from paley_kernels.operands import Attention

logger = logging.getLogger(__name__)


@torch.inference_mode()
def load_fallback(config: Mapping[str, Any], weights: Weights, ops: Backend, options: EngineOptions) -> LibraryModel:
    try:
        with library.quiet():
            model_class, settings = library.model_class(config)
            length = library.fix_context(settings, options.max_model_len)
            loader = Loader(model_class, settings, weights, ops, dummy=options.load_format == "dummy")
            module, nbytes = loader.load()
            model = _fastest_right(Network(module, ops.device), length, ops)
    except (PaleyError, MemoryError):
        raise
    except Exception as error:  # the library raises all kinds
        raise LoadError(f"transformers cannot run this {config['model_type']} model: {_reason(error)}") from error

    # The check knows only the library's attention, so what the checkpoint adds to it comes after.
    keys = {part: key for key, part in module.named_modules()}
    if isinstance(model, PagedModel):
        model.cache_specs = [
            weights.attention(loader.stored_name(keys[part]), type(part).__name__, layer)
            for part, layer in zip(model.modules, model.cache_specs, strict=True)
        ]
    else:
        model.state_bytes = library.state_bytes(settings, ops.dtype.itemsize)
        if options.kv_cache_dtype != "auto":
            raise LoadError(f"--kv-cache-dtype {options.kv_cache_dtype} needs a model that runs on the paged cache")
        for part, key in keys.items():
            if type(part).__name__.endswith("Attention"):
                _refuse_changed_attention(weights, loader.stored_name(key), part)
    weights.finish()
    model.weight_bytes = nbytes
    return model


def _fastest_right(network: Network, length: int, ops: Backend) -> LibraryModel:
    ways = {
        "on the paged cache": lambda: PagedModel(network, length, ops),
        "on a plain cache for each request": lambda: PlainModel(network, length),
        "on a plain cache for each request, a token at a time": lambda: PlainModel(network, length, stepwise=True),
        "with no cache, so each token costs a whole prompt": lambda: UncachedModel(network, length),
    }
    check, reasons = Check(network, ops), []
    for way, build in ways.items():
        try:
            model = build()
            check.run(model)
        except Exception as error:  # code that was not written to run this way may fail anywhere
            logger.debug("The model cannot run %s", way, exc_info=True)
            reasons.append(_reason(error))
            continue
        if reasons:
            name = type(network.model).__name__
            logger.warning("%s runs %s, without batching or prefix caching: %s", name, way, reasons[0])
        return model
    raise Unfit(f"it is not causal, since {reasons[-1]}")


def _refuse_changed_attention(weights: Weights, name: str, part: torch.nn.Module) -> None:
    bare = Attention(heads=1, kv_heads=1, head_size=getattr(part, "head_dim", 1), scale=1.0)
    layer = weights.attention(name, type(part).__name__, bare)
    steps = [getattr(head, field.name) for head in (layer.query, layer.key) for field in fields(head)]
    if layer.value_rounding or any(steps):
        raise LoadError(f"the checkpoint rotates or quantizes the heads of {name}, which needs the paged cache")


def _reason(error: Exception) -> str:
    message = " ".join(str(error).split())[:300]
    return message if isinstance(error, Unfit) else f"{type(error).__name__}: {message}"
