"""What the quantizer learns from its backward pass."""

import pytest
import torch

from paley.checkpoint import Checkpoint
from paley.formats.base import Loaded, Module
from paley.formats.transforms import rotated
from paley.models import choose_spec
from paley.tools.calibrated.backward import Backward
from paley.tools.calibrated.balance import input_hessian
from paley.tools.calibrated.model import WatchedModel
from paley.tools.calibrated.site import Moments, Site
from paley.tools.calibrated.workspace import Workspace
from paley.tools.progress import silently
from paley.tools.rounding import Feedback, searched
from tests import tiny
from tests.engine.formats.oracle import exact

CPU = torch.device("cpu")


@pytest.fixture
def noise():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


@pytest.mark.parametrize("count", [0, 7, 9000])
def test_moments_are_the_product_of_all_rows(noise, count):
    rows, moments = noise(count, 600), Moments(600, CPU)
    for piece in rows.split(1000):
        moments.add(piece)
    torch.testing.assert_close(moments.take(), rows.T @ rows, atol=0.01, rtol=1e-4)


@torch.no_grad()
def test_the_costs_of_a_matrix_foretell_the_divergence_that_noise_in_it_causes(tmp_path, noise):
    source, tokens = tiny.write(tmp_path / "source", "llama"), tiny.prompt(100)
    checkpoint = Checkpoint.open(exact(source))
    model = WatchedModel(checkpoint, choose_spec(checkpoint, checkpoint.options), CPU)
    backward = Backward(model, 16 * [tokens], Workspace(tmp_path / "out", None), silently)
    way_down = next(backward.stages("", 16))[1][-1]  # of the last block, after which tokens do not meet
    oracle, size, divergences = tiny.oracle(source), 1e-3, []
    right, layer = tiny.logprobs(oracle, tokens), oracle.get_submodule(way_down.parts[0].module.name)
    weight = layer.weight.clone()
    for _ in range(20):
        layer.weight.copy_(weight + size * noise(*weight.shape))
        divergences.append(float((right.exp() * (right - tiny.logprobs(oracle, tokens))).sum()))
    assert float(way_down.costs.sum()) / 16 * size**2 / 2 == pytest.approx(sum(divergences) / 20, rel=0.15)


def test_a_token_with_a_vast_gradient_is_spared_at_little_cost_to_the_rest(noise):
    weight, x, gradient = noise(64, 256), noise(2000, 256), noise(2000, 64)

    def errors(boost):
        site = Site([Loaded(weight, module=Module("layer", 64, 256), format="float32")], CPU)
        site.note(x, torch.cat([boost * gradient[:1], gradient[1:]]))
        feedback = Feedback(input_hessian(site, torch.ones(256), 64), 64)
        error = searched(rotated(weight, 64), feedback, 4, 64, torch.float16).decode() - rotated(weight, 64)
        return (rotated(x, 64) @ error.T).square().sum(dim=1)

    plain, boosted = errors(1), errors(300)
    assert boosted[0] < plain[0] / 20 and boosted[1:].sum() < 1.1 * plain[1:].sum()
