"""A checkpoint's settings, with its architecture's defaults. A value of the wrong kind is refused by name."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from paley.errors import LoadError


class NotNative(LoadError):
    """A setting that the native decoder does not implement, and transformers' own model code may."""


class Config:
    """As in transformers, a missing key takes its default, while a null one turns its setting off."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config({**defaults, **self.values})

    def with_values(self, **values: Any) -> "Config":
        return Config({**self.values, **values})

    def with_aliases(self, **aliases: str) -> "Config":
        """Each key takes the value of its older name, if the config has that."""
        return self.with_values(**{key: self.values[old] for key, old in aliases.items() if old in self.values})

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def size(self, key: str, if_null: int | None = None) -> int:
        return self._checked(key, if_null, "a positive integer", lambda value: type(value) is int and value > 0)

    def index(self, key: str) -> int:
        return self._checked(key, None, "an integer", lambda value: type(value) is int)

    def count(self, key: str, if_null: int = 0) -> int:
        return self._checked(key, if_null, "0 or a positive integer", lambda value: type(value) is int and value >= 0)

    def number(self, key: str, if_null: float | None = None) -> float:
        return float(self._checked(key, if_null, "a positive number", _is_positive))

    def numbers(self, key: str, count: int) -> list[float]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(map(_is_positive, value))

        return self._checked(key, None, f"a list of {count} positive numbers", fits)

    def limits(self, key: str) -> tuple[float, float]:
        def fits(value: Any) -> bool:
            pair = isinstance(value, list | tuple) and len(value) == 2
            return pair and all(type(limit) in (int, float) for limit in value) and value[0] <= value[1]

        low, high = self._checked(key, (0.0, math.inf), "a lower and an upper limit", fits)
        return float(low), float(high)

    def optional_size(self, key: str) -> int | None:
        return None if self.get(key) is None else self.size(key)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def flag(self, key: str) -> bool:
        return bool(self._checked(key, False, "true or false", lambda value: value in (False, True)))

    def items(self, key: str) -> list[Any]:
        return self._checked(key, [], "a list", lambda value: isinstance(value, list))

    def section(self, key: str) -> "Config":
        return Config(self._checked(key, {}, "an object", lambda value: isinstance(value, dict)))

    def choice(self, key: str, choices: Mapping[str, Any]) -> Any:
        value = self.get(key)
        if not isinstance(value, str) or value not in choices:
            raise self.not_native(key)
        return choices[value]

    def expect(self, **usual: Any) -> None:
        """Settings that may be left out, and of which only one value is implemented."""
        for key, value in usual.items():
            if self.get(key) not in (None, value):
                raise self.not_native(key)

    def not_native(self, key: str) -> NotNative:
        return NotNative(f"the config's {key} is {self.get(key)!r:.80}, which the native decoder does not implement")

    def _checked(self, key: str, if_null: Any, kind: str, fits: Callable[[Any], bool]) -> Any:
        value = if_null if self.get(key) is None else self.get(key)
        if not fits(value):
            raise LoadError(f"the config's {key} must be {kind}, not {value!r:.80}")
        return value


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
