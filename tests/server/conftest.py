import pytest
from transformers import AutoTokenizer

from paley.options import EngineOptions
from paley.tokenizer import Tokenizer
from tests.server import kit
from tests.serving import serve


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
