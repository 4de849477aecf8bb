"""Cuts a projection by its outputs or its inputs, and says when a step of it would span the cut."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from paley_kernels.operands import Rotation, Rounding
from paley_kernels.weights import GROUP_MULTIPLE, Codes, Projection

# The usual quantization group, and the usual block of a transform.
BEST_UNIT = 128


def shares(total: int, ranks: int) -> list[range]:
    """Nearly equal ranges. Their borders are as round as they can be while no share is over an eighth too long."""
    unit = BEST_UNIT
    while True:
        borders = [round(total * rank / ranks / unit) * unit for rank in range(ranks)] + [total]
        ranges = [range(borders[rank], borders[rank + 1]) for rank in range(ranks)]
        if unit == 1 or all(abs(len(share) * ranks - total) * 8 <= total for share in ranges):
            return ranges
        unit //= 2


def cuts_outputs(part: Projection, ranges: Sequence[range]) -> bool:
    """Whether each of `ranges` of the outputs can be computed without the others."""
    return _within(ranges, part.outputs, part.output_rotation, part.output_rounding)


def cuts_inputs(part: Projection, ranges: Sequence[range]) -> bool:
    """Whether the output is the sum of what each of `ranges` of the inputs gives alone."""
    if part.input_order is not None or part.output_rounding:
        return False
    grouped = isinstance(part.weight, Codes) and part.weight.group < part.inputs
    if grouped and any(share.start % GROUP_MULTIPLE for share in ranges):
        return False
    return _within(ranges, part.inputs, part.input_rotation, part.input_rounding)


def take_outputs(part: Projection, ranges: Sequence[range]) -> Projection:
    def rows(tensor: Tensor) -> Tensor:
        return torch.cat([tensor[share.start : share.stop] for share in ranges])

    def any_rows(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else rows(tensor)

    weight = part.weight
    if isinstance(weight, Codes):
        zero, row_scale = any_rows(weight.zero), any_rows(weight.row_scale)
        weight = replace(weight, codes=rows(weight.codes), scale=rows(weight.scale), zero=zero, row_scale=row_scale)
    else:
        weight = rows(weight)
    return replace(part, weight=weight, bias=any_rows(part.bias), output_scale=any_rows(part.output_scale))


def take_inputs(part: Projection, share: range) -> Projection:
    """The first share takes the bias. Steps on the output are linear, so each share goes through them itself."""
    weight, bias = part.weight, None if share.start else part.bias
    if not isinstance(weight, Codes):
        return replace(part, weight=weight[:, share.start : share.stop].contiguous(), bias=bias)
    # A group that is cut leaves its scale on both sides, so groups shrink until they line up with the cut again.
    in_one_group = share.start // weight.group == (share.stop - 1) // weight.group
    group = len(share) if in_one_group else gcd(weight.group, share.start)
    old_groups = [first // weight.group for first in share[::group]]
    codes = weight.codes[:, share.start : share.stop].contiguous()
    scale, zero = weight.scale[:, old_groups], None if weight.zero is None else weight.zero[:, old_groups]
    return replace(part, weight=replace(weight, codes=codes, scale=scale, zero=zero, group=group), bias=bias)


def _within(ranges: Sequence[range], width: int, rotation: Rotation | None, rounding: Rounding | None) -> bool:
    blocks = [rotation.size] if rotation else []
    if rounding and rounding.scaling != "static":
        blocks.append(rounding.group or width)
    return not any(share.start % block or share.stop % block for share in ranges for block in blocks)
