"""Shortening a conversation that does not fit, by whole messages, oldest first."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

from paley_server.protocol.openai import Message

INSTRUCTIONS = ("system", "developer")
Fits = Callable[[list[Message]], bool]


def shorten(messages: list[Message], fits: Fits) -> list[Message]:
    """The instructions, the user's last message and the newest step stay. A result goes with its call."""
    roles = [message.role for message in messages]
    last_user = max((place for place, role in enumerate(roles) if role == "user"), default=-1)
    # What is kept must open with the user, as some templates demand.
    cuts = [place for place, role in enumerate(roles) if role == "user"]
    steps = enumerate(pairwise(roles), 1)
    cuts += [place for place, (before, role) in steps if place > last_user and role == "assistant" != before]

    def kept(cut: int) -> list[Message]:
        return [
            message
            for place, message in enumerate(messages)
            if place >= cut or place == last_user or message.role in INSTRUCTIONS
        ]

    first = bisect_left(cuts, True, key=lambda cut: fits(kept(cut)))
    return kept(cuts[first]) if first < len(cuts) else _cut_longest(kept(max(cuts, default=0)), fits)


def _cut_longest(messages: list[Message], fits: Fits) -> list[Message]:
    """When no message can go, the longest loses its start. If that would not do either, nothing changes."""
    texts = ["" if each.role in INSTRUCTIONS or each.images() else "\n".join(each.texts()) for each in messages]
    longest = max(texts, key=len)
    place = texts.index(longest)

    def cut(start: int) -> list[Message]:
        shorter = messages[place].model_copy(update={"content": longest[start:]})
        return [*messages[:place], shorter, *messages[place + 1 :]]

    start = bisect_left(range(len(longest)), True, key=lambda start: fits(cut(start)))
    return cut(start) if start < len(longest) else messages
