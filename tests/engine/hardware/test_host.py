import sys

import pytest

from paley.hardware import host
from paley_server import cli


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/a", {"a/memory.max": "max", "a/memory.high": "5000", "a/memory.stat": "anon 1000\nfile 900"}, 4000),
        ("0::/a", {"memory.max": "9000", "memory.high": "max", "memory.stat": "anon 1000\nshmem 3000"}, 5000),
        ("0::/", {"memory.high": "500", "memory.stat": "anon 1000\nshmem 0"}, 0),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "90", "memory/memory.stat": "total_rss 5\ntotal_shmem 7"}, 78),
    ],
)
def test_free_memory_counts_the_soft_limit_and_shared_memory(tmp_path, monkeypatch, membership, files, free):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert host.free_memory() == free


def test_windows_gets_one_line(monkeypatch):
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["paley", "serve", "model"])
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="On Windows, use WSL"):
        patch.setattr(sys, "platform", "win32")
        cli.main()
