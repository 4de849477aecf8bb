"""How much each matrix's rounding errors would move the model's predictions."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from paley.tools.calibrated.balance import balance, input_damping, output_damping, rows_of
from paley.tools.calibrated.site import Site

FEW = 512  # inputs and outputs, from which the gain by error feedback is estimated
PIECES = 8  # of the tokens: about a sample each


def sensitivities(stages: Iterable[tuple[int, list[Site]]], block: int) -> dict[str, float]:
    """By module: the loss if each weight had an error of its own size.

    Rare tokens are left out, since they span so few directions that the feedback cancels their errors.
    """
    return {name: loss for _, sites in stages for site in sites for name, loss in _of_site(site, block).items()}


def _of_site(site: Site, block: int) -> dict[str, float]:
    factors, usual = balance(site, block), site.usual.diagonal
    share = float((usual / factors.square()).sum() / usual.sum().clamp(min=1e-30))
    share *= _left_by_feedback(site.usual.latest(FEW) / factors[:FEW], input_damping)
    found = {}
    all_costs = site.costs.split([part.outputs for part in site.parts])
    for part, costs, slabs in zip(site.parts, all_costs, site.slabs, strict=True):
        pieces = rows_of(part, site.device)
        loss = share * sum(float(costs[rows] @ (matrix * factors).square_().mean(dim=1)) for rows, matrix in pieces)
        if slabs:  # each row has its own scales, so only their correlations help
            loss *= _left_by_feedback(F.normalize(slabs[0].latest(FEW), dim=0), output_damping)
        found[part.module.name] = loss
    return found


def _left_by_feedback(rows: Tensor, damping: Callable[[Tensor, int], Tensor]) -> float:
    """The share of the loss that remains on every other sample, when the Hessian is that of the rest.

    The errors' covariance is the inverse of the damped Hessian, times the geometric mean of its eigenvalues.
    """
    pieces = (rows / rows.norm().clamp(min=1e-30)).tensor_split(PIECES)
    first, second = (half.T @ half for half in (torch.cat(pieces[0::2]), torch.cat(pieces[1::2])))
    if not (first.trace() and second.trace()):
        return 1.0
    left = 0.0
    for seen, unseen in ((first, second), (second, first)):
        damped = seen + damping(seen.diagonal(), len(rows)).diag()
        mean = (torch.linalg.slogdet(damped).logabsdet / len(damped)).exp()
        left += float(mean * torch.linalg.solve(damped, unseen).trace())
    return left
