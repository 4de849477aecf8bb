"""What every request's shape is built from."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from paley.errors import InvalidRequest
from paley_server.protocol.limits import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS

# A refused field is let through at the value that turns it off: one of these, or else anything empty, false or zero.
OFF: dict[str, tuple[Any, ...]] = {
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "web_search_options": (),
    "prompt_logprobs": (),
    "json_schema": (),
    "allowed_token_ids": (),
}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # one error is enough, and a million would hold up the event loop
Int = Annotated[int, BeforeValidator(_whole)]  # in JSON, 5.0 is an integer
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
TokenKey = Annotated[int, Field(strict=False)]  # the keys of a JSON object are strings
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES), BeforeValidator(_whole)]
Object = dict[str, Any]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(ge=0, le=1)]
CountOrOff = Annotated[int, Field(ge=-1), BeforeValidator(_whole)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    refused: ClassVar[tuple[str, ...]] = ()  # other servers' fields that would change the output

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: Any) -> Any:
        for name in cls.refused if isinstance(fields, dict) else ():
            value = fields.get(name)
            if value not in (None, *OFF[name]) if name in OFF else value:
                raise InvalidRequest(f"{name} is not supported", name)
        return fields


def only_types(allowed: tuple[str, ...]) -> BeforeValidator:
    """Names a media part or a hosted tool as the cause, which a failed union would not."""

    def check(item: Any) -> Any:
        if isinstance(item, dict) and isinstance(kind := item.get("type"), str) and kind not in allowed:
            raise ValueError(f"the type {kind[:80]!r} is not supported, only {', '.join(allowed)}")
        return item

    return BeforeValidator(check)


def no_images(where: str, kind: str, param: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{where}: the type {kind!r} is not supported, since {reason}", param)


def left_out(kind: str) -> str:
    """What the model reads in place of something that is not text."""
    return f"[The {kind} is left out: this model cannot read it.]"
