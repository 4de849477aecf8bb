"""Requests to /v1/responses."""

from typing import Annotated, Literal, get_args

from pydantic import ConfigDict, Field, field_validator
from pydantic_core import PydanticKnownError

from paley_server.protocol.common import TranslatedRequest
from paley_server.protocol.fields import Body, Items, Object, Positive, left_out, only_types
from paley_server.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from paley_server.protocol.openai import Effort, ToolName

TextType = Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]


class InputText(Body):
    type: TextType
    text: str


Texts = Items[Annotated[InputText, only_types(get_args(TextType))]]


class InputImage(Body):
    refused = ("file_id",)

    type: Literal["input_image"]
    image_url: str


class Attachment(Body):
    """What a tool returned. If the model cannot read it, it gets a note: a refusal would recur with every request."""

    type: Literal["input_image", "input_file", "input_audio", "input_video"]
    image_url: str | None = None

    @property
    def text(self) -> str:
        return left_out(self.type.removeprefix("input_"))


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Body):
    """It takes one text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Items[FunctionTool | CustomTool] = Field(max_length=MAX_TOOLS)


class SearchTool(Body):
    """The client finds more tools, which its answer adds."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: Object | None = None


class HostedTool(Body):
    """Any other, such as `web_search`. The model is not shown it."""

    model_config = ConfigDict(extra="allow")

    type: str

    @field_validator("type")
    @classmethod
    def _is_not_a_faulty_known_one(cls, kind: str) -> str:
        if kind in ("function", "custom", "namespace"):
            raise PydanticKnownError("literal_error", {"expected": "a hosted tool"})
        return kind


Tool = FunctionTool | CustomTool | Namespace | SearchTool | HostedTool
Tools = Annotated[Items[Annotated[Tool, Field(union_mode="left_to_right")]], Field(max_length=MAX_TOOLS)]


class ChosenTool(Body):
    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenTool] = Field(max_length=MAX_TOOLS)


class InputMessage(Body):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Annotated[InputText | InputImage, only_types((*get_args(TextType), "input_image"))]]


class PastCall(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class PastCustomCall(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class PastCallOutput(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Items[InputText | Attachment]


class PastSearch(Body):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Object | str


class AddedTools(Body):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: Tools


class PastReasoning(Body):
    type: Literal["reasoning"]
    content: Texts | None = None
    summary: Texts | None = None


InputItem = Annotated[
    InputMessage | PastCall | PastCustomCall | PastCallOutput | PastSearch | AddedTools | PastReasoning,
    only_types(
        (
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
            "tool_search_call",
            "tool_search_output",
            "additional_tools",
        )
    ),
]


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
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | AllowedTools | ChosenTool | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[str] | None = Field(None, description="Adds nothing: reasoning is plain text.")
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Positive | None = None
    chat_template_kwargs: Object | None = None
    metadata: Object | None = None

    @field_validator("include")
    @classmethod
    def _has_no_logprobs(cls, include: list[str] | None) -> list[str] | None:
        if "message.output_text.logprobs" in (include or ()):
            raise ValueError("logprobs are not supported here; /v1/chat/completions has them")
        return include

    @property
    def has_images(self) -> bool:
        items = [] if isinstance(self.input, str) else self.input
        contents = [item.content for item in items if isinstance(item, InputMessage)]
        outputs = [item.output for item in items if isinstance(item, PastCallOutput)]
        lists = (parts for parts in (*contents, *outputs) if not isinstance(parts, str))
        return any(isinstance(part, InputImage | Attachment) for parts in lists for part in parts)
