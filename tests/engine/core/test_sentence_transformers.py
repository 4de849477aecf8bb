"""Against sentence-transformers itself: on published models, and on folders that its current release writes."""

import shutil

import pytest
import torch

from paley import LLM
from paley.checkpoint import Checkpoint
from paley.options import EngineOptions
from tests import tiny_pooling
from tests.tiny_pooling import TEXTS, assert_close

pytestmark = pytest.mark.slow

QUERY = "How long do tortoises live?"
PASSAGES = [
    "A giant tortoise can live for more than 150 years.",
    "  Les tortues géantes vivent très longtemps. 乌龟很长寿 🐢\r\n",
    "The ferry leaves at nine [SEP] and takes an hour.",
    "",
    "Bread needs flour, water, salt and time. " * 80,
]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")  # here, since it takes seconds to import


def vectors(llm, texts, **settings):
    return torch.tensor([result.embedding for result in llm.embed(texts, truncate_prompt_tokens=-1, **settings)])


def test_a_published_embedder(library, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = library.SentenceTransformer(name, device="cpu").encode(PASSAGES, convert_to_tensor=True)
    assert_close(vectors(LLM(name, dtype="float32"), PASSAGES), expected)
    assert (vectors(LLM(name), PASSAGES) * expected).sum(dim=1).min() > 0.999
    folder = Checkpoint.open(EngineOptions(name)).folder
    shutil.copytree(folder, tmp_path / "older", ignore=shutil.ignore_patterns("tokenizer.json"))  # vocab.txt is left
    assert_close(vectors(LLM(tmp_path / "older", dtype="float32"), PASSAGES), expected)


def test_a_published_cross_encoder(library):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [(QUERY, passage) for passage in PASSAGES]
    expected = library.CrossEncoder(name, device="cpu").predict(pairs, convert_to_tensor=True)
    assert expected.argmax() == 0 and expected.min() < -5  # its config turns the sigmoid off
    assert_close(LLM(name, dtype="float32").score(QUERY, PASSAGES, truncate_prompt_tokens=-1), expected, 2e-4)
    assert_close(LLM(name).score(QUERY, PASSAGES, truncate_prompt_tokens=-1), expected, 0.05)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "qwen3"])
def test_an_embedder_that_it_saved(library, model_type, tmp_path):
    modes = {"pooling_mode": ["weightedmean", "max", "lasttoken", "mean_sqrt_len_tokens", "cls"]}
    older = tiny_pooling.write(tmp_path / "older", model_type, pooling=modes)
    settings = {"prompts": {"query": "q: ", "document": "d: "}, "similarity_fn_name": "euclidean", "truncate_dim": 300}
    library.SentenceTransformer(str(older), **settings).save(str(tmp_path / "newer"), create_model_card=False)
    model = library.SentenceTransformer(str(tmp_path / "newer"), device="cpu")
    llm = LLM(tmp_path / "newer", dtype="float32", kernels="reference")
    texts = [*TEXTS, "long " * 30]
    queries = model.encode_query(texts, convert_to_tensor=True)
    documents = model.encode_document(texts[::-1], convert_to_tensor=True)
    assert_close(vectors(llm, texts, prompt_name="query"), queries)
    assert_close(
        llm.score(texts, texts[::-1], truncate_prompt_tokens=-1), model.similarity_pairwise(queries, documents)
    )


@pytest.mark.parametrize("activation", [torch.nn.Sigmoid(), torch.nn.Identity()], ids=str)
def test_a_cross_encoder_that_it_saved(library, activation, tmp_path):
    older = tiny_pooling.write(tmp_path / "older", "xlm-roberta", scores=True)
    library.CrossEncoder(str(older), activation_fn=activation, max_length=50).save(str(tmp_path / "newer"))
    model = library.CrossEncoder(str(tmp_path / "newer"), device="cpu")
    expected = model.predict([(QUERY, text) for text in TEXTS], convert_to_tensor=True)
    llm = LLM(tmp_path / "newer", dtype="float32", kernels="reference")
    assert_close(llm.score(QUERY, TEXTS, truncate_prompt_tokens=-1), expected)
