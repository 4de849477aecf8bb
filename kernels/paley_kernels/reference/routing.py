"""Which experts each row goes to, and what their results weigh."""

import torch
from torch import Tensor

from paley_kernels.operands import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The chosen experts, best first, and their weights: both [rows, top k]."""
    scores = logits.softmax(dim=1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = logits if routing.chooses_by_logits else scores
    if routing.choice_bias is not None:
        merits = merits + routing.choice_bias
    if routing.groups > 1:
        groups = merits.unflatten(1, (routing.groups, -1))
        best = _best(groups.topk(2).values.sum(dim=-1), routing.top_groups)
        competes = torch.zeros(groups.shape[:2], dtype=torch.bool, device=logits.device).scatter(1, best, True)
        merits = groups.masked_fill(~competes[..., None], -torch.inf).flatten(1)
    chosen = _best(merits, routing.top_k)
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + routing.epsilon)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[chosen]
    return chosen, weights * routing.scale


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]
