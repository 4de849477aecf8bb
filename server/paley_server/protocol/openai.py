"""Requests to /v1/completions, /v1/chat/completions and the tokenizer."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, model_validator

from paley_server.protocol.common import Body, Count, GenerationRequest, Items, Object, only_types
from paley_server.protocol.limits import MAX_MESSAGES, MAX_PROMPTS, MAX_TOOLS

Batch = Field(min_length=1, max_length=MAX_PROMPTS)
Ids = Annotated[Items[int], Field(min_length=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]


class CompletionRequest(GenerationRequest):
    refused = (*GenerationRequest.refused, "suffix")

    prompt: str | Ids | Annotated[Items[str], Batch] | Annotated[Items[Ids], Batch]
    echo: bool | None = None
    logprobs: Count | None = None

    def prompts(self) -> list[Any]:
        """Each a text or a list of ids."""
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


class TextPart(Body):
    type: Literal["text"]
    text: str


TextParts = Items[Annotated[TextPart, only_types(("text",))]]


class CalledFunction(Body):
    name: str
    arguments: str | Object | None = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Body):
    refused = ("function_call", "audio")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | TextParts | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    def texts(self) -> list[str]:
        content = self.content or ""
        return [content] if isinstance(content, str) else [part.text for part in content]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None

    _sent: Object = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, fields: Any, validate: Any) -> "Function":
        function = validate(fields)
        if isinstance(fields, dict):
            function._sent = {name: value for name, value in fields.items() if value is not None}
        return function

    def as_sent(self) -> Object:
        """Templates print a tool as JSON, so the order of its keys is part of the prompt."""
        return self._sent


class Tool(Body):
    type: Literal["function"] | None = None
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Conversation(Body):
    """All that decides the text of a chat's prompt."""

    refused: ClassVar[tuple[str, ...]] = ("chat_template", "functions", "function_call")

    messages: Messages | None = None
    tools: Items[Annotated[Tool, only_types(("function",))]] | None = Field(None, max_length=MAX_TOOLS)
    documents: Items[Object] | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None


class ChatRequest(GenerationRequest, Conversation):
    refused = (*GenerationRequest.refused, *Conversation.refused, "audio", "echo", "web_search_options")

    messages: Messages
    modalities: Items[Literal["text"]] | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    thinking_token_budget: Count | None = None
    include_reasoning: bool | None = None


class TokenizeRequest(Conversation):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Items[int]
