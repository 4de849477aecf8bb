"""The sampling fields, which the APIs share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from paley.params import MOST_STOP_TOKENS
from paley_server.protocol.constraints import Constrained
from paley_server.protocol.constraints import StructuredOutputs as StructuredOutputs
from paley_server.protocol.fields import (
    Body,
    Choices,
    Count,
    CountOrOff,
    Int,
    Items,
    Object,
    Positive,
    Stop,
    Stops,
    Temperature,
    TokenKey,
    TopP,
)
from paley_server.protocol.limits import MAX_BAD_WORDS, MAX_LISTED_IDS


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(Constrained):
    """What completions and chats share."""

    refused: ClassVar[tuple[str, ...]] = (
        # vLLM's
        "use_beam_search",
        "logits_processors",
        "prompt_embeds",
        "guided_whitespace_pattern",
        "logprob_token_ids",
        "repetition_detection",
        # llama.cpp's
        "typical_p",
        "tfs_z",
        "top_n_sigma",
        "mirostat",
        "dynatemp_range",
        "dry_multiplier",
        "xtc_probability",
        "grammar_lazy",
        "grammar_triggers",
        "n_probs",
        "lora",
        # SGLang's
        "stop_regex",
        "custom_logit_processor",
        "lora_path",
        # transformers'
        "suppress_tokens",
        "bad_words_ids",
        "sequence_bias",
        "no_repeat_ngram_size",
        # Anthropic's
        "output_config",
        "output_format",
    )

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = Field(None, description="Wins over `max_tokens`.")
    n_predict: CountOrOff | None = Field(None, description="llama.cpp's `max_tokens`; -1 is no cap.")
    min_tokens: Count | None = None
    n: Choices | None = None
    best_of: Positive | None = Field(None, description="At most `n`.")
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: CountOrOff | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    repeat_penalty: float | None = Field(None, gt=0, description="llama.cpp's `repetition_penalty`.")
    logit_bias: Annotated[dict[TokenKey, float], Field(fail_fast=True)] | None = Field(
        None, description="Token ids, written as strings, to values from -100 to 100."
    )
    allowed_token_ids: Annotated[Items[int], Field(min_length=1, max_length=MAX_LISTED_IDS)] | None = None
    bad_words: Annotated[Items[Stop], Field(max_length=MAX_BAD_WORDS)] | None = None
    seed: Int | None = Field(None, description="Signed 64-bit; -1 is none.")
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=MOST_STOP_TOKENS)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = Field(None, description="The tokenizer alone decides on spaces.")
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Int | None = Field(
        None, description="Keep the last so many; -1 cuts only what does not fit."
    )
    truncation_side: Literal["left", "right"] | None = Field(None, description="`right` keeps the first tokens.")
    prompt_logprobs: Count | None = None
    return_tokens_as_token_ids: bool | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    priority: Int | None = Field(None, description="Lower goes first.")


class TranslatedRequest(Body):
    """A request of another API, which becomes a chat. It refuses the chat's fields that it would not pass on."""

    passed_on: ClassVar[set[str]] = {
        "model",
        "temperature",
        "top_p",
        "top_k",
        "seed",
        "ignore_eos",
        "cache_salt",
        "priority",
    }

    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: CountOrOff | None = None
    seed: Int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    priority: Int | None = None
    stream: bool | None = None

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        others = {*GenerationRequest.model_fields, *GenerationRequest.refused} - {*cls.model_fields, "stream_options"}
        cls.refused = (*cls.refused, *sorted(others))

    def sampling(self) -> Object:
        return self.model_dump(include=self.passed_on)
