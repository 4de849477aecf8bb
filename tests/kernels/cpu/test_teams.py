"""Many threads, on made-up NUMA nodes. Where threads are really moved, each CPU of this machine plays a node."""

import os
import random
import threading
import time
from collections import Counter
from itertools import pairwise

import pytest
import torch

from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.jit.atomics import read, update
from paley_kernels.cpu.jit.compiler import grid, share
from paley_kernels.cpu.jit.ir import as_long_as, call, constant, loop
from paley_kernels.cpu.jit.targets import host_target
from paley_kernels.cpu.layout import HUGE_PAGE, WeightMemory, fresh_memory
from paley_kernels.cpu.runtime import pool
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.cpu.runtime.teams import LARGEST_TEAM, Teams, run_start
from paley_kernels.weights import Projection
from tests.kernels.cpu.cases import matrix

CPUS = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs Linux and two CPUs")


def nodes_of(*sizes):
    return [range(1000 * node, 1000 * node + size) for node, size in enumerate(sizes)]


@pytest.mark.parametrize(
    ("threads", "sizes", "by_node"),
    [(64, (64, 64), [32, 32]), (30, (20, 10), [20, 10]), (96, (24,) * 4, [24] * 4), (3, (8, 8), [3]), (50, (), [50])],
)
def test_teams_are_small_and_lie_within_a_node(threads, sizes, by_node):
    teams = Teams(threads, nodes_of(*sizes))
    assert list(Counter(teams.homes[teams.of(thread)] for thread in range(threads)).values()) == by_node
    assert all(0 < end - first <= LARGEST_TEAM for first, end in pairwise(teams.starts))
    for team in range(len(teams)):
        visits, neighbours = teams.round_of(team), teams.homes.count(teams.homes[team])
        assert (visits[0], sorted(visits)) == (team, list(range(len(teams))))
        assert {teams.homes[other] for other in visits[:neighbours]} == {teams.homes[team]}


def test_runs_cover_the_items_and_end_small():
    assert [run_start(task, 0, 8, 8, 72) for task in range(9)] == [0, 16, 30, 42, 52, 60, 66, 70, 72]
    rng = random.Random(0)
    for _ in range(500):
        tasks = rng.randint(1, 300)
        items, (first, end) = tasks + rng.choice([0, 1, rng.randrange(5000)]), sorted(rng.sample(range(tasks + 1), 2))
        borders = [run_start(task, first, end, tasks, items) for task in range(first, end + 1)]
        assert (borders[0], borders[-1]) == (first * items // tasks, end * items // tasks)
        assert all(start < stop for start, stop in pairwise(borders))


def add_mirrored(rows, x, out, how):
    """It needs all of the kernel before it, and would add twice for a task that ran twice."""
    items = [grid(rows[0])] if how == "grid" else loop(*share(rows[0], tasks_per_thread=how))
    for item in items:
        out[item] += x[rows[0] - 1 - item] + 1


@pytest.mark.parametrize("threads", [1, 5, 21, 64])
def test_each_task_runs_once_and_after_the_kernel_before(threads):
    threads = pool.Pool(threads, host_target())
    tape, (a, b) = Tape(threads, host_target()), torch.zeros(2, 700, dtype=torch.int32)
    for how in ("grid", 1, 4):
        tape.add(add_mirrored, tape.rows, a, b, how)
        tape.add(add_mirrored, tape.rows, b, a, how)
        if how != 4:  # weights to prefetch, of fewer tiles than threads and of more, and at last none
            tape.lead_up_to(torch.zeros(3 if how == 1 else 999, 100))
    for rows in [700, 0, 1, 2, 7, 9, 63, 257] * 3:
        x, y = a.random_(9).clone(), b.random_(9).clone()
        for _ in range(3):
            y[:rows] += x[:rows].flip(0) + 1
            x[:rows] += y[:rows].flip(0) + 1
        tape.run(rows)
        assert torch.equal(a, x) and torch.equal(b, y)
    threads.close()


def wait_for_all(rows, words):
    """Each task needs a thread of its own. The second word is how many naps are left."""
    grid(rows[0])
    words = words.view("i64")
    update("add", words, 1)
    with as_long_as(lambda: (read(words) < rows[0]) & (update("sub", words + 1, 1) > 0)):
        call("usleep", "i32", 0, constant(1000, "i32"))


def test_every_sleeping_thread_is_woken():
    threads, words = pool.Pool(19, host_target(), lingers=False), torch.zeros(2, dtype=torch.int64)
    tape = Tape(threads, host_target())
    tape.add(wait_for_all, tape.rows, words.view(torch.int32))
    for _ in range(2):
        while threads._words[pool.SLEEPERS] < 18:
            time.sleep(0.01)
        words.copy_(torch.tensor([0, 200_000]))
        tape.run(19)
        assert words[1] > 0
    threads.close()


@needs_two_cpus
def test_threads_stay_on_their_nodes_and_give_the_same_bits():
    others, weights, x = set(threading.enumerate()), matrix("int4", 2048, 4096, 64), torch.randn(3, 4096)
    spread, lone = CpuBackend(exact=False, threads=6, nodes=[CPUS[:1], CPUS[1:2]]), CpuBackend(exact=False, threads=1)
    homes = [sorted(os.sched_getaffinity(thread.native_id)) for thread in set(threading.enumerate()) - others]
    assert sorted(homes) == [CPUS[:1]] * 2 + [CPUS[1:2]] * 3
    assert torch.equal(*(ops.linear(x, ops.pack([Projection(weights)])) for ops in (spread, lone)))
    assert sorted(os.sched_getaffinity(0)) == CPUS
    spread.close()


@needs_two_cpus
def test_a_node_whose_cpus_are_gone_only_loses_its_threads():
    ops, x = CpuBackend(exact=False, threads=4, nodes=[CPUS[:1], [100_000]]), torch.randn(2 << 20)
    assert torch.equal(ops.keep(x), x)
    ops.close()


@pytest.mark.parametrize(
    ("sizes", "pages", "expected"), [((8, 8), 6, "000111"), ((12, 4), 8, "00000011"), ((4,) * 4, 4.2, "01233")]
)
def test_a_page_is_first_written_on_the_node_that_reads_it(monkeypatch, sizes, pages, expected):
    memory, here = fresh_memory(8 * HUGE_PAGE).fill_(9), [None]
    firsts, writers = memory[: 8 * HUGE_PAGE : HUGE_PAGE], {}

    def move(_, cpus):
        writers.update({page: here[0] for page, byte in enumerate(firsts) if not byte and page not in writers})
        here[0] = cpus and cpus[0] // 1000

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: None, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", move, raising=False)
    Teams(16, nodes_of(*sizes)).place(memory, int(pages * HUGE_PAGE))
    assert "".join(str(writers[page]) for page in sorted(writers)) == expected


def test_small_weights_go_to_the_nodes_in_turn_and_stay_whole(monkeypatch):
    visits = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: None, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: cpus and visits.append(cpus[0]), raising=False)
    memory, weights = WeightMemory(Teams(4, nodes_of(2, 2)).place), torch.randn(100, 100_000)
    assert torch.equal(torch.stack([memory.keep(row) for row in weights]), weights)
    assert min(visits.count(0), visits.count(1000)) > len(visits) // 4
