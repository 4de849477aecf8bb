"""One memory plan for the engines that share a machine.

No engine sizes its KV cache until all have loaded their weights. Then each states its need, and all work out the same
division from the same figures.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paley.errors import LoadError


@dataclass(frozen=True)
class Need:
    """What an engine would plan for its cache if it were alone with the memory that is free. In bytes."""

    device: str
    one_context: int
    context_is_fixed: bool
    asked: int | None  # by an option
    usual: int  # what it would take
    most: int  # what it could take
    unseen: int  # what it takes beside the cache, and another's `most` does not allow for


class Neighbours:
    def __init__(self, meet: Callable[[Need | None], list[Need]]) -> None:
        """`meet` waits until every engine that is still loading has called it, and gives what the others brought."""
        self._meet = meet

    def wait_for_weights(self) -> None:
        self._meet(None)

    def share(self, own: Need) -> int:
        return cache_share(own, self._meet(own))


def cache_share(own: Need, others: Sequence[Need]) -> int:
    """Sizes that were asked for come first, then a full context each, and the rest is divided evenly."""
    needs = [own, *(need for need in others if need.device == own.device)]
    most = min(need.most + need.unseen for need in needs) - sum(need.unseen for need in needs)
    asked = sum(need.asked or 0 for need in needs)
    if asked > max(most, 0):
        raise LoadError(
            f"too little memory: the models' --kv-cache-memory-bytes and --num-gpu-blocks-override ask for {asked:,} "
            f"bytes in all, and {max(most, 0):,} are left for caches"
        )
    if own.asked:
        return own.asked
    planned = [need for need in needs if not need.asked]
    contexts = sum(need.one_context for need in planned)
    room = min(max(contexts, min(need.usual for need in planned)), most - asked)
    if room >= contexts:
        return own.one_context + (room - contexts) // len(planned)
    fixed = [need.one_context for need in planned if need.context_is_fixed]
    if own.context_is_fixed:
        return min(own.one_context, _level(fixed, room))
    shrinking = [need.one_context for need in planned if not need.context_is_fixed]
    return min(own.one_context, _level(shrinking, room - sum(fixed)))


def _level(sizes: Sequence[int], room: int) -> int:
    """The size to which the largest must be cut for all to fit."""
    for index, size in enumerate(sorted(sizes)):
        if size > (even := room // (len(sizes) - index)):
            return max(even, 0)
        room -= size
    return max(sizes)
