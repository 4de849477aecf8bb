"""The kernel cache, and the choice of an instruction set."""

import shutil
from pathlib import Path

import paley_kernels
from paley_kernels.cpu.jit import compiler


def test_the_cache_key_covers_every_kernel_source(tmp_path, monkeypatch):
    package, version = Path(paley_kernels.__file__).parent, compiler._version.__wrapped__
    copy = shutil.copytree(package, tmp_path / "paley_kernels", ignore=shutil.ignore_patterns("__pycache__"))
    versions, sources = {version()}, list(copy.rglob("*.py"))
    monkeypatch.setattr(compiler, "__file__", str(copy / Path(compiler.__file__).relative_to(package)))
    for source in sources:
        source.write_bytes(source.read_bytes() + b"\n")
        versions.add(version())
    assert len(versions) == len(sources) + 1 > 30
