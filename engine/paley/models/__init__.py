"""From a checkpoint to a model: a native one where its config allows, else transformers' own on Paley's kernels."""

import logging
from typing import Any

import torch

from paley.checkpoint import Checkpoint, containers, transition
from paley.checkpoint.containers.ngpt import MODEL_TYPE as NGPT_CKPT
from paley.errors import LoadError
from paley.formats import open_weights
from paley.models.architectures import ARCHITECTURES
from paley.models.config import Config, NotNative
from paley.models.decoder import Decoder
from paley.models.interface import Model
from paley.models.modules import Modules
from paley.models.ngpt import NormalizedDecoder, NormalizedSpec, ngpt, ngpt_ckpt
from paley.models.spec import DecoderSpec
from paley.options import EngineOptions
from paley.text.tokenizer import tokens_with_text
from paley_kernels.backend import Backend

logger = logging.getLogger(__name__)

NATIVE_ONLY = {"ngpt": ngpt, NGPT_CKPT: ngpt_ckpt}
read_config, load_native, refuse_unservable, ckpt = transition.for_models()


@transition.takes_a_path
def load_model(checkpoint: Checkpoint, ops: Backend, options: EngineOptions, modules: type[Modules] = Modules) -> Model:
    return load_as(choose_spec(checkpoint, options), checkpoint, ops, options, modules)


def choose_spec(checkpoint: Checkpoint, options: EngineOptions) -> DecoderSpec | None:
    """The one choice of implementation: a native model's description, or None for transformers' model code."""
    config = Config(checkpoint.config)
    native_only = _model_type(checkpoint.config) in NATIVE_ONLY
    for section in (config, config.section("text_config")):
        if section.get("is_causal") is False or section.get("use_bidirectional_attention") in (True, "all"):
            raise LoadError("the config's is_causal or use_bidirectional_attention makes this model an encoder")
    if options.model_impl == "transformers":
        if native_only:
            raise LoadError("--model-impl transformers: that library has no nGPT, which runs only natively")
        return None
    try:
        spec = native_spec(checkpoint.config)
        if options.load_format != "dummy" and any(n.endswith(".experts.down_proj") for n in checkpoint.tensor_names):
            raise NotNative("the experts are stored stacked, which the native decoder does not read")
    except NotNative as reason:
        if native_only or options.model_impl == "native":
            raise
        logger.info("Running transformers' model code, since %s", reason)
        return None
    return spec


def load_as(
    spec: DecoderSpec | None,
    checkpoint: Checkpoint,
    ops: Backend,
    options: EngineOptions,
    modules: type[Modules] = Modules,
) -> Model:
    if checkpoint.config["model_type"].startswith("gemma") and ops.dtype == torch.float16:
        raise LoadError("Gemma's activations overflow float16; use --dtype bfloat16 or float32")
    weights = open_weights(checkpoint, ops, options)
    if spec is None:
        from paley.models.fallback import load_fallback  # importing transformers takes seconds

        return load_fallback(checkpoint.config, weights, ops, options)
    decoder = NormalizedDecoder if isinstance(spec, NormalizedSpec) else Decoder
    model = decoder(modules(spec, weights, ops, options.max_model_len))
    if checkpoint.container is containers.NGPT:
        model.sampled_vocab_size = tokens_with_text(checkpoint)
    return model


def native_spec(config: dict[str, Any]) -> DecoderSpec:
    describe = (ARCHITECTURES | NATIVE_ONLY).get(_model_type(config))
    if describe is None:
        raise NotNative(f"{config['model_type']} is not a native architecture")
    return describe(Config(config))


def _model_type(config: dict[str, Any]) -> str:
    if not isinstance(config.get("model_type"), str):
        raise LoadError("the config has no model_type")
    return config["model_type"]
