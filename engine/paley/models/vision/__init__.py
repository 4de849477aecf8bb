"""Images: transformers' vision tower makes their embeddings, which take the place of some of a prompt's tokens."""

import logging
from collections.abc import Mapping
from typing import Any

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from paley.messages import TEXT_ONLY, ImageFormat
from paley.models.decoder import Decoder
from paley.models.interface import Model
from paley.models.vision.rows import ImageRows
from paley.options import EngineOptions

logger = logging.getLogger(__name__)


def add_vision(model: Model, checkpoint: Checkpoint, options: EngineOptions) -> ImageFormat | str:
    """Sets `model.images`, or else says why the model will read only text."""
    if not checkpoint.config.get("vision_config"):
        return TEXT_ONLY
    if options.language_model_only:
        return "--language-model-only is set"
    from paley.models.vision.tower import Tower  # it imports Pillow

    try:
        format = _format(checkpoint, options)
        if not isinstance(model, Decoder):
            raise LoadError("images need a native model, without --tensor-parallel-size")
        tower = Tower(checkpoint, format, model.ops, options)
        if model.ops.device.type != "cpu":
            tower.load()  # before the KV cache takes what memory is left
    except LoadError as reason:
        logger.warning("Serving only text: %s", reason)
        return str(reason)
    if options.mm_processor_kwargs:
        tower.processor.check(options.mm_processor_kwargs)
    model.images = ImageRows(tower, model)
    return format


def _format(checkpoint: Checkpoint, options: EngineOptions) -> ImageFormat:
    from paley.text.images import PROCESSORS

    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    if (kind := config["model_type"]) not in PROCESSORS:
        raise LoadError(f"images are not implemented for {kind}")
    if options.load_format == "dummy" or not any("vis" in name for name in checkpoint.tensor_names):
        raise LoadError("there are no weights for the vision tower")
    nested = checkpoint.json("processor_config.json").get("image_processor")
    if not (saved := nested or checkpoint.json("preprocessor_config.json")):
        raise LoadError("the checkpoint has no preprocessor_config.json")
    settings = _overlaid(saved, options.mm_processor_kwargs)
    whole_rows = PROCESSORS[kind].whole_rows(config, settings)
    if whole_rows > (options.max_num_batched_tokens or whole_rows):
        raise LoadError(f"an image needs a --max-num-batched-tokens of {whole_rows} or more")
    return ImageFormat(config, settings, whole_rows)


def _overlaid(saved: Any, asked: Any) -> Any:
    if not (isinstance(saved, Mapping) and isinstance(asked, Mapping)):
        return asked
    return {**saved, **{key: _overlaid(saved.get(key), value) for key, value in asked.items()}}
