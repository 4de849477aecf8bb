"""A mixture of experts as kernel calls: seven for experts of one form, however many they are."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paley_kernels.backend import Linear
from paley_kernels.cpu.jit.compiler import Alike, flatten
from paley_kernels.cpu.linear import staging, width_after
from paley_kernels.cpu.ops import experts, matmul, routing
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.operands import Activation, Routing


@dataclass(frozen=True, eq=False)
class ExpertGroup:
    """Experts of one form, which share their calls. Most layers have one group."""

    numbers: range
    up: Sequence[Alike]
    down: Sequence[Alike]


@dataclass(frozen=True, eq=False)
class Mixture:
    groups: Sequence[ExpertGroup]
    numbers: Tensor  # int32 [experts]: each expert's number when they are counted group by group
    example: tuple[Linear, Linear]  # a way up and a way down, for their sizes
    nbytes: int


def make_mixture(ways: Sequence[tuple[Linear, Linear]]) -> Mixture:
    """From each expert's way up and way down."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index, (up, down) in enumerate(ways):
        members[flatten((*up.parts, *down.parts), [], [])].append(index)
    groups: list[ExpertGroup] = []
    order: list[int] = []
    for indices in members.values():
        ups, downs = zip(*(ways[index] for index in indices), strict=True)
        groups.append(
            ExpertGroup(range(len(order), len(order) + len(indices)), _side_by_side(ups), _side_by_side(downs))
        )
        order += indices
    return Mixture(
        groups, torch.tensor(order).argsort().int(), ways[0], sum(up.nbytes + down.nbytes for up, down in ways)
    )


def _side_by_side(layers: Sequence[Linear]) -> list[Alike]:
    return [Alike(same) for same in zip(*(layer.parts for layer in layers), strict=True)]


def mix(tape: Tape, x: Tensor, logits: Tensor, mixture: Mixture, how: Routing, residual: Tensor | None) -> Tensor:
    up, down = mixture.example
    count = len(mixture.numbers)
    places = len(x) * how.top_k
    wide, results = tape.empty(places, up.outputs), tape.empty(places, down.outputs)
    if (x.shape[1], logits.shape[1], width_after(wide, how.activation)) != (up.inputs, count, down.inputs):
        raise ValueError(f"{x.shape[1]} inputs and {logits.shape[1]} logits do not fit these {count} experts")

    def integers(*shape: int) -> Tensor:
        return tape.empty(*shape, dtype=torch.int32)

    queues = routing.Queues(
        chosen=integers(len(x), how.top_k),
        weights=tape.empty(len(x), how.top_k),
        places=integers(len(x), how.top_k),
        sources=integers(places),
        owners=integers(places),
        starts=integers(count + 1),
        busy=integers(count),
        busy_before=integers(count + 1),
    )
    tape.add(routing.route, tape.rows, logits, how, mixture.numbers, queues)
    tape.add(routing.sort, tape.rows, queues, count)
    for group in mixture.groups:
        _project(tape, queues, group.numbers, x, None, group.up, wide)
        _project(tape, queues, group.numbers, wide, how.activation, group.down, results)
    out = tape.empty(len(x), down.outputs)
    tape.add(experts.combine, tape.rows, queues, results, residual, out)
    return out


def _project(
    tape: Tape,
    queues: routing.Queues,
    group: range,
    x: Tensor,
    activation: Activation | None,
    projections: Sequence[Alike],
    out: Tensor,
) -> None:
    """The way down, which has an activation, reads a row for each place."""
    widths = [parts.items[0].outputs for parts in projections]
    for parts, columns in zip(projections, out.split(widths, dim=1), strict=True):
        staged = staging(tape, len(out), parts.items[0])
        tape.add(experts.stage, queues, group, x, activation is not None, activation, parts, staged)
        tape.add(experts.multiply, queues, group, staged, parts, columns)
        if not matmul.fuses_finish(parts.items[0].steps):
            tape.add(experts.finish, queues, group, parts, columns)
