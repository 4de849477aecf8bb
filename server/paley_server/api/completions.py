"""/v1/completions."""

from itertools import accumulate
from typing import NamedTuple

from fastapi import Response

from paley.messages import Logprob
from paley.text.detokenizer import Decoder
from paley_server.api.encoding import Json
from paley_server.api.reply import Reply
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


class _Opening(NamedTuple):
    """What each choice of a prompt starts with."""

    text: str
    logprobs: Json | None
    fields: Json


class CompletionWriter(ChunkWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest, job: Job) -> None:
        super().__init__(service, request, job)
        self._echo = bool(request.echo)
        self.verbose |= self._echo
        self._as_sent = request.prompts() if self._echo and request.truncate_prompt_tokens is None else None
        self._echo_lengths: dict[int, int] = {}
        self._openings: dict[int, _Opening] = {}

    def delta(self, piece: Piece) -> Json | None:
        tells = piece.parts or (piece.first and self.verbose) or self._tells_tokens(piece)
        return self.choice(piece) if tells else None

    def choice(self, answer: Piece) -> Json:
        number = answer.index // self.generation.job.params.n
        opening = self._opening(number, answer) if answer.first else _Opening("", None, {})
        logprobs = None
        if self._with_logprobs:
            offsets = [self._echo_lengths.get(number, 0) + offset for offset in answer.offsets]
            logprobs = self._logprobs(answer.tokens, [*answer.logprobs], offsets)
            if opening.logprobs:
                logprobs = {name: column + logprobs[name] for name, column in opening.logprobs.items()}
        choice = {
            "index": answer.index,
            "text": opening.text + "".join(part.text for part in answer.parts),
            "logprobs": logprobs,
            "finish_reason": answer.finish_reason,
        }
        if self._with_ids:
            choice["token_ids"] = answer.tokens
        return choice | opening.fields

    def _opening(self, number: int, first: Piece) -> _Opening:
        if number in self._openings:
            return self._openings[number]
        job = self.generation.job
        prompt = job.prompts[number]
        text, logprobs = "", None
        if self._echo:
            sent = self._as_sent and self._as_sent[number]
            text = sent if isinstance(sent, str) else self._tokenizer.decode(prompt)
            self._echo_lengths[number] = len(text)
            if self._with_logprobs:
                scores = [None, *(first.prompt_logprobs or ())]
                logprobs = self._logprobs(prompt, scores, self._prompt_offsets(prompt, text))
        fields: Json = {"prompt_token_ids": prompt} if self._with_ids else {}
        if self._prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._scored_prompt(prompt, first.prompt_logprobs)
        opening = _Opening(text, logprobs, fields)
        if job.params.n > 1:
            self._openings[number] = opening
        return opening

    def _logprobs(self, tokens: list[int], scores: list[Logprob | None], offsets: list[int]) -> Json:
        return {
            "tokens": [self._token_name(token) for token in tokens],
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
        others = (pair for pair in score.top[: self.generation.job.params.logprobs] if pair[0] != token)
        for id, value in (*others, (token, score.value)):
            text = self._token_name(id)
            top[text] = max(reportable(value), top.get(text, -9999.0))
        return dict(sorted(top.items(), key=lambda pair: -pair[1]))
