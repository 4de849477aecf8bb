"""The caller's side of a model that embeds or scores: from texts to its requests, and from its outputs to results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from paley.errors import InvalidRequest
from paley.messages import EngineInfo, Request
from paley.params import SamplingParams
from paley.text.tokenizer import Tokenizer

NO_ANSWER = SamplingParams(max_tokens=0)
SMALLEST_LENGTH = 1e-12  # of a vector that is normalized, as in PyTorch


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), SMALLEST_LENGTH)


SIMILARITIES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "cosine": lambda a, b: float(_unit(a) @ _unit(b)),
    "dot": lambda a, b: float(a @ b),
    "euclidean": lambda a, b: -float(np.linalg.norm(a - b)),
    "manhattan": lambda a, b: -float(np.abs(a - b).sum()),
}


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """The fields of a request to embed or score, as docs/embeddings.md has them."""

    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    add_special_tokens: bool = True
    prompt_name: str | None = None
    dimensions: int | None = None
    use_activation: bool | None = None
    priority: int = 0

    def __post_init__(self) -> None:
        if (side := self.truncation_side) not in (None, "left", "right"):
            raise InvalidRequest(f"truncation_side must be left or right, not {side!r}", "truncation_side")


class Work(NamedTuple):
    requests: list[Request]  # numbered from 0
    finish: Callable[[Sequence[bytes]], np.ndarray]  # from each one's `Output.pooled` to a row of results


class _Piece(NamedTuple):
    """Part of the way that a tokenizer frames its texts: the place of one of them, or else special tokens."""

    text: int | None
    tokens: list[int]
    token_type: int


class Pooler:
    """Safe to share between threads."""

    def __init__(self, info: EngineInfo, tokenizer: Tokenizer) -> None:
        assert info.pooling
        self._info = info
        self._pooling = info.pooling
        self._tokenizer = tokenizer

    def embed(self, inputs: Sequence[str | Sequence[int]], params: PoolingParams) -> Work:
        """The results are vectors."""
        self._check_dimensions(params.dimensions)
        frame = self._frame(1, params)
        prompt = self._prompt(params)
        requests = []
        for number, given in enumerate(inputs):
            tokens, its_frame = (self._encode(prompt + given), frame) if isinstance(given, str) else _bare(given, frame)
            requests.append(self._request(number, [tokens], its_frame, params, "input"))
        return Work(requests, lambda pooled: np.array([self._vector(one, params) for one in pooled], np.float32))

    def score(self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams) -> Work:
        """The results are numbers. There is one query for all the documents, or one for each."""
        if len(queries) not in (1, len(documents)):
            message = f"{len(queries)} queries for {len(documents)} documents: give one, or one for each"
            raise InvalidRequest(message, "queries")
        if not self._pooling.scores:
            return self._compare(queries, documents, params)
        frame = self._frame(2, params)
        prompt = self._prompt(params)
        requests = []
        for number, document in enumerate(documents):
            if number < len(queries):
                query = self._encode(prompt + queries[number])
            requests.append(self._request(number, [query, self._encode(document)], frame, params, "documents"))

        def finish(pooled: Sequence[bytes]) -> np.ndarray:
            logits = np.frombuffer(b"".join(pooled), np.float32).astype(float)
            return np.exp(-np.logaddexp(0, -logits)) if self._activates(params) else logits

        return Work(requests, finish)

    def _compare(self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams) -> Work:
        frame = self._frame(1, params)
        prompts = self._pooling.prompts
        requests: list[Request] = []
        for texts, name, param in ((queries, "query", "queries"), (documents, "document", "documents")):
            prompt = prompts.get(name) or self._pooling.default_prompt
            prompt = self._prompt(params) if params.prompt_name and name == "query" else prompt
            for text in texts:
                requests.append(self._request(len(requests), [self._encode(prompt + text)], frame, params, param))

        def finish(pooled: Sequence[bytes]) -> np.ndarray:
            vectors = [self._vector(one, params) for one in pooled]
            similarity = SIMILARITIES[self._pooling.similarity]
            seconds = enumerate(vectors[len(queries) :])
            return np.array([similarity(vectors[number % len(queries)], second) for number, second in seconds])

        return Work(requests, finish)

    def _check_dimensions(self, dimensions: int | None) -> None:
        listed = self._pooling.dimensions
        width = self._pooling.width
        if dimensions is not None and not 1 <= dimensions <= width:
            raise InvalidRequest(f"dimensions must be from 1 to this model's {width}, not {dimensions}", "dimensions")
        if listed and dimensions not in (None, width, *listed):
            raise InvalidRequest(f"dimensions must be one of the matryoshka_dimensions {list(listed)}", "dimensions")

    def _prompt(self, params: PoolingParams) -> str:
        name = params.prompt_name
        prompts = self._pooling.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InvalidRequest(f"prompt_name {name!r:.80} is not among this model's prompts: {known}", "prompt_name")
        return self._pooling.default_prompt if name is None else prompts[name]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.lower() if self._pooling.lower_case else text, add_special_tokens=False)

    def _frame(self, texts: int, params: PoolingParams) -> list[_Piece]:
        """Read off a sample. The tokenizer's own truncation is a setting that all threads would share."""
        sample = self._tokenizer.backend.encode(*["a"] * texts, add_special_tokens=params.add_special_tokens)
        typed = "token_type_ids" in self._tokenizer.reference.model_input_names
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        return [
            _Piece(text, [id for _, _, id in run] if text is None else [], token_type * typed)
            for (text, token_type), run in groupby(tokens, key=lambda token: token[:2])
        ]

    def _request(
        self, id: int, texts: list[list[int]], frame: list[_Piece], params: PoolingParams, param: str
    ) -> Request:
        if (keep := params.truncate_prompt_tokens) is not None:
            limit = self._info.max_model_len
            special = sum(len(piece.tokens) for piece in frame)
            if keep != -1 and not special < keep <= limit:
                message = f"truncate_prompt_tokens must be -1, or from {special + 1} to this model's {limit}"
                raise InvalidRequest(message, "truncate_prompt_tokens")
            side = params.truncation_side or self._tokenizer.reference.truncation_side
            texts = _truncated(texts, max((limit if keep == -1 else keep) - special, 1), side)
        tokens: list[int] = []
        types: list[int] = []
        for piece in frame:
            part = piece.tokens if piece.text is None else texts[piece.text]
            tokens += part
            types += [piece.token_type] * len(part)
        self._info.check_input(tokens, param)
        return Request(id, tokens, NO_ANSWER, priority=params.priority, token_types=types if any(types) else ())

    def _activates(self, params: PoolingParams) -> bool:
        return self._pooling.activation if params.use_activation is None else params.use_activation

    def _vector(self, pooled: bytes, params: PoolingParams) -> np.ndarray:
        vector = np.frombuffer(pooled, np.float32)[: params.dimensions].astype(float)
        vector = _unit(vector) if self._activates(params) else vector
        return vector if params.dimensions else vector[: self._pooling.cut_to]


def _bare(ids: Sequence[int], frame: list[_Piece]) -> tuple[list[int], list[_Piece]]:
    """Ids gain no special tokens. Those that they have are set apart, so that truncation spares them."""
    tokens = list(ids)
    before, after = frame[0], frame[-1]
    kept = [_Piece(0, [], 0)]
    if before.tokens and tokens[: len(before.tokens)] == before.tokens:
        del tokens[: len(before.tokens)]
        kept.insert(0, before)
    if after.tokens and tokens[-len(after.tokens) :] == after.tokens:
        del tokens[-len(after.tokens) :]
        kept.append(after)
    return tokens, kept


def _truncated(texts: list[list[int]], room: int, side: str) -> list[list[int]]:
    """Of two texts the longer is cut first, and then both alike."""
    lengths = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        lengths = [shorter, room - shorter] if len(texts[0]) <= len(texts[1]) else [room - shorter, shorter]
    pairs = zip(texts, lengths, strict=True)
    return [text[:length] if side == "right" else text[max(len(text) - length, 0) :] for text, length in pairs]
