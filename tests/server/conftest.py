import pytest
from transformers import AutoTokenizer

from benchmarks.serving import serve
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
from tests import tiny_pooling
from tests.server import kit
from tests.server.support import KEY, TINY, copy_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return kit.write_model(tmp_path_factory.mktemp("api") / "model")


@pytest.fixture(scope="session")
def reference(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return Tokenizer.load(EngineOptions(folder))


@pytest.fixture(scope="session")
def _stage(tokenizer):
    with kit.staged(tokenizer) as stage:
        yield stage


@pytest.fixture
def stage(_stage):
    """The API over a scripted engine."""
    return _stage.set()


@pytest.fixture(scope="session")
def _server(folder):
    override = '{"temperature": 1.0}'
    with serve(folder, "--dtype", "float32", "--override-generation-config", override) as server:
        yield server


@pytest.fixture
def server(_server):
    """A real `paley serve`. Whatever a test did to it, it must then be idle and well."""
    yield _server
    assert _server.complete(prompt="Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
    _server.wait_until_idle()


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("long") / "model", max_position_embeddings=131_072)


@pytest.fixture(scope="session")
def roomy(long_model):
    """A 128k model with room for 20k tokens and 8 requests at once, behind a key, logging JSON."""
    flags = ["--num-gpu-blocks-override=1250", "--max-num-seqs=8", "--max-num-batched-tokens=32", "--send-timeout=1"]
    with serve(long_model, *flags, "--log-format=json", "--threads=1", env={"PALEY_API_KEY": KEY}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="session")
def tight():
    """Room for 384 tokens, a queue of 24 and bodies of 100 kB."""
    flags = ["--num-gpu-blocks-override=24", "--max-num-queued-reqs=24", "--max-request-bytes=100k", "--threads=1"]
    with serve(TINY, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def embedder_folder(tmp_path_factory):
    return tiny_pooling.write(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def embedder(embedder_folder):
    with serve(embedder_folder, "--dtype=float32", "--threads=1", "--disable-uvicorn-access-log") as server:
        yield server
