"""What a model's text is made of, once it has been read."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple


class Call(NamedTuple):
    position: int  # among the calls of its choice
    id: str
    name: str


class Part(NamedTuple):
    kind: Literal["reasoning", "text", "arguments"]
    text: str
    call: Call | None = None  # whose arguments these are


def join(parts: Iterable[Part]) -> list[Part]:
    """Neighbours of one kind as one part."""
    runs = groupby(parts, lambda part: (part.kind, part.call))
    return [Part(kind, "".join(part.text for part in run), call) for (kind, call), run in runs]
