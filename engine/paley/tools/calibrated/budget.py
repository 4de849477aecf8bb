"""Shares a budget of bytes between a model's matrices."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from paley.formats.base import Module
from paley_kernels.arithmetic import ceil_div

WIDTHS = (2, 3, 4, 5, 6, 8)  # 7 bits would take 8 in memory
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def stored_bytes(module: Module, bits: int, group: int) -> int:
    """Of its codes, its 16-bit scales and its shape."""
    return module.outputs * (4 * ceil_div(module.inputs * bits, 32) + 2 * (module.inputs // group)) + 16


def allocate(
    units: Iterable[tuple[str, Module, int]], sensitivities: Mapping[str, float], budget: int
) -> dict[str, int]:
    """Each module's bits, given the name of the unit that has one width with it, and its group size.

    A bit quarters the squared error. The next one always goes where it gains most for each byte, if it fits.
    """
    members: dict[str, list[tuple[Module, int]]] = defaultdict(list)
    for unit, module, group in units:
        members[EXPERT_NUMBER.sub("0", unit)].append((module, group))  # one kernel runs all of a layer's experts

    def size(unit: str, level: int) -> int:
        return sum(stored_bytes(module, WIDTHS[level], group) for module, group in members[unit])

    def offer(unit: str, level: int) -> tuple[float, str, int]:
        loss = sum(sensitivities[module.name] for module, _ in members[unit])
        gain = loss * (4.0 ** -WIDTHS[level - 1] - 4.0 ** -WIDTHS[level])
        return -gain / max(size(unit, level) - size(unit, level - 1), 1), unit, level

    levels = dict.fromkeys(members, 0)
    left = budget - sum(size(unit, 0) for unit in members)
    offers = sorted(offer(unit, 1) for unit in members)
    while offers:
        _, unit, level = heapq.heappop(offers)
        if (cost := size(unit, level) - size(unit, level - 1)) <= left:
            left -= cost
            levels[unit] = level
            if level + 1 < len(WIDTHS):
                heapq.heappush(offers, offer(unit, level + 1))
    return {module.name: WIDTHS[level] for unit, level in levels.items() for module, _ in members[unit]}


def targets(names: Sequence[str]) -> list[str]:
    """As a config lists modules, with one pattern for a layer's experts."""
    return list(
        dict.fromkeys(
            "re:" + r"\d+".join(map(re.escape, EXPERT_NUMBER.split(name))) + "$" if EXPERT_NUMBER.search(name) else name
            for name in names
        )
    )
