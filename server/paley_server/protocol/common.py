from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from paley.errors import InvalidRequest
from paley_server.protocol.limits import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # one error is enough, and a million would hold up the event loop
Int = Annotated[int, BeforeValidator(_whole)]  # in JSON, 5.0 is an integer
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
TokenKey = Annotated[int, Field(strict=False)]  # the keys of a JSON object are strings
Object = dict[str, Any]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1), BeforeValidator(_whole)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    refused: ClassVar[tuple[str, ...]] = ()  # other servers' fields that would change the output

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: Any) -> Any:
        for name in cls.refused if isinstance(fields, dict) else ():
            if fields.get(name) or (name, fields.get(name)) == ("web_search_options", {}):
                raise InvalidRequest(f"{name} is not supported", name)
        return fields


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Body):
    name: str | None = None
    schema_: Object | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    refused = ("grammar", "structural_tag", "whitespace_pattern")

    json_: Object | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None


class GenerationRequest(Body):
    """What completions and chats share."""

    refused: ClassVar[tuple[str, ...]] = (
        "use_beam_search",
        "allowed_token_ids",
        "bad_words",
        "logits_processors",
        "prompt_embeds",
        "guided_grammar",
        "guided_whitespace_pattern",
        "return_tokens_as_token_ids",
    )

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = Field(None, description="Wins over `max_tokens`.")
    min_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), BeforeValidator(_whole)] | None = None
    best_of: Positive | None = Field(None, description="At most `n`.")
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    logit_bias: Annotated[dict[TokenKey, float], Field(fail_fast=True)] | None = Field(
        None, description="Token ids, written as strings, to values from -100 to 100."
    )
    seed: Int | None = Field(None, description="Signed 64-bit; -1 is none.")
    stop: Stop | Stops | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Int | None = Field(
        None, description="Keep the last so many; -1 cuts only what does not fit."
    )
    prompt_logprobs: None = Field(None, description="Refused: use `echo` with `logprobs` on /v1/completions.")
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    priority: Int | None = Field(None, description="Lower goes first.")


class TranslatedRequest(Body):
    """A request of another API, which becomes a chat. It refuses the chat's fields that it would not pass on."""

    passed_on: ClassVar[set[str]] = {"temperature", "top_p", "top_k", "seed", "ignore_eos", "cache_salt", "priority"}

    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    seed: Int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    priority: Int | None = None
    stream: bool | None = None

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        others = GenerationRequest.model_fields.keys() - cls.model_fields.keys() - {"stream_options"}
        cls.refused = (*cls.refused, *GenerationRequest.refused, *sorted(others))

    def sampling(self) -> Object:
        return self.model_dump(include=self.passed_on)


def only_types(allowed: tuple[str, ...]) -> BeforeValidator:
    """Names a media part or a hosted tool as the cause, which a failed union would not."""

    def check(item: Any) -> Any:
        if isinstance(item, dict) and isinstance(kind := item.get("type"), str) and kind not in allowed:
            raise ValueError(f"the type {kind[:80]!r} is not supported, only {', '.join(allowed)}")
        return item

    return BeforeValidator(check)
