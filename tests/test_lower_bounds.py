"""The ranges in pyproject.toml are true: Paley works with the lowest version of everything at once."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.server.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDS = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["plot"]]
# Between them these reach every dependency. The rest of the suite needs oracles that want newer versions.
TESTS = [
    "tests/test_public.py",
    "tests/engine/checkpoint",
    "tests/engine/text",
    "tests/kernels/triton/test_engine.py",
    "tests/server/api/test_requests.py",
    "tests/server/api/test_sdks.py",
    "tests/server/bench",
    "tests/server/http/test_connections.py",
    "tests/server/options",
    "tests/server/pipeline/test_grammars.py",
    "tests/server/pipeline/test_structured.py",
    "tests/server/telemetry",
]


def test_every_dependency_has_a_lower_bound_and_a_tested_version():
    lines = (ROOT / "constraints.txt").read_text().lower().replace("_", "-").splitlines()
    tested = dict(line.split("==") for line in lines if not line.startswith("#"))
    for need in map(Requirement, NEEDS):
        assert [bound.operator for bound in need.specifier] == [">="], need
        assert need.name == "triton" or tested[need.name.replace("_", "-")] in need.specifier


@pytest.mark.slow
def test_the_lowest_versions_install_together_and_work(tmp_path):
    """Exact versions, since a resolver would quietly lift a bound that is too low. PyTorch may be several gigabytes."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    lowest = [need.replace(">=", "==") for need in NEEDS]
    tools = ["pytest", "hypothesis", "jsonschema", "openai", "anthropic", "compressed-tensors"]
    subprocess.run([tmp_path / "bin/pip", "install", "-q", "--no-compile", ROOT, *lowest, *tools], check=True)
    subprocess.run([tmp_path / "bin/pytest", "-q", "-p", "no:cacheprovider", *TESTS], cwd=ROOT, check=True)
