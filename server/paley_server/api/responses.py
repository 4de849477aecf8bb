"""/v1/responses, with no stored state."""

import itertools
import time
from typing import Any

from fastapi import Response

from paley_server.api.blocks import BlockWriter, as_chat, function_call, function_tool, text_parts
from paley_server.api.reply import Json, Reply, new_id, typed_event
from paley_server.api.shared import Served, new_router, streamable
from paley_server.pipeline.generation import Job
from paley_server.pipeline.parts import Part
from paley_server.protocol.errors import openai_error
from paley_server.protocol.openai import ChatRequest
from paley_server.protocol.replies import ModelResponse
from paley_server.protocol.responses import ChosenFunction, InputMessage, PastCall, PastCallOutput, ResponsesRequest

router = new_router("OpenAI")

NAMES = {"prompt": "input", "messages": "input", "response_format": "text", "max_tokens": "max_output_tokens"}
EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "arguments": "function_call_arguments"}


@router.post("/v1/responses", responses=streamable(ModelResponse))
async def create_response(request: ResponsesRequest, service: Served) -> Response:
    """Answer a conversation in the form of OpenAI's Responses API. Nothing is stored."""
    job = await service.admit(lambda request: service.chat(_chat(request)), request, names=NAMES)
    return Reply(service.client, ResponseWriter(request, service.model_name(request.model), job), request.stream)


def _chat(request: ResponsesRequest) -> ChatRequest:
    choice: Any = request.tool_choice
    if isinstance(choice, ChosenFunction):
        choice = {"type": "function", "function": {"name": choice.name}}
    format = request.text and request.text.format
    return as_chat(
        messages=_messages(request),
        tools=[
            function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in request.tools or ()
        ],
        tool_choice=choice,
        response_format={"type": format.type, "json_schema": {"schema": format.schema_}} if format else None,
        reasoning_effort=request.reasoning and request.reasoning.effort,
        max_tokens=request.max_output_tokens,
        truncate_prompt_tokens=-1 if request.truncation == "auto" else None,
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs=request.chat_template_kwargs,
        **request.sampling(),
    )


def _messages(request: ResponsesRequest) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": request.instructions}] if request.instructions else []
    if isinstance(request.input, str):
        return [*messages, {"role": "user", "content": request.input}]

    def assistant_turn(*taken: str) -> Json:
        """A turn's reasoning, text and calls are separate items, in that order."""
        if not messages or messages[-1]["role"] != "assistant" or any(field in messages[-1] for field in taken):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in request.input:
        if isinstance(item, PastCallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_parts(item.output)})
        elif isinstance(item, PastCall):
            assistant_turn().setdefault("tool_calls", []).append(function_call(item.call_id, item.name, item.arguments))
        elif not isinstance(item, InputMessage):
            text = "".join(part.text for part in item.content or item.summary or ())
            assistant_turn("reasoning", "content", "tool_calls")["reasoning"] = text
        elif item.role == "assistant":
            assistant_turn("content")["content"] = text_parts(item.content)
        else:
            messages.append({"role": item.role, "content": text_parts(item.content)})
    return messages


class ResponseWriter(BlockWriter):
    def __init__(self, request: ResponsesRequest, model: str, job: Job) -> None:
        super().__init__(job)
        self._sequence = itertools.count()
        self._items: list[Json] = []
        self._item_id = ""
        sent = request.model_dump(include={"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True)
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata or {},
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "store": False,
            "temperature": job.params.temperature,
            "top_p": job.params.top_p,
            "text": {"format": {"type": "text"}},
            "tool_choice": "auto",
            "tools": [],
        } | sent

    def opening(self) -> str:
        return "".join(self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def open_block(self, part: Part) -> str:
        self._item_id = new_id({"text": "msg_", "reasoning": "rs_", "arguments": "fc_"}[part.kind])
        item = self._item(part._replace(text=""), "in_progress")
        if part.call:
            return self._event("output_item.added", output_index=len(self._items), item=item)
        added = self._event("output_item.added", output_index=len(self._items), item=item | {"content": []})
        return added + self._event("content_part.added", **self._place(part), part=item["content"][0])

    def extend_block(self, part: Part) -> str:
        return self._text_event(part, "delta", delta=part.text)

    def close_block(self, part: Part, cut: bool) -> str:
        item = self._item(part, "incomplete" if cut else "completed")
        if part.call:
            events = self._text_event(part, "done", name=part.call.name, arguments=part.text)
        else:
            events = self._text_event(part, "done", text=part.text)
            events += self._event("content_part.done", **self._place(part), part=item["content"][0])
        events += self._event("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        return events

    def closing(self) -> str:
        return self._event("completed", response=self.result())

    def failure(self, message: str) -> str:
        failed = self._response | {"status": "failed", "error": {"code": "server_error", "message": message}}
        events = self._event("failed", response=failed)
        # The SDK raises only for an event that has an `error` member.
        error = {"type": "error", "sequence_number": next(self._sequence), "code": "server_error", "message": message}
        return events + typed_event(error | {"param": None} | openai_error(500, message))

    def result(self) -> Json:
        generation, cut = self.generation, self.last.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "output_tokens": generation.completion_tokens,
                "total_tokens": generation.prompt_tokens + generation.completion_tokens,
                "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            },
        }

    def _item(self, part: Part, status: str) -> Json:
        item: Json = {"id": self._item_id, "status": status}
        if call := part.call:
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": part.text}
        content = {"type": EVENTS[part.kind], "text": part.text}
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [content]}
        return item | {"type": "message", "role": "assistant", "content": [content | {"annotations": []}]}

    def _place(self, part: Part) -> Json:
        place = {"item_id": self._item_id, "output_index": len(self._items)}
        return place if part.call else place | {"content_index": 0}

    def _text_event(self, part: Part, stage: str, **fields: Any) -> str:
        if part.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{EVENTS[part.kind]}.{stage}", **self._place(part), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return typed_event({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields})
