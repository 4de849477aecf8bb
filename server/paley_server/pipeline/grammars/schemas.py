"""JSON schemas as libraries generate them, rewritten into the part of the standard that llguidance enforces.

A rewritten schema may allow fewer values than the original, and never more.
"""

import json
import math
import re
from typing import Any

from paley.sampling.trial import Unenforceable
from paley_server.pipeline.calls.values import follow
from paley_server.pipeline.grammars.strings import ENFORCED_FORMATS, string_pattern, without_lookarounds

MOST_REFERENCE_DEPTH = 256
# One fixed spacing: the model cannot lose itself in whitespace, and spends no tokens on it.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LARGEST = 1e15  # llguidance cannot spell the bounds of a float, which zod gives
ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "propertyNames")
SCHEMA_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
SCHEMA_MAPS = ("properties", "patternProperties")
# "x-guidance" holds options, which could tell the compiler to skip what it cannot enforce.
UNUSED = {"$defs", "definitions", "$id", "$schema", "title", "description", "default", "examples", "x-guidance"}
REFERENCE = re.compile(r'"\$ref":"#/\$defs/(\d+)"')
LEAST_COUNT = re.compile(r'"min(?:Items|Length|Properties)":(\d+)')


class Schema:
    """`root` and `definitions` refer only to `definitions`, so that any part can be enforced by itself."""

    def __init__(self, original: dict[str, Any]) -> None:
        self._original = original
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._has_ids = False
        self.self_contained = True  # false if it refers by ids or anchors. Then it is left as it came
        self.root: Any = self._rewrite(original)
        self.definitions: list[Any] = []
        while len(self.definitions) < len(self._targets):
            self.definitions.append(self._rewrite(self._targets[len(self.definitions)]))
        if not self.self_contained or (self._has_ids and self.definitions):
            self.self_contained = False
            self.root = original
            self.definitions = []
        self._texts = [compact(definition) for definition in self.definitions]
        self.longest_forced = self._measure()  # at most so many characters in a row have no alternative

    def resolve(self, reference: str) -> Any:
        return self.definitions[int(reference.rpartition("/")[2])]

    def rule(self, part: Any) -> str:
        """A Lark expression for the JSON that fits a part of this schema."""
        part = part if isinstance(part, dict) else {"allOf": [part]}
        needed = self._references(compact(part))
        found = set(needed)
        for number in needed:
            new = set(self._references(self._texts[number])) - found
            needed += sorted(new)
            found |= new
        definitions = {"$defs": {number: self.definitions[number] for number in sorted(found)}} if found else {}
        return "%json " + compact(part | definitions | {"x-guidance": SPACING})

    def _rewrite(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        self._has_ids |= schema is not self._original and str(schema.get("$id", "#"))[:1] != "#"
        if schema.get("not") in ({}, True):
            return False
        rewritten: dict[str, Any] = {}
        for keyword, value in _narrow_records(_tag_branches(schema), self._original).items():
            if keyword in SCHEMA_LISTS and isinstance(value, list):
                rewritten[keyword] = [self._rewrite(branch) for branch in value]
            elif keyword in SCHEMA_MAPS and isinstance(value, dict):
                rewritten[keyword] = {key: self._rewrite(member) for key, member in value.items()}
            elif keyword in ONE_SCHEMA:
                rewritten[keyword] = self._rewrite(value)
            elif keyword == "$ref":
                rewritten[keyword] = self._refer(value)
            elif keyword not in UNUSED and (keyword, value) != ("uniqueItems", False):
                rewritten[keyword] = value
        return _narrow_scalars(rewritten)

    def _refer(self, reference: Any) -> Any:
        target = follow(self._original, reference)
        if target is None:
            self.self_contained = False
            return reference
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append(target)
        return f"#/$defs/{self._numbers[id(target)]}"

    def _references(self, text: str) -> list[int]:
        # A constant may look like a reference, and only makes the definitions more than are needed.
        numbers = (int(digits) for digits in REFERENCE.findall(text) if len(digits) < 9)
        return [number for number in numbers if number < len(self._texts)]

    def _measure(self) -> float:
        """Walks the references depth first, as the compiler does, and adds up the text that they expand to."""
        texts = [*self._texts, compact(self.root)]
        references = [self._references(text) for text in texts]
        sizes = {len(texts) - 1: math.inf}  # infinite while on the path, so that a cycle is
        path = [(len(texts) - 1, iter(references[-1]))]
        while path:
            number, remaining = path[-1]
            if (target := next((other for other in remaining if other not in sizes), None)) is None:
                sizes[number] = sum((sizes[other] for other in references[number]), float(len(texts[number])))
                path.pop()
            elif len(path) > MOST_REFERENCE_DEPTH:
                raise Unenforceable(f"its chain of $refs is longer than the limit of {MOST_REFERENCE_DEPTH}")
            else:
                sizes[target] = math.inf
                path.append((target, iter(references[target])))
        whole = "".join(texts)
        if not self.self_contained or '"pattern' in whole:
            return math.inf
        return math.prod((max(float(count), 1) for count in LEAST_COUNT.findall(whole)), start=sizes[len(texts) - 1])


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _tag_branches(schema: dict[str, Any]) -> dict[str, Any]:
    """pydantic leaves a union's tag optional if it has a default, so the branches overlap, but then demands it."""
    discriminator = schema.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if not isinstance(tag, str) or not isinstance(schema.get("oneOf"), list):
        return schema
    branches = [{"allOf": [branch, {"required": [tag]}]} for branch in schema["oneOf"]]
    return {keyword: value for keyword, value in schema.items() if keyword != "discriminator"} | {"oneOf": branches}


def _narrow_records(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """`propertyNames` beside `additionalProperties` is a dict with typed keys: it becomes properties, or a pattern."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() - UNUSED == {"$ref"}:
        names = follow(root, names["$ref"])
    if not isinstance(names, dict):
        return schema
    rest = {keyword: value for keyword, value in schema.items() if keyword != "propertyNames"}
    rules = {key: value for key, value in names.items() if key not in UNUSED and (key, value) != ("type", "string")}
    rules = _narrow_scalars(rules)
    if not rules:
        return rest
    if schema.get("properties") or schema.get("patternProperties"):
        return schema
    values = schema.get("additionalProperties", True)
    keys = [rules["const"]] if "const" in rules else rules.get("enum")
    if len(rules) == 1 and isinstance(keys, list) and all(isinstance(key, str) for key in keys):
        # The values' schema is shared, so that nested records do not multiply.
        if len(compact(values)) * len(keys) > 2**18:
            raise Unenforceable("a record has too many keys for the size of its values")
        return rest | {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
    if pattern := string_pattern(rules):
        return rest | {"patternProperties": {pattern: values}, "additionalProperties": False}
    return schema


def _narrow_scalars(schema: dict[str, Any]) -> dict[str, Any]:
    format = schema.get("format")
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = without_lookarounds(schema["pattern"], format)
    if format is not None and format not in ENFORCED_FORMATS:
        del schema["format"]  # the standard makes an unknown format an annotation
        if "pattern" not in schema and (pattern := string_pattern({"format": format})):
            schema["pattern"] = pattern
    for keyword, sign in ("maximum", 1), ("minimum", -1):
        if isinstance(bound := schema.get(keyword), float) and bound * sign > 1e18:
            schema[keyword] = LARGEST * sign
    return schema
