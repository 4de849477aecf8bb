"""Rounding with error feedback, against the algorithm as its paper states it."""

import pytest
import torch

from paley.errors import PaleyError
from paley.formats.quantizers import half_quadratic, round_to_nearest
from paley.tools.rounding import Feedback, rounded_again, searched


@pytest.fixture(scope="module")
def problem():
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(128, 128, generator=generator) * torch.logspace(0, -1.5, 128)[:, None]
    x = torch.randn(2000, 128, generator=generator) @ mixing
    return torch.randn(48, 128, generator=generator), x.T @ x / len(x) + 0.01 * torch.eye(128)


def loss(weight, codes, hessian):
    errors = codes.decode() - weight
    return float((errors @ hessian * errors).sum())


def test_the_codes_are_those_of_gptq(problem):
    weight, hessian = problem
    nearest = round_to_nearest(weight, 4, 32, torch.float32)
    order = Feedback(hessian, 32).order
    left, scales = weight.double()[:, order], nearest.scale.repeat_interleave(32, dim=1)[:, order]
    inverse = torch.linalg.cholesky(hessian.double()[order][:, order].inverse(), upper=True)
    expected = torch.empty_like(nearest.codes)
    for j, column in enumerate(order):
        level = (left[:, j] / scales[:, j]).round().clamp(-8, 7)
        expected[:, column] = level + 8
        left[:, j:] -= ((left[:, j] - level * scales[:, j]) / inverse[j, j])[:, None] * inverse[j, j:]
    assert torch.equal(rounded_again(nearest, weight, hessian).codes, expected)


@pytest.mark.parametrize("form", ["fp8", "zeros"])
def test_feedback_lowers_the_loss_on_any_grid(problem, form):
    weight, hessian = problem
    fp8 = round_to_nearest(weight, 8, 128, torch.float32, fp8=True)
    nearest = fp8 if form == "fp8" else half_quadratic(weight, 3, 64, torch.float32)
    assert loss(weight, rounded_again(nearest, weight, hessian), hessian) < 0.5 * loss(weight, nearest, hessian)


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_searched_scales_beat_plain_ones_and_survive_rows_of_zeros(problem, bits):
    weight, hessian = problem
    weight = torch.cat([weight, torch.zeros(1, 128)])
    plain = rounded_again(round_to_nearest(weight, bits, 64, torch.float16), weight, hessian)
    best = searched(weight, Feedback(hessian, 64), bits, 64, torch.float16)
    assert loss(weight, best, hessian) < 0.85 * loss(weight, plain, hessian)
    assert not best.decode()[-1].any()


def test_rows_make_up_for_each_other_where_their_gradients_are_alike(problem):
    generator = torch.Generator().manual_seed(1)
    weight, hessian = torch.randn(600, 128, generator=generator), problem[1]
    alike = torch.randn(600, 40, generator=generator)
    outputs = alike @ alike.T / 40 + 0.2 * torch.eye(600)
    feedback = Feedback(hessian, 64)
    apart, together = (searched(weight, feedback, 4, 64, torch.float16, x).decode() - weight for x in (None, outputs))
    assert (outputs @ together @ hessian * together).sum() < 0.6 * (outputs @ apart @ hessian * apart).sum()


def test_a_hessian_that_falls_short_of_definite_is_still_used(problem):
    weight, hessian = problem
    short = hessian - 1.5 * torch.linalg.eigvalsh(hessian)[0] * torch.eye(128)
    best = searched(weight, Feedback(short, 64), 4, 64, torch.float16)
    assert loss(weight, best, hessian) < 0.7 * loss(weight, round_to_nearest(weight, 4, 64, torch.float16), hessian)


@pytest.mark.parametrize("bad", [float("nan"), 0.0])
def test_a_hessian_that_no_damping_mends_is_refused(bad):
    hessian = torch.eye(16)
    hessian[3, 3] = bad
    with pytest.raises(PaleyError, match="cannot be calibrated"):
        Feedback(hessian, 8)
