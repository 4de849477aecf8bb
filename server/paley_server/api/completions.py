"""/v1/completions."""

from itertools import accumulate

from fastapi import Response

from paley.messages import Logprob
from paley.text.detokenizer import Decoder
from paley_server.api.reply import Json, Reply
from paley_server.api.shared import ChunkWriter, Served, new_router, reportable, streamable
from paley_server.pipeline.generation import Job
from paley_server.pipeline.reader import Piece
from paley_server.pipeline.service import Service
from paley_server.protocol.openai import CompletionRequest
from paley_server.protocol.replies import Completion

router = new_router("OpenAI")


@router.post("/v1/completions", responses=streamable(Completion))
async def create_completion(request: CompletionRequest, service: Served) -> Response:
    """Continue one or more prompts, given as text or as token ids."""
    job = await service.admit(service.completion, request)
    return Reply(service.client, CompletionWriter(service, request, job), request.stream)


class CompletionWriter(ChunkWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest, job: Job) -> None:
        super().__init__(service, request, job)
        self._request = request
        self._echo_lengths: dict[int, int] = {}

    def delta(self, piece: Piece) -> Json | None:
        tells = piece.parts or (piece.first and self._request.echo) or self._tells_tokens(piece)
        return self.choice(piece) if tells else None

    def choice(self, answer: Piece) -> Json:
        job = self.generation.job
        number = answer.index // job.params.n
        echo = self._echo(number) if answer.first and self._request.echo else None
        text = "".join(part.text for part in answer.parts)
        choice = {
            "index": answer.index,
            "text": echo + text if echo else text,
            "logprobs": self._logprobs(answer, number, echo) if self._with_logprobs else None,
            "finish_reason": answer.finish_reason,
        }
        if self._with_ids:
            choice["token_ids"] = answer.tokens
            if answer.first:
                choice["prompt_token_ids"] = job.prompts[number]
        return choice

    def _echo(self, number: int) -> str:
        sent = self._request.prompts()[number]
        as_sent = isinstance(sent, str) and self._request.truncate_prompt_tokens is None
        text = sent if as_sent else self._tokenizer.decode(self.generation.job.prompts[number])
        self._echo_lengths[number] = len(text)
        return text

    def _logprobs(self, piece: Piece, number: int, echo: str | None) -> Json:
        tokens = piece.tokens
        scores: list[Logprob | None] = [*piece.logprobs]
        offsets = [self._echo_lengths.get(number, 0) + offset for offset in piece.offsets]
        if echo is not None:
            prompt = self.generation.job.prompts[number]
            tokens = prompt + tokens
            scores = [None, *(piece.prompt_logprobs or ()), *scores]
            offsets = self._prompt_offsets(prompt, echo) + offsets
        return {
            "tokens": [self._tokenizer.token_text(token) for token in tokens],
            "token_logprobs": [score and reportable(score.value) for score in scores],
            "top_logprobs": [score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }

    def _prompt_offsets(self, prompt: list[int], text: str) -> list[int]:
        decoder = Decoder(self._tokenizer)
        *starts, length = accumulate((len(decoder.push(token)) for token in prompt), initial=0)
        # What the tokenizer put in front, such as a BOS or a space, is not in the text.
        added = length + len(decoder.flush()) - len(text)
        return [max(0, start - added) for start in starts]

    def _top(self, token: int, score: Logprob) -> dict[str, float]:
        """Of two tokens that print alike, the likelier stands."""
        top: dict[str, float] = {}
        for id, value in (*(pair for pair in score.top if pair[0] != token), (token, score.value)):
            text = self._tokenizer.token_text(id)
            top[text] = max(reportable(value), top.get(text, -9999.0))
        return dict(sorted(top.items(), key=lambda pair: -pair[1]))
