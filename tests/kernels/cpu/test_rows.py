"""Row functions and sampling against the reference."""

import pytest
import torch

from paley_kernels.operands import Activation, Interpolation
from tests.kernels.cpu.cases import norm

FUNCTIONS = {
    "rms": lambda: norm(102),
    "layer": lambda: norm(102, centred=True),
    "swiglu": lambda: Activation("silu", "first"),
    "second half gates": lambda: Activation("gelu_tanh", "second"),
    "gelu": lambda: Activation("gelu"),
    "relu": lambda: Activation("relu"),
    "relu2": lambda: Activation("relu2"),
    "soft cap": lambda: Activation("soft_cap", cap=30.0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_row_functions(exact, reference, name):
    function, x = FUNCTIONS[name](), torch.randn(9, 102) * torch.logspace(-2, 2.5, 9)[:, None]
    residual = torch.randn_like(reference.apply(x, function))
    ours, expected = (ops.apply(x, function, residual=residual) for ops in (exact, reference))
    torch.testing.assert_close(ours, expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("normalize_input", [False, True])
def test_interpolation(exact, reference, normalize_input):
    hidden, update, how = torch.randn(4, 50), torch.randn(4, 50), Interpolation(torch.rand(50), normalize_input, 1e-6)
    update[0] = 0
    torch.testing.assert_close(exact.interpolate(hidden, update, how), reference.interpolate(hidden, update, how))


def random_settings(rows):
    def any_of(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,))]

    columns = (
        any_of(0, 1e-4, 0.7, 1, 2),
        any_of(0.0, 0, 1, 5, 40, 3000),
        any_of(1, 1, 0.95, 0.5, 1e-4),
        any_of(0, 0, 0.1, 1),
    )
    return torch.stack([*columns, torch.rand(rows)], dim=1)


def test_sampling_draws_the_reference_token(exact, reference):
    logits, settings = torch.randn(600, 1003) * 3, random_settings(600)
    logits[:100] = logits[:100].round()  # ties
    logits[100:200, 7:] = -torch.inf
    assert exact.sample(logits, settings).tolist() == reference.sample(logits, settings).tolist()


def test_the_ends_of_the_uniform_range_give_allowed_tokens(exact):
    logits = torch.full((2, 1003), -torch.inf)
    logits[:, 500:503] = 0
    assert exact.sample(logits, torch.tensor([[1, 0, 1, 0, 0], [1, 0, 1, 0, 1 - 2**-24]])).tolist() == [500, 502]


def test_logits_that_are_not_numbers_give_no_token(exact, reference):
    logits = torch.randn(3, 1003)
    logits[0, 1002], logits[1, 0], logits[2] = torch.nan, torch.inf, -torch.inf
    for ops in (exact, reference):
        assert ops.sample(logits, random_settings(3)).tolist() == [-1, -1, -1]
