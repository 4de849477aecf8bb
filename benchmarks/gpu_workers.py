"""Runs each case in a forked process, since a CUDA fault spoils a process for good and a hung kernel never returns."""

import math
import multiprocessing
import time
import traceback
from multiprocessing.connection import wait

import torch

OUT_OF_TIME = {"ok": None, "error": "out of time"}


def run_cases(cases, workers, deadline):
    """Yields each case's name and result as it ends. `ok` is None for those that the deadline cut off."""
    context, waiting, running = multiprocessing.get_context("fork"), list(cases), {}
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(running) < workers:
                name, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=_run, args=(cases[name], theirs))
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
    for name in [*(name for name, _ in running.values()), *waiting]:
        yield name, OUT_OF_TIME


@torch.inference_mode()
def _run(case, pipe):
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
