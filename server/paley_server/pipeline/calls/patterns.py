"""The frames of a format as regular expressions, which forgive a model its whitespace."""

import re
from dataclasses import dataclass
from functools import lru_cache

import regex

from paley_server.pipeline.calls.formats import SLOT, Json, Literals, Tagged, ToolFormat
from paley_server.pipeline.scanner import END, SPACE, ahead, any_text, either

NAME = r"[\w.:/-]{1,256}"
# A tag, a slot, a sign of JSON, or a run of other letters. Whitespace may come between two of these.
WORD = re.compile(rf"<[^<>\s$]*>|\[[A-Z_]+\]|{SLOT.pattern}|[\[\]{{}},]|<?[^\s<$\[\]{{}},]+|<")
SLOTS = {
    "id": r"[\w.:-]{0,64}",
    "index": r"\d{1,9}",
    "key": rf"(?P<key>[^<>\n{END}]{{1,256}}?)",
    "type": r"(?P<type>\w{1,16})",
}


@dataclass(frozen=True)
class Patterns:
    """A head reaches from the start of a call to its arguments or its object. Group `bare` says that it has no tag."""

    marked: str  # a head that may come anywhere in the text
    opening: str  # one of those in the usual spelling, which may also come inside reasoning
    first: str  # a head that starts the answer
    next: str  # a head that follows a call
    closer: str  # a tag that follows a call's arguments
    openers: tuple[str, ...]


def words(frame: str) -> list[str]:
    return [found[0] for found in WORD.finditer(frame)]


def loosely(frame: str, **slots: str) -> str:
    slots = SLOTS | slots
    return SPACE.join(slots[word[1:]] if SLOT.fullmatch(word) else regex.escape(word) for word in words(frame))


def head_and_tail(format: ToolFormat) -> list[str]:
    """What a call has before and after its arguments or its object."""
    return re.split(r"\$arguments|\$object", format.call)


@lru_cache(64)
def patterns_of(format: ToolFormat, odd_names: frozenset[str] = frozenset()) -> Patterns:
    """`odd_names` are those of the tools that `NAME` does not match."""
    name = f"(?P<name>{either([NAME, *map(regex.escape, sorted(odd_names))])})"
    tails = [head_and_tail(form)[1] + form.after for form in format.spellings]
    closer = any_text(_first_tag(tail) for tail in tails + [form.after for form in format.spellings])

    def head(form: ToolFormat, frame: str) -> str:
        bare = "(?P<bare>)" if form.bare else ""
        return bare + loosely(frame, name=name) + _start_of_arguments(form, closer)

    firsts = {form: head(form, form.before + head_and_tail(form)[0]) for form in format.spellings}
    laters = [head(form, head_and_tail(form)[0]) for form in format.spellings]
    if "$object" in format.call:  # models list objects in one pair of tags, whatever the format says
        laters.append(f"(?P<bare>){ahead('[{]')}")
    openers = (words(form.before + form.call)[0] for form in format.spellings if not form.bare)
    return Patterns(
        marked=either(pattern for form, pattern in firsts.items() if not form.bare),
        opening=either([] if format.bare else [firsts[format]]),
        first=SPACE + either(firsts.values()),
        next=either([*firsts.values(), *laters]),
        closer=closer,
        openers=tuple(openers),
    )


def _first_tag(frame: str) -> str:
    return next((word for word in words(frame) if len(word) > 1), "")


def _start_of_arguments(form: ToolFormat, closer: str) -> str:
    match form.arguments:
        case Json() if "$object" in form.call:
            return rf"{SPACE}(?:\[{SPACE})?{ahead('[{]')}"
        case Literals(brackets=brackets):
            return SPACE + regex.escape(brackets[0])
        case Tagged(parameter=parameter):
            # Where nothing closes the name, only a tag tells a call from a sentence that mentions the opener.
            return SPACE + ahead(either([regex.escape(words(parameter)[0]), closer, END]))
        case _:
            return SPACE + ahead("[{]")
