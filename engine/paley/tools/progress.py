"""How a long job tells of its progress."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

Track = Callable[[str, Sequence[Any]], Iterable[Any]]  # from a title and the items of one pass to those items


def silently(title: str, items: Sequence[Any]) -> Iterable[Any]:
    return items
