"""/v1/messages: Anthropic's form of a chat."""

from contextlib import suppress
from typing import Any

from fastapi import Response

from paley.errors import InvalidRequest
from paley_server.api.blocks import BlockWriter, as_chat, function_call, function_tool, text_parts
from paley_server.api.reply import Json, Reply, new_id, typed_event
from paley_server.api.shared import Served, new_router, streamable
from paley_server.pipeline.generation import Job
from paley_server.pipeline.parts import Part
from paley_server.protocol.anthropic import CountTokensRequest, MessagesRequest, Thought, ToolResult, ToolUse, Turn
from paley_server.protocol.bodies import parse_json
from paley_server.protocol.errors import anthropic_error
from paley_server.protocol.openai import ChatRequest, TextPart
from paley_server.protocol.replies import AnthropicErrorReply, AnthropicMessage, TokenCount

router = new_router("Anthropic", AnthropicErrorReply)

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages", responses=streamable(AnthropicMessage))
async def create_message(request: MessagesRequest, service: Served) -> Response:
    """Answer a conversation. A last message from the assistant is continued."""
    sampling = request.sampling() | {"max_tokens": request.max_tokens, "stop": request.stop_sequences}
    job = await service.admit(lambda request: service.chat(_chat(request, **sampling)), request)
    return Reply(service.client, MessageWriter(service.model_name(request.model), job), request.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: CountTokensRequest, service: Served) -> TokenCount:
    """The length of the prompt that /v1/messages would use."""
    tokens = await service.off_loop(lambda request: service.chat_tokens(_chat(request)), request)
    return {"input_tokens": len(tokens)}


def _chat(request: CountTokensRequest, **sampling: Any) -> ChatRequest:
    messages = [{"role": "system", "content": text_parts(request.system)}] if request.system else []
    messages += [message for turn in request.messages for message in _messages(turn)]
    choice, thinking, output = request.tool_choice, request.thinking, request.output_config
    named = {"type": "function", "function": {"name": choice and choice.name}}
    format = (output and output.format) or request.output_format
    variables = {"enable_thinking": thinking.type != "disabled"} if thinking else {}
    return as_chat(
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant",
        tools=[
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in request.tools or ()
        ],
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type) if choice else None,
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
        response_format={"type": "json_schema", "json_schema": {"schema": format.schema_}} if format else None,
        reasoning_effort=output and output.effort,
        thinking_token_budget=thinking and thinking.budget_tokens,
        chat_template_kwargs=variables | (request.chat_template_kwargs or {}),
        **sampling,
    )


def _messages(turn: Turn) -> list[Json]:
    """Each tool result is a message of its own, before the rest of its turn."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    blocks = turn.content
    results = [
        {"role": "tool", "tool_call_id": block.tool_use_id, "content": text_parts(block.content)}
        for block in blocks
        if isinstance(block, ToolResult)
    ]
    rest = {
        "role": turn.role,
        "content": text_parts([block for block in blocks if isinstance(block, TextPart)]),
        "reasoning": "".join(block.thinking or "" for block in blocks if isinstance(block, Thought)),
        "tool_calls": [
            function_call(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUse)
        ],
    }
    return results if results and len(results) == len(blocks) else [*results, rest]


class MessageWriter(BlockWriter):
    def __init__(self, model: str, job: Job) -> None:
        super().__init__(job)
        self._blocks: list[Json] = []
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def opening(self) -> str:
        return typed_event({"type": "message_start", "message": self.result()})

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

    def failure(self, message: str) -> str:
        return typed_event(anthropic_error(500, message))

    def result(self) -> Json:
        return self._head | {"content": self._blocks, "usage": self._usage()} | self._ending()

    def _ending(self) -> Json:
        reason, stop = self.last.finish_reason, self.last.stop
        if reason == "stop" and stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": reason and STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        return {"input_tokens": self.generation.prompt_tokens, "output_tokens": self.generation.completion_tokens}

    def _event(self, kind: str, **fields: Any) -> str:
        return typed_event({"type": kind, "index": len(self._blocks), **fields})


def _block(part: Part) -> Json:
    if call := part.call:
        arguments = {}
        with suppress(InvalidRequest):  # cut short, which the stop reason tells
            arguments = parse_json(part.text, "arguments")
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}
