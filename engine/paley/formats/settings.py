"""Reads a `quantization_config`. A value that is of the wrong kind, or not implemented, is refused by name."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from paley.errors import LoadError


class Settings:
    """Each method takes the names that one setting has had, and reads the first that is set."""

    def __init__(self, values: Mapping[str, Any], name: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise LoadError(f"{name} is not a JSON object")
        self.values = values
        self.name = name

    def get(self, *keys: str, default: Any = None) -> Any:
        return next((self.values[key] for key in keys if self.values.get(key) is not None), default)

    def choice(self, *keys: str, among: Collection[Any], default: Any = None) -> Any:
        """Text is compared in lower case."""
        value = self.get(*keys, default=default)
        plain = value.lower() if isinstance(value, str) else value
        if not any(type(plain) is type(allowed) and plain == allowed for allowed in among):
            raise self.refusal(*keys, reason=f"is not supported (only {', '.join(map(str, among))})")
        return plain

    def group(self, *keys: str, default: int | None = None) -> int:
        """A number of inputs, or -1 for all of them."""
        value = self.get(*keys, default=default)
        if type(value) is not int or (value < 1 and value != -1):
            raise self.refusal(*keys, reason="is not a positive integer or -1")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, default={}), f"{self.name}.{key}")

    def lists(self, module: str, *keys: str) -> bool:
        """Whether the module is in a list of parts of names, or of globs for it or a parent."""
        patterns = self.get(*keys, default=[])
        if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
            raise self.refusal(*keys, reason="is not a list of names")
        return any(fnmatchcase(module, f"{p}*") if "*" in p else f".{p}." in f".{module}." for p in patterns)

    def refusal(self, *keys: str, reason: str = "is not supported") -> LoadError:
        key = next((key for key in keys if self.values.get(key) is not None), keys[0])
        return LoadError(f"{self.name}.{key} is {self.values.get(key)!r:.80}, which {reason}")
