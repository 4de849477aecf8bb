"""The native families, each by how it differs from Llama. Defaults are those of transformers' config classes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from paley.models.config import Config, NotNative
from paley.models.families import bert, deepseek, gemma, gpt2, gpt_oss, lfm2, llama, mamba, ngpt, qwen
from paley.models.families.wrappers import text_config
from paley.models.spec import DecoderSpec

MODULES = (llama, qwen, gemma, gpt_oss, deepseek, lfm2, mamba, gpt2)
FAMILIES = {family.__name__: family for module in MODULES for family in module.FAMILIES}  # by model_type
NATIVE_ONLY = {family.__name__: family for family in ngpt.FAMILIES}  # transformers has none of these
ENCODERS: dict[str, Callable[[Config], DecoderSpec]] = {
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.xlm_roberta,
}
ALIASES = {"kimi_k2": deepseek.deepseek_v3}


def describe(values: Mapping[str, Any]) -> DecoderSpec:
    config, families = Config(values), FAMILIES | NATIVE_ONLY | ALIASES
    if family := families.get(values["model_type"]):
        return family(config)
    text = text_config(config)
    if text is None or not (family := families.get(str(text.get("model_type")))):
        raise NotNative(f"{values['model_type']} is not a native architecture")
    spec = family(text)
    # transformers 4 left the setting out where it was true, and read the inner one. A stored head wins anyway.
    tied = config.with_defaults(tie_word_embeddings=True).flag("tie_word_embeddings") or spec.tied
    return replace(spec, tied=tied, wrapped=True)
