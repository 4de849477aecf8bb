"""Reading text that arrives in pieces, with code that is written as if all of it were there."""

from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

import regex
from regex import Match

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields when it needs more text
Emit = Callable[[str], object]
END = "\ud800"  # follows the last piece. No decoder can write it
SPACE = r"\s{0,64}"  # bounded, as is all that a pattern may have to hold back
NEVER = "(?!)"


class Scanner:
    """A method waits while more text could change its result, so how the text was cut into pieces cannot matter.

    No pattern may match in two ways at one place. What its group `ahead` matches is looked at, and left unread.
    """

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False

    @property
    def unread(self) -> str:
        return self._text[self._position :].removesuffix(END)

    def add(self, text: str, final: bool = False) -> None:
        self._text = self.unread + text + (END if final else "")
        self._position = 0
        self._ended = final

    def match(self, pattern: str) -> Reading[Match[str] | None]:
        """Reads `pattern` if it comes next."""
        attempt = _compile(pattern).match
        while (found := attempt(self._text, self._position, partial=not self._ended)) and found.partial:
            yield
        return self._take(found)

    def until(self, pattern: str, emit: Emit) -> Reading[Match[str] | None]:
        """Reads through the next `pattern`, or to the end. The text before it goes to `emit` as soon as it is sure."""
        search = _compile(pattern).search
        while True:
            found = search(self._text, self._position, partial=not self._ended)
            stop = found.start() if found else len(self._text)
            if text := self._text[self._position : stop].removesuffix(END):
                emit(text)
            self._position = stop
            if self._ended or (found and not found.partial):
                return self._take(found)
            yield

    def _take(self, found: Match[str] | None) -> Match[str] | None:
        if found:
            self._position = found.start() + len(taken(found))
        return found


def taken(found: Match[str]) -> str:
    """The part of a match that was read."""
    ahead = found.start("ahead") if "ahead" in found.re.groupindex else -1
    return found[0] if ahead < 0 else found[0][: ahead - found.start()]


def ahead(pattern: str) -> str:
    return f"(?P<ahead>{pattern})"


def either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(patterns)) or NEVER})"


def any_text(texts: Iterable[str]) -> str:
    return either(regex.escape(text) for text in texts if text)


def discard(_: str) -> None: ...


@lru_cache(512)
def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)
