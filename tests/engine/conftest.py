import pytest

from tests import tiny


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def oracle(llama):
    return tiny.oracle(llama)
