"""Sampling as a function of one uniform number, so that a row's token depends on nothing but that row."""

import torch
from torch import Tensor


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """Temperature 0 takes the first largest logit. Otherwise top-k (0 is off), top-p and min-p each set a floor.

    Tokens that tie with a floor stay. Top-p measures the mass that top-k left. The token drawn is the one at which
    the running sum of what stays, in order of token id, first passes `uniform` times the total. A row with a NaN,
    or whose largest logit is infinite, gives -1.
    """
    temperature, top_k, top_p, min_p, uniform = settings.double().T[:, :, None]
    weights = torch.exp((logits - logits.amax(dim=1, keepdim=True)).double() / temperature.clamp(min=1e-30))
    ranked = weights.sort(dim=1, descending=True).values
    vocabulary = logits.shape[1]
    floor = ranked.gather(1, torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long() - 1)
    mass = (ranked * (ranked >= floor)).cumsum(dim=1)
    last = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True)
    floor = torch.maximum(torch.maximum(floor, ranked.gather(1, last)), min_p)
    running = (weights * (weights >= floor)).cumsum(dim=1)
    drawn = (running <= uniform * running[:, -1:]).sum(dim=1)
    drawn = torch.where(temperature[:, 0] == 0, logits.argmax(dim=1), drawn)
    return torch.where(logits.amax(dim=1).isfinite(), drawn, -1).int()
