"""Projects one stream's decode step of Llama-3.1-8B in W4A16 onto many cores. It measures on one core, of an x86-64.

python -m benchmarks.cpu_cores [--threads 64] [--context 1024] [--handover 2]

It cuts the recorded step as the pool would for that many threads, times each task alone, and deals the tasks out to
made-up threads in the pool's order. Ideal is one thread's time for the step's kernels, divided by the threads, or
the time that memory takes to give the weights and the cache, whichever is longer.
"""

import argparse
import ctypes
import heapq
import socket
import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise, product
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks.configs import LLAMA_8B, config
from benchmarks.cpu_bandwidth import dummy_engine, spread
from paley import SamplingParams
from paley.core.engine import Engine
from paley.messages import Request
from paley_kernels.cpu.jit import compiler
from paley_kernels.cpu.jit.compiler import COUNT, ITEM, PLANNING, TASK
from paley_kernels.cpu.jit.ir import Pointer, Value, address, assign, call, constant, leave, line, loop
from paley_kernels.cpu.jit.targets import host_target
from paley_kernels.cpu.runtime.pool import MOST_PREFETCHED, native
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.cpu.runtime.teams import Teams, run_start
from paley_server.engines import engine_process

LAYERS = 4  # they stand for all 32, and with the head are far larger than any cache
ROUNDS, REPEATS, STEPS = 5, 3, 8
BANDWIDTHS = (400e9, 800e9, np.inf)
SCALES_TOO = 1 + 16 / (4 * 128)  # a matrix's bytes for each byte of its codes
LOGIT_ROWS = 64  # no buffer of a tape has fewer rows


def nanoseconds(words: Pointer) -> Value:
    call("clock_gettime", "i32", 0, constant(time.CLOCK_MONOTONIC, "i32"), words)
    return words[0] * 10**9 + words[1]


def invoke(target: Pointer) -> Value:
    """Passes this call on to the kernel whose code and arguments are the two words at `target`."""
    function, arguments = address(target[0], "i8"), address(target[1], "i8")
    return Value(assign(f"call i64 {function.name}({arguments}, {TASK}, {COUNT}, ptr %scratch)"), "i64")


def timed() -> None:
    """Takes a kernel's two words, and leaves the nanoseconds in the third."""
    words = Pointer("%arguments", "i64")
    start, answer = nanoseconds(words + 2), invoke(words)
    words[2] = nanoseconds(words + 2) - start
    leave(answer)


def evict() -> None:
    for offset in loop(0, COUNT, 64):
        call("llvm.x86.sse2.clflush", "void", 0, Pointer("%arguments", "i8") + offset)
    line("fence seq_cst")


@dataclass
class Call:
    name: str
    copies: float  # how often the whole model makes it
    planning: float
    tasks: np.ndarray  # seconds
    nbytes: float  # of the weights or the cache that it reads


def team_tasks(teams: Teams, tasks: int) -> list[range]:
    return [
        range(tasks * first // teams.threads, tasks * end // teams.threads) for first, end in pairwise(teams.starts)
    ]


def time_tasks(tape: Tape, teams: Teams, copies: float, cache_bytes: int) -> list[Call]:
    """Tasks run last first, so that none gains from its neighbour's prefetching. On many cores a thread's first task
    finds its inputs in other cores' caches, so here it finds them in memory."""
    names = {kernel.address: key[1] for key, kernel in compiler._compiled.items()}
    run, flush, words = native(timed, host_target()), native(evict, host_target()), (ctypes.c_int64 * 4)()
    at, scratch, calls = ctypes.addressof(words), tape._job._scratch.ctypes.data, []
    for words[0], words[1], _, tiles, tile_bytes in tape._job._calls.tolist():
        items, tasks = divmod(run(at, PLANNING, teams.threads, scratch), ITEM)
        name = names[words[0]]
        nbytes = {"matmul": tiles * tile_bytes * SCALES_TOO, "attend": cache_bytes}.get(name, 0)
        calls.append(Call(name, 1 if name == "embed" else copies, words[2] / 1e9, np.zeros(tasks), nbytes))
        for its, (first, end) in reversed([*zip(team_tasks(teams, tasks), pairwise(teams.starts), strict=True)]):
            for task in reversed(its):
                borders = [run_start(task + side, its.start, its.stop, tasks, items) for side in (0, 1) if items]
                if teams.threads > 1 and task - its.start < end - first:
                    for start, buffer in tape._buffers.items():
                        flush(start, 0, min(len(buffer) // LOGIT_ROWS, 1 << 20), 0)
                run(at, *(borders or (task, tasks)), scratch)
                calls[-1].tasks[task] = words[2] / 1e9
    return calls


def time_step(engine: Engine, teams: Teams, context: int) -> list[Call]:
    """Each task's median time, which leaves out the system's interruptions."""
    calls: list[Call] = []
    runner = engine.runner
    cache_bytes = runner.ops.page_bytes(runner.model.cache_specs[0], context, runner.capacity.cache_dtype)

    def run(tape: Tape, rows: int, meanwhile: None = None) -> None:
        tape.rows[0], copies = rows, 1 if calls else LLAMA_8B["num_hidden_layers"] / LAYERS
        for same in zip(*(time_tasks(tape, teams, copies, cache_bytes) for _ in range(REPEATS)), strict=True):
            tasks = np.median([one.tasks for one in same], axis=0)
            calls.append(replace(same[0], planning=median(one.planning for one in same), tasks=tasks))

    with patch.object(Tape, "run", run):
        engine.step()
    return calls


def time_outside(engine: Engine) -> float:
    """The seconds of a step that the server's engine process spends outside native code."""
    pool, (link, front_end) = engine.runner.ops._pool, socket.socketpair()
    lead, step, inside, marks = pool._lead, engine.step, [], []

    def timed_lead(*arguments: int) -> None:
        start = time.perf_counter()
        lead(*arguments)
        inside.append(time.perf_counter() - start)

    def marked_step(*arguments: object) -> list:
        marks.append(time.perf_counter() - sum(inside))
        if len(marks) > STEPS:
            front_end.shutdown(socket.SHUT_WR)
        return step(*arguments)

    with link, front_end, patch.object(pool, "_lead", timed_lead), patch.object(engine, "step", marked_step):
        engine_process.run(engine, link)
    return median(np.diff(marks))


def ends(tasks: np.ndarray, teams: Teams) -> list[float]:
    """When each thread runs out of a kernel's tasks, in order."""
    queues = [list(reversed(tasks[its])) for its in team_tasks(teams, len(tasks))]
    free = sorted((0.0, thread - teams.starts[teams.of(thread)], thread) for thread in range(teams.threads))
    while any(queues):
        now, turn, thread = heapq.heappop(free)
        queue = next(queues[team] for team in teams.round_of(teams.of(thread)) if queues[team])
        heapq.heappush(free, (now + queue.pop(), turn, thread))
    return sorted(end for end, _, _ in free)


def project(calls: list[Call], teams: Teams, bandwidth: float, handover: float, prefetched: int) -> Counter[str]:
    """Seconds by kind. While the busy threads would read faster than memory gives, all slow down alike.

    What waiting threads prefetch is taken off the next matmul's bytes, but shortens none of its tasks.
    """
    parts, waited = Counter[str](), 0.0
    for one in calls:
        parts["planning"] += one.copies * one.planning
        waited += one.planning + (one.tasks.sum() if len(one.tasks) <= 1 else handover)
        if len(one.tasks) == 1:
            parts[f"{one.name}, on one thread"] += one.copies * one.tasks[0]
        elif len(one.tasks):
            rate = one.nbytes / one.tasks.sum()  # of a thread
            if one.name == "matmul":
                waiting = teams.threads - len(teams)  # none prefetches for a team's first task
                room = waiting * min(prefetched, one.nbytes / len(one.tasks))
                rate *= 1 - min(waited * min(bandwidth, waiting * rate), room) / one.nbytes
                waited = 0
            stretches, busy = np.diff([0, *ends(one.tasks, teams)]), np.arange(teams.threads, 0, -1)
            parts[one.name] += one.copies * stretches @ np.maximum(busy * rate / bandwidth, 1)
            parts["handovers"] += one.copies * handover
    return parts


def report(engine: Engine, threads: int, context: int, handover: float) -> None:
    teams = Teams(threads)
    rounds = [
        (time_step(engine, Teams(1), context), time_step(engine, teams, context), time_outside(engine))
        for _ in range(ROUNDS)
    ]
    step_bytes = sum(one.copies * one.nbytes for one in rounds[0][0])
    for bandwidth, prefetched in product(BANDWIDTHS, (0, MOST_PREFETCHED)):
        ideals, steps = [], []
        for whole, cut, outside in rounds:
            ideals.append(max(sum(one.copies * one.tasks.sum() for one in whole) / threads, step_bytes / bandwidth))
            steps.append(project(cut, teams, bandwidth, handover, prefetched) + Counter({"Python": outside}))
        shares = [ideal / step.total() for ideal, step in zip(ideals, steps, strict=True)]
        print(
            f"{bandwidth / 1e9:.0f} GB/s, {'with' if prefetched else 'no'} prefetching: ideal "
            f"{median(ideals) * 1e3:.2f} ms, projected {median(step.total() for step in steps) * 1e3:.2f} ms: "
            f"{spread(shares, '.0%')}"
        )
    for name, _ in steps[0].most_common():
        print(f"  {name:28} {spread([step[name] * 1e3 for step in steps], '.2f')} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--handover", type=float, default=2, help="microseconds from one kernel's end to the next")
    args = parser.parse_args()
    engine = dummy_engine(config("w4a16", num_hidden_layers=LAYERS), threads=1)
    params = SamplingParams(max_tokens=1000, temperature=0.7, top_k=40, top_p=0.95, ignore_eos=True)
    engine.submit(Request(0, [1000] * args.context, params))
    while not engine.step():
        pass
    report(engine, args.threads, args.context, args.handover / 1e6)


if __name__ == "__main__":
    main()
