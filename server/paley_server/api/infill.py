"""/infill, as editors ask it of llama.cpp's server."""

from fastapi import Response

from paley_server.api.encoding import Json, dumps
from paley_server.api.reply import Reply, Writer
from paley_server.api.shared import Served, new_router, streamable
from paley_server.pipeline.generation import Job
from paley_server.pipeline.reader import Piece
from paley_server.protocol.errors import openai_error
from paley_server.protocol.infill import InfillRequest
from paley_server.protocol.replies import Infill

router = new_router("llama.cpp")


@router.post("/infill", responses=streamable(Infill))
async def infill(request: InfillRequest, service: Served) -> Response:
    """Write the code between a prefix and a suffix."""
    job = await service.admit(service.infill, request, aliases={"prompt": "input_prefix"})
    return Reply(service.client, InfillWriter(request, service.model_name(request.model), job), request.stream)


class InfillWriter(Writer):
    def __init__(self, request: InfillRequest, model: str, job: Job) -> None:
        super().__init__(job)
        self._model = model
        self._with_ids = bool(request.stream or request.return_tokens or request.return_token_ids)

    def events(self, piece: Piece) -> str:
        return f"data: {dumps(self.choice(piece))}\n\n"

    def closing(self) -> str:
        return ""

    def failure(self, message: str, status: int) -> str:
        return f"data: {dumps(openai_error(status, message))}\n\n"

    def choice(self, answer: Piece) -> Json:
        generation = self.generation
        fields = {
            "index": 0,
            "content": "".join(part.text for part in answer.parts),
            "tokens": answer.tokens if self._with_ids else [],
            "stop": answer.finish_reason is not None,
            "tokens_predicted": generation.completion_tokens,
            "tokens_evaluated": generation.prompt_tokens,
        }
        if answer.finish_reason is None:
            return fields
        return fields | {
            "model": self._model,
            "stop_type": "limit" if answer.finish_reason == "length" else "word" if answer.stop else "eos",
            "stopping_word": answer.stop or "",
            "tokens_cached": generation.cached_tokens,
            "truncated": generation.job.truncated,
        }
