"""Requests to /v1/messages."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from paley_server.protocol.common import TranslatedRequest
from paley_server.protocol.fields import Body, Count, Items, Object, Positive, Stops, only_types
from paley_server.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from paley_server.protocol.openai import Effort, TextPart, TextParts, ToolName


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | TextParts | None = None


class Thought(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None


Block = Annotated[
    TextPart | ToolUse | ToolResult | Thought,
    only_types(("text", "tool_use", "tool_result", "thinking", "redacted_thinking")),
]


class Turn(Body):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]


class ClientTool(Body):
    type: Literal["custom"] | None = None
    name: ToolName
    description: str | None = None
    input_schema: Object
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class OutputOptions(Body):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountTokensRequest(Body):
    refused: ClassVar[tuple[str, ...]] = ("mcp_servers", "container", "chat_template")

    model: str | None = None
    messages: Items[Turn] = Field(min_length=1, max_length=MAX_MESSAGES - 1)
    system: str | TextParts | None = None
    tools: Items[Annotated[ClientTool, only_types(("custom",))]] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: OutputFormat | None = Field(None, description="The older name of `output_config.format`.")
    chat_template_kwargs: Object | None = None


class MessagesRequest(CountTokensRequest, TranslatedRequest):
    max_tokens: Positive
    stop_sequences: Stops | None = None
