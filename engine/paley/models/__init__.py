"""From a checkpoint to a model: a native one where its config allows, else transformers' own on Paley's kernels."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from paley.checkpoint import Checkpoint, containers
from paley.errors import LoadError
from paley.formats import open_weights
from paley.models.config import Config, NotNative
from paley.models.decoder import Decoder
from paley.models.encoder import Encoder, HeadlessDecoder
from paley.models.families import ENCODERS, NATIVE_ONLY, describe
from paley.models.interface import Model
from paley.models.modules import Modules
from paley.models.pooling import pools, read_pooling
from paley.models.spec import DecoderSpec, EncoderSpec
from paley.options import EngineOptions
from paley.text.sources import tokens_with_text
from paley_kernels.backend import Backend

logger = logging.getLogger(__name__)


def load_model(
    checkpoint: Checkpoint,
    ops: Backend,
    options: EngineOptions,
    modules: Callable[..., Modules] = Modules,
    predictor: bool = False,
) -> Model:
    """With `predictor`, the checkpoint's multi-token prediction head is loaded too."""
    if pools(checkpoint):
        raise LoadError(f"{options.model} embeds or scores texts, and this needs a model that generates them")
    return load_as(choose_spec(checkpoint, options), checkpoint, ops, options, modules, predictor)


def choose_spec(checkpoint: Checkpoint, options: EngineOptions) -> DecoderSpec | None:
    """The one choice of implementation: a native model's description, or None for transformers' model code."""
    config = Config(checkpoint.config)
    if not isinstance(config.get("model_type"), str):
        raise LoadError("the config has no model_type")
    native_only = config.get("model_type") in NATIVE_ONLY
    for section in (config, config.section("text_config")):
        if section.get("is_causal") is False or section.get("use_bidirectional_attention") in (True, "all"):
            raise LoadError("the config's is_causal or use_bidirectional_attention makes this model an encoder")
    if pools(checkpoint):
        return _pooling_spec(checkpoint, options)
    if options.model_impl == "transformers":
        if native_only:
            raise LoadError("--model-impl transformers: that library has no nGPT, which runs only natively")
        return None
    try:
        return describe(checkpoint.config)
    except NotNative as reason:
        if native_only or options.model_impl == "native":
            raise
        logger.info("Running transformers' model code, since %s", reason)
        return None


def _pooling_spec(checkpoint: Checkpoint, options: EngineOptions) -> DecoderSpec:
    if options.model_impl == "transformers":
        raise LoadError("--model-impl transformers: a model that embeds or scores runs only natively")
    config = Config(checkpoint.config)
    encoder = ENCODERS.get(config.get("model_type"))
    try:
        spec = encoder(config) if encoder else describe(checkpoint.config)
    except NotNative as reason:
        raise LoadError(f"{reason}. Only {', '.join(ENCODERS)} and the native decoders embed or score") from None
    pooling = read_pooling(checkpoint)
    if pooling.scores and not encoder:
        raise LoadError(f"a classifier on a decoder is not implemented: only {', '.join(ENCODERS)} score pairs")
    if pooling.scores and (labels := len(config.section("id2label").values) or config.size("num_labels", 2)) != 1:
        raise LoadError(f"this classifier has {labels} labels, and only one with a single score is implemented")
    return replace(spec, pooling=replace(pooling, width=spec.width * len(pooling.modes)))


def load_as(
    spec: DecoderSpec | None,
    checkpoint: Checkpoint,
    ops: Backend,
    options: EngineOptions,
    modules: Callable[..., Modules] = Modules,
    predictor: bool = False,
) -> Model:
    if predictor and (spec is None or spec.mtp_block is None):
        raise LoadError("multi-token prediction is implemented for native Qwen3.5, Qwen3-Next, GLM and DeepSeek only")
    if checkpoint.config["model_type"].startswith("gemma") and ops.dtype == torch.float16:
        raise LoadError("Gemma's activations overflow float16; use --dtype bfloat16 or float32")
    if not checkpoint.downloaded:
        _refuse_by_config(spec, checkpoint, ops, options)
    weights = open_weights(checkpoint, ops, options)
    model: Model
    if spec is None:
        from paley.models.fallback import load_fallback  # importing transformers takes seconds

        model = load_fallback(checkpoint.config, weights, ops, options)
    elif isinstance(spec, EncoderSpec):
        model = Encoder(modules(spec, weights, ops, options.max_model_len), spec)
    elif spec.pooling:
        model = HeadlessDecoder(modules(spec, weights, ops, options.max_model_len))
    else:
        model = Decoder(modules(spec, weights, ops, options.max_model_len), predictor)
    if spec and spec.pooling and not options.max_model_len:
        model.max_length = min(model.max_length, spec.pooling.max_length or model.max_length)
    if checkpoint.container is containers.NGPT:
        model.sampled_vocab_size = tokens_with_text(checkpoint)
    model.matrices = weights.tally.groups()
    checkpoint.require_unchanged()
    return model


def _refuse_by_config(spec: DecoderSpec | None, checkpoint: Checkpoint, ops: Backend, options: EngineOptions) -> None:
    """What would be refused whatever the tensors are should not cost a download."""
    open_weights(checkpoint, ops, replace(options, load_format="dummy", quantization=None))
    if spec is None:
        from paley.models.fallback import library

        library.model_class(checkpoint.config)
