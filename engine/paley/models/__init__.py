"""From a checkpoint to a model: a native one where its config allows, else transformers' own on Paley's kernels."""

import logging
from pathlib import Path
from typing import Any

import torch

from paley import formats
from paley.checkpoint import hub
from paley.errors import LoadError
from paley.models import ckpt
from paley.models.architectures import ARCHITECTURES
from paley.models.config import Config, NotNative
from paley.models.decoder import Decoder
from paley.models.interface import Model
from paley.models.modules import Modules
from paley.models.ngpt import NormalizedDecoder, NormalizedSpec, ngpt, ngpt_ckpt
from paley.models.spec import DecoderSpec
from paley.options import EngineOptions
from paley_kernels.backend import Backend

logger = logging.getLogger(__name__)

NATIVE_ONLY = {"ngpt": ngpt, ckpt.MODEL_TYPE: ngpt_ckpt}


def read_config(path: Path) -> dict[str, Any]:
    file = ckpt.find(path)
    return ckpt.read_config(file) if file else hub.read_json(path / "config.json")


def load_model(path: Path, config: dict[str, Any], ops: Backend, options: EngineOptions) -> Model:
    refuse_unservable(config, ops)
    native_only = config["model_type"] in NATIVE_ONLY
    if options.model_impl != "transformers":
        try:
            return load_native(path, config, ops, options)
        except NotNative as reason:
            if native_only or options.model_impl == "native":
                raise
            logger.info("Running transformers' model code, since %s", reason)
    elif native_only:
        raise LoadError("--model-impl transformers: that library has no nGPT, which runs only natively")
    from paley.models.fallback import load_fallback  # importing transformers takes seconds

    return load_fallback(config, formats.open_weights(path, config, ops, options), ops, options)


def native_spec(config: dict[str, Any]) -> DecoderSpec:
    describe = (ARCHITECTURES | NATIVE_ONLY).get(_model_type(config))
    if describe is None:
        raise NotNative(f"{config['model_type']} is not a native architecture")
    return describe(Config(config))


def load_native(
    path: Path, config: dict[str, Any], ops: Backend, options: EngineOptions, modules: type[Modules] = Modules
) -> Decoder:
    spec, file = native_spec(config), ckpt.find(path)
    if file:
        weights = formats.weights_from_tensors(ckpt.read_tensors(file), ops, options)
    else:
        weights = formats.open_weights(path, config, ops, options)
    decoder = NormalizedDecoder if isinstance(spec, NormalizedSpec) else Decoder
    model = decoder(modules(spec, weights, ops, options.max_model_len))
    if file:
        model.sampled_vocab_size = ckpt.tokens_with_text(file, model.vocab_size, options)
    return model


def refuse_unservable(values: dict[str, Any], ops: Backend) -> None:
    config = Config(values)
    if _model_type(values).startswith("gemma") and ops.dtype == torch.float16:
        raise LoadError("Gemma's activations overflow float16; use --dtype bfloat16 or float32")
    for section in (config, config.section("text_config")):
        if section.get("is_causal") is False or section.get("use_bidirectional_attention") in (True, "all"):
            raise LoadError("the config's is_causal or use_bidirectional_attention makes this model an encoder")


def _model_type(config: dict[str, Any]) -> str:
    if not isinstance(config.get("model_type"), str):
        raise LoadError("the config has no model_type")
    return config["model_type"]
