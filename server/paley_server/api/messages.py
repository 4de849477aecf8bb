"""/v1/messages: Anthropic's form of a chat."""

import re
from itertools import groupby
from typing import Any

from fastapi import Response

from paley.errors import InvalidRequest
from paley_server.api.blocks import (
    BlockWriter,
    arguments_object,
    as_chat,
    content_parts,
    function_call,
    function_tool,
    named_tool,
)
from paley_server.api.encoding import Json, typed_event
from paley_server.api.reply import Reply, new_id
from paley_server.api.shared import Served, new_router, streamable
from paley_server.pipeline.generation import Job
from paley_server.pipeline.parts import Part
from paley_server.protocol.anthropic import (
    Attachment,
    Block,
    CountTokensRequest,
    MessagesRequest,
    Thought,
    ToolReference,
    ToolResult,
    ToolUse,
)
from paley_server.protocol.errors import anthropic_error
from paley_server.protocol.fields import no_images
from paley_server.protocol.openai import ChatRequest, TextPart
from paley_server.protocol.replies import AnthropicErrorReply, AnthropicMessage, TokenCount

router = new_router("Anthropic", AnthropicErrorReply)

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
# Claude Code opens its prompt with this line. It changes between requests, so nothing after it could be cached.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
FAILED = "Error: the tool call failed."
PINGS_IN_A_ROW = 12  # two minutes


@router.post("/v1/messages", responses=streamable(AnthropicMessage))
async def create_message(request: MessagesRequest, service: Served) -> Response:
    """Answer a conversation. A last message from the assistant is continued."""
    sampling = request.sampling() | {"max_tokens": request.max_tokens, "stop": request.stop_sequences}
    try:
        job = await service.admit(lambda request: service.chat(_chat(request, service.text_only, **sampling)), request)
    except InvalidRequest as error:
        if error.code == "context_length_exceeded":  # Claude Code knows this by Anthropic's words, and compacts
            raise InvalidRequest(f"prompt is too long: {error}", error.param, error.code) from None
        raise
    return Reply(
        service.client, MessageWriter(service.model_name(request.model), job, _thinks(request)), request.stream
    )


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: CountTokensRequest, service: Served) -> TokenCount:
    """The length of the prompt that /v1/messages would use."""
    tokens = await service.off_loop(lambda request: service.chat_tokens(_chat(request, service.text_only)), request)
    return {"input_tokens": len(tokens)}


def _thinks(request: CountTokensRequest) -> bool:
    if request.thinking:
        return request.thinking.type != "disabled"
    return (request.chat_template_kwargs or {}).get("enable_thinking") is True


def _chat(request: CountTokensRequest, text_only: str | None, **sampling: Any) -> ChatRequest:
    if text_only and any(turn.has_own("image") for turn in request.messages):
        raise no_images("messages", "image", "messages", text_only)
    messages = _system(request.system)
    for role, turns in groupby(request.messages, lambda turn: turn.role):  # turns of one role in a row count as one
        messages += _messages(role, [block for turn in turns for block in turn.blocks()], text_only)
    choice, output = request.tool_choice, request.output_config
    format = (output and output.format) or request.output_format
    thinks = _thinks(request)
    return as_chat(
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant",
        tools=_tools(request),
        tool_choice=choice and {"any": "required", "tool": named_tool(choice.name)}.get(choice.type, choice.type),
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
        response_format={"type": "json_schema", "json_schema": {"schema": format.schema_}} if format else None,
        reasoning_effort=output.effort if output and thinks else None,
        thinking_token_budget=request.thinking and request.thinking.budget_tokens,
        chat_template_kwargs={"enable_thinking": thinks} | (request.chat_template_kwargs or {}),
        **sampling,
    )


def _system(system: str | list[TextPart] | None) -> list[Json]:
    texts = [system] if isinstance(system, str) else [part.text for part in system or ()]
    parts = [{"type": "text", "text": kept} for text in texts if (kept := BILLING_LINE.sub("", text))]
    return [{"role": "system", "content": parts}] if parts else []


def _tools(request: CountTokensRequest) -> list[Json]:
    """A deferred tool is shown once something has named it."""
    named = {request.tool_choice and request.tool_choice.name}
    for block in (block for turn in request.messages for block in turn.blocks()):
        if isinstance(block, ToolUse):
            named.add(block.name)
        elif isinstance(block, ToolResult) and isinstance(block.content, list):
            named.update(part.tool_name for part in block.content if isinstance(part, ToolReference))
    return [
        function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
        for tool in request.tools or ()
        if not tool.defer_loading or tool.name in named
    ]


def _messages(role: str, blocks: list[Block], text_only: str | None) -> list[Json]:
    """Each tool result is a message of its own, before the rest of its turn."""
    results = [_result(block, text_only) for block in blocks if isinstance(block, ToolResult)]
    rest = {
        "role": role,
        "content": content_parts([block for block in blocks if isinstance(block, TextPart | Attachment)], text_only),
        "reasoning": "".join(block.thinking or "" for block in blocks if isinstance(block, Thought)),
        "tool_calls": [
            function_call(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUse)
        ],
    }
    return results if results and len(results) == len(blocks) else [*results, rest]


def _result(block: ToolResult, text_only: str | None) -> Json:
    parts = [TextPart(type="text", text=block.content)] if isinstance(block.content, str) else block.content or []
    if block.is_error:
        parts = [TextPart(type="text", text=FAILED), *parts]
    has_image = not text_only and any(part.type == "image" for part in parts)
    content = content_parts(parts, text_only) if has_image else "\n".join(part.text for part in parts)
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


class MessageWriter(BlockWriter):
    def __init__(self, model: str, job: Job, with_reasoning: bool) -> None:
        super().__init__(job, with_reasoning)
        self._blocks: list[Json] = []
        self._keep_alives = 0
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def opening(self) -> str:
        return typed_event({"type": "message_start", "message": self.result()})

    def keep_alive(self) -> str:
        """Claude Code gives up after ten minutes of nothing but pings, and a prefill on a CPU can take longer."""
        self._keep_alives += 1
        if self._open or self._keep_alives % (PINGS_IN_A_ROW + 1):
            return typed_event({"type": "ping"})
        return typed_event({"type": "message_delta", "delta": self._ending(), "usage": {"output_tokens": 0}})

    def open_block(self, part: Part) -> str:
        return self._event("content_block_start", content_block=_block(part._replace(text="")))

    def extend_block(self, part: Part) -> str:
        kind, key = DELTAS[part.kind]
        return self._event("content_block_delta", delta={"type": kind, key: part.text})

    def close_block(self, part: Part, cut: bool) -> str:
        event = self._event("content_block_stop")
        self._blocks.append(_block(part))
        return event

    def closing(self) -> str:
        delta = typed_event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        return delta + typed_event({"type": "message_stop"})

    def failure(self, message: str, status: int) -> str:
        return typed_event(anthropic_error(status, message))

    def result(self) -> Json:
        return self._head | {"content": self._blocks, "usage": self._usage()} | self._ending()

    def _ending(self) -> Json:
        reason, stop = self.last.finish_reason, self.last.stop
        if reason == "stop" and stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": reason and STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """The three kinds of input add up to the prompt."""
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens,
        }

    def _event(self, kind: str, **fields: Any) -> str:
        return typed_event({"type": kind, "index": len(self._blocks), **fields})


def _block(part: Part) -> Json:
    if call := part.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_object(part.text)}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}
