"""Declaring an option, once, for its flag, variable, config key, keyword, help and row in docs/cli.md.

An option's type is a function from text to a value, which raises `ValueError` with what it expected.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from fractions import Fraction
from typing import Any, TypeVar

T = TypeVar("T")
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


@dataclass(frozen=True)
class Option:
    default: Any  # MISSING where the option is required
    parse: Callable[[str], Any]
    help: str  # Markdown
    default_in_words: str = ""
    short: str | None = None

    @property
    def takes_several(self) -> bool:
        return self.parse in (texts, origins)

    @property
    def description(self) -> str:
        return f"{self.help}. One of `{'`, `'.join(self.parse.meanings)}`" if type(self.parse) is Choice else self.help

    @property
    def shown(self) -> str:
        """The default, for a reader."""
        if self.default_in_words or self.default in (MISSING, None, "", (), {}):
            return self.default_in_words
        if self.parse is switch:
            return "On" if self.default else "Off"
        return f"`{' '.join(self.default) if self.takes_several else self.default}`"


def option(default: Any, parse: Callable[[str], Any], help: str, in_words: str = "", short: str | None = None) -> Any:
    """A dataclass's field that is an option."""
    value: dict[str, Any] = {"default_factory": dict} if default == {} else {"default": default}
    return field(**value, hash=False, metadata={"option": Option(default, parse, help, in_words, short)})


def declared(part: Any) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in fields(part)}


def fill(part: type[T], given: Mapping[str, Any]) -> T:
    return part(**{name: given[name] for name in declared(part) if name in given})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def text(value: str) -> str:
    if not value:
        raise ValueError("a value that is not empty")
    return value


def switch(value: str) -> bool:
    if value.lower() not in TRUTH:
        raise ValueError("true or false")
    return TRUTH[value.lower()]


class Choice:
    def __init__(self, *allowed: str, **aliases: str) -> None:
        self.meanings = {name: name for name in allowed} | aliases

    def __call__(self, value: str) -> str:
        if value.lower() not in self.meanings:
            raise ValueError(f"one of {', '.join(self.meanings)}")
        return self.meanings[value.lower()]


def integer(low: int, high: float = math.inf) -> Callable[[str], int]:
    def parse(value: str) -> int:
        with suppress(ValueError):
            if low <= int(value) <= high:
                return int(value)
        raise ValueError(f"a whole number from {low} {'up' if high == math.inf else f'to {high}'}")

    return parse


count = integer(1)


def number(value: str) -> float:
    with suppress(ValueError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError("a number, 0 or more")


def positive(value: str) -> float:
    with suppress(ValueError):
        if number(value):
            return float(value)
    raise ValueError("a number above 0")


def size(value: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", value):
        amount = Fraction(match[1]) * UNITS[match[2]]
        if amount >= 1 and amount.denominator == 1:
            return int(amount)
    raise ValueError("a whole number from 1 up, which may end in k, m or g (powers of 1000) or K, M or G (of 1024)")


def byte_count(value: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?)B|B)?", value, re.IGNORECASE):
        power = " KMGT".index((match[2] or " ").upper())
        if amount := int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power):
            return amount
    raise ValueError("a number of bytes, which may end in KB, MB or GB (powers of 1000) or KiB, MiB or GiB (of 1024)")


def between(low: float, high: float) -> Callable[[str], float]:
    def parse(value: str) -> float:
        with suppress(ValueError):
            if low <= float(value) <= high:
                return float(value)
        raise ValueError(f"a number from {low} to {high}")

    return parse


def length(value: str) -> int | None:
    return None if value in ("auto", "-1") else size(value)


def json_object(value: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(parsed := json.loads(value), dict):
            return parsed
    raise ValueError("""a JSON object, such as '{"key": 1}'""")


def texts(value: str) -> tuple[str, ...]:
    """One text, or several as a JSON list, which is how they fit in a variable."""
    if not value.startswith("["):
        return (text(value),)
    with suppress(ValueError):
        if (items := json.loads(value)) and all(isinstance(item, str) and item for item in items):
            return tuple(items)
    raise ValueError("""a text, or a JSON list of texts such as '["a", "b"]'""")


def named_path(value: str) -> tuple[str, str]:
    """`NAME=PATH`, or vLLM's JSON with those two keys."""
    name, _, path = value.partition("=")
    if value.startswith("{"):
        given = json_object(value)
        name, path = given.get("name", ""), given.get("path", "")
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise ValueError("NAME=PATH, or JSON with a name and a path")
    return name, path


def comma_separated(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda value: [parse(word) for word in value.split(",")]


def origins(value: str) -> tuple[str, ...]:
    return () if value == "[]" else texts(value)
