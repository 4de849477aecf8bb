"""How much each matrix's rounding errors would move the model's predictions."""

from collections.abc import Iterable

import torch
from torch import Tensor

from paley.tools.calibrated.balance import balance, input_hessian, output_hessian, rows_of
from paley.tools.calibrated.site import Site

FEW = 512  # inputs and outputs, from which the gain by error feedback is estimated


def sensitivities(stages: Iterable[tuple[int, list[Site]]]) -> dict[str, float]:
    """By module: the loss if each weight had an error of its own size.

    Rare tokens are left out, since they span so few directions that the feedback cancels their errors.
    """
    return {name: loss for _, sites in stages for site in sites for name, loss in _of_site(site).items()}


def _of_site(site: Site) -> dict[str, float]:
    factors, usual = balance(site), site.usual.diagonal
    share = float((usual / factors.square()).sum() / usual.sum().clamp(min=1e-30))
    share *= _left_by_feedback(input_hessian(site, factors[:FEW]))
    found = {}
    all_costs = site.costs.split([part.outputs for part in site.parts])
    for part, costs, slabs in zip(site.parts, all_costs, site.slabs, strict=True):
        pieces = rows_of(part, site.device)
        loss = share * sum(float(costs[rows] @ (matrix * factors).square_().mean(dim=1)) for rows, matrix in pieces)
        if slabs and site.tokens:
            hessian = output_hessian(slabs[0], torch.ones_like(costs[:FEW]), site.tokens)
            sizes = hessian.diagonal().sqrt()
            loss *= _left_by_feedback(hessian / sizes / sizes[:, None])
        found[part.module.name] = loss
    return found


def _left_by_feedback(hessian: Tensor) -> float:
    """The geometric mean of its eigenvalues."""
    return float((torch.linalg.slogdet(hessian).logabsdet / len(hessian)).exp())
