"""Requests to /v1/messages."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from paley_server.protocol.common import TranslatedRequest
from paley_server.protocol.fields import Body, Count, Items, Object, Positive, Stops, left_out, only_types
from paley_server.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from paley_server.protocol.openai import Effort, TextPart, TextParts, ToolName


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolReference(Body):
    """What a search for tools found."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class Attachment(Body):
    """If a tool returned one that the model cannot read, it gets a note: a refusal would recur with every request."""

    type: Literal["image", "document"]
    source: Object | None = None

    @property
    def text(self) -> str:
        source = self.source or {}
        return str(source.get("data", "")) if source.get("type") == "text" else left_out(self.type)

    @property
    def image_url(self) -> str | None:
        if self.type != "image":
            return None
        source = self.source or {}
        return f"data:;base64,{source.get('data')}" if source.get("type") == "base64" else str(source.get("url"))


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[TextPart | ToolReference | Attachment] | None = None
    is_error: bool | None = None


class Thought(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None


Block = Annotated[
    TextPart | ToolUse | ToolResult | Thought | Attachment,
    only_types(("text", "tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")),
]


class Turn(Body):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]

    @model_validator(mode="after")
    def _has_no_document_of_its_own(self) -> Self:
        if self.has_own("document"):
            raise ValueError("the type 'document' is not supported, only text and image")
        return self

    def has_own(self, kind: str) -> bool:
        """Claude Code puts a file that a tool read beside the tool's result."""
        kinds = {block.type for block in self.blocks()}
        return kind in kinds and "tool_result" not in kinds

    def blocks(self) -> list[Block]:
        return [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class ClientTool(Body):
    type: Literal["custom"] | None = None
    name: ToolName
    description: str | None = None
    input_schema: Object
    strict: bool | None = None
    defer_loading: bool | None = Field(None, description="Left out until a `tool_reference` names it.")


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

    @property
    def has_images(self) -> bool:
        blocks = [block for turn in self.messages for block in turn.blocks()]
        results = [block.content for block in blocks if isinstance(block, ToolResult)]
        return any(part.type == "image" for parts in (blocks, *results) if isinstance(parts, list) for part in parts)


class MessagesRequest(CountTokensRequest, TranslatedRequest):
    max_tokens: Positive
    stop_sequences: Stops | None = None
