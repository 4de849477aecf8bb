"""Changes of a matrix's inputs that cost nothing at run time, or almost, and make its rounding errors smaller."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from paley.checkpoint.store import Store
from paley.formats.transforms import rotated
from paley.tools.calibrated.watching import Site
from paley_kernels.weights import Projection

ROWS = 2048  # worked on together, so that they and their candidates stay in the cache
DAMPING = 0.01  # of the Hessian's mean diagonal
FEW_TOKENS_DAMPING = 0.05  # at one token for each input. With fewer it grows, up to plain rounding with none
FLOOR = 1e-3  # of the mean, so that a channel that was never used is not scaled without bound


def rows_of(part: Projection, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """A float matrix in pieces, since a whole embedding in float32 would outweigh a block."""
    assert isinstance(part.weight, Tensor)
    for first in range(0, part.outputs, ROWS):
        yield slice(first, first + ROWS), part.weight[first : first + ROWS].to(device, torch.float32)


def balance(site: Site, hessian: Tensor) -> Tensor:
    """Inputs are divided by these and columns multiplied, which evens out both. Ones, if nothing can take them."""
    if not site.tokens or not (site.norm or site.producer):
        return hessian.new_ones(site.width)
    inputs = hessian.diagonal()
    columns = torch.zeros_like(inputs)
    for part in site.parts:
        for _, matrix in rows_of(part, site.device):  # each row has its own scales, so all count alike
            columns += F.normalize(matrix).square_().sum(dim=0)
    if site.producer:  # query heads that share a value head share its factors
        producer, outputs = site.producer
        inputs, columns = (x.new_zeros(producer.outputs).index_add_(0, outputs, x)[outputs] for x in (inputs, columns))
    inputs, columns = (x + FLOOR * x.mean() + 1e-30 for x in (inputs, columns))
    logs = (inputs.log() - columns.log()) / 4
    return (logs - logs.mean()).exp()


def fold_into_norm(module: str, factors: Tensor, store: Store, offset: float) -> tuple[Tensor, dict[str, Tensor]]:
    """The norm's new tensors, and the factors that they really give once they are rounded to their type."""
    stored = store.entry(f"{module}.weight").read()
    gains = stored.float() + offset
    weight = (gains / factors.cpu() - offset).to(stored.dtype)
    real = gains / (weight.float() + offset)
    usable = real.isfinite() & (real > 0)
    real = real.where(usable, 1.0)
    tensors = {f"{module}.weight": weight.where(usable, stored)}
    if f"{module}.bias" in store:
        bias = store.entry(f"{module}.bias").read()
        tensors[f"{module}.bias"] = (bias.float() / real).to(bias.dtype)
    return real.to(factors.device), tensors


def damped(hessian: Tensor, tokens: int, block: int = 1, least: float = DAMPING) -> Tensor:
    """The Hessian of the rotated inputs, with a mean diagonal near one, made safe to invert."""
    hessian = rotated(rotated(hessian, block).T.contiguous(), block)
    hessian = hessian / hessian.diagonal().mean().clamp(min=1e-30)
    hessian.diagonal().add_(max(least, FEW_TOKENS_DAMPING * len(hessian) / max(tokens, 1)))
    return hessian
