"""How the text of a flag becomes a value. Each function raises `ValueError` with what it expected."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any

TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def text(value: str) -> str:
    if not value:
        raise ValueError("a value that is not empty")
    return value


def switch(value: str) -> bool:
    if value.lower() not in TRUTH:
        raise ValueError("true or false")
    return TRUTH[value.lower()]


def choice(*allowed: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if value.lower() not in allowed:
            raise ValueError(f"one of {', '.join(allowed)}")
        return value.lower()

    return parse


def integer(low: int, high: float = math.inf) -> Callable[[str], int]:
    def parse(value: str) -> int:
        with suppress(ValueError):
            if low <= int(value) <= high:
                return int(value)
        raise ValueError(f"a whole number from {low} {'up' if high == math.inf else f'to {high}'}")

    return parse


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


def origins(value: str) -> tuple[str, ...]:
    return () if value == "[]" else texts(value)
