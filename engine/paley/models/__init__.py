"""From a checkpoint to a model: a native one where its config allows, else transformers' own on Paley's kernels."""

from pathlib import Path
from typing import Any

from paley import formats, hub
from paley.errors import LoadError
from paley.models import ckpt
from paley.models.architectures import ARCHITECTURES
from paley.models.config import Config, NotNative
from paley.models.decoder import Decoder
from paley.models.interface import Model
from paley.models.ngpt import NormalizedDecoder, NormalizedSpec, ngpt, ngpt_ckpt
from paley.models.spec import DecoderSpec
from paley.options import EngineOptions
from paley_kernels.backend import Backend

NGPT_LAYOUTS = {"ngpt": ngpt, ckpt.MODEL_TYPE: ngpt_ckpt}


def read_config(path: Path) -> dict[str, Any]:
    file = ckpt.find(path)
    return ckpt.read_config(file) if file else hub.read_json(path / "config.json")


def load_model(path: Path, config: dict[str, Any], ops: Backend, options: EngineOptions) -> Model:
    spec = native_spec(Config(config))
    file = ckpt.find(path)
    if file:
        weights = formats.weights_from_tensors(ckpt.read_tensors(file), ops, options)
    else:
        weights = formats.open_weights(path, config, ops, options)
    decoder = NormalizedDecoder if isinstance(spec, NormalizedSpec) else Decoder
    model = decoder(spec, weights, ops, options.max_model_len)
    if file:
        model.sampled_vocab_size = ckpt.tokens_with_text(file, model.vocab_size, options)
    return model


def native_spec(config: Config) -> DecoderSpec:
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise LoadError("the config has no model_type")
    describe = (ARCHITECTURES | NGPT_LAYOUTS).get(model_type)
    if describe is None:
        raise NotNative(f"{model_type} is not a native architecture")
    return describe(config)
