"""Brings a saved config into one form: all that tools write elsewhere, and the user's overrides, go into it."""

from collections.abc import Mapping
from typing import Any

from paley.errors import LoadError

# Where GPTQ's, AWQ's and ModelOpt's tools kept their settings before config.json had a place for them.
SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
ROPE_BASICS = ("rope_theta", "partial_rotary_factor")  # version 5 of transformers moved these into the section


def complete(
    saved: Mapping[str, Any], side_files: Mapping[str, Mapping[str, Any]], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    config = _overridden(saved, overrides)
    nested = None
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = dict(config["text_config"])
        nested = config["text_config"].pop("quantization_config", None)
    stated = config.get("quantization_config") or config.get("compression_config") or "quantization_config" in overrides
    if not stated and (quantization := nested or _from_side_files(side_files)):
        config["quantization_config"] = quantization
    return config


def _from_side_files(files: Mapping[str, Mapping[str, Any]]) -> dict[str, Any] | None:
    if gptq := files.get("quantize_config.json"):
        return {"quant_method": "gptq", **gptq}
    if (awq := files.get("quant_config.json", {})).get("w_bit"):
        return {"quant_method": "awq", "bits": awq["w_bit"], "group_size": awq.get("q_group_size"), **awq}
    if modelopt := files.get("hf_quant_config.json"):
        if not isinstance(modelopt.get("quantization"), dict):
            raise LoadError("hf_quant_config.json has no object named quantization")
        return {"quant_method": "modelopt", **modelopt["quantization"]}
    return None


def _overridden(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override takes effect where the setting is read, which in a wrapper is `text_config`."""
    config = dict(saved)
    text = saved.get("text_config")
    for key, value in overrides.items():
        is_model = key.endswith("_config") and key != "quantization_config" and isinstance(saved.get(key), dict)
        if is_model and isinstance(value, Mapping):
            config[key] = _overridden(config[key], value)
            continue
        if isinstance(text, dict) and key != "model_type" and (key in text or key not in saved):
            config["text_config"] = _overridden(config["text_config"], {key: value})
        _set(config, key, value)
    return config


def _set(config: dict[str, Any], key: str, value: Any) -> None:
    """RoPE's settings have two spellings, and an override in one must not lose to what is saved in the other."""
    section = next((name for name in ROPE_SECTIONS if isinstance(config.get(name), dict)), None)
    rope = config[section] if section else {}
    by_layer_type = "full_attention" in rope
    old = rope["full_attention"] if by_layer_type else rope
    if key in ROPE_SECTIONS and isinstance(value, Mapping | None) and "full_attention" not in (value or {}):
        new = {name: old[name] for name in ROPE_BASICS if name in old} | dict(value or {})
        section = section or key
    elif key in ROPE_BASICS and section and key in old:
        new = old | {key: value}
    else:
        config[key] = value
        return
    config[section] = rope | {"full_attention": new} if by_layer_type else new or None
