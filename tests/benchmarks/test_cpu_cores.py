import numpy as np
import pytest

from benchmarks.cpu_cores import Call, project
from paley_kernels.cpu.runtime.teams import Teams

STAGE = Call("stage", 1, 0.0, np.array([2.0]), 0)


@pytest.mark.parametrize(
    ("tasks", "bandwidth", "prefetched", "seconds"),
    [
        (8, np.inf, 0, 2),  # two each
        (9, np.inf, 0, 3),  # one thread takes a third
        (8, 200, 0, 4),  # 800 bytes
        (9, 200, 0, 5),  # the last, alone, is not held up by memory
        (8, 200, 50, 3.25),  # three threads have fetched 150 bytes
        (8, 50, 1000, 14),  # memory has given 100 while the stage ran
    ],
)
def test_the_projection_agrees_with_cases_simple_enough_to_work_out(tasks, bandwidth, prefetched, seconds):
    matmul = Call("matmul", 1, 0.0, np.ones(tasks), 100 * tasks)
    parts = project([STAGE, matmul], Teams(4), bandwidth, 0.0, prefetched)
    assert (parts["stage, on one thread"], parts["matmul"]) == pytest.approx((2, seconds))
