"""Turning a call's arguments into JSON as they arrive. Strings are passed on at once, since one may be a whole file."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from paley_server.pipeline.calls import values
from paley_server.pipeline.calls.formats import Json, Literals, Tagged
from paley_server.pipeline.calls.patterns import NAME, loosely, words
from paley_server.pipeline.calls.values import WORDS, dumps
from paley_server.pipeline.scanner import END, SPACE, Emit, Reading, Scanner, ahead, any_text, either, taken

KEY = rf"""(?P<key>[^\s=:,(){{}}\[\]'"<{END}](?:[^\n=:,(){{}}\[\]'"<{END}]{{0,255}}))"""
IN_JSON_STRING = re.compile(r'(?:[^"\']|"(?:[^"\\\n]|\\.)*+")*+"(?:[^"\\\n]|\\.)*+')


class ValueFrame(NamedTuple):
    """The frame of a tagged argument, cut around its value."""

    head: str
    padding: str  # on each side of the value
    closer: str
    tail: str


def value_frame(syntax: Tagged) -> ValueFrame:
    found = re.fullmatch(r"(.*?)(\n?)\$value\2(\S+)(\s*)", syntax.parameter, re.DOTALL)
    assert found, syntax.parameter
    return ValueFrame(*found.groups())


@dataclass
class ArgumentReader:
    """Reads the arguments of one call. Each method that gives a bool says whether it found their end."""

    scanner: Scanner
    emit: Emit
    schema: Any
    closer: str  # a pattern of the tags that may follow the arguments
    tools: Collection[str]

    def __post_init__(self) -> None:
        self._keys: set[str] = set()

    def read(self, syntax: Json | Tagged | Literals) -> Reading[bool]:
        if isinstance(syntax, Json):
            return (yield from values.read_json(self.scanner, self.emit))
        self.emit("{")
        closed = yield from self._tagged(syntax) if isinstance(syntax, Tagged) else self._literals(syntax)
        if closed:
            self.emit("}")
        return closed

    def _tagged(self, syntax: Tagged) -> Reading[bool]:
        frame = value_frame(syntax)
        # Nothing is escaped, so a value may hold its own closer. What follows the real one tells it apart.
        follower = ahead(SPACE + either([regex.escape(words(frame.head)[0]), self.closer, END]))
        end = f"(?:{frame.padding})?{regex.escape(frame.closer)}{follower}"
        while head := (yield from self.scanner.match(SPACE + loosely(frame.head))):
            key = self._key(head["key"])
            yield from self.scanner.match(frame.padding)
            if syntax.types:
                types = {name for name, word in syntax.types.items() if word == head["type"]}
            else:
                types = values.parameter_types(self.schema, key)
            if syntax.cdata and (yield from self.scanner.match(r"<!\[CDATA\[")):
                closed = yield from self._string(rf"(?:\]\]>)?{end}")
            else:
                closed = yield from self._untyped(types, end)
            if not closed:
                return False
        return True

    def _untyped(self, types: set[str], end: str) -> Reading[bool]:
        """A value whose type only the schema tells."""
        if "string" in types and types <= {"string", "null", "boolean"}:
            if word := (yield from self.scanner.match(f"(?P<word>{any_text(WORDS)}){end}")):
                self.emit(dumps(values.convert(word["word"], types)))
                return True
            return (yield from self._string(end))
        pieces: list[str] = []
        while closed := (yield from self.scanner.until(end, pieces.append)):
            text = "".join(pieces)
            if not types or "string" in types or not IN_JSON_STRING.fullmatch(text + taken(closed)):
                self.emit(dumps(values.convert(text, types)))
                return True
            pieces.append(taken(closed))
        return False

    def _literals(self, syntax: Literals) -> Reading[bool]:
        quote = regex.escape(syntax.quote) if syntax.quote else "['\"]"
        key = f"(?:{quote})?{KEY}(?:{quote})?"
        while head := (yield from self.scanner.match(rf"{SPACE}(?:,{SPACE})?{key}{syntax.assign}")):
            self._key(head["key"])
            if opened := (yield from self.scanner.match(f"{SPACE}(?P<quote>{quote})")):
                closed = yield from self._string(quote) if syntax.quote else self._python_string(opened["quote"])
            else:
                closed = yield from self._literal(syntax)
            if not closed:
                return False
        return bool((yield from self.scanner.match(rf"{SPACE}(?:,{SPACE})?{regex.escape(syntax.brackets[1])}")))

    def _literal(self, syntax: Literals) -> Reading[bool]:
        if (text := (yield from values.read_literal(self.scanner, syntax.quote))) is None:
            return False
        try:
            self.emit(dumps(values.loads(text)))
        except ValueError:
            self.emit(dumps(text))
        return True

    def _string(self, end: str) -> Reading[bool]:
        self.emit('"')
        if closed := (yield from self.scanner.until(end, self._letters)):
            self.emit('"')
        return bool(closed)

    def _python_string(self, quote: str) -> Reading[bool]:
        """Some models write Python, and some put any text between the quotes, as their templates do.

        A raw newline or a bare quote shows the second kind, whose backslashes mean themselves. So the text waits from
        its first backslash until that is known.
        """
        held: list[str] = []
        raw = False
        quoted = False

        def keep(text: str) -> None:
            (held.append if held else self._letters)(text)

        self.emit('"')
        while found := (yield from self.scanner.until(quote if raw else rf"{quote}|\n|\\[^\n{END}]", keep)):
            if found[0].startswith("\\"):
                held.append(found[0])
                continue
            if found[0] == quote and (yield from self._string_ends(wary=quoted)):
                self._letters(values.unescape("".join(held)))
                self.emit('"')
                return True
            raw = True
            quoted |= found[0] == quote
            self._letters("".join(held) + found[0])
            held.clear()
        return False

    def _string_ends(self, wary: bool) -> Reading[bool]:
        """Whether the call goes on after a quote. In code such as `print('a', end='')`, it may only seem to."""
        next_key = rf",{SPACE}{KEY}="
        next_call = rf",{SPACE}(?P<name>{NAME})\("
        last = either([self.closer, END])
        last = rf"(?:\]{SPACE})?{last}" if wary else rf"\]|{last}"
        found = yield from self.scanner.match(ahead(rf"{SPACE}(?:{next_key}|,?{SPACE}\){SPACE}(?:{next_call}|{last}))"))
        if not found or not wary:
            return bool(found)
        if found["key"]:
            return found["key"].strip() in values.parameter_names(self.schema) - self._keys
        return not found["name"] or found["name"] in self.tools

    def _key(self, key: str) -> str:
        key = key.strip()
        self.emit(f"{', ' if self._keys else ''}{dumps(key)}: ")
        self._keys.add(key)
        return key

    def _letters(self, text: str) -> None:
        self.emit(dumps(text)[1:-1])
