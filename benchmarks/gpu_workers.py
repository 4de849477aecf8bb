"""Runs each case in a forked process, since a CUDA fault spoils a process for good and a hung kernel never returns."""

import fcntl
import math
import multiprocessing
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch

OUT_OF_TIME = {"ok": None, "error": "out of time"}
_lock = None  # in a case's process, a file that it shares with the cases beside it


def take_gpu():
    """Waits until the cases beside this one have ended or wait here too, and keeps them waiting until it ends."""
    if _lock:
        fcntl.flock(_lock, fcntl.LOCK_EX)


def run_batches(cases, size, deadline):
    """For timings, which load and compile side by side and then `take_gpu` in turn."""
    names = list(cases)
    for first in range(0, len(names), size):
        yield from run_cases({name: cases[name] for name in names[first : first + size]}, size, deadline)


def run_cases(cases, workers, deadline):
    """Yields each case's name and result as it ends. `ok` is None for those that the deadline cut off."""
    context, waiting, running = multiprocessing.get_context("fork"), list(cases), {}
    lock = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed below)
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(running) < workers:
                name, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=_run, args=(cases[name], theirs, lock.name))
                process.start()
                theirs.close()
                running[ours] = name, process
            for pipe in wait(running, None if left == math.inf else left):
                name, process = running.pop(pipe)
                yield name, _result(pipe, process)
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
        lock.close()
    for name in [*(name for name, _ in running.values()), *waiting]:
        yield name, OUT_OF_TIME


@torch.inference_mode()
def _run(case, pipe, lock_path):
    global _lock
    _lock = open(lock_path)  # noqa: SIM115 (held until the process ends)
    fcntl.flock(_lock, fcntl.LOCK_SH)
    began = time.perf_counter()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        result = {"ok": True, **case()}
    except Exception as error:
        traceback.print_exc()
        result = {"ok": False, "error": f"{type(error).__name__}: {error}"}
    pipe.send({**result, "seconds": round(time.perf_counter() - began, 1)})


def _result(pipe, process):
    try:
        result = pipe.recv()
    except EOFError:
        result = None
    process.join()
    return result or {"ok": False, "error": f"its process ended with status {process.exitcode}"}
