"""Models that put towers for images or sound round a decoder. Given only text, they are that decoder."""

from paley.models.config import Config

TEXT_TYPES = {  # where the inner config may not say
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm4v_moe": "glm4v_moe_text",
    "idefics3": "llama",
    "kimi_k25": "deepseek_v3",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}
FLAT = ("qwen2_vl", "qwen2_5_vl")  # their first configs have the decoder's settings at the top
NOT_CAUSAL = ("paligemma",)  # a prompt's tokens see each other both ways
GENERATING = ("ForConditionalGeneration", "ForCausalLM", "ChatModel")


def text_config(config: Config) -> Config | None:
    """The decoder's settings, if this is a wrapper that generates text."""
    kind = config.get("model_type")
    text = config.section("text_config" if config.get("text_config") else "llm_config")
    if kind in FLAT and not text.values:
        return config.with_values(model_type=TEXT_TYPES[kind])
    if kind == "gemma3":  # unlike the bare model, it does not cap its logits
        text = text.with_values(final_logit_softcapping=None)
    if kind in TEXT_TYPES:
        named = text.get("model_type")
        return text.with_values(model_type=TEXT_TYPES[kind] if named in (None, kind) else named)
    classes = config.items("architectures")
    generates = not classes or any(str(name).endswith(GENERATING) for name in classes)
    return text if generates and kind not in NOT_CAUSAL and not config.flag("is_encoder_decoder") else None
