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
INPUT_DAMPING = 0.25, 3.0
OUTPUT_DAMPING = 0.6, 3.0
# The power of an input's size in its balance. After a rotation, feedback makes use of uneven inputs, so it is the
# columns that must be even. A little is left for the sake of inputs that are rounded to int8.
INPUT_POWER, ROTATED_INPUT_POWER = 1 / 2, 1 / 8
FLOOR = 1e-3  # of the mean, so that a channel that was never used is not scaled without bound


def rows_of(part: Projection, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """A float matrix in pieces, since a whole embedding in float32 would outweigh a block."""
    assert isinstance(part.weight, Tensor)
    for first in range(0, part.outputs, SLAB):
        yield slice(first, first + SLAB), part.weight[first : first + SLAB].to(device, torch.float32)


def balance(site: Site, block: int) -> Tensor:
    """Inputs are divided by these and columns multiplied, which evens them out. Ones, if nothing can take them."""
    if not site.tokens or not (site.norm or site.producer):
        return torch.ones(site.width, device=site.device)
    inputs = site.usual.diagonal
    columns = torch.zeros_like(inputs)
    for part in site.parts:
        for _, matrix in rows_of(part, site.device):  # each row has its own scales, so all count alike
            columns += F.normalize(matrix).square_().sum(dim=0)
    if site.producer:  # query heads that share a value head share its factors
        producer, outputs = site.producer
        inputs, columns = (x.new_zeros(producer.outputs).index_add_(0, outputs, x)[outputs] for x in (inputs, columns))
    power = ROTATED_INPUT_POWER if block > 1 else INPUT_POWER
    logs = (power * _floored(inputs).log() - (1 - power) * _floored(columns).log()) / 2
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


def input_hessian(site: Site, factors: Tensor, block: int) -> Tensor:
    """Of the balanced and rotated inputs, made safe to use on other text."""
    damping = input_damping(site.usual.diagonal / factors.square(), site.tokens)
    hessian = site.usual.take().add_(site.rare.take()).div_(factors).div_(factors[:, None])
    hessian.diagonal().add_(damping)
    hessian = rotated(rotated(hessian.div_(damping.median()), block).T.contiguous(), block)
    hessian.diagonal().mul_(1 + 1e-5)  # rare tokens can leave the damping below float32's precision
    return hessian


def output_hessian(slab: Moments, divisors: Tensor, tokens: int) -> Tensor:
    """Of a slab's rows, once they are divided by these."""
    hessian = slab.take().mul_(divisors).mul_(divisors[:, None])
    hessian.diagonal().add_(output_damping(hessian.diagonal(), tokens))
    return hessian.div_(hessian.diagonal().median())


def input_damping(diagonal: Tensor, tokens: int) -> Tensor:
    """Half way between a channel's own size and the median, since a quiet channel may be busy on other text."""
    sizes = _floored(diagonal).sqrt()
    return _share(INPUT_DAMPING, len(diagonal), tokens) * sizes * sizes.median()


def output_damping(diagonal: Tensor, tokens: int) -> Tensor:
    return _share(OUTPUT_DAMPING, len(diagonal), tokens) * _floored(diagonal)


def _share(shares: tuple[float, float], width: int, tokens: int) -> float:
    return shares[0] + shares[1] * width / max(tokens, 1)


def _floored(squares: Tensor) -> Tensor:
    return squares + FLOOR * squares.mean() + 1e-30
