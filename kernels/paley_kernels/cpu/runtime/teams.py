"""Which threads share a counter of tasks, on which NUMA node they run, and how a kernel's work is cut among them."""

import mmap
import os
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, groupby, pairwise
from typing import Any

from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.cpu.layout import HUGE_PAGE

Node = Collection[int]  # the numbers of a NUMA node's usable CPUs
LARGEST_TEAM = 8  # a counter changes hands once a task, and with more threads they would queue for it


class Teams:
    """Threads are numbered node by node, and each team has the same share of a kernel's tasks as of the threads.

    With no nodes, or too few threads to spread evenly over them, the system places the threads.
    """

    def __init__(self, threads: int, nodes: Sequence[Node] = ()) -> None:
        self.threads = threads
        self.nodes = nodes if threads >= 2 * len(nodes) or len(nodes) == 1 else ()
        cpus = [0, *accumulate(map(len, self.nodes))] if self.nodes else [0, 1]
        self.node_starts = [ceil_div(threads * before, cpus[-1]) for before in cpus]
        self.starts, self.homes = [0], []  # each team's first thread, then the number of threads; and its node
        for node, (first, end) in enumerate(pairwise(self.node_starts)):
            count = ceil_div(end - first, LARGEST_TEAM)
            self.starts += [first + (end - first) * (team + 1) // count for team in range(count)]
            self.homes += [node] * count

    def __len__(self) -> int:
        return len(self.homes)

    def of(self, thread: int) -> int:
        return bisect_right(self.starts, thread) - 1

    def round_of(self, team: int) -> list[int]:
        """Whose tasks a team takes, in order: its own, its node's, and then the rest."""
        return sorted(range(len(self)), key=lambda to: (self.homes[to] != self.homes[team], (to - team) % len(self)))

    @contextmanager
    def on_node(self, node: int) -> Iterator[None]:
        """Moves the calling thread there. Threads that it starts stay there, as does memory that it writes first."""
        if not self.nodes:
            yield
            return
        before = os.sched_getaffinity(0)
        try:
            with suppress(OSError):  # a container may lose CPUs as it runs, and the wrong node is only slower
                os.sched_setaffinity(0, self.nodes[node])
            yield
        finally:
            with suppress(OSError):
                os.sched_setaffinity(0, before)

    def place(self, unused: Tensor, size: int) -> None:
        """Puts each huge page that starts in the first `size` of these bytes on the node whose threads will read it.

        Linux gives a page to the node that writes it first. Unlike `mbind`, that needs no privilege in a container,
        and leaves a policy from `numactl` in force.
        """

        def home(offset: int) -> int:
            if size < len(self.nodes) * HUGE_PAGE:  # too small to divide, so the nodes take turns
                return (unused.data_ptr() + offset) // HUGE_PAGE % len(self.nodes)
            return self.homes[self.of(min(offset + HUGE_PAGE // 2, size - 1) * self.threads // size)]

        offsets = range(-unused.data_ptr() % HUGE_PAGE, size, HUGE_PAGE) if self.nodes else ()
        for node, pages in groupby(offsets, home):
            with self.on_node(node):
                for offset in pages:
                    unused.numpy()[offset : offset + HUGE_PAGE : mmap.PAGESIZE] = 0


def run_start(task: Any, first: Any, end: Any, tasks: Any, items: Any) -> Any:
    """The first item of `task`, in a team that has the tasks from `first` to `end`. For numbers, or a kernel's values.

    A team's runs shrink evenly, from twice the mean to almost one item. So all threads end at about the same time,
    also if some are slower.
    """
    start, stop = first * items // tasks, end * items // tasks
    count, left = end - first, end - task
    return stop - left - (stop - start - count) * left * left // (count * count)
