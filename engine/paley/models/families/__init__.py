"""The native families, each by how it differs from Llama. Defaults are those of transformers' config classes."""

from collections.abc import Mapping
from typing import Any

from paley.models.config import Config, NotNative
from paley.models.families import gemma, gpt2, llama, ngpt, qwen
from paley.models.spec import DecoderSpec

FAMILIES = {family.__name__: family for module in (llama, qwen, gemma, gpt2) for family in module.FAMILIES}
NATIVE_ONLY = {family.__name__: family for family in ngpt.FAMILIES}  # transformers has none of these


def describe(config: Mapping[str, Any]) -> DecoderSpec:
    family = (FAMILIES | NATIVE_ONLY).get(config["model_type"])
    if family is None:
        raise NotNative(f"{config['model_type']} is not a native architecture")
    return family(Config(config))
