"""Threads that run a list of kernels together, in native code from the first kernel to the last.

There is no barrier. Threads claim tasks from a counter, and whoever finishes a kernel's last task opens the next
kernel. So a thread that the system has put aside holds up nobody, unless it is in the middle of a task.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import COUNT, PLANNING, TASK, compile_kernel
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
    line,
    loop,
    when,
)
from paley_kernels.cpu.jit.targets import Target

LINE = 8  # int64s in a cache line; words that different threads fight over get a line each

# The pool's words.
JOB, SLEEPERS, INSIDE, WAKE_READ, WAKE_WRITE, THREADS = 0, LINE, 2 * LINE, 3 * LINE, 3 * LINE + 1, 3 * LINE + 2
NO_JOB, STOP = 0, 1
BEGIN, JOIN = 1, 2
# A job's first line. A line follows for each kernel, and one for the end.
CALLS, CALL_COUNT, SCRATCH, SCRATCH_STRIDE = range(4)
OPENED, CLAIMED, FINISHED = range(3)  # OPENED is 0 until the kernel may start, then its number of tasks plus 1

SPINS_PER_YIELD = 128
IDLE_SPINS = 4096  # about 0.1 ms: bridges the gaps within a step, and leaves the core free when no step follows


def _load(at: Pointer) -> Value:
    return Value(assign(f"load atomic i64, {at} seq_cst, align 8"), "i64")


def _store(at: Pointer, value: Index) -> None:
    line(f"store atomic {constant(value)}, {at} seq_cst, align 8")


def _update(how: str, at: Pointer, value: Index) -> Value:
    """Gives the old value."""
    return Value(assign(f"atomicrmw {how} {at}, {constant(value)} seq_cst"), "i64")


def _spin(spins: Cell) -> None:
    spins.value += 1
    simd.spin_hint()
    with when((spins.value % SPINS_PER_YIELD).equals(0)):
        call("sched_yield", "i32", 0)


def _pipe(how: str, pool: Pointer, end: int, byte: Pointer) -> None:
    call(how, "i64", 0, pool[end].to("i32"), byte, constant(1))


def _take_part(pool: Pointer, job: Pointer, thread: Index, *, only_open: bool = False) -> None:
    calls, count = address(job[CALLS], "i64"), job[CALL_COUNT]
    memory = address(job[SCRATCH] + job[SCRATCH_STRIDE] * thread, "i8")

    def state(index: Value) -> Pointer:
        return job + (index + 1) * LINE

    def invoke(index: Value, task: Index, tasks: Value) -> Value:
        function, arguments = address(calls[2 * index], "i8"), address(calls[2 * index + 1], "i8")
        return Value(assign(f"call i64 {function.name}({arguments}, {constant(task)}, {tasks}, {memory})"), "i64")

    def open_from(first: Index) -> None:
        """Kernels of a single task are run on the spot."""
        index, tasks = Cell(first), Cell(0)
        with as_long_as(lambda: tasks.value.equals(0) & (index.value <= count)):
            with when(index.value < count):
                tasks.value = invoke(index.value, PLANNING, pool[THREADS])
            with when(tasks.value.equals(1)):
                invoke(index.value, 0, tasks.value)
                tasks.value = 0
            _store(state(index.value) + OPENED, tasks.value + 1)
            index.value += 1
        with when((tasks.value > 0) & (_load(pool + SLEEPERS) > 0)):
            for _ in loop(0, _update("xchg", pool + SLEEPERS, 0)):
                _pipe("write", pool, WAKE_WRITE, pool)

    if only_open:
        open_from(0)
        return
    for index in loop(0, count + 1):
        mine, spins = state(index), Cell(0)
        with as_long_as(lambda: _load(mine + OPENED).equals(0)):  # noqa: B023
            _spin(spins)
        tasks = _load(mine + OPENED) - 1
        with when(tasks > 0):
            task, finished = Cell(_update("add", mine + CLAIMED, 1)), Cell(0)
            with as_long_as(lambda: task.value < tasks):  # noqa: B023
                invoke(index, task.value, tasks)
                finished.value += 1
                task.value = _update("add", mine + CLAIMED, 1)
            with when(finished.value > 0):
                before = _update("add", mine + FINISHED, finished.value)
                with when((before + finished.value).equals(tasks)):
                    open_from(index + 1)


def _lead() -> None:
    """Takes the pool, a job's address in the place of a task, and BEGIN, JOIN or both in the place of a count."""
    pool, job = Pointer("%arguments", "i64"), address(TASK, "i64")
    with when((COUNT & BEGIN).differs(0)):
        for index in loop(1, job[CALL_COUNT] + 2):
            for word in (OPENED, CLAIMED, FINISHED):
                job[index * LINE + word] = 0
        _store(pool + JOB, TASK)
        _take_part(pool, job, 0, only_open=True)
    with when((COUNT & JOIN).differs(0)):
        _take_part(pool, job, 0)
        _store(pool + JOB, NO_JOB)


def _work() -> None:
    """Takes the pool, and the thread's number in the place of a count."""
    pool, spins = Pointer("%arguments", "i64"), Cell(0)
    with as_long_as(lambda: _load(pool + JOB).differs(STOP)):
        with when(_load(pool + JOB) > STOP):
            _update("add", pool + INSIDE, 1)  # before the job is read, so that its memory is kept
            job = _load(pool + JOB)
            with when(job > STOP):
                _take_part(pool, address(job, "i64"), COUNT)
            _update("sub", pool + INSIDE, 1)
            spins.value = 0
        _spin(spins)
        with when(spins.value > IDLE_SPINS):
            # A wake-up that is missed here comes with the next kernel.
            _update("add", pool + SLEEPERS, 1)
            _pipe("read", pool, WAKE_READ, Pointer("%scratch", "i8"))
            spins.value = 0


def _native(kernel: Callable[[], None], target: Target) -> Callable[[int, int, int, int], int]:
    """ctypes lets go of the GIL for the call."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(compile_kernel(kernel, (), (), target).address)


class Job:
    """Kernels to run in order, with their threads' scratch and the counters by which those share the work."""

    def __init__(self, calls: np.ndarray, scratch_bytes: int, threads: int) -> None:
        """`calls` is int64 [kernels, 2]: the addresses of the code and of the arguments."""
        self._calls, self._scratch = calls, aligned_zeros(scratch_bytes // 8 * threads)
        self._header = calls.ctypes.data, len(calls), self._scratch.ctypes.data, scratch_bytes
        self.renew_state()

    def renew_state(self) -> None:
        self.state = aligned_zeros((len(self._calls) + 2) * LINE)
        self.state[: len(self._header)] = self._header
        self.address = self.state.ctypes.data


class Pool:
    def __init__(self, threads: int, target: Target) -> None:
        self.threads = threads
        self._lead = _native(_lead, target)
        self._words = words = aligned_zeros(5 * LINE)
        self._address = words.ctypes.data
        words[[WAKE_READ, WAKE_WRITE, THREADS]] = *os.pipe(), threads
        self._visited: list[np.ndarray] = []  # finished jobs, which a late thread may still be reading
        self._turn = threading.Lock()
        wake_byte = words[4 * LINE :].ctypes.data
        workers = [
            threading.Thread(target=_native(_work, target), args=(self._address, 0, number, wake_byte), daemon=True)
            for number in range(1, threads)
        ]
        for worker in workers:
            worker.start()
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
                    self._lead(self._address, job.address, BEGIN, 0)
                    meanwhile()
            finally:
                self._lead(self._address, job.address, JOIN if meanwhile else BEGIN | JOIN, 0)


def aligned_zeros(count: int) -> np.ndarray:
    words = np.zeros(count + LINE, np.int64)
    first = -words.ctypes.data // 8 % LINE
    return words[first : first + count]


def _stop(words: np.ndarray, workers: list[threading.Thread], turn: threading.Lock, visited: list[np.ndarray]) -> None:
    with turn:
        words[JOB] = STOP
    os.write(words[WAKE_WRITE], bytes(len(workers)))
    for worker in workers:
        worker.join()
    visited.clear()
    os.close(words[WAKE_READ])
    os.close(words[WAKE_WRITE])
