"""What the routes have in common."""

import time
from abc import abstractmethod
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request

from paley.messages import Logprob, Task
from paley_server.api.encoding import Json, dumps
from paley_server.api.reply import Writer, new_id
from paley_server.pipeline.generation import Job
from paley_server.pipeline.reader import Piece
from paley_server.pipeline.service import Service
from paley_server.pipeline.services import Services
from paley_server.protocol.bodies import JsonRoute
from paley_server.protocol.common import GenerationRequest, StreamOptions
from paley_server.protocol.errors import openai_error
from paley_server.protocol.replies import ErrorReply

DONE = "data: [DONE]\n\n"


async def _services(request: Request) -> Services:
    return request.app.state.services


def _chosen_for(task: Task) -> Any:
    async def chosen(request: Request) -> Service:
        """The model that the request names. `JsonRoute` has read and checked a body by now."""
        name = (await request.json()).model if request.method == "POST" else request.query_params.get("model")
        return (await _services(request)).named(name, task)

    return Depends(chosen)


AllServed = Annotated[Services, Depends(_services)]
Served = Annotated[Service, _chosen_for("generate")]
ServedToEmbed = Annotated[Service, _chosen_for("embed")]
ServedToScore = Annotated[Service, _chosen_for("score")]


def new_router(tag: str, error: type = ErrorReply) -> APIRouter:
    failures: dict[int | str, Json] = {
        "4XX": {"model": error, "description": "The request is at fault, and would fail again."},
        "5XX": {"model": error, "description": "503: not ready or overloaded, so try again. 500: the server's fault."},
    }
    return APIRouter(route_class=JsonRoute, tags=[tag], responses=failures)


def streamable(shape: type) -> dict[int | str, Any]:
    """For OpenAPI: a reply that is `shape`, or with `stream` a series of events."""
    fields = {"event": {"type": "string"}, "data": {"type": "string", "description": "JSON, or `[DONE]`"}}
    content = {"text/event-stream": {"schema": {"type": "object", "properties": fields, "required": ["data"]}}}
    return {200: {"model": shape, "content": content, "description": "The answer, or its events with `stream`."}}


class ChunkWriter(Writer):
    """The envelope, usage and stream framing of completions and chats."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: GenerationRequest, job: Job) -> None:
        super().__init__(job)
        self._tokenizer = service.tokenizer
        self._with_logprobs = job.params.logprobs is not None
        self._with_ids = bool(request.return_token_ids)
        self._prompt_logprobs = request.prompt_logprobs
        self._tokens_as_ids = request.return_tokens_as_token_ids
        self.verbose = self._with_logprobs or self._with_ids or self._prompt_logprobs is not None
        self._with_metrics = service.settings.enable_per_request_metrics and len(self.generation.readers) == 1
        options = request.stream_options or StreamOptions()
        forced = service.settings.enable_force_include_usage
        self._last_usage = forced or options.include_usage
        self._running_usage = forced or options.continuous_usage_stats
        self._envelope = {
            "id": new_id(self.id_prefix),
            "created": int(time.time()),
            "model": service.model_name(request.model),
        }
        self._chunk_head = "data: " + dumps(self._envelope | {"object": self.chunk_object})[:-1] + ',"choices":'

    @abstractmethod
    def delta(self, piece: Piece) -> Json | None:
        """The choice of a chunk, or None if the piece has nothing to tell."""

    def events(self, piece: Piece) -> str:
        delta = self.delta(piece)
        return self._chunk(delta, {}) if delta else ""

    def closing(self) -> str:
        return self._chunk(None, self._totals()) + DONE if self._last_usage else DONE

    def failure(self, message: str, status: int) -> str:
        return f"data: {dumps(openai_error(status, message))}\n\n{DONE}"

    def whole(self, choices: list[str]) -> list[str]:
        head = dumps(self._envelope | {"object": self.whole_object})[:-1] + ',"choices":['
        tail = "]," + self.encode(self._totals() | self.about_prompt())[1:]
        return [head, choices[0], *("," + choice for choice in choices[1:]), tail]

    def about_prompt(self) -> Json:
        """What an answer that is not streamed says of the prompt, outside its choices."""
        return {}

    def _chunk(self, choice: Json | None, more: Json) -> str:
        if self._running_usage:
            more = {"usage": self._usage()} | more
        tail = "," + self.encode(more)[1:] if more else "}"
        return f"{self._chunk_head}[{self.encode(choice) if choice else ''}]{tail}\n\n"

    def _token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._tokens_as_ids else self._tokenizer.token_text(token)

    def _scored_prompt(self, prompt: list[int], scores: list[Logprob] | None) -> list[Json | None]:
        """vLLM's `prompt_logprobs`: for each token but the first, itself and the likeliest, by id."""
        scored: list[Json | None] = [None]
        for token, score in zip(prompt[1:], scores or (), strict=False):
            ranks = {id: rank for rank, (id, _) in enumerate(score.top, 1)}
            values = {token: score.value} | dict(score.top[: self._prompt_logprobs])
            entries = {
                str(id): {"logprob": reportable(value), "rank": ranks.get(id), "decoded_token": self._token_name(id)}
                for id, value in values.items()
            }
            scored.append(entries)
        return scored

    def _tells_tokens(self, piece: Piece) -> bool:
        return bool(piece.finish_reason) or self._with_logprobs or self._with_ids

    def _totals(self) -> Json:
        return {"usage": self._usage()} | ({"metrics": self.generation.timings()} if self._with_metrics else {})

    def _usage(self) -> Json:
        generation = self.generation
        usage = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }
        if generation.readers[0].reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": generation.reasoning_tokens}
        return usage


def reportable(logprob: float) -> float:
    """JSON has no infinity and no NaN, and both fail this comparison."""
    return logprob if logprob > -9999.0 else -9999.0
