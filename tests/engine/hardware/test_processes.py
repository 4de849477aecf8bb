import os

import pytest

from paley.hardware.processes import Child

REPORTER = """
import os
from paley.hardware.processes import attach
def main():
    with attach()[0] as link:
        link.sendall(os.environb[b"OMP_WAIT_POLICY"])
"""


@pytest.mark.parametrize(("given", "policy"), [(None, b"passive"), ("active", b"active")])
def test_a_childs_openmp_threads_sleep_unless_told_to_spin(tmp_path, monkeypatch, given, policy):
    (tmp_path / "reporter.py").write_text(REPORTER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if given:
        monkeypatch.setenv("OMP_WAIT_POLICY", given)
    child = Child("reporter")
    with child.link:
        assert child.link.recv(100) == policy
    child.end()
