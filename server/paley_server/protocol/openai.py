"""Requests to /v1/completions, /v1/chat/completions and the tokenizer."""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from paley.errors import InvalidRequest
from paley_server.protocol.common import GenerationRequest
from paley_server.protocol.fields import Body, Count, Items, Object, only_types
from paley_server.protocol.limits import MAX_MESSAGES, MAX_PROMPTS, MAX_TOOLS

Batch = Field(min_length=1, max_length=MAX_PROMPTS)
Ids = Annotated[Items[int], Field(min_length=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]


class CompletionRequest(GenerationRequest):
    prompt: str | Ids | Annotated[Items[str], Batch] | Annotated[Items[Ids], Batch]
    suffix: str | None = Field(None, description="The text after the gap, for a model that fills in the middle.")
    echo: bool | None = None
    logprobs: Count | None = None

    def prompts(self) -> list[Any]:
        """Each a text or a list of ids."""
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


class TextPart(Body):
    type: Literal["text"]
    text: str


TextParts = Items[Annotated[TextPart, only_types(("text",))]]


class ImageKey(str):
    """Stands for an image among a message's texts. It is random, so no text can spell it."""


class ImageUrl(Body):
    url: str


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str = Field(description="A data URL, or one on a host of `--allowed-media-domains`.")

    _key: ImageKey = PrivateAttr(default_factory=lambda: ImageKey(secrets.token_hex(16)))

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url

    @property
    def text(self) -> ImageKey:
        return self._key


class ThinkingPart(Body):
    thinking: str | TextParts

    def text(self) -> str:
        return self.thinking if isinstance(self.thinking, str) else "".join(part.text for part in self.thinking)


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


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
    content: str | Items[Annotated[TextPart | ImagePart, only_types(("text", "image_url"))]] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_reasoning(cls, fields: Any) -> Any:
        """Mistral's clients send reasoning as parts of the content, and Ollama's as `thinking`."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        reasoning = fields.get("thinking")
        if isinstance(parts := fields.get("content"), list) and any(map(_is_thinking, parts)):
            reasoning = "".join(ThinkingPart.model_validate(part).text() for part in parts if _is_thinking(part))
            fields = fields | {"content": [part for part in parts if not _is_thinking(part)]}
        if isinstance(reasoning, str) and not fields.get("reasoning") and not fields.get("reasoning_content"):
            return fields | {"reasoning": reasoning}
        return fields

    @model_validator(mode="after")
    def _has_images_only_from_outside(self) -> Self:
        if self.role not in ("user", "tool") and self.images():
            raise ValueError("only the user's and tools' messages can have images")
        return self

    def images(self) -> list[ImagePart]:
        return [part for part in self.content if isinstance(part, ImagePart)] if isinstance(self.content, list) else []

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


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Body):
    """Narrows the choice and leaves `tools` as they are, so that the prompt stays in the prefix cache."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Conversation(Body):
    """All that decides the text of a chat's prompt."""

    refused: ClassVar[tuple[str, ...]] = ("chat_template", "functions", "function_call", "mm_processor_kwargs")

    messages: Messages | None = None
    tools: Items[Annotated[Tool, only_types(("function",))]] | None = Field(None, max_length=MAX_TOOLS)
    documents: Items[Object] | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    def images(self) -> list[ImagePart]:
        return [part for message in self.messages or () for part in message.images()]

    @property
    def has_images(self) -> bool:
        return bool(self.images())


class ChatRequest(GenerationRequest, Conversation):
    refused = (*GenerationRequest.refused, *Conversation.refused, "audio", "echo", "suffix", "web_search_options")

    messages: Messages
    modalities: Items[Literal["text"]] | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    thinking_token_budget: Count | None = None
    include_reasoning: bool | None = None
    return_prompt_text: bool | None = None

    def callable_functions(self) -> tuple[list[Function], bool]:
        """The functions that the model may call, and whether it must."""
        functions = [tool.function for tool in self.tools or ()]
        match self.tool_choice:
            case NamedTool() as tool:
                return _named(functions, [tool]), True
            case AllowedTools(allowed_tools=subset):
                functions = _named(functions, subset.tools)
                required = subset.mode == "required"
            case "none":
                return [], False
            case choice:
                required = choice == "required"
        if required and not functions:
            raise InvalidRequest('tool_choice "required" needs tools', "tool_choice")
        return functions, required


def _named(functions: list[Function], tools: list[NamedTool]) -> list[Function]:
    by_name = {function.name: function for function in reversed(functions)}
    try:
        return [by_name[name] for name in dict.fromkeys(tool.function.name for tool in tools)]
    except KeyError as missing:
        raise InvalidRequest(f"tool_choice names {missing!s:.200}, which is not in tools", "tool_choice") from None


class TokenizeRequest(Conversation):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Items[int]
