"""Requests to /v1/responses."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from paley_server.protocol.common import TranslatedRequest
from paley_server.protocol.fields import Body, Items, Object, Positive, only_types
from paley_server.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from paley_server.protocol.openai import Effort, ToolName

TextType = Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]


class InputText(Body):
    type: TextType
    text: str


Texts = Items[Annotated[InputText, only_types(get_args(TextType))]]


class InputMessage(Body):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Texts


class PastCall(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class PastCallOutput(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Texts


class PastReasoning(Body):
    type: Literal["reasoning"]
    content: Texts | None = None
    summary: Texts | None = None


InputItem = Annotated[
    InputMessage | PastCall | PastCallOutput | PastReasoning,
    only_types(("message", "function_call", "function_call_output", "reasoning")),
]


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class ChosenFunction(Body):
    type: Literal["function"]
    name: str


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Object | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None


class ResponsesRequest(TranslatedRequest):
    """Stateless: every request carries its whole conversation."""

    refused = ("previous_response_id", "conversation", "background", "prompt", "top_logprobs", "chat_template")

    model: str | None = None
    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=MAX_MESSAGES - 1)]
    instructions: str | None = None
    tools: Items[Annotated[FunctionTool, only_types(("function",))]] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[Literal["reasoning.encrypted_content"]] | None = Field(None, description="Reasoning is plain text.")
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Positive | None = None
    chat_template_kwargs: Object | None = None
    metadata: Object | None = None
