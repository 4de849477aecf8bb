"""/v1/responses, with no stored state."""

import itertools
import time
from typing import Any

from fastapi import Response

from paley_server.api.blocks import BlockWriter, arguments_object
from paley_server.api.encoding import Json, typed_event
from paley_server.api.reply import Reply, new_id
from paley_server.api.response_input import Target, Toolbox, to_chat
from paley_server.api.shared import Served, new_router, streamable
from paley_server.pipeline.generation import Job
from paley_server.pipeline.parts import Call, Part
from paley_server.protocol.errors import openai_error
from paley_server.protocol.replies import ModelResponse
from paley_server.protocol.responses import ResponsesRequest

router = new_router("OpenAI")

ALIASES = {"prompt": "input", "messages": "input", "response_format": "text", "max_tokens": "max_output_tokens"}
EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "arguments": "function_call_arguments"}


@router.post("/v1/responses", responses=streamable(ModelResponse))
async def create_response(request: ResponsesRequest, service: Served) -> Response:
    """Answer a conversation in the form of OpenAI's Responses API. Nothing is stored."""
    toolbox = Toolbox()

    def prepare(request: ResponsesRequest) -> Job:
        chat = to_chat(request, toolbox, service.text_only)
        return service.chat(chat, drop_messages=request.truncation == "auto")

    job = await service.admit(prepare, request, ALIASES)
    writer = ResponseWriter(request, service.model_name(request.model), job, toolbox.targets)
    return Reply(service.client, writer, request.stream)


class ResponseWriter(BlockWriter):
    def __init__(self, request: ResponsesRequest, model: str, job: Job, targets: dict[str, Target]) -> None:
        super().__init__(job)
        self._targets = targets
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

    def keep_alive(self) -> str:
        """Codex's idle timer counts events and not comments."""
        return self._event("in_progress", response=self._response)

    def open_block(self, part: Part) -> str:
        self._item_id = new_id({"text": "msg_", "reasoning": "rs_", "arguments": "fc_"}[part.kind])
        item = self._item(part._replace(text=""), "in_progress")
        if part.call:
            return self._event("output_item.added", output_index=len(self._items), item=item)
        added = self._event("output_item.added", output_index=len(self._items), item=item | {"content": []})
        return added + self._event("content_part.added", **self._place(part), part=item["content"][0])

    def extend_block(self, part: Part) -> str:
        # Other calls are not the arguments' own text, and come whole.
        streamed = not part.call or self._target(part.call).item_type == "function_call"
        return self._text_event(part, "delta", delta=part.text) if streamed else ""

    def close_block(self, part: Part, cut: bool) -> str:
        item = self._item(part, "incomplete" if cut else "completed")
        events = ""
        if item["type"] == "function_call":
            events = self._text_event(part, "done", name=item["name"], arguments=part.text)
        elif item["type"] == "custom_tool_call":
            events = self._event("custom_tool_call_input.delta", **self._place(part), delta=item["input"])
            events += self._event("custom_tool_call_input.done", **self._place(part), input=item["input"])
        elif not part.call:
            events = self._text_event(part, "done", text=part.text)
            events += self._event("content_part.done", **self._place(part), part=item["content"][0])
        events += self._event("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        return events

    def closing(self) -> str:
        response = self.result()
        return self._event(response["status"], response=response)

    def failure(self, message: str, status: int) -> str:
        code = "server_error" if status >= 500 else "invalid_prompt"
        failed = self._response | {"status": "failed", "error": {"code": code, "message": message}}
        events = self._event("failed", response=failed)
        # The SDK raises only for an event that has an `error` member.
        error = {"type": "error", "sequence_number": next(self._sequence), "code": code, "message": message}
        return events + typed_event(error | {"param": None} | openai_error(status, message))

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
        if part.call:
            return item | self._call(part.call, part.text)
        content = {"type": EVENTS[part.kind], "text": part.text}
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [content]}
        return item | {"type": "message", "role": "assistant", "content": [content | {"annotations": []}]}

    def _target(self, call: Call) -> Target:
        return self._targets.get(call.name) or Target("function_call", call.name)

    def _call(self, call: Call, arguments: str) -> Json:
        target = self._target(call)
        item = {"type": target.item_type, "call_id": call.id}
        if target.item_type == "tool_search_call":
            return item | {"execution": "client", "arguments": arguments_object(arguments)}
        item |= {"name": target.name} | ({"namespace": target.namespace} if target.namespace else {})
        if target.item_type == "function_call":
            return item | {"arguments": arguments}
        # Arguments of another shape go on as they are, for the tool to say what is wrong with them.
        text = arguments_object(arguments, cut=True).get("input")
        return item | {"input": text if isinstance(text, str) else arguments}

    def _place(self, part: Part) -> Json:
        place = {"item_id": self._item_id, "output_index": len(self._items)}
        return place if part.call else place | {"content_index": 0}

    def _text_event(self, part: Part, stage: str, **fields: Any) -> str:
        if part.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{EVENTS[part.kind]}.{stage}", **self._place(part), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return typed_event({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields})
