"""Projects one stream's decode step of Llama-3.1-8B in W4A16 onto many cores. It measures on one core, of an x86-64.

python -m benchmarks.cpu_cores [--threads 64] [--context 1024] [--handover 2]

It cuts the recorded step as the pool would for that many threads, times each task alone, and deals the tasks out to
made-up threads in the pool's order. Ideal is one thread's time for the step's kernels, divided by the threads.
"""

import argparse
import ctypes
import heapq
import socket
import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks.configs import LLAMA_8B, config
from benchmarks.cpu_bandwidth import dummy_engine
from paley import SamplingParams
from paley.core.engine import Engine
from paley.messages import Request
from paley_kernels.cpu.jit import compiler
from paley_kernels.cpu.jit.compiler import COUNT, ITEM, PLANNING, TASK
from paley_kernels.cpu.jit.ir import Pointer, Value, address, assign, call, constant, leave, line, loop
from paley_kernels.cpu.jit.targets import host_target
from paley_kernels.cpu.runtime.pool import native
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.cpu.runtime.teams import Teams, run_start
from paley_server.engines import engine_process

LAYERS = 4  # they stand for all 32, and with the head are far larger than any cache
ROUNDS, REPEATS, STEPS = 5, 3, 8
BANDWIDTHS = (400e9, 800e9, np.inf)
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


def team_tasks(teams: Teams, tasks: int) -> list[range]:
    return [range(tasks * first // teams.threads, tasks * end // teams.threads) for first, end in pairwise(teams.starts)]


def time_tasks(tape: Tape, teams: Teams, copies: float) -> list[Call]:
    """Tasks run last first, so that none gains from its neighbour's prefetching. On many cores a thread's first task
    finds its inputs in other cores' caches, so here it finds them in memory."""
    names = {kernel.address: key[1] for key, kernel in compiler._compiled.items()}
    run, flush, words = native(timed, host_target()), native(evict, host_target()), (ctypes.c_int64 * 4)()
    at, scratch, calls = ctypes.addressof(words), tape._job._scratch.ctypes.data, []
    for words[0], words[1] in tape._job._calls.tolist():
        items, tasks = divmod(run(at, PLANNING, teams.threads, scratch), ITEM)
        calls.append(Call(names[words[0]], copies, words[2] / 1e9, np.zeros(tasks)))
        for its, (first, end) in reversed([*zip(team_tasks(teams, tasks), pairwise(teams.starts), strict=True)]):
            for task in reversed(its):
                borders = [run_start(task + side, its.start, its.stop, tasks, items) for side in (0, 1) if items]
                if teams.threads > 1 and task - its.start < end - first:
                    for start, buffer in tape._buffers.items():
                        flush(start, 0, min(len(buffer) // LOGIT_ROWS, 1 << 20), 0)
                run(at, *(borders or (task, tasks)), scratch)
                calls[-1].tasks[task] = words[2] / 1e9
    return calls


def time_step(engine: Engine, teams: Teams) -> list[Call]:
    """Each task's median time, which leaves out the system's interruptions."""
    calls: list[Call] = []

    def run(tape: Tape, rows: int, meanwhile: None = None) -> None:
        tape.rows[0], copies = rows, 1 if calls else LLAMA_8B["num_hidden_layers"] / LAYERS
        for same in zip(*(time_tasks(tape, teams, copies) for _ in range(REPEATS)), strict=True):
            tasks = np.median([one.tasks for one in same], axis=0)
            calls.append(Call(same[0].name, copies, median(one.planning for one in same), tasks))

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


def span(tasks: np.ndarray, teams: Teams) -> float:
    """When the last of a kernel's tasks ends."""
    queues = [list(reversed(tasks[its])) for its in team_tasks(teams, len(tasks))]
    free = sorted((0.0, thread - teams.starts[teams.of(thread)], thread) for thread in range(teams.threads))
    while any(queues):
        now, turn, thread = heapq.heappop(free)
        queue = next(queues[team] for team in teams.round_of(teams.of(thread)) if queues[team])
        heapq.heappush(free, (now + queue.pop(), turn, thread))
    return max(free)[0]


def project(calls: list[Call], teams: Teams, slowdown: float, handover: float) -> Counter[str]:
    """Seconds by kind. Where memory is the limit, every task that runs beside others is `slowdown` times longer."""
    parts: Counter[str] = Counter()
    for one in calls:
        parts["planning"] += one.copies * one.planning
        if len(one.tasks) == 1:
            parts[f"{one.name}, on one thread"] += one.copies * one.tasks[0]
        elif len(one.tasks):
            slower = max(slowdown * min(len(one.tasks) / teams.threads, 1), 1)
            parts[one.name] += one.copies * span(one.tasks, teams) * slower
            parts["handovers"] += one.copies * handover
    return parts


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(engine: Engine, threads: int, handover: float) -> None:
    teams, model = Teams(threads), engine.runner.model
    step_bytes = model.block_bytes * LLAMA_8B["num_hidden_layers"] / LAYERS + model.head.nbytes
    rounds = [(time_step(engine, Teams(1)), time_step(engine, teams), time_outside(engine)) for _ in range(ROUNDS)]
    for bandwidth in BANDWIDTHS:
        ideals, steps = [], []
        for whole, cut, outside in rounds:
            unlimited = sum(one.copies * one.tasks.sum() for one in whole) / threads
            ideals.append(max(unlimited, step_bytes / bandwidth))
            steps.append(project(cut, teams, ideals[-1] / unlimited, handover) + Counter({"Python": outside}))
        shares = [ideal / step.total() for ideal, step in zip(ideals, steps, strict=True)]
        print(
            f"memory of {bandwidth / 1e9:.0f} GB/s: ideal {median(ideals) * 1e3:.2f} ms, "
            f"projected {median(step.total() for step in steps) * 1e3:.2f} ms: {spread(shares, '.0%')}"
        )
    print(f"With no limit, which takes {step_bytes / median(ideals) / 1e9:,.0f} GB/s, in ms:")
    for name, _ in steps[0].most_common():
        print(f"  {name:28} {spread([step[name] * 1e3 for step in steps], '.2f')}")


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
    report(engine, args.threads, args.handover / 1e6)


if __name__ == "__main__":
    main()
