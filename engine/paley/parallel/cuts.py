"""Cuts a projection by its outputs or its inputs, and says when a step of it would span the cut."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import Any

import torch

from paley_kernels.operands import Rotation, Rounding
from paley_kernels.weights import GROUP_MULTIPLE, PER_GROUP, PER_SUPER_GROUP, Codes, Projection, take_rows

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
    grouped = isinstance(part.weight, Codes) and 1 < part.weight.group < part.inputs
    if grouped and any(share.start % GROUP_MULTIPLE for share in ranges):
        return False
    return _within(ranges, part.inputs, part.input_rotation, part.input_rounding)


def take_outputs(part: Projection, ranges: Sequence[range]) -> Projection:
    return take_rows(part, torch.cat([torch.arange(share.start, share.stop) for share in ranges]))


def take_inputs(part: Projection, share: range) -> Projection:
    """The first share takes the bias. Steps on the output are linear, so each share goes through them itself."""
    weight, bias = part.weight, None if share.start else part.bias
    if not isinstance(weight, Codes):
        return replace(part, weight=weight[:, share.start : share.stop].contiguous(), bias=bias)

    def columns(names: Sequence[str], old_group: int, new_group: int) -> dict[str, Any]:
        old_groups = [first // old_group for first in share[::new_group]]
        return weight.changed(names, lambda tensor: tensor[:, old_groups])

    # A group that is cut leaves its scale on both sides, so groups shrink until they line up with the cut again.
    in_one_group = share.start // weight.group == (share.stop - 1) // weight.group
    group = len(share) if in_one_group else gcd(weight.group, share.start)
    changes = columns(PER_GROUP, weight.group, group)
    if weight.super_scale is not None:
        super_group = group if in_one_group else gcd(weight.super_group, share.start)
        changes |= columns(PER_SUPER_GROUP, weight.super_group, super_group) | {"super_group": super_group}
    codes = weight.codes[:, share.start : share.stop].contiguous()
    return replace(part, weight=replace(weight, codes=codes, group=group, **changes), bias=bias)


def _within(ranges: Sequence[range], width: int, rotation: Rotation | None, rounding: Rounding | None) -> bool:
    blocks = [rotation.size] if rotation else []
    if rounding and rounding.scaling != "static":
        blocks.append(rounding.group or width)
    return not any(share.start % block or share.stop % block for share in ranges for block in blocks)
