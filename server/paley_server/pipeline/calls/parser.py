"""Finding tool calls in a model's answer, as the text arrives. What looked like a call and was none stays text."""

import random
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from regex import Match

from paley.errors import InvalidRequest
from paley_server.pipeline.calls.arguments import ArgumentReader
from paley_server.pipeline.calls.formats import ToolFormat
from paley_server.pipeline.calls.patterns import NAME, Patterns, head_and_tail, patterns_of, words
from paley_server.pipeline.calls.values import dumps, loads, read_json
from paley_server.pipeline.parts import Call, Part
from paley_server.pipeline.scanner import SPACE, Reading, Scanner, ahead, any_text, taken

NAME_KEYS = ("name", "tool_name")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
OTHER_KEYS = ("type", "id", "tool_call_id")
CALL_KEYS = (*NAME_KEYS, *ARGUMENT_KEYS, *OTHER_KEYS)
COLON, COMMA = f"{SPACE}:{SPACE}", f"{SPACE},{SPACE}"
ENVELOPE = (
    rf'[{{]{SPACE}(?:"{any_text(OTHER_KEYS)}"{COLON}"[^"]{{0,80}}"{COMMA})?'
    rf'"{any_text(NAME_KEYS)}"{COLON}"(?P<name>[^"\\]{{1,256}})"{COMMA}"{any_text(ARGUMENT_KEYS)}"{COLON}{ahead("[{]")}'
)
ID_LETTERS = string.ascii_letters + string.digits
ID_LENGTH = 9  # which every template takes back
MOST_ODD_LENGTH = 1024  # such names are spelled out in patterns, which the event loop compiles


@dataclass(frozen=True)
class Offer:
    """What the parsers of one request share."""

    format: ToolFormat
    schemas: Mapping[str, Any]  # by the names of the tools
    single: bool = False
    stray: str = ""  # a tag that may come late, after the calls: the end of the reasoning

    def __post_init__(self) -> None:
        if sum(map(len, self._odd_names)) > MOST_ODD_LENGTH:
            raise InvalidRequest(
                f"The names of tools that hold signs other than _ . : / - may have {MOST_ODD_LENGTH} characters in all",
                "tools",
            )

    @cached_property
    def patterns(self) -> Patterns:
        return patterns_of(self.format, self._odd_names)

    @cached_property
    def _odd_names(self) -> frozenset[str]:
        quoted = "$object" in self.format.call
        return frozenset(name for name in self.schemas if not quoted and not re.fullmatch(NAME, name))

    @cached_property
    def filler(self) -> str:
        """One piece of what may stand after a call, in any order."""
        frames = [head_and_tail(form)[1] + (form.between or "") + form.after for form in self.format.spellings]
        return rf"[\s,;\]]|{any_text([self.stray, *(word for frame in frames for word in words(frame))])}"


class CallParser:
    def __init__(self, offer: Offer) -> None:
        self.calls = 0
        self.done = False  # the only call that is allowed has been made
        self.unfinished = False  # inside a call's arguments
        self._offer = offer
        self._scanner = Scanner()
        self._reading = self._answer()
        self._parts: list[Part] = []
        self._held: list[str] = []  # read, and text after all if no call comes of it
        self._after_call = False

    def feed(self, text: str, final: bool = False) -> list[Part]:
        self._scanner.add(text, final)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def flush(self, cut: bool) -> list[Part]:
        """A call that the token limit `cut` off stays unfinished, and no part of a tag reaches the content."""
        rest = "".join(self._held) + self._scanner.unread
        if cut and (self._after_call or rest.lstrip().startswith(self._offer.patterns.openers)):
            return []
        return self.feed("", final=True)

    def _answer(self) -> Reading[None]:
        patterns = self._offer.patterns
        head = yield from self._scanner.match(patterns.first)
        while head := head or (yield from self._scanner.until(patterns.marked, self._text)):
            if not (yield from self._call(head)):
                self._text("".join(self._held))
                self._held.clear()
                head = None
            elif self.unfinished or self.done:
                # What is left cannot be told from the rest of the broken call.
                return
            else:
                while not (head := (yield from self._scanner.match(patterns.next))):
                    if not (yield from self._scanner.match(self._offer.filler)):
                        break

    def _call(self, head: Match[str]) -> Reading[bool]:
        self._held.append(taken(head))
        fields = head.groupdict()
        marked = fields.get("bare") is None
        if fields.get("name") is None:
            return (yield from self._object(marked))
        if not self._is_tool(fields["name"], marked):
            return False
        yield from self._arguments(fields["name"])
        return True

    def _object(self, marked: bool) -> Reading[bool]:
        """A call whose name and arguments are in one JSON object."""
        if envelope := (yield from self._scanner.match(ENVELOPE)):
            self._held.append(taken(envelope))
            if not self._is_tool(envelope["name"], marked):
                return False
            yield from self._arguments(envelope["name"])
            if not self.done:
                yield from self._scanner.match(r"[^{}<\]]{0,200}[}]")  # small models often leave out this brace
            return True
        # It cannot stream: its arguments come first, are missing, or are a string.
        if not (yield from self._scanner.match(ahead(f'[{{]{SPACE}"{any_text(CALL_KEYS)}"'))):
            return False
        start = len(self._held)
        yield from read_json(self._scanner, self._held.append)
        if not (found := self._whole_call("".join(self._held[start:]), marked)):
            return False
        call = self._announce(found[0])
        self._parts.append(Part("arguments", dumps(found[1]), call))
        self.done = self._offer.single
        return True

    def _whole_call(self, text: str, marked: bool) -> tuple[str, dict[str, Any]] | None:
        with suppress(ValueError):
            fields = loads(text)
            name = next((fields[key] for key in NAME_KEYS if key in fields), None)
            arguments: object = next((fields[key] for key in ARGUMENT_KEYS if fields.get(key)), {})
            arguments = loads(arguments) if isinstance(arguments, str) else arguments
            plain = marked or fields.keys() <= set(CALL_KEYS)
            if isinstance(name, str) and self._is_tool(name, marked) and isinstance(arguments, dict) and plain:
                return name, arguments
        return None

    def _arguments(self, name: str) -> Reading[None]:
        offer = self._offer
        call = self._announce(name)

        def emit(text: str) -> None:
            self._parts.append(Part("arguments", text, call))

        reader = ArgumentReader(self._scanner, emit, offer.schemas.get(name), offer.patterns.closer, offer.schemas)
        self.unfinished = True
        self.unfinished = not (yield from reader.read(offer.format.arguments))
        self.done = offer.single and not self.unfinished

    def _is_tool(self, name: str, marked: bool) -> bool:
        """A tagged call to an unknown tool is passed on, so that the client can tell the model."""
        return bool(name) and (marked or name in self._offer.schemas)

    def _announce(self, name: str) -> Call:
        call = Call(self.calls, "".join(random.choices(ID_LETTERS, k=ID_LENGTH)), name)
        self._parts.append(Part("arguments", "", call))
        self.calls += 1
        self._held.clear()
        self._after_call = True
        return call

    def _text(self, text: str) -> None:
        self._after_call = False
        if text:
            self._parts.append(Part("text", text))
