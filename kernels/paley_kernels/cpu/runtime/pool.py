"""Threads that run a list of kernels together, in native code from the first kernel to the last.

There is no barrier. Threads claim tasks from their team's counter and then from the other teams', and whoever finishes
a kernel's last task opens the next kernel. So a thread that the system has put aside holds up nobody, unless it is in
the middle of a task. A thread that waits for a kernel to open prefetches the next matmul's weights, so that memory
stays busy through a step's serial parts.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from paley_kernels.arithmetic import round_up
from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.atomics import LINE, publish, read, spin, update
from paley_kernels.cpu.jit.compiler import COUNT, ITEM, PLANNING, TASK, TASKS_PER_THREAD, compile_kernel
from paley_kernels.cpu.jit.ir import (
    Cell,
    Index,
    Pointer,
    Value,
    address,
    as_long_as,
    assign,
    call,
    constant,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from paley_kernels.cpu.jit.targets import Target
from paley_kernels.cpu.runtime.teams import Node, Teams, run_start

# The pool's words.
JOB, SLEEPERS, INSIDE = 0, LINE, 2 * LINE
WAKE_READ, WAKE_WRITE, THREADS, TEAMS, TEAM_STARTS, IDLE = range(3 * LINE, 3 * LINE + 6)
NO_JOB, STOP = 0, 1
BEGIN, JOIN = 1, 2
# A thread's own words. Its team's round of the teams starts at ROUND.
NUMBER, MESSAGE, ROUND = range(3)
# A job's first line. Each kernel, and the end, then has a line of its own and one for each team.
CALL_COUNT, SCRATCH, SCRATCH_STRIDE = range(3)
# OPENED is 0 until the kernel may start, then its plan plus 1. The last three are of this matmul, or else of the next.
OPENED, DONE, CODE, ARGUMENTS, WEIGHTS, TILES, TILE_BYTES = range(7)
CLAIMED, FINISHED = range(2)

LINE_BYTES = 8 * LINE
MOST_PREFETCHED = 256 << 10  # by a thread: half of a small second-level cache
BURST = 8 * LINE_BYTES  # prefetched between two looks at OPENED

# About 0.1 ms: with few threads it bridges the gaps within a step, and leaves the core free when no step follows.
# Many threads take longer to wake and have cores to spare, so they also wait out the Python between two steps.
IDLE_SPINS, MOST_IDLE_SPINS = 4096, 65536


def _pipe(how: str, pool: Pointer, end: int, word: Pointer) -> None:
    call(how, "i64", 0, pool[end].to("i32"), word, constant(8))


def _wake(pool: Pointer, me: Pointer, sleepers: Value) -> None:
    """Wakes two, and tells each how many it must wake in turn."""
    for branch in (sleepers - sleepers // 2, sleepers // 2):
        with when(branch > 0):
            me[MESSAGE] = branch - 1
            _pipe("write", pool, WAKE_WRITE, me + MESSAGE)


class _Part:
    """One thread's part in a job."""

    def __init__(self, pool: Pointer, me: Pointer, job: Pointer) -> None:
        self.pool, self.me, self.job = pool, me, job
        self.count = job[CALL_COUNT]
        self.memory = address(job[SCRATCH] + job[SCRATCH_STRIDE] * me[NUMBER], "i8")
        self.threads, self.teams, self.starts = pool[THREADS], pool[TEAMS], address(pool[TEAM_STARTS], "i64")

    def state(self, index: Index) -> Pointer:
        return self.job + ((self.teams + 1) * index + 1) * LINE

    def invoke(self, index: Value, task: Index, count: Index) -> Value:
        function, arguments = (address(self.state(index)[word], "i8") for word in (CODE, ARGUMENTS))
        called = f"call i64 {function.name}({arguments}, {constant(task)}, {constant(count)}, {self.memory})"
        return Value(assign(called), "i64")

    def open_from(self, first: Index) -> None:
        """Kernels of a single task are run on the spot."""
        index, plan = Cell(first), Cell(0)
        with as_long_as(lambda: plan.value.equals(0) & (index.value <= self.count)):
            with when(index.value < self.count):
                plan.value = self.invoke(index.value, PLANNING, self.threads)
            with when((plan.value % ITEM).equals(1)):
                self.invoke(index.value, 0, maximum(plan.value // ITEM, 1))
                plan.value = 0
            publish(self.state(index.value) + OPENED, plan.value + 1)
            index.value += 1
        with when((plan.value > 0) & (read(self.pool + SLEEPERS) > 0)):
            _wake(self.pool, self.me, update("xchg", self.pool + SLEEPERS, 0))

    def take(self) -> None:
        weights, fetched, wanted = Cell(0), Cell(0), Cell(0)
        for index in loop(0, self.count + 1):
            state, spins = self.state(index), Cell(0)
            self._prefetch_call(minimum(index + 2, self.count))
            with as_long_as(lambda: read(state + OPENED).equals(0)):  # noqa: B023
                with when(state[WEIGHTS].differs(weights.value)):
                    weights.value = state[WEIGHTS]
                    fetched.value, wanted.value = self._likely_weights(state)
                with when(fetched.value < wanted.value):
                    for offset in range(0, BURST, LINE_BYTES):
                        simd.prefetch(address(fetched.value, "i8") + offset)
                    fetched.value += BURST
                with when(fetched.value >= wanted.value):
                    spin(spins)
            plan = read(state + OPENED) - 1
            for turn in loop(0, select(plan > 0, self.teams, 0)):
                with when(read(self.state(index + 1) + OPENED).equals(0)):
                    self._take_from(index, plan, self.me[turn + ROUND], turn.equals(0))

    def _prefetch_call(self, index: Value) -> None:
        """Weights have swept the caches since the last step, and whoever opens a kernel keeps the rest waiting."""
        for word in (CODE, ARGUMENTS):
            for offset in range(0, 4 * LINE_BYTES, LINE_BYTES):
                simd.prefetch(address(self.state(index)[word], "i8") + offset)
        simd.prefetch(self.state(index) + (self.me[ROUND] + 1) * LINE)
        simd.prefetch(self.state(index + 1))

    def _likely_weights(self, state: Pointer) -> tuple[Value, Value]:
        """Where one of its team's first tasks reads. The very first is apt to go to whoever opens the kernel."""
        team, tiles = self.me[ROUND], state[TILES]
        tasks = minimum(tiles, TASKS_PER_THREAD * self.threads)
        first, end = self._tasks_of(team, tasks)
        task, start, stop = first + maximum(self.me[NUMBER] - self.starts[team], 1), Cell(0), Cell(0)
        with when(task < end):
            for side, bound in enumerate((start, stop)):
                bound.value = state[WEIGHTS] + run_start(task + side, first, end, tasks, tiles) * state[TILE_BYTES]
        return start.value, minimum(stop.value, start.value + MOST_PREFETCHED)

    def _tasks_of(self, team: Value, tasks: Value) -> tuple[Value, Value]:
        return tasks * self.starts[team] // self.threads, tasks * self.starts[team + 1] // self.threads

    def _take_from(self, index: Value, plan: Value, team: Value, is_own: Value) -> None:
        tasks, items, counters = plan % ITEM, plan // ITEM, self.state(index) + (team + 1) * LINE
        first, end = self._tasks_of(team, tasks)
        task, finished = Cell(first), Cell(0)
        with when(is_own ^ True):  # a look costs its owners less than a claim
            task.value = first + read(counters + CLAIMED)
        with when(task.value < end):
            task.value = first + update("add", counters + CLAIMED, 1)
        with as_long_as(lambda: task.value < end):
            start, stop = (run_start(task.value + side, first, end, tasks, items) for side in range(2))
            self.invoke(index, select(items > 0, start, task.value), select(items > 0, stop, tasks))
            finished.value += 1
            task.value = first + update("add", counters + CLAIMED, 1)
        with when(finished.value > 0):
            size = end - first
            with when((update("add", counters + FINISHED, finished.value) + finished.value).equals(size)):
                done = Cell(size)
                with when(size < tasks):
                    done.value += update("add", self.state(index) + DONE, size)
                with when(done.value.equals(tasks)):
                    self.open_from(index + 1)


def _lead() -> None:
    """Takes the pool, a job's address in the place of a task, BEGIN, JOIN or both in the place of a count, and the
    thread's own words in the place of scratch."""
    pool, job = Pointer("%arguments", "i64"), address(TASK, "i64")
    part = _Part(pool, Pointer("%scratch", "i64"), job)
    with when((COUNT & BEGIN).differs(0)):
        for index in loop(0, (part.count + 1) * (part.teams + 1)):
            job[(index + 1) * LINE] = job[(index + 1) * LINE + 1] = 0
        publish(pool + JOB, TASK)
        part.open_from(0)
    with when((COUNT & JOIN).differs(0)):
        part.take()
        publish(pool + JOB, NO_JOB)


def _work() -> None:
    """Takes the pool, and the thread's own words in the place of scratch."""
    pool, me, spins = Pointer("%arguments", "i64"), Pointer("%scratch", "i64"), Cell(0)
    with as_long_as(lambda: read(pool + JOB).differs(STOP)):
        with when(read(pool + JOB) > STOP):
            update("add", pool + INSIDE, 1)  # before the job is read, so that its memory is kept
            job = read(pool + JOB)
            with when(job > STOP):
                _Part(pool, me, address(job, "i64")).take()
            update("sub", pool + INSIDE, 1)
            spins.value = 0
        spin(spins)
        with when(spins.value > pool[IDLE]):
            # A wake-up that is missed here comes with the next kernel.
            update("add", pool + SLEEPERS, 1)
            me[MESSAGE] = 0  # for a read that a signal interrupts
            _pipe("read", pool, WAKE_READ, me + MESSAGE)
            _wake(pool, me, me[MESSAGE])
            spins.value = 0


def native(kernel: Callable[[], None], target: Target) -> Callable[[int, int, int, int], int]:
    """ctypes lets go of the GIL for the call."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(compile_kernel(kernel, (), (), target).address)


class Job:
    """Kernels to run in order, with their threads' scratch and the counters by which those share the work."""

    def __init__(self, calls: np.ndarray, scratch_bytes: int, teams: Teams) -> None:
        """`calls` is int64 [kernels, 5]: each kernel's words from CODE on."""
        self._calls, self._scratch = calls, aligned_zeros(scratch_bytes // 8 * teams.threads)
        self._stride = (len(teams) + 1) * LINE
        self._header = len(calls), self._scratch.ctypes.data, scratch_bytes
        self.renew_state()

    def renew_state(self) -> None:
        """The state is all that a late thread reads, so it alone must outlive the job."""
        self.state = aligned_zeros(LINE + (len(self._calls) + 1) * self._stride)
        self.state[: len(self._header)] = self._header
        self.state[LINE:].reshape(-1, self._stride)[:-1, CODE : TILE_BYTES + 1] = self._calls
        self.address = self.state.ctypes.data


class Pool:
    def __init__(self, threads: int, target: Target, nodes: Sequence[Node] = (), *, lingers: bool = True) -> None:
        """The caller of `run` is thread 0, and is tied to no node. A pool that takes turns on its cores with another
        must not linger."""
        self.threads, self.teams = threads, (teams := Teams(threads, nodes))
        self._lead = native(_lead, target)
        own_words = round_up(ROUND + len(teams), LINE)
        self._words = words = aligned_zeros(4 * LINE + threads * own_words + len(teams.starts))
        self._address = words.ctypes.data
        own, starts = words[4 * LINE : -len(teams.starts)].reshape(threads, -1), words[-len(teams.starts) :]
        starts[:] = teams.starts
        idle = min(IDLE_SPINS * max(threads // 4, 1), MOST_IDLE_SPINS) if lingers else IDLE_SPINS
        words[WAKE_READ : IDLE + 1] = *os.pipe(), threads, len(teams), starts.ctypes.data, idle
        self._own = own[0].ctypes.data
        self._visited: list[np.ndarray] = []  # finished jobs, which a late thread may still be reading
        self._turn = threading.Lock()
        workers: list[threading.Thread] = []
        for number, its in enumerate(own):
            team = teams.of(number)
            its[NUMBER], its[ROUND : ROUND + len(teams)] = number, teams.round_of(team)
            if number:
                arguments = self._address, 0, 0, its.ctypes.data
                workers.append(threading.Thread(target=native(_work, target), args=arguments, daemon=True))
                with teams.on_node(teams.homes[team]):
                    workers[-1].start()
        self.close = weakref.finalize(self, _stop, words, workers, self._turn, self._visited)

    def run(self, job: Job, meanwhile: Callable[[], None] | None = None) -> None:
        """The caller does `meanwhile`, which may run no kernel, before it joins the other threads."""
        with self._turn:
            if not self.close.alive:
                raise RuntimeError("the CPU back end has been closed")
            if self._words[INSIDE]:  # a late thread may be reading the state of this job's last run
                self._visited.append(job.state)
                job.renew_state()
            else:
                self._visited.clear()
            self._visited.append(job.state)
            try:
                if meanwhile:
                    self._lead(self._address, job.address, BEGIN, self._own)
                    meanwhile()
            finally:
                self._lead(self._address, job.address, JOIN if meanwhile else BEGIN | JOIN, self._own)


def aligned_zeros(count: int) -> np.ndarray:
    words = np.zeros(count + LINE, np.int64)
    first = -words.ctypes.data // 8 % LINE
    return words[first : first + count]


def _stop(words: np.ndarray, workers: list[threading.Thread], turn: threading.Lock, visited: list[np.ndarray]) -> None:
    with turn:
        words[JOB] = STOP
    os.write(words[WAKE_WRITE], bytes(8 * len(workers)))
    for worker in workers:
        worker.join()
    visited.clear()
    os.close(words[WAKE_READ])
    os.close(words[WAKE_WRITE])
