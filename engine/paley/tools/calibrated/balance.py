"""Changes of a matrix's inputs that cost nothing at run time, or almost, and make its rounding errors smaller."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from paley.checkpoint.store import Store
from paley.formats.transforms import rotated
from paley.tools.calibrated.site import SLAB, Moments, Site
from paley_kernels.weights import Projection

# Of a Hessian's diagonal: a fixed share, since other text differs from the samples, and one for each dimension that a
# token has to stand for. With no tokens, that gives plain rounding.
INPUT_DAMPING = 0.05, 0.4
OUTPUT_DAMPING = 0.2, 1.0
FLOOR = 1e-3  # of the mean, so that a channel that was never used is not scaled without bound


def rows_of(part: Projection, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """A float matrix in pieces, since a whole embedding in float32 would outweigh a block."""
    assert isinstance(part.weight, Tensor)
    for first in range(0, part.outputs, SLAB):
        yield slice(first, first + SLAB), part.weight[first : first + SLAB].to(device, torch.float32)


def balance(site: Site) -> Tensor:
    """Inputs are divided by these and columns multiplied, which evens out both. Ones, if nothing can take them."""
    if not site.tokens or not (site.norm or site.producer):
        return torch.ones(site.width, device=site.device)
    inputs = site.usual.diagonal + site.rare.diagonal + FLOOR * site.usual.diagonal.mean() + 1e-30
    columns = torch.zeros_like(inputs)
    for part in site.parts:
        for _, matrix in rows_of(part, site.device):  # each row has its own scales, so all count alike
            columns += F.normalize(matrix).square_().sum(dim=0)
    if site.producer:  # query heads that share a value head share its factors
        producer, outputs = site.producer
        inputs, columns = (x.new_zeros(producer.outputs).index_add_(0, outputs, x)[outputs] for x in (inputs, columns))
    logs = (inputs.log() - (columns + FLOOR * columns.mean() + 1e-30).log()) / 4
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


def input_hessian(site: Site, factors: Tensor, block: int = 1) -> Tensor:
    """Of the balanced and rotated inputs, or the first few, in units of the usual tokens' mean diagonal."""
    width = len(factors)
    unit = (site.usual.diagonal[:width] / factors.square()).mean().clamp(min=1e-30)
    hessian = site.usual.take(width).add_(site.rare.take(width)).div_(factors * unit).div_(factors[:, None])
    hessian = rotated(rotated(hessian, block).T.contiguous(), block)
    hessian.diagonal().mul_(1 + 1e-5).add_(_damping(INPUT_DAMPING, width, site.tokens))
    return hessian


def output_hessian(slab: Moments, divisors: Tensor, tokens: int) -> Tensor:
    """Of a slab's rows, or the first few, once they are divided by these."""
    hessian = slab.take(len(divisors)).mul_(divisors).mul_(divisors[:, None])
    diagonal = hessian.diagonal()
    diagonal.mul_(1 + _damping(OUTPUT_DAMPING, len(hessian), tokens)).add_(FLOOR * diagonal.median() + 1e-30)
    return hessian


def _damping(shares: tuple[float, float], width: int, tokens: int) -> float:
    return shares[0] + shares[1] * width / max(tokens, 1)
