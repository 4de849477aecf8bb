"""A projection that keeps its codes packed and decodes them for each product."""

from dataclasses import replace

import torch
from torch import Tensor

from paley_kernels.reference.rows import quantize, rotate
from paley_kernels.weights import Codes, Projection


class StoredProjection:
    def __init__(self, part: Projection, device: torch.device) -> None:
        def moved(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(device)

        weight = part.weight
        self.inputs = part.inputs
        self.form = (weight.kind, weight.group) if isinstance(weight, Codes) else None
        self.nibbles = isinstance(weight, Codes) and weight.bits == 4
        if isinstance(weight, Codes):
            codes = weight.codes
            if self.nibbles:
                codes = torch.nn.functional.pad(codes, (0, part.inputs % 2))
                codes = codes[:, 0::2] | codes[:, 1::2] << 4
            self.values, self.scale = codes.to(device), weight.scale.to(device)
            self.zero, self.row_scale = moved(weight.zero), moved(weight.row_scale)
            self.nbytes = sum(t.nbytes for t in (self.values, self.scale, self.zero, self.row_scale) if t is not None)
        else:
            self.values = weight.to(device)
            self.nbytes = weight.nbytes
        self.steps = replace(
            part,
            weight=self.values,
            input_order=moved(part.input_order),
            bias=moved(part.bias),
            output_scale=moved(part.output_scale),
        )

    def matrix(self, rows: Tensor | slice = slice(None)) -> Tensor:
        values = self.values[rows]
        if self.form is None:
            return values.float()
        if self.nibbles:
            values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)[:, : self.inputs]
        zero, row_scale = (None if tensor is None else tensor[rows] for tensor in (self.zero, self.row_scale))
        kind, group = self.form
        return Codes(kind, values, self.scale[rows], group, zero, row_scale).decode()

    def __call__(self, x: Tensor) -> Tensor:
        steps = self.steps
        if steps.input_rotation:
            x = rotate(x, steps.input_rotation)
        if steps.input_rounding:
            x = quantize(x, steps.input_rounding)
        if steps.input_order is not None:
            x = x[:, steps.input_order]
        x = torch.nn.functional.linear(x, self.matrix(), steps.bias)
        if steps.output_rounding:
            x = quantize(x, steps.output_rounding)
        if steps.output_rotation:
            x = rotate(x, steps.output_rotation)
        return x if steps.output_scale is None else x * steps.output_scale
