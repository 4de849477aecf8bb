"""Words for how a model's matrices are stored, and for the transforms around them and in its attention."""

from collections import defaultdict
from collections.abc import Iterable

from paley.formats.base import Loaded
from paley.messages import Matrices
from paley_kernels.operands import Attention, Rotation, Rounding, State


class Tally:
    """Notes each matrix as it is loaded, and keeps no tensor. A later note of a module replaces an earlier one."""

    def __init__(self) -> None:
        self._notes: dict[str, Matrices] = {}

    def note(self, part: Loaded) -> None:
        weights = part.outputs * part.inputs
        self._notes[part.module.name] = Matrices(part.format, matrix_steps(part), part.expanded_because, 1, weights)

    def groups(self) -> tuple[Matrices, ...]:
        """The group with the most weights comes first."""
        alike = defaultdict(list)
        for note in self._notes.values():
            alike[note.format, note.transforms, note.expanded_because].append(note.weights)
        groups = (Matrices(*kind, len(sizes), sum(sizes)) for kind, sizes in alike.items())
        return tuple(sorted(groups, key=lambda group: -group.weights))


def matrix_steps(part: Loaded) -> tuple[str, ...]:
    return (
        *_describe("input", part.input_rotation),
        *_describe("input", part.input_rounding),
        *["input reordered"] * (part.input_order is not None),
        *_describe("output", part.output_rounding),
        *_describe("output", part.output_rotation),
    )


def attention_steps(layers: Iterable[Attention | State]) -> tuple[str, ...]:
    """Each step once, however many layers take it."""
    steps = (
        step
        for layer in layers
        if isinstance(layer, Attention)
        for where, operands in (
            ("queries", (layer.query.rotation, layer.query.rounding)),
            ("keys", (layer.key.rotation, layer.key.rounding)),
            ("values", (layer.value_rounding,)),
        )
        for operand in operands
        for step in _describe(where, operand)
    )
    return tuple(dict.fromkeys(steps))


def _describe(where: str, step: Rotation | Rounding | None) -> list[str]:
    if step is None:
        return []
    if isinstance(step, Rounding):
        grid = f"int{step.bits}" if step.grid == "int" else step.grid
        return [f"{where} to {grid} ({step.scaling}{f', groups of {step.group}' if step.group else ''})"]
    factors = [f"butterfly {step.butterfly}"] * (step.butterfly > 1)
    if step.dense is not None:
        factors.append(f"dense {len(step.dense)}")
    return [f"{where} rotated ({' x '.join(factors)}{', permuted' * (step.input_order is not None)})"]
