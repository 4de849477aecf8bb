"""Top-k and top-p find the reference's token, in few passes over the vocabulary."""

import pytest
import torch

pytest.importorskip("triton")

from paley_kernels.reference.sampling import sample
from paley_kernels.triton import TritonBackend, sampling
from tests.kernels.triton.test_operations import GPU, TARGETS, guarded  # noqa: F401

pytestmark = [pytest.mark.triton, pytest.mark.skipif(GPU, reason="needs the interpreter")]

SIZE = 20_000  # five blocks


@pytest.mark.parametrize("room", [sampling.MOST_CANDIDATES, 8])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (50, 1), (50, 0.9)])
def test_three_passes_unless_the_candidates_do_not_fit(top_k, top_p, room, monkeypatch, guarded):  # noqa: F811
    plain, starts = sampling._block, []

    def block(logits, size, start, width):
        if size.handle.data.item() == SIZE:
            starts.append(start)
        return plain(logits, size, start, width)

    monkeypatch.setattr(sampling, "_block", block)
    monkeypatch.setattr(sampling, "MOST_CANDIDATES", room)
    ops = TritonBackend(torch.device("cpu"), torch.float32, exact=True, target=TARGETS["sm_90"])
    logits = 3 * torch.randn(2, SIZE, generator=torch.Generator().manual_seed(0))
    settings = torch.tensor([[1, top_k, top_p, 0, uniform] for uniform in (0.3, 0.97)])
    assert torch.equal(ops.sample(logits, settings), sample(logits, settings))
    passes = len(starts) / (5 * len(logits))
    assert (2 <= passes <= 3) == (room > 8)
