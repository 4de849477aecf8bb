"""/v1/chat/completions."""

from fastapi import Response

from paley.messages import Logprob
from paley_server.api.encoding import Json
from paley_server.api.reply import Reply
from paley_server.api.shared import ChunkWriter, Served, new_router, reportable, streamable
from paley_server.pipeline.generation import Job
from paley_server.pipeline.parts import Call
from paley_server.pipeline.reader import Piece
from paley_server.pipeline.service import Service
from paley_server.protocol.openai import ChatRequest
from paley_server.protocol.replies import ChatCompletion

router = new_router("OpenAI")

ROLE = {"role": "assistant", "content": ""}


@router.post("/v1/chat/completions", responses=streamable(ChatCompletion))
async def create_chat_completion(request: ChatRequest, service: Served) -> Response:
    """Answer a conversation, with text, reasoning or tool calls."""
    job = await service.admit(service.chat, request, aliases={"prompt": "messages"})
    return Reply(service.client, ChatWriter(service, request, job), request.stream)


class ChatWriter(ChunkWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest, job: Job) -> None:
        super().__init__(service, request, job)
        self._with_reasoning = request.include_reasoning is not False
        self._with_prompt_text = bool(request.return_prompt_text)
        self.verbose |= self._with_prompt_text
        self._prompt_scores: list[Logprob] | None = None
        self._silent = self.generation.readers[0].text.decoder.silent
        self._announced: set[Call] = set()

    def events(self, piece: Piece) -> str:
        if not piece.first:
            return super().events(piece)
        # The role has a chunk of its own, because the SDK counts a first chunk's logprobs twice.
        # It waits for the first token, because load tests take the first chunk for the time to that token.
        role = {"index": piece.index, "delta": ROLE, "logprobs": None, "finish_reason": None}
        self._prompt_scores = piece.prompt_logprobs
        about_prompt = self.about_prompt() if piece.index == 0 else self._prompt_ids()
        return self._chunk(role, about_prompt) + super().events(piece)

    def delta(self, piece: Piece) -> Json | None:
        delta = self._fields(piece)
        return self._choice(piece, "delta", delta) if delta or self._tells_tokens(piece) else None

    def choice(self, answer: Piece) -> Json:
        self._prompt_scores = answer.prompt_logprobs
        fields = self._fields(answer)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in fields else ""} | fields
        return self._choice(answer, "message", message)

    def about_prompt(self) -> Json:
        (prompt,) = self.generation.job.prompts
        fields = self._prompt_ids()
        if self._with_prompt_text:
            fields["prompt_text"] = self._tokenizer.decode(prompt)
        if self._prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._scored_prompt(prompt, self._prompt_scores)
        return fields

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.generation.job.prompts[0]} if self._with_ids else {}

    def _fields(self, piece: Piece) -> Json:
        fields: Json = {}
        for kind, text, call in piece.parts:
            if call:
                fields.setdefault("tool_calls", []).append(self._call(call, text))
            elif kind == "text":
                fields["content"] = fields.get("content", "") + text
            elif self._with_reasoning:
                fields["reasoning"] = fields["reasoning_content"] = fields.get("reasoning", "") + text
        return fields

    def _call(self, call: Call, arguments: str) -> Json:
        # Clients join whatever is repeated, so the id and the name are sent once.
        if call in self._announced:
            return {"index": call.position, "function": {"arguments": arguments}}
        self._announced.add(call)
        function = {"name": call.name, "arguments": arguments}
        return {"index": call.position, "id": call.id, "type": "function", "function": function}

    def _choice(self, piece: Piece, key: str, fields: Json) -> Json:
        choice = {"index": piece.index, key: fields, "logprobs": None, "finish_reason": piece.finish_reason}
        if self._with_logprobs:
            content = [
                self._logprob(token, value) | {"top_logprobs": [self._logprob(*pair) for pair in top]}
                for token, (value, top) in zip(piece.tokens, piece.logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": content}
        if self._with_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _logprob(self, token: int, value: float) -> Json:
        """A token that adds nothing to the text has no bytes, so that the bytes join to the text."""
        spelled = [] if token in self._silent else list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": reportable(value), "bytes": spelled}
