"""A graph's step may end in sequences that have no rows."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import cases, mixer_cases
from paley_kernels.triton import TritonBackend
from tests.kernels.triton.test_operations import DEVICE

pytestmark = pytest.mark.triton


def test_they_change_no_result_and_no_state():
    ops = TritonBackend(DEVICE, torch.float32, exact=True)
    layer = mixer_cases.scan(ops, "delta", 2, 1, 16, 16)
    x = cases.normal(ops, 4, mixer_cases.input_width(layer))
    step = cases.step_of({0: (0, 3), 1: (0, 1)}, torch.zeros(2, 1, dtype=torch.int32, device=DEVICE))
    # The number past the last row is stale, and names a state far outside the pool.
    reads, writes = step.slots.new_tensor([[-1, -1, -1, -1, 2**30], [-1, -1, 0, 1, 2**30]])[:, :4]

    def run(starts):
        states = ops.allocate_states(layer.state, 2).zero_()
        changed = replace(step, starts=step.starts.new_tensor(starts), state_reads=reads, state_writes=writes)
        return ops.scan(x, layer, states, changed), states

    assert all(map(torch.equal, run([0, 3, 4]), run([0, 3, 4, 4, 4])))
