"""Values as models write them, in JSON, Python or Gemma's syntax, and the types that a tool's schema wants."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import regex
from pydantic_core import from_json

from paley_server.pipeline.scanner import END, SPACE, Emit, Reading, Scanner, ahead

WORDS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
ESCAPE = re.compile(r"""\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nrtbf\\'"])""")
ESCAPED = dict(zip("nrtbf", "\n\r\t\b\f", strict=True))
TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
MOST_BRANCHES = 1000  # of one parameter's schema, which is read on the event loop


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def loads(text: str) -> Any:
    """Raises ValueError for all that could not be written as JSON again, such as 1e999."""
    value = from_json(text, allow_inf_nan=False)
    dumps(value)
    return value


def type_of(value: Any) -> str:
    return TYPE_NAMES.get(type(value), "null")


def read_json(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Passes on an object as it was written, but with control characters escaped. False if it never closes."""
    depth = 0
    while sign := (yield from scanner.until(r'["{}\[\]]', emit)):
        emit(sign[0])
        if sign[0] == '"':
            while inside := (yield from scanner.until(rf'\\[^{END}]|["\x00-\x1f]', emit)):
                emit(dumps(inside[0])[1:-1] if inside[0][-1] < " " else inside[0])
                if inside[0] == '"':
                    break
        elif (depth := depth + (1 if sign[0] in "{[" else -1)) == 0:
            return True
    return False


def read_literal(scanner: Scanner, quote: str | None) -> Reading[str | None]:
    """One value, in JSON's spelling, though its brackets and commas are unchecked. `quote` is as in `Literals`."""
    opener = regex.escape(quote) + "|['\"]" if quote else "['\"]"
    signs = r"\[\]{}(),:"
    bare = rf"""(?P<word>[^\s{signs}'"<{END}][^{signs}<{END}]{{0,400}}){ahead(f"[{signs}<{END}]")}"""
    pieces: list[str] = []
    depth = 0
    while found := (yield from scanner.match(rf"{SPACE}(?:(?P<quote>{opener})|(?P<sign>[{signs}])|{bare})")):
        if sign := found["sign"]:
            depth += (sign in "[{(") - (sign in ")}]")
            if sign in ")}]" and pieces[-1:] == [","]:
                pieces.pop()
            pieces.append({"(": "[", ")": "]"}.get(sign, sign))
        elif found["quote"]:
            if (text := (yield from _read_string(scanner, found["quote"]))) is None:
                return None
            pieces.append(dumps(text))
        else:
            word = found["word"].strip()
            known = found["ahead"] != ":" and (word in WORDS or NUMBER.fullmatch(word))
            pieces.append(WORDS.get(word, word) if known else dumps(word))
        if depth <= 0:
            return "".join(pieces)
    return None


def _read_string(scanner: Scanner, quote: str) -> Reading[str | None]:
    escapes = len(quote) == 1
    pattern = regex.escape(quote) + (r"|\\." if escapes else "")
    pieces: list[str] = []
    while found := (yield from scanner.until(pattern, pieces.append)):
        if found[0] == quote:
            return unescape("".join(pieces)) if escapes else "".join(pieces)
        pieces.append(found[0])
    return None


def unescape(text: str) -> str:
    """As in Python, a backslash that escapes nothing stays."""

    def letter(found: re.Match[str]) -> str:
        return chr(int(found[1][1:], 16)) if found[1][1:] else ESCAPED.get(found[1], found[1])

    # JSON writes a character past U+FFFF as two escapes.
    return ESCAPE.sub(letter, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def convert(text: str, types: set[str]) -> Any:
    """A value that came without quotes, as one of `types`, or of any if there are none. Else it stays a string."""
    try:
        value = _parse(text)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    kind = type_of(value)
    fits = kind in types or (kind == "integer" and "number" in types) or (kind == "null" and "string" not in types)
    return value if kind != "string" and (fits or not types) else text


def _parse(text: str) -> Any:
    try:
        return loads(text)
    except ValueError:
        scanner = Scanner()
        scanner.add(text.strip(), final=True)
        try:
            next(read_literal(scanner, None))
        except StopIteration as read:
            if read.value and not scanner.unread:
                return loads(read.value)
        raise


def parameter_types(schema: Any, key: str) -> set[str]:
    """The types that a tool's schema allows for one argument. None means any."""
    declared = [
        properties[key] if isinstance(properties, dict) and key in properties else branch.get("additionalProperties")
        for branch in _branches([schema], schema)
        for properties in [branch.get("properties")]
    ]
    types: set[str] = set()
    for branch in _branches(declared, schema):
        values = [branch["const"]] if "const" in branch else branch.get("enum")
        named = branch.get("type")
        if isinstance(values, list):
            types.update(map(type_of, values[:MOST_BRANCHES]))
        else:
            types.update(name for name in (named[:8] if isinstance(named, list) else [named]) if isinstance(name, str))
        if branch.get("nullable"):  # OpenAPI's spelling
            types.add("null")
    return types


def parameter_names(schema: Any) -> set[str]:
    declared = (branch.get("properties") for branch in _branches([schema], schema))
    return {key for properties in declared if isinstance(properties, dict) for key in properties}


def _branches(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """The schemas, and those that they refer to or combine."""
    seen: set[int] = set()
    while schemas and len(seen) < MOST_BRANCHES:
        schema = schemas.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        schemas.append(follow(root, schema.get("$ref")))
        for keyword in ("anyOf", "oneOf", "allOf"):
            schemas += schema[keyword][:MOST_BRANCHES] if isinstance(schema.get(keyword), list) else []


def follow(root: Any, reference: Any) -> Any:
    """What a JSON pointer such as `#/$defs/Pet` points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for step in unquote(reference).split("/")[1:]:
        try:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, ValueError, TypeError):
            return None
    return root
