"""Recorded programs, the thread pool, the kernel cache, and the instruction sets that this processor lacks."""

import os
import threading
from collections import Counter
from contextlib import suppress

import pytest
import torch

from paley_kernels.cpu import CpuBackend, layout
from paley_kernels.cpu.jit import compiler, linker
from paley_kernels.cpu.jit.targets import Target, UnsupportedInstructions
from paley_kernels.cpu.runtime import pool, tape
from paley_kernels.operands import Activation, Attention
from paley_kernels.weights import Projection
from tests.kernels.cpu.cases import matrix, norm, rope, step


def test_a_replay_gives_the_bits_of_direct_calls_with_more_threads_than_cores():
    ops, lone = CpuBackend(exact=False, threads=7), CpuBackend(exact=False, threads=1)
    up, down = (ops.pack([Projection(matrix("int4", *shape, 64))]) for shape in ((512, 128), (128, 256)))
    x, before = torch.zeros(20, 128), norm(128)

    def program(ops, rows):
        hidden = x[:rows]
        for _ in range(5):
            wide = ops.linear(hidden, up, before=before)
            hidden = ops.linear(wide, down, before=Activation("silu", "first"), residual=hidden)
        return hidden

    replay = ops.record(lambda rows: program(ops, rows), 20)
    for rows in [20, 1, 7, 2, 13] * 20:
        x.normal_()
        assert torch.equal(replay(rows), program(lone, rows))
    with pytest.raises(ValueError, match="21 rows"):
        replay(21)
    ops.close()
    with pytest.raises(RuntimeError, match="closed"):
        replay(1)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_replay_is_whole_whatever_the_host_does_meanwhile(threads):
    ops, x, done = CpuBackend(exact=True, threads=threads), torch.randn(200, 512), []
    replay = ops.record(lambda rows: ops.apply(ops.apply(x[:rows], Activation("gelu")), Activation("silu")), 200)
    out = replay(200)
    for meanwhile in (lambda: done.append(1), lambda: 1 / 0) * 10:
        x.normal_()
        with suppress(ZeroDivisionError):
            replay(200, meanwhile)
        torch.testing.assert_close(out, torch.nn.functional.silu(torch.nn.functional.gelu(x)))
    assert len(done) == 10
    ops.close()


def test_closing_waits_for_a_run_in_another_thread():
    ops, x, started = CpuBackend(exact=True, threads=4), torch.randn(500, 4096), threading.Event()
    replay = ops.record(lambda rows: ops.apply(x[:rows], Activation("gelu")), 500)

    def run_until_closed():
        with suppress(RuntimeError):
            while replay(500) is not None:
                started.set()

    threads = [threading.Thread(target=work, daemon=True) for work in (run_until_closed, ops.close)]
    threads[0].start()
    started.wait()
    threads[1].start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def test_few_layers_caches_reach_a_new_huge_page_at_the_same_token():
    ops = CpuBackend(exact=False, threads=1)
    caches = [ops.allocate_cache(Attention(5, 5, 64, 1.0), 1000, 16, ops.cache_dtype) for _ in range(32)]
    borders = Counter(-store.data_ptr() % layout.HUGE_PAGE for cache in caches for store in (cache.keys, cache.values))
    assert max(borders.values()) <= 4
    assert min(borders) >= 64 << 10  # so that a short chat takes none


def test_the_kernel_cache_may_be_damaged_or_unwritable(tmp_path, monkeypatch):
    ops, x = CpuBackend(exact=True, threads=1), torch.randn(2, 19)
    written, write = [], compiler.write
    monkeypatch.setattr(compiler, "write", lambda *arguments: written.append(1) or write(*arguments))

    def compilations_after_a_restart(folder):
        monkeypatch.setenv("PALEY_CACHE_DIR", str(folder))
        monkeypatch.setattr(compiler, "_compiled", {})
        linker._llvm_linker.cache_clear()
        assert torch.equal(ops.apply(x, Activation("relu")), x.relu())
        return len(written)

    assert [compilations_after_a_restart(tmp_path) for _ in range(2)] == [1, 1]
    (cached,) = (tmp_path / "cpu").iterdir()
    cached.write_bytes(cached.read_bytes()[:-9])
    assert compilations_after_a_restart(tmp_path) == 2
    assert compilations_after_a_restart(cached) == 3  # a file, so no folder can be made in it


def test_no_temporary_file_stays_in_the_kernel_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PALEY_CACHE_DIR", str(tmp_path))
    abandoned, in_use, blocked = (tmp_path / "cpu" / name for name in (".partial-a", ".partial-b", "blocked"))
    for folder in (abandoned, in_use, blocked):
        folder.mkdir(parents=True)
        (folder / "half").touch()
    os.utime(abandoned, (0, 0))
    for name in ("blocked", "kernel"):
        compiler._write_cached(name, b"code")
    assert {path.name for path in (tmp_path / "cpu").iterdir()} == {".partial-b", "blocked", "kernel"}


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(UnsupportedInstructions, match="mips"):
        CpuBackend(exact=True, threads=1, instructions="mips")


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        (Target("neon", "aarch64-unknown-linux-gnu"), ["sdot", "tbl", "fmla"]),
        pytest.param(Target("i8mm", "aarch64-unknown-linux-gnu"), ["smmla"], marks=pytest.mark.slow),
        (Target("portable", "aarch64-unknown-linux-gnu"), ["fmul"]),
        (Target("avxvnni", "x86_64-unknown-linux-gnu"), ["vpdpbusd"]),
    ],
)
def test_other_processors_compile(monkeypatch, target, instructions):
    machine, listings = compiler.machine_for(target), []

    def cross_compile(_, kernel, *arguments):
        listings.append(machine.emit_assembly(compiler.optimize(compiler.write(kernel, arguments, target)[0], machine)))

    ops = CpuBackend(exact=False, threads=1, instructions="portable")
    monkeypatch.setattr(tape.Tape, "add", cross_compile)
    for kind in ("int4", "int8", "fp4", "fp8", torch.bfloat16):
        ops.linear(torch.zeros(1, 128), ops.pack([Projection(matrix(kind, 40, 128, 64))]), before=norm(128))
    layer = Attention(2, 1, 64, 0.1, rope(4, 64))
    cache = ops.allocate_cache(layer, 1, 16, torch.float16)
    ops.attention(torch.zeros(1, 256), layer, cache, step(torch.zeros(1, 1).int(), [(0, 0, 1)]))
    ops.sample(torch.zeros(1, 100), torch.zeros(1, 5))
    for kernel in (pool._lead, pool._work):
        cross_compile(None, kernel)
    assert [name for name in instructions if name not in "".join(listings)] == []
