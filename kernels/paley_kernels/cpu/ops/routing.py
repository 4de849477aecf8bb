"""Chooses each row's experts, and sorts the choices by expert."""

import math
from dataclasses import dataclass

from torch import Tensor

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.compiler import Traced, grid, my_rows, scratch
from paley_kernels.cpu.jit.ir import LANES, Cell, Pointer, Value, constant, loop, maximum, minimum, select, sweep, when
from paley_kernels.cpu.ops import rows as row

LOWEST = -3e38  # the least merit of an expert that can still be chosen; NaN becomes it, so choices stay in range


@dataclass(frozen=True, eq=False)
class Queues:
    """A step's choices. Sorted by expert, each has a place, which is its row in the experts' inputs and results."""

    chosen: Tensor  # int32 [rows, top k]: an expert's number
    weights: Tensor  # float32 [rows, top k]
    places: Tensor  # int32 [rows, top k]
    sources: Tensor  # int32 [places]: the row that chose
    owners: Tensor  # int32 [places]: the expert that it chose
    starts: Tensor  # int32 [experts + 1]: each expert's first place
    busy: Tensor  # int32 [experts]: the experts that have a place
    busy_before: Tensor  # int32 [experts + 1]: how many of those have a lower number


def route(rows: Pointer, logits: Pointer, routing: Traced, numbers: Pointer, queues: Traced) -> None:
    experts = logits.width
    scores, merits = scratch(experts), scratch(experts)
    for index in my_rows(rows):
        mine, weights = logits.row(index), queues.weights.row(index)
        _score(routing, mine, scores)
        for span in sweep(experts):
            merit = (mine if routing.chooses_by_logits else scores)[span]
            merits[span] = maximum(merit if routing.choice_bias is None else merit + routing.choice_bias[span], LOWEST)
        if routing.groups > 1:
            _keep_best_groups(routing, merits, experts)
        total = Cell(0.0)
        for rank in loop(0, routing.top_k):
            expert, _ = _take_best(merits, experts)
            queues.chosen.row(index)[rank] = numbers[expert]
            weights[rank] = scores[expert] * (1.0 if routing.expert_scales is None else routing.expert_scales[expert])
            total.value += scores[expert]
        factor = routing.scale / (total.value + routing.epsilon) if routing.renormalize else routing.scale
        row.scale(weights, factor, routing.top_k)


def _score(routing: Traced, logits: Pointer, scores: Pointer) -> None:
    experts = logits.width
    if routing.scoring == "sigmoid":
        for span in sweep(experts):
            scores[span] = simd.sigmoid(logits[span])
        return
    top = _largest(logits, experts)
    for span in sweep(experts):
        scores[span] = simd.exp2((logits[span] - top) * simd.LOG2_E)
    row.scale(scores, 1.0 / row.total(experts, scores.__getitem__), experts)


def _keep_best_groups(routing: Traced, merits: Pointer, experts: int) -> None:
    size = experts // routing.groups
    members, sums = scratch(size), scratch(routing.groups)
    for group in loop(0, routing.groups):
        row.copy(merits + group * size, members, size)
        (_, best), (_, second) = _take_best(members, size), _take_best(members, size)
        sums[group] = maximum(best + second, LOWEST)
    for _rank in loop(0, routing.top_groups):
        _take_best(sums, routing.groups)
    for group in loop(0, routing.groups):
        with when(sums[group] >= LOWEST):
            row.fill(merits + group * size, LOWEST, size)


def _largest(x: Pointer, width: int) -> Value:
    lanes = Cell(constant(-math.inf, lanes=LANES))
    for span in sweep(width):
        lanes.value = maximum(simd.only(span, x[span], -math.inf), lanes.value)
    return simd.fold(lanes.value, maximum)


def _take_best(merits: Pointer, width: int) -> tuple[Value, Value]:
    """The first of the highest merits, as its index and its value. It leaves -inf there."""
    best = _largest(merits, width)
    lanes = Cell(constant(width - 1, "i32", LANES))
    for span in sweep(width):
        found = select(merits[span].equals(best), simd.lane_numbers() + span.start, width)
        lanes.value = minimum(found, lanes.value)
    index = simd.fold(lanes.value, minimum).to("i64")
    merits[index] = -math.inf
    return index, best


def sort(rows: Pointer, queues: Traced, experts: int) -> None:
    """A counting sort."""
    grid(1)
    top_k = queues.chosen.width
    next_places = scratch(experts, "i32")
    for expert in loop(0, experts):
        next_places[expert] = 0
    for choice in loop(0, rows[0] * top_k):
        next_places[queues.chosen[choice]] += 1

    start, busy = Cell(0), Cell(0)
    for expert in loop(0, experts):
        count = next_places[expert]
        queues.starts[expert] = next_places[expert] = start.value
        queues.busy_before[expert] = busy.value
        queues.busy[busy.value] = expert  # the next expert overwrites it, unless this one has a place
        start.value += count
        busy.value += minimum(count, 1)
    queues.starts[experts] = start.value
    queues.busy_before[experts] = busy.value

    for choice in loop(0, rows[0] * top_k):
        expert = queues.chosen[choice]
        queues.places[choice] = place = next_places[expert]
        next_places[expert] = place + 1
        queues.sources[place] = choice // top_k
        queues.owners[place] = expert
