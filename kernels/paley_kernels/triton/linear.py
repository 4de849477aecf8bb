"""A projection as launches: one row kernel before the matmul, and one after it if the epilogue cannot do the rest."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
import triton.language as tl
from torch import Tensor

from paley_kernels.operands import Rotation, Rounding, RowFunction
from paley_kernels.triton import layout
from paley_kernels.triton.launch import Context, Routes, row_for_row
from paley_kernels.triton.layout import UNIT, Weight
from paley_kernels.triton.matmul import WIDEST_FUSED_ROTATION, Epilogue, matmul
from paley_kernels.triton.numerics import Quantizer, butterfly, quantizer
from paley_kernels.triton.rotation import Factors, inverse_order, rotate
from paley_kernels.triton.rows import RowScales, RowSteps, transform_rows, width_after
from paley_kernels.weights import Projection, form_of

Factorize = Callable[[Rotation | None], Factors | None]


@dataclass(frozen=True, eq=False)
class Stage:
    """The work on one side of a matmul. `factors` stands in for `steps.rotation` where that is no plain butterfly."""

    steps: RowSteps
    factors: Factors | None

    @property
    def idle(self) -> bool:
        return self.steps.idle and self.factors is None


@dataclass(frozen=True, eq=False)
class Part:
    """One projection, or the same projection of several experts."""

    before: Stage
    weight: Weight
    code_dtype: torch.dtype | None  # of the activations, where the product runs on 8-bit tensor cores
    epilogue: Epilogue
    after: Stage


def likeness(projection: Projection) -> Hashable:
    """Projections that agree in this run the same kernels, and as experts can share their launches."""

    def scheme(rounding: Rounding | None) -> Rounding | None:
        return rounding and replace(rounding, scales=(), zeros=(any(rounding.zeros),), global_scale=1.0)

    weight = projection.weight
    optional = getattr(weight, "row_scale", None), projection.input_order, projection.bias, projection.output_scale
    return (
        form_of(weight),
        tuple(weight.shape),
        tuple(tensor is None for tensor in optional),
        scheme(projection.input_rounding),
        scheme(projection.output_rounding),
        projection.input_rotation,
        projection.output_rotation,
    )


def make_part(context: Context, experts: Sequence[Projection], factorize: Factorize) -> Part:
    """`experts` have one `likeness`."""

    def joined(vectors: list[Tensor | None]) -> Tensor | None:
        given = [vector.to(context.device) for vector in vectors if vector is not None]
        return torch.cat(given) if given else None

    first = experts[0]
    weight = layout.stack([layout.pack(context, expert.weight) for expert in experts])
    rounding = quantizer([expert.input_rounding for expert in experts], context.device)
    places = joined([None if e.input_order is None else inverse_order(e.input_order) for e in experts])
    steps = RowSteps(rotation=butterfly(first.input_rotation), rounding=rounding, places=places)
    before = Stage(steps, factorize(first.input_rotation))
    code_dtype = rounding and _code_dtype(context, weight, rounding, reordered=places is not None)
    sums = None
    if code_dtype and rounding and not rounding.SYMMETRIC.value:
        sums = weight.words.sum(dim=1, dtype=torch.int32).float()

    bias, gain = joined([expert.bias for expert in experts]), joined([expert.output_scale for expert in experts])
    early_rounding = quantizer([expert.output_rounding for expert in experts], context.device)
    rotation, factors = butterfly(first.output_rotation), factorize(first.output_rotation)
    if early_rounding or factors or (rotation and rotation.SIZE.value > WIDEST_FUSED_ROTATION):
        after = Stage(RowSteps(early_rounding, rotation, gain=gain), factors)
        return Part(before, weight, code_dtype, Epilogue(sums, bias), after)
    return Part(before, weight, code_dtype, Epilogue(sums, bias, rotation, gain), Stage(RowSteps(), None))


def _code_dtype(context: Context, weight: Weight, rounding: Quantizer, *, reordered: bool) -> torch.dtype | None:
    """None where the rounded activations have to go back to floats."""
    kind, bits, weight_group = weight.form.KIND.value, weight.form.BITS.value, weight.form.GROUP.value
    grid, group = rounding.GRID.value, rounding.GROUP.value
    if not weight.plain or weight.zero is not None or weight_group % UNIT or (group and (reordered or group % UNIT)):
        return None
    if group.bit_count() > 1 or (
        not rounding.SYMMETRIC.value and ((kind, bits) != ("int", 8) or group or weight_group)
    ):
        return None
    if grid == kind == "int" and rounding.HIGH.value <= 127:
        return torch.int8
    if grid == kind == "fp8" and context.target.has_fp8 and context.dtype != torch.float32:  # its sums are not exact
        return torch.float8_e4m3fn
    return None


def project(
    context: Context,
    x: Tensor,
    parts: Sequence[Part],
    out: Tensor,
    *,
    before: RowFunction | None = None,
    residual: Tensor | None = None,
    routes: Routes | None = None,
) -> Tensor:
    """Fills `out` with the products of `parts`, side by side."""
    prepared = {}
    first = 0
    for part in parts:
        stage = None if part.before.idle else part.before  # parts that need only `before(x)` share it
        if stage not in prepared:
            prepared[stage] = _prepare(context, x, part, len(out), before, routes)
        inputs, scales, onward = prepared[stage]
        columns = slice(first, first + part.weight.outputs)
        target, added = out[:, columns], None if residual is None else residual[:, columns]
        if part.after.idle:
            matmul(context, inputs, part.weight, target, part.epilogue, residual=added, scales=scales, routes=onward)
        else:
            product = context.empty(*target.shape, dtype=torch.float32)
            matmul(context, inputs, part.weight, product, part.epilogue, scales=scales, routes=onward)
            _run_stage(context, product, target, None, part.after, residual=added, routes=row_for_row(routes))
        first = columns.stop
    return out


def _prepare(
    context: Context, x: Tensor, part: Part, rows: int, function: RowFunction | None, routes: Routes | None
) -> tuple[Tensor, RowScales | None, Routes | None]:
    """The input of the matmul, with its scales and its routes."""
    if function is None and part.before.idle and x.dtype == context.dtype:
        return x, None, routes
    inputs, scales = context.empty(rows, part.weight.inputs, dtype=part.code_dtype), None
    if part.code_dtype and (rounding := part.before.steps.rounding):
        groups = part.weight.inputs // (rounding.GROUP.value or part.weight.inputs)
        zero = None if part.epilogue.sums is None else context.empty(rows, dtype=torch.float32)
        scales = RowScales(context.empty(rows, groups, dtype=torch.float32), zero, rounding.GROUP, tl.constexpr(groups))
    _run_stage(context, x, inputs, function, part.before, scales=scales, routes=routes)
    return inputs, scales, row_for_row(routes)


def _run_stage(
    context: Context,
    x: Tensor,
    out: Tensor,
    function: RowFunction | None,
    stage: Stage,
    *,
    residual: Tensor | None = None,
    scales: RowScales | None = None,
    routes: Routes | None = None,
) -> None:
    steps = stage.steps
    if stage.factors:
        if function or steps.early_rounding:
            early = context.empty(len(out), width_after(function, x.shape[1]), dtype=torch.float32)
            x = transform_rows(context, x, early, function, RowSteps(steps.early_rounding), routes=routes)
            function, steps, routes = None, steps._replace(early_rounding=None), row_for_row(routes)
        if steps.idle and residual is None and routes is None:
            rotate(context, x, stage.factors, out)
            return
        x = rotate(context, x, stage.factors, context.empty(*x.shape, dtype=torch.float32))
    transform_rows(context, x, out, function, steps, residual=residual, scales=scales, routes=routes)
