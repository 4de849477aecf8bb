"""What transformers makes of a config. Only the library's own classes are used, never a checkpoint's code."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from paley.errors import LoadError
from paley.models.context import context_length

# Paley reads the quantization itself, and the others can name code to download.
WITHHELD = ("quantization_config", "compression_config", "auto_map", "attn_implementation", "_attn_implementation")
LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
UNBOUNDED_LENGTH = 4096  # the default context of a model that states no limit, as with ALiBi or recurrence


def model_class(config: Mapping[str, Any]) -> tuple[Any, Any]:
    """The class of the causal language model, and its config object."""
    model_type = config["model_type"]
    if model_type not in CONFIG_MAPPING:
        raise LoadError(
            f"neither Paley nor transformers {transformers.__version__} has the model type {model_type!r}"
            + (", and Paley runs no code from a checkpoint" if "auto_map" in config else "")
        )
    with tempfile.TemporaryDirectory() as folder:  # from a file, AutoConfig also updates old model types and values
        kept = {key: value for key, value in config.items() if key not in WITHHELD}
        (Path(folder) / "config.json").write_text(json.dumps(kept), encoding="utf-8")
        settings = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if settings.is_encoder_decoder or type(settings) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(f"the model type {model_type!r} is not a decoder-only language model")
    chosen = MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
    text_only = chosen.config_class is settings.sub_configs.get("text_config")
    return chosen, settings.get_text_config() if text_only else settings


def fix_context(settings: Any, requested: int | None) -> int:
    """The number of positions to serve. RoPE is set so that it does not change with the longest row of a batch."""
    text = settings.get_text_config(decoder=True)
    limits = [limit for key in LENGTH_KEYS if (limit := getattr(text, key, None) or 0) > 0]
    limit = limits[0] if limits else requested or UNBOUNDED_LENGTH
    top = getattr(text, "rope_parameters", None) or {}
    ropes = [rope for rope in (top, *top.values()) if isinstance(rope, dict)]
    for rope in ropes:
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            limit = max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
    switching = [rope for rope in ropes if rope.get("rope_type") == "longrope"]
    short_length = min((rope["original_max_position_embeddings"] for rope in switching), default=None)
    length = context_length(limit, requested, short_length)
    for rope in switching:
        if length > rope["original_max_position_embeddings"]:
            rope.update({f"short_{key}": rope[f"long_{key}"] for key in ("factor", "mscale") if f"long_{key}" in rope})
    return length


def state_bytes(settings: Any, itemsize: int) -> int:
    """An estimate of what a token takes in the library's cache."""
    text = settings.get_text_config(decoder=True)

    def size(key: str) -> int:
        return text.to_dict().get(text.attribute_map.get(key, key)) or 0  # an attribute that varies by layer raises

    heads = size("num_attention_heads") or 1
    head_size = size("head_dim") or size("hidden_size") // heads
    return 2 * size("num_hidden_layers") * (size("num_key_value_heads") or heads) * head_size * itemsize


@contextmanager
def quiet() -> Iterator[None]:
    """The library's reports would describe stand-in tensors and trial runs."""
    log = transformers.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
