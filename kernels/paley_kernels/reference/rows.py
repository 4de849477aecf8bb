"""Functions of one row of float32 values: norms, activations, rotations and roundings."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from paley_kernels.operands import Activation, Interpolation, Norm, Rotation, Rounding, RowFunction

# Mantissa bits, and the exponent of the smallest normal number.
FLOAT_GRIDS = {"fp8": (3, -6), "fp4": (1, 0)}


def apply(x: Tensor, function: RowFunction) -> Tensor:
    return normalize(x, function) if isinstance(function, Norm) else activate(x, function)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        x = x - x.mean(dim=-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.epsilon) * norm.weight
    return x if norm.bias is None else x + norm.bias


def activate(x: Tensor, activation: Activation) -> Tensor:
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "silu": F.silu,
        "sigmoid": torch.sigmoid,
        "gelu": F.gelu,
        "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"),
        "relu": F.relu,
        "relu2": lambda v: F.relu(v).square(),
        "soft_cap": lambda v: activation.cap * torch.tanh(v / activation.cap),
        "clamped_swiglu": lambda v: F.silu(v.clamp(max=activation.cap) * activation.sharpness) / activation.sharpness,
    }
    function = functions[activation.function]
    if activation.gate is None:
        return function(x)
    first, second = x.chunk(2, dim=-1)
    gate, other = (first, second) if activation.gate == "first" else (second, first)
    if activation.function == "clamped_swiglu":
        other = other.clamp(-activation.cap, activation.cap) + 1
    return function(gate) * other


def unit_length(x: Tensor, epsilon: float = 0.0) -> Tensor:
    """A row of zeros stays zero."""
    return x / (x.norm(dim=-1, keepdim=True) + epsilon).clamp(min=1e-30)


def interpolate(hidden: Tensor, update: Tensor, how: Interpolation) -> Tensor:
    if how.normalize_input:
        hidden = unit_length(hidden)
    return unit_length(hidden + how.rate * (unit_length(update, how.epsilon) - hidden))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    blocks = x.reshape(-1, rotation.size)
    if rotation.input_order is not None:
        blocks = blocks[:, rotation.input_order]
    if rotation.input_signs is not None:
        blocks = blocks * rotation.input_signs
    for stage in range(rotation.butterfly.bit_length() - 1):
        low, high = blocks.reshape(-1, 2, 1 << stage).unbind(1)
        blocks = torch.stack([low + high, low - high], dim=1)
    if rotation.dense is not None:
        blocks = torch.einsum(
            "bkm,kj->bjm", blocks.reshape(-1, len(rotation.dense), rotation.butterfly), rotation.dense
        )
    blocks = blocks.reshape(-1, rotation.size) * rotation.scale
    if rotation.output_signs is not None:
        blocks = blocks * rotation.output_signs
    if rotation.output_order is not None:
        blocks = blocks[:, rotation.output_order]
    return blocks.reshape(x.shape)


def round_to_float_grid(x: Tensor, grid: str) -> Tensor:
    """To nearest, ties to even, for values within the grid's range."""
    mantissa_bits, lowest_exponent = FLOAT_GRIDS[grid]
    exponent = (torch.frexp(x).exponent - 1).clamp(min=lowest_exponent)
    spacing = torch.exp2((exponent - mantissa_bits).float())
    return torch.round(x / spacing) * spacing


def quantize(x: Tensor, rounding: Rounding) -> Tensor:
    """`x` is [rows, width], or in attention [rows, heads, head size]. The result is in the same units."""
    groups = x.unflatten(-1, (-1, rounding.group or x.shape[-1]))
    scale, zero = _scale_and_zero(groups, rounding)
    scaled = (groups / scale + zero).clamp(*rounding.limits)
    rounded = scaled.round() if rounding.grid == "int" else round_to_float_grid(scaled, rounding.grid)
    return ((rounded - zero) * scale).flatten(-2)


def _scale_and_zero(groups: Tensor, rounding: Rounding) -> tuple[Tensor, Tensor | float]:
    def over(value: Tensor, divisor: float) -> Tensor:
        # On a GPU, dividing by a Python number multiplies by its reciprocal, which moves ties.
        return value / value.new_tensor(divisor)

    def nonzero(scale: Tensor) -> Tensor:
        return torch.where(scale == 0, 1.0, scale)

    low, high = rounding.limits
    if rounding.scaling == "static":
        scales, zeros = groups.new_tensor(rounding.scales), groups.new_tensor(rounding.zeros or (0.0,))
        return scales[:, None, None], zeros[:, None, None]
    largest = groups.abs().amax(dim=-1, keepdim=True)
    if rounding.scaling == "nvfp4":
        local = round_to_float_grid((over(largest, high) * rounding.global_scale).clamp(max=448.0), "fp8")
        return over(torch.where(local == 0, 0.125, local), rounding.global_scale), 0.0
    if rounding.scaling == "mx":
        fraction, exponent = torch.frexp(largest)  # largest = fraction * 2^exponent, with fraction in [0.5, 1)
        exponent = exponent - 1 + (fraction >= 0.875) - (2 if rounding.grid == "fp4" else 8)
        return torch.exp2(exponent.clamp(min=-126).float()), 0.0
    if rounding.symmetric:
        return nonzero(over(largest, (high - low) / 2)), 0.0
    least, most = groups.amin(dim=-1, keepdim=True).clamp(max=0), groups.amax(dim=-1, keepdim=True).clamp(min=0)
    scale = nonzero(over(most - least, high - low))
    return scale, (low - least / scale).clamp(low, high).round()
