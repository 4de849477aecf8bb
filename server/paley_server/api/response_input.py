"""A request to /v1/responses as a chat, and its tools as plain functions."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from paley.errors import InvalidRequest
from paley_server.api.blocks import as_chat, content_parts, function_call, function_tool, named_tool
from paley_server.api.encoding import Json
from paley_server.protocol.fields import no_images
from paley_server.protocol.openai import ChatRequest
from paley_server.protocol.responses import (
    AddedTools,
    AllowedTools,
    ChosenTool,
    CustomTool,
    FunctionTool,
    HostedTool,
    InputImage,
    InputMessage,
    Namespace,
    PastCall,
    PastCallOutput,
    PastCustomCall,
    PastReasoning,
    PastSearch,
    ResponsesRequest,
    SearchTool,
    Tool,
)

SEARCH = "tool_search"
ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Target(NamedTuple):
    """What the client calls a function that the model sees under a flat name."""

    item_type: str  # of a call to it
    name: str
    namespace: str | None = None


class Toolbox:
    """Hosted tools are left out, since nothing here could run them."""

    def __init__(self) -> None:
        self.targets: dict[str, Target] = {}
        self.functions: dict[str, Json] = {}

    def add(self, tool: Tool, namespace: str | None = None, preface: str | None = None) -> None:
        description = "\n\n".join(filter(None, [preface, getattr(tool, "description", None)])) or None
        match tool:
            case Namespace():
                for place, member in enumerate(tool.tools):
                    self.add(member, tool.name, description if place == 0 else None)
            case FunctionTool():
                self._offer(Target("function_call", tool.name, namespace), description, tool.parameters, tool.strict)
            case CustomTool():
                if (format := tool.format) and format.definition:
                    rule = f"`input` must follow this {format.syntax} grammar:\n{format.definition}"
                    description = "\n\n".join(filter(None, [description, rule]))
                self._offer(Target("custom_tool_call", tool.name, namespace), description, ONE_STRING)
            case SearchTool():
                self._offer(Target("tool_search_call", SEARCH), description, tool.parameters)

    def _offer(self, target: Target, description: str | None, schema: Json | None, strict: bool | None = None) -> None:
        name = flat_name(target.name, target.namespace)
        if self.targets.setdefault(name, target) != target:
            raise InvalidRequest(f"two different tools would both be called {name:.200}", "tools")
        self.functions.setdefault(name, function_tool(name, description, schema, strict))

    def choice(self, choice: str | ChosenTool | AllowedTools | None) -> Any:
        if isinstance(choice, AllowedTools):
            tools = [named_tool(name) for tool in choice.tools for name in self._names(tool)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        if isinstance(choice, ChosenTool):
            names = self._names(choice)
            if len(names) != 1:
                message = f"tool_choice demands {choice.type:.80}, which is not one tool that the client runs"
                raise InvalidRequest(message, "tool_choice")
            return named_tool(names[0])
        return choice

    def _names(self, tool: ChosenTool) -> list[str]:
        if tool.type == "namespace":
            return [name for name, target in self.targets.items() if tool.name and target.namespace == tool.name]
        if tool.type == SEARCH:
            return [SEARCH] if SEARCH in self.targets else []
        return [flat_name(tool.name or "", tool.namespace)] if tool.type in ("function", "custom") else []


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def to_chat(request: ResponsesRequest, toolbox: Toolbox, text_only: str | None) -> ChatRequest:
    """Fills `toolbox`."""
    items = [] if isinstance(request.input, str) else request.input
    added = [tool for item in items if isinstance(item, AddedTools) for tool in item.tools]
    for tool in [*(request.tools or ()), *added]:
        toolbox.add(tool)
    format = request.text and request.text.format
    return as_chat(
        messages=_messages(request, text_only),
        tools=list(toolbox.functions.values()),
        tool_choice=toolbox.choice(request.tool_choice),
        response_format={"type": format.type, "json_schema": {"schema": format.schema_}} if format else None,
        reasoning_effort=request.reasoning and request.reasoning.effort,
        max_tokens=request.max_output_tokens,
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs=request.chat_template_kwargs,
        **request.sampling(),
    )


def _messages(request: ResponsesRequest, text_only: str | None) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": request.instructions}] if request.instructions else []
    if isinstance(request.input, str):
        return [*messages, {"role": "user", "content": request.input}]

    def assistant_turn(*taken: str) -> Json:
        """A turn's reasoning, text and calls are separate items, in that order."""
        if not messages or messages[-1]["role"] != "assistant" or any(field in messages[-1] for field in taken):
            messages.append({"role": "assistant"})
        return messages[-1]

    def call(id: str | None, name: str, arguments: str | Json) -> None:
        assistant_turn().setdefault("tool_calls", []).append(function_call(id, name, arguments))

    def parts(content: Any) -> str | list[Json]:
        if text_only and isinstance(content, list) and any(isinstance(part, InputImage) for part in content):
            raise no_images("input", "input_image", "input", text_only)
        return content_parts(content, text_only)

    for item in request.input:
        match item:
            case PastCall():
                call(item.call_id, flat_name(item.name, item.namespace), item.arguments)
            case PastCustomCall():
                call(item.call_id, flat_name(item.name, item.namespace), {"input": item.input})
            case PastSearch():
                call(item.call_id, SEARCH, item.arguments)
            case PastCallOutput():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts(item.output)})
            case AddedTools(type="tool_search_output"):
                found = f"These tools can now be called: {json.dumps(list(_flat_names(item.tools)))}"
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": found})
            case PastReasoning():
                text = "".join(part.text for part in item.content or item.summary or ())
                assistant_turn("reasoning", "content", "tool_calls")["reasoning"] = text
            case InputMessage(role="assistant"):
                assistant_turn("content")["content"] = parts(item.content)
            case InputMessage():
                messages.append({"role": item.role, "content": parts(item.content)})
    return messages


def _flat_names(tools: Iterable[Tool], namespace: str | None = None) -> Iterable[str]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from _flat_names(tool.tools, tool.name)
        elif not isinstance(tool, HostedTool | SearchTool):
            yield flat_name(tool.name, namespace)
