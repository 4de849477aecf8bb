"""Requests to /infill, llama.cpp's route for filling in the middle."""

from pydantic import Field

from paley_server.protocol.common import GenerationRequest
from paley_server.protocol.fields import Body, Items
from paley_server.protocol.limits import MAX_INFILL_FILES


class ExtraFile(Body):
    filename: str | None = None
    text: str


class InfillRequest(GenerationRequest):
    refused = (*GenerationRequest.refused, "prompt_logprobs", "logprobs", "truncate_prompt_tokens", "n_cmpl")

    input_prefix: str | None = None
    input_suffix: str | None = None
    input_extra: Items[ExtraFile] | None = Field(None, max_length=MAX_INFILL_FILES, description="The nearest last.")
    prompt: str | None = Field(None, description="Follows `input_prefix`.")
    n: int | None = Field(None, ge=1, le=1)
    return_tokens: bool | None = None
