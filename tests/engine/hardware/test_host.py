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


def fake_nodes(tmp_path, monkeypatch, listings, allowed):
    for number, listing in enumerate(listings):
        (tmp_path / f"node{number}").mkdir()
        (tmp_path / f"node{number}" / "cpulist").write_text(listing + "\n")
    monkeypatch.setattr(host, "NODES", tmp_path)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(allowed), raising=False)


@pytest.mark.parametrize(
    ("listings", "allowed", "nodes"),
    [
        (["0-1,4-5", "2-3,6-7"], range(8), [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        (["0-3", "", "4,6", "7-9"], [1, 2, 6], [{1, 2}, {6}]),  # one has only memory, and one no CPU of ours
        ([str(cpu) for cpu in range(12)], range(12), [{cpu} for cpu in range(12)]),
        (["0-3", "4-7"], range(4), []),
        (["0-3", "4-7", "?"], range(8), []),
        ([], range(8), []),
    ],
)
def test_numa_nodes_have_the_cpus_that_may_be_used(tmp_path, monkeypatch, listings, allowed, nodes):
    fake_nodes(tmp_path, monkeypatch, listings, allowed)
    assert host.numa_nodes() == nodes


@pytest.mark.parametrize(("ranks", "nodes"), [(2, ["01", "23"]), (4, [*"0123"]), (8, [*"00112233"]), (3, ["0123"] * 3)])
def test_ranks_divide_the_numa_nodes(tmp_path, monkeypatch, ranks, nodes):
    fake_nodes(tmp_path, monkeypatch, "0123", range(4))
    assert ["".join(str(*node) for node in host.numa_nodes(rank, ranks)) for rank in range(ranks)] == nodes


def test_windows_gets_one_line(monkeypatch):
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["paley", "serve", "model"])
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="On Windows, use WSL"):
        patch.setattr(sys, "platform", "win32")
        cli.main()
