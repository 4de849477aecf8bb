"""/v1/embeddings, /v1/score and /v1/rerank, on a real server."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from benchmarks.serving import NAME
from tests.server.kit import CHAT, COMPLETIONS, HI, refusal
from tests.tiny_pooling import LIMIT, TEXTS, assert_close, mean_vectors, unit

EMBEDDINGS = "/v1/embeddings"
QUERY = "Rain?"


@pytest.fixture(scope="module")
def expected(embedder_folder):
    return mean_vectors(embedder_folder, [QUERY, *TEXTS])


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def test_the_sdk_gets_floats_and_base64(embedder, expected):
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none", http_client=embedder.http)
    for settings in ({}, {"encoding_format": "float"}):  # by default it asks for base64
        reply = client.embeddings.create(model=NAME, input=TEXTS, **settings)
        assert [entry.index for entry in reply.data] == list(range(len(TEXTS)))
        assert_close([entry.embedding for entry in reply.data], expected[1:])
    reply = client.embeddings.create(model=NAME, input=QUERY, dimensions=10)
    assert_close(reply.data[0].embedding, unit(expected[0, :10]))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == len(QUERY) + 2


def test_ids_and_other_encodings(embedder, expected):
    ids = post(embedder, "/tokenize", prompt=QUERY)["tokens"]
    for given in (ids, [ids]):
        reply = post(
            embedder, EMBEDDINGS, input=given, encoding_format="base64", embed_dtype="float16", endianness="big"
        )
        assert_close(np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), ">f2").tolist(), expected[0], 1e-3)


def test_clients_at_once_get_the_bits_that_they_get_alone(embedder):
    def embed(text):
        return post(embedder, EMBEDDINGS, input=text)["data"][0]["embedding"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(embed, TEXTS * 4)) == [*map(embed, TEXTS)] * 4
    embedder.wait_until_idle()


def test_an_embedder_scores_and_reranks_by_cosine(embedder, expected):
    cosines = expected[1:] @ expected[0]
    for first, second in (("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2")):
        reply = post(embedder, "/v1/score", **{first: QUERY, second: TEXTS})
        assert_close([entry["score"] for entry in reply["data"]], cosines)
    best = cosines.topk(3)
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        results = post(embedder, path, query=QUERY, documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=3)["results"]
        assert [(each["index"], each["document"]["text"]) for each in results] == [
            (at, TEXTS[at]) for at in best.indices
        ]
        assert_close([each["relevance_score"] for each in results], best.values)
    results = post(embedder, "/rerank", query=QUERY, documents=TEXTS, return_documents=False)["results"]
    assert [set(each) for each in results] == [{"index", "relevance_score"}] * len(TEXTS)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": [5, 9000]}, "input"),
        (EMBEDDINGS, {"input": "", "add_special_tokens": False}, "input"),
        (EMBEDDINGS, {"input": ["a", "a" * (LIMIT - 1)]}, "input"),
        (EMBEDDINGS, {"input": "a" * (2**21 + 1), "truncate_prompt_tokens": -1}, "input"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": LIMIT + 1}, "truncate_prompt_tokens"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        (EMBEDDINGS, {"input": "a", "dimensions": 65}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        (EMBEDDINGS, {"messages": HI}, "messages"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["c"]}, "queries"),
        ("/v1/rerank", {"query": "a" * LIMIT, "documents": ["c"]}, "query"),
        (CHAT, {"messages": HI}, "model"),
        (COMPLETIONS, {"prompt": "a", "stream": True}, "model"),
        ("/v1/responses", {"input": "a"}, "model"),
    ],
)
def test_refusals(embedder, path, body, param):
    assert refusal(embedder.http, path, **body)["param"] == param


def test_a_generator_refuses_them(stage):
    for path in (EMBEDDINGS, "/v1/score", "/v1/rerank"):
        error = refusal(stage.http, path, input="a", query="a", queries="a", documents="b")
        assert error["message"].startswith("This model generates text") and path in error["message"]
