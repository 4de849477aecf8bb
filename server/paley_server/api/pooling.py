"""Embeddings, scores and reranking."""

import asyncio
import base64
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from fastapi import Response

from paley.errors import InvalidRequest
from paley.text.pooling import Pooler, PoolingParams, Work
from paley.text.prompts import as_batch
from paley_server.api.encoding import Json, dumps
from paley_server.api.reply import new_id
from paley_server.api.shared import ServedToEmbed, ServedToScore, new_router
from paley_server.pipeline.generation import GenerationFailed
from paley_server.pipeline.service import Service
from paley_server.protocol.pooling import (
    EmbeddingRequest,
    Embeddings,
    PoolingRequest,
    Ranking,
    RerankRequest,
    ScoreRequest,
    Scores,
)

router = new_router("Embeddings and reranking")


@router.post("/v1/embeddings", responses={200: {"model": Embeddings}})
async def embeddings(request: EmbeddingRequest, service: ServedToEmbed) -> Response:
    """A vector for each input."""
    service.client.info.require("embed")
    inputs: Sequence[Any] = as_batch(request.input)
    dtype = np.dtype(request.embed_dtype or "float32").newbyteorder(request.endianness or "native")

    def entries(vectors: np.ndarray) -> Iterable[Json]:
        for index, vector in enumerate(vectors):
            packed = request.encoding_format == "base64"
            values = base64.b64encode(vector.astype(dtype).tobytes()).decode() if packed else vector.tolist()
            yield {"object": "embedding", "index": index, "embedding": values}

    params = _params(request, dimensions=request.dimensions, add_special_tokens=request.add_special_tokens is not False)
    return await _answer(service, request, {"input": inputs}, lambda pooler: pooler.embed(inputs, params), entries)


@router.post("/v1/score", responses={200: {"model": Scores}})
@router.post("/score", include_in_schema=False)
async def score(request: ScoreRequest, service: ServedToScore) -> Response:
    """How well each document answers its query."""

    def entries(scores: np.ndarray) -> Iterable[Json]:
        return ({"object": "score", "index": index, "score": value} for index, value in enumerate(scores.tolist()))

    return await _score(service, request, _listed(request.queries), _listed(request.documents), entries, "data")


@router.post("/v1/rerank", responses={200: {"model": Ranking}})
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(request: RerankRequest, service: ServedToScore) -> Response:
    """The documents by how well they answer the query, best first."""
    documents = [each if isinstance(each, str) else each.text for each in _listed(request.documents)]

    def entries(scores: np.ndarray) -> Iterable[Json]:
        for index in np.argsort(-scores, kind="stable")[: request.top_n or None].tolist():
            document: Json = {} if request.return_documents is False else {"document": {"text": documents[index]}}
            yield {"index": index, "relevance_score": float(scores[index]), **document}

    try:
        return await _score(service, request, [request.query], documents, entries, "results")
    except InvalidRequest as error:
        error.param = "query" if error.param == "queries" else error.param
        raise


def _listed(texts: str | list[Any]) -> list[Any]:
    return [texts] if isinstance(texts, str) else texts


def _params(request: PoolingRequest, **more: Any) -> PoolingParams:
    shared = request.model_dump(include=set(PoolingRequest.model_fields) - {"model"}, exclude_none=True)
    return PoolingParams(**shared, **more)


async def _score(
    service: Service,
    request: PoolingRequest,
    queries: list[str],
    documents: list[str],
    entries: Callable[[np.ndarray], Iterable[Json]],
    key: str,
) -> Response:
    service.client.info.require("score")
    texts = {"queries": queries, "documents": documents}
    params = _params(request)
    return await _answer(service, request, texts, lambda pooler: pooler.score(queries, documents, params), entries, key)


async def _answer(
    service: Service,
    request: PoolingRequest,
    texts: dict[str, Any],
    plan: Callable[[Pooler], Work],
    entries: Callable[[np.ndarray], Iterable[Json]],
    key: str = "data",
) -> Response:
    """`texts` are the request's inputs, by field. The reply lists `entries` under `key`."""
    client = service.client

    def prepare(_: PoolingRequest) -> Work:
        for param, inputs in texts.items():
            service.prompts.check_length(max(map(len, inputs)), param)
        work = plan(Pooler(client.info, service.tokenizer))
        if (count := len(work.requests)) > client.max_queued:
            raise InvalidRequest(f"{count} inputs; the limit is {client.max_queued} (--max-num-queued-reqs)", param)
        service.log_prompts([text for inputs in texts.values() for text in inputs], _params(request))
        return work

    client.check_room()
    work = await service.off_loop(prepare, request)
    pooled = [b""] * len(work.requests)
    with client.submit(work.requests) as outputs:
        async for output in outputs:
            if isinstance(output.error, InvalidRequest):
                raise output.error
            if output.pooled is None:
                raise GenerationFailed(str(output.error or "The engine gave up on the request."))
            pooled[output.id] = output.pooled
    tokens = sum(len(each.prompt) for each in work.requests)
    envelope = {
        "id": new_id("embd-"),
        "object": "list",
        "created": int(time.time()),
        "model": service.model_name(request.model),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }

    def write() -> str:
        """An entry at a time, since `dumps` holds the GIL to its end."""
        return f'{dumps(envelope)[:-1]},"{key}":[{",".join(map(dumps, entries(work.finish(pooled))))}]}}'

    return Response(await asyncio.to_thread(write), media_type="application/json")
