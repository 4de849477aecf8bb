"""How much each matrix's rounding errors would move the model's predictions.

To second order, KL divergence is half the squared gradient times the squared error, where the gradient is that of the
log-probability of tokens drawn from the model itself. One backward pass gives it for every matrix.
"""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from paley.tools.calibrated.balance import balance, damped, rows_of
from paley.tools.calibrated.model import WatchedModel
from paley.tools.calibrated.watching import Site
from paley.tools.progress import Track

SAMPLED_INPUTS = 512  # from which the gain by error feedback is estimated


def sensitivities(model: WatchedModel, sequences: Sequence[list[int]], track: Track) -> Counter[str]:
    """By module: the loss if each weight had an error of its own size."""
    found = Counter[str]()
    with torch.enable_grad():
        streams = model.start(sequences, together=1)
    inputs = []  # of each block, for each stream
    with model.ops.looking_away():
        for index in track("Probing", range(model.blocks)):
            inputs.append([stream.hidden for stream in streams])
            model.advance(streams, index)
            model.take_block()
    gradients = [_from_logits(model, stream.hidden, seed) for seed, stream in enumerate(streams)]
    for index in track("Weighing layers", range(model.blocks)[::-1]):
        run = model.load(index)
        for number, (stream, hidden) in enumerate(zip(streams, inputs.pop(), strict=True)):
            with torch.enable_grad():
                stream.hidden = hidden.requires_grad_()
                hidden.retain_grad()  # the first block's goes on to the embedding
                run(stream).backward(gradients[number], retain_graph=bool(stream.layer_inputs))
            gradients[number] = cast(Tensor, hidden.grad)
        for site in model.take_block():
            found.update(_of_site(site))
    for site in model.end_sites():
        found.update(_of_site(site))
        site.forget()
    return found


def _from_logits(model: WatchedModel, hidden: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    with torch.enable_grad():
        hidden.requires_grad_()
        logprobs = model.ends.logits(hidden).log_softmax(dim=1)
        drawn = torch.multinomial(logprobs.detach().exp().cpu(), 1, generator=generator)
        logprobs.gather(1, drawn.to(hidden.device)).sum().backward()
    return cast(Tensor, hidden.grad)


def _of_site(site: Site) -> dict[str, float]:
    factors, share = torch.ones(site.width, device=site.device), 0.0
    if site.tokens:
        hessian = site.hessian()
        factors = balance(site, hessian)
        few = min(site.width, SAMPLED_INPUTS)
        sample = damped(hessian[:few, :few] / factors[:few].outer(factors[:few]), site.tokens)
        left_by_feedback = torch.linalg.cholesky(sample).diagonal().square().log().mean().exp()
        share = float(left_by_feedback * (hessian.diagonal() / factors.square()).sum() / hessian.trace())
    weights = (site.gradients * share + site.lookups).split([part.outputs for part in site.parts])
    return {
        part.module.name: sum(
            float(weight[rows] @ (matrix * factors).square_().mean(dim=1))
            for rows, matrix in rows_of(part, site.device)
        )
        for part, weight in zip(site.parts, weights, strict=True)
    }
