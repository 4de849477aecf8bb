"""Finding tool calls in a model's answer, as the text arrives."""

import json
import random
import re
import string
from collections.abc import Callable, Collection

from pydantic_core import from_json

from paley.text.detokenizer import unfinished_marker
from paley_server.pipeline.parts import Call, Part
from paley_server.pipeline.tool_formats import CALL_ID, ToolFormat

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", *ARGUMENT_KEYS)
HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)+")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
NAME = re.compile(rf"\s*([\w.-]+)\s*(?:{re.escape(CALL_ID)}\w*)?")
LONGEST_NAME = 300
ID_LETTERS = string.ascii_letters + string.digits
ID_LENGTH = 9  # Mistral's templates refuse any other id when it comes back in the history


class _Nesting:
    """How deep in brackets a JSON text is, letter by letter."""

    def __init__(self) -> None:
        self.depth = 0
        self.quoted = False
        self._escaped = False

    def push(self, letter: str) -> None:
        if self._escaped:
            self._escaped = False
        elif letter == '"':
            self.quoted = not self.quoted
        elif self.quoted:
            self._escaped = letter == "\\"
        else:
            self.depth += (letter in "{[") - (letter in "}]")


class CallParser:
    """Arguments stream as the model writes them. What looked like a call and was none comes out as text.

    Each state is a method that takes the unread text and returns what it left, so how the text was cut into
    pieces cannot matter.
    """

    def __init__(self, format: ToolFormat, names: Collection[str], single: bool) -> None:
        self.calls = 0
        self.done = False  # the only call that is allowed has been made
        self._format, self._names, self._single = format, names, single
        self._state: Callable[[str], str] = self._start
        self._parts: list[Part] = []
        self._waiting = ""  # too short to decide on
        self._held = ""  # read, and text after all if no call comes of it
        self._tagged = False
        self._body = ""  # the JSON object so far, until its call is announced
        self._nesting = _Nesting()
        self._call: Call | None = None

    @property
    def unfinished(self) -> bool:
        return self._state == self._arguments

    def feed(self, text: str) -> list[Part]:
        text, self._waiting = self._waiting + text, ""
        while text and not self.done:
            text = self._state(text)
        parts, self._parts = self._parts, []
        return parts

    def flush(self, cut: bool) -> list[Part]:
        """The start of a call that the token limit `cut` off is dropped, so that no tag reaches the content."""
        rest = self._held + self._body + self._waiting
        if self._state in (self._rest_of_call, self._after_call) or (cut and self._tagged) or not rest:
            return []
        return [Part("text", rest)]

    def _start(self, text: str) -> str:
        text = self._hold(text, string.whitespace)
        if self._format.bare and text.startswith("{"):
            return self._begin_object(text)
        opener = self._format.opener
        if text and opener.startswith(text) and text != opener:
            return self._wait(text)
        if text:
            return self._open(text) if opener and text.startswith(opener) else self._give_up(text)
        return ""

    def _text(self, text: str) -> str:
        opener = self._format.opener
        found = text.find(opener) if opener else -1
        safe = found if found >= 0 else unfinished_marker(text, [opener] if opener else [])
        if safe:
            self._parts.append(Part("text", text[:safe]))
        return self._open(text[safe:]) if found >= 0 else self._wait(text[safe:])

    def _open(self, text: str) -> str:
        self._held += self._format.opener
        self._tagged = True
        self._state = self._name if self._format.name_end else self._before_object
        return text[len(self._format.opener) :]

    def _name(self, text: str) -> str:
        head, found, rest = text.partition(self._format.name_end)
        if not found and len(text) < LONGEST_NAME + len(self._format.name_end):
            return self._wait(text)
        if len(head) >= LONGEST_NAME or not (name := NAME.fullmatch(head)):
            return self._give_up(text)
        self._announce(name[1])
        return rest

    def _before_object(self, text: str) -> str:
        text = self._hold(text, string.whitespace + "[")
        if not text:
            return ""
        return self._begin_object(text) if text.startswith("{") else self._give_up(text)

    def _begin_object(self, text: str) -> str:
        self._nesting, self._state = _Nesting(), self._object
        return text

    def _object(self, text: str) -> str:
        for position, letter in enumerate(text):
            self._nesting.push(letter)
            self._body += letter
            if letter == "{" and self._nesting.depth == 2 and (head := HEAD.fullmatch(self._body)):
                if self._is_tool(name := _parse(head[1])):
                    self._announce(str(name))
                    return text[position:]
            elif self._nesting.depth == 0:
                return self._whole_object(text[position + 1 :])
            elif letter == '"' and (key := FIRST_KEY.fullmatch(self._body)) and key[1] not in CALL_KEYS:
                return self._give_up(text[position + 1 :])
        return ""

    def _whole_object(self, rest: str) -> str:
        """A call that could not stream: its arguments come first, are missing, or are a string."""
        fields = _parse(self._body)
        if not isinstance(fields, dict) or not self._is_tool(fields.get("name")):
            return self._give_up(rest)
        arguments: object = next((fields[key] for key in ARGUMENT_KEYS if fields.get(key)), {})
        if isinstance(arguments, str):
            arguments = _parse(arguments)
        if not isinstance(arguments, dict) or not (self._tagged or fields.keys() <= set(CALL_KEYS)):
            return self._give_up(rest)
        self._announce(fields["name"])
        self._parts.append(Part("arguments", json.dumps(arguments, ensure_ascii=False), self._call))
        self._end_arguments(self._after_call)
        return rest

    def _arguments(self, text: str) -> str:
        text = text if self._nesting.depth else text.lstrip()
        for position, letter in enumerate(text):
            self._nesting.push(letter)
            if self._nesting.depth <= 0:
                self._parts.append(Part("arguments", text[: position + 1], self._call))
                self._nesting.depth = 1
                self._end_arguments(self._after_call if self._format.name_end else self._rest_of_call)
                return text[position + 1 :]
        self._parts.append(Part("arguments", text, self._call))
        return ""

    def _rest_of_call(self, text: str) -> str:
        for position, letter in enumerate(text):
            # Small models often leave out the last brace.
            if letter == self._format.closer[:1] and not self._nesting.quoted:
                self._state = self._after_call
                return text[position:]
            self._nesting.push(letter)
            if self._nesting.depth == 0:
                self._state = self._after_call
                return text[position + 1 :]
        return ""

    def _after_call(self, text: str) -> str:
        text = text.lstrip(string.whitespace + ",;]")
        opener, closer = self._format.opener, self._format.closer
        if closer and text.startswith(closer):
            self._tagged = False
            return text[len(closer) :]
        if opener and text.startswith(opener):
            return self._open(text)
        if opener.startswith(text) or closer.startswith(text):
            return self._wait(text)
        return self._begin_object(text) if text.startswith("{") and not self._format.name_end else self._give_up(text)

    def _is_tool(self, name: object) -> bool:
        """With no tag to mark it, an object is a call only if it names a tool that was offered."""
        return isinstance(name, str) and bool(name) and (self._tagged or name in self._names)

    def _announce(self, name: str) -> None:
        self._call = Call(self.calls, "".join(random.choices(ID_LETTERS, k=ID_LENGTH)), name)
        self._parts.append(Part("arguments", "", self._call))
        self.calls += 1
        self._held = self._body = ""
        self._nesting = _Nesting()
        self._state = self._arguments

    def _end_arguments(self, state: Callable[[str], str]) -> None:
        self._state, self.done = state, self._single

    def _hold(self, text: str, letters: str) -> str:
        rest = text.lstrip(letters)
        self._held += text[: len(text) - len(rest)]
        return rest

    def _wait(self, text: str) -> str:
        self._waiting = text
        return ""

    def _give_up(self, rest: str) -> str:
        if read := self._held + self._body:
            self._parts.append(Part("text", read))
        self._held = self._body = ""
        self._state, self._tagged = self._text, False
        return rest


def _parse(text: str) -> object:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
