"""Putting a Lark grammar together, from text in which some tags are tokens of their own."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from llguidance import regex_to_lark

from paley.errors import InvalidRequest
from paley.sampling.trial import NO_FORCING, Trials, Unenforceable
from paley_server.pipeline.calls.formats import SLOT
from paley_server.protocol.limits import MAX_SCHEMA_LENGTH

ANY_TEXT = "/(?s:.*)/"
# Where only one text can follow, llguidance allows only its usual tokens, which keeps a model on familiar ground. It
# works out all of that text at once, however long, so this is done only where it is known to be short.
LONGEST_FORCED = 4096
MOST_GRAMMAR_LENGTH = 16 * MAX_SCHEMA_LENGTH
TOKEN = re.compile(r"<\[\d+\]>")
# JSON's lexemes stay apart, so that a JSON answer which starts like a call remains possible beside it.
FRAME_PIECE = re.compile(r"(\s*\n\s*|[{}]|, |: )")


class Markers:
    """The added tokens that llguidance never matches by their text, so that a grammar must name them by id."""

    def __init__(self, added: Mapping[str, int], special: Iterable[int]) -> None:
        flagged = set(special)
        self._ids = {text: id for text, id in added.items() if id in flagged or re.fullmatch("(?s)<.*>", text)}
        self._texts = {id: text for text, id in self._ids.items()}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")

    def split(self, text: str) -> list[str | int]:
        pieces: list[str | int] = []
        position = 0
        for found in self._pattern.finditer(text):
            pieces += [text[position : found.start()], self._ids[found[0]]]
            position = found.end()
        return [piece for piece in (*pieces, text[position:]) if piece != ""]

    def join(self, pieces: Iterable[str | int]) -> str:
        return "".join(self._texts[piece] if isinstance(piece, int) else piece for piece in pieces)

    def within(self, texts: Iterable[str]) -> list[int]:
        return sorted({piece for text in texts for piece in self.split(text) if isinstance(piece, int)})


class Rules:
    """Each method gives a Lark expression, and keeps the rules that it needs."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.trials = Trials()
        self.longest_forced = 0.0
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._length = 0

    def reserve(self) -> str:
        """A name for a rule that `define` will give, and that may refer to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or quote('')}")
        self._length += len(body)
        if self._length > MOST_GRAMMAR_LENGTH:
            raise Unenforceable(f"its grammar is longer than the limit of {MOST_GRAMMAR_LENGTH} characters")

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = self.reserve()
            self.define(self._names[body, options] + options, body)
        return self._names[body, options]

    def terminal(self, body: str) -> str:
        """One lexeme, however many parts it has."""
        if (body, "terminal") not in self._names:
            self._names[body, "terminal"] = self.reserve().upper()
            self.define(self._names[body, "terminal"], body)
        return self._names[body, "terminal"]

    def one_of(self, options: Iterable[str]) -> str:
        if not (distinct := list(dict.fromkeys(options))):
            raise Unenforceable("no text can satisfy it")
        return self.rule(" | ".join(option or quote("") for option in distinct))

    def literal(self, text: str) -> str:
        return " ".join(map(_piece, self.markers.split(text)))

    def frame(self, frame: str, **slots: str) -> str:
        """A frame of a format. Its line breaks are optional, since the templates of one family differ in them."""
        slots = {"id": "/[a-zA-Z0-9_-]{1,40}/", "index": "/[0-9]{1,4}/"} | slots
        pieces = []
        for number, part in enumerate(SLOT.split(frame)):
            if number % 2:
                pieces.append(slots[part])
            else:
                pieces += (self.padding() if "\n" in text else self.literal(text) for text in FRAME_PIECE.split(part))
        return " ".join(filter(None, pieces))

    def padding(self) -> str:
        return self.terminal(r"/\n{1,2}/") + "?"

    def text_without(self, texts: Iterable[str], patterns: Sequence[str] = (ANY_TEXT,)) -> str:
        """A terminal for the text that matches all `patterns` and holds none of `texts`."""
        excluded = " | ".join(map(quote, dict.fromkeys(texts)))
        return self.terminal(" & ".join([*patterns, *([f"~({ANY_TEXT} ({excluded}) {ANY_TEXT})"] if excluded else [])]))

    def text_then(self, text: str, closer: str) -> str:
        """The terminal `text`, which must not hold `closer`, and then `closer`."""
        first, *rest = self.markers.split(closer)
        if isinstance(first, int):
            return f"{text} {self.literal(closer)}"
        # A lexeme runs on while it can. Only a token, or being lazy, ends one that could hold any letter.
        lead = self.terminal(f"{text} {quote(first)}") if rest else self.rule(f"{text} {quote(first)}", "[lazy]")
        return " ".join([lead, *map(_piece, rest)])

    def finish(self, start: str) -> str:
        """The whole grammar, once it has been tried."""
        lark = "\n".join([f"start: {start or quote('')}", *self._lines])
        lark += NO_FORCING if self.longest_forced > LONGEST_FORCED else ""
        self.trials.run(TOKEN.sub("<[256]>", lark))  # a trial knows only bytes, and a few special tokens
        return lark


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex_rule(pattern: str, ascii_classes: str = "d") -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise Unenforceable("the regex ends with a backslash that escapes nothing")
    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else quote("")


def choice_rule(choices: Iterable[str]) -> str:
    """One regex, not a rule for each choice: the parser follows only some thousands of rules at once."""
    escaped = (re.sub(r"(?![A-Za-z0-9])[\x00-\x7f]", lambda sign: f"\\x{ord(sign[0]):02x}", text) for text in choices)
    return f"/({'|'.join(escaped)})/"


def check_length(length: int, param: str) -> None:
    if length > MAX_SCHEMA_LENGTH:
        raise InvalidRequest(f"{param} has {length} characters to enforce; the limit is {MAX_SCHEMA_LENGTH}", param)


@contextmanager
def refusing(subject: str, param: str) -> Iterator[None]:
    try:
        yield
    except (Unenforceable, RecursionError) as error:
        fault = str(error) if isinstance(error, Unenforceable) else "it nests too deeply"
        # The rest of llguidance's message quotes our grammar, which the caller has never seen.
        cause = re.sub(r"^at \d+\(\d+\): ", "", re.split(r"\n +\d+ \| ", fault)[0])
        raise InvalidRequest(f"{subject} cannot be enforced: {' '.join(cause.split()):.500}", param) from error


def _piece(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else quote(piece)
