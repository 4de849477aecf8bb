"""A projection that keeps its codes packed and decodes them for each product."""

from dataclasses import replace

import torch
from torch import Tensor

from paley_kernels import bitfields
from paley_kernels.reference.rows import quantize, rotate
from paley_kernels.weights import Codes, Projection, take_matrix_rows


class StoredProjection:
    def __init__(self, part: Projection, device: torch.device) -> None:
        def moved(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(device)

        weight = part.weight
        self.inputs = part.inputs
        self.form: Codes | None = None  # with one byte in the place of all its codes
        if isinstance(weight, Codes):
            names = [name for name, field in vars(weight).items() if isinstance(field, Tensor) and name != "codes"]
            tables = weight.changed(names, moved)
            self.values = bitfields.pack(weight.codes, weight.bits).to(device)
            self.form = replace(weight, codes=self.values.new_zeros(()).expand(weight.shape), **tables)
            self.nbytes = self.values.nbytes + sum(table.nbytes for table in tables.values())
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
        codes = bitfields.unpack(values, self.form.bits)[:, : self.inputs]
        return replace(take_matrix_rows(self.form, rows), codes=codes).decode()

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
