"""Calls as a model would have written them, for the history of a template that cannot print them."""

from collections.abc import Sequence
from typing import Any

from paley_server.pipeline.calls.formats import SLOT, Literals, Tagged, ToolFormat
from paley_server.pipeline.calls.values import dumps, type_of


def fill(frame: str, **slots: object) -> str:
    return SLOT.sub(lambda slot: str(slots[slot[1]]), frame)


def write_calls(format: ToolFormat, calls: Sequence[dict[str, Any]], first_index: int = 0) -> str:
    """`calls` are as templates get them."""
    written = []
    for index, call in enumerate(calls, first_index):
        name = call["function"]["name"]
        slots = {"id": call["id"], "index": index, "arguments": _arguments(format, call["function"]["arguments"])}
        whole = fill(format.object, name=dumps(name), **slots)
        written.append(fill(format.header + format.call, name=name, object=whole, **slots))
    return format.before + ("\n" if format.between is None else format.between).join(written) + format.after


def write_literal(syntax: Literals, value: Any) -> str:
    if not syntax.quote:
        return dumps(value) if isinstance(value, dict | list) else repr(value)
    if isinstance(value, dict):
        return _members(syntax, dict(sorted(value.items(), key=lambda pair: pair[0].lower())))
    if isinstance(value, list):
        return f"[{syntax.separator.join(write_literal(syntax, item) for item in value)}]"
    return syntax.quote + value + syntax.quote if isinstance(value, str) else dumps(value)


def _arguments(format: ToolFormat, arguments: dict[str, Any]) -> str:
    match syntax := format.arguments:
        case Tagged():
            return "".join(_parameter(syntax, key, value) for key, value in arguments.items())
        case Literals():
            return write_literal(syntax, arguments) if syntax.quote else _members(syntax, arguments)
        case _:
            return dumps(arguments)


def _parameter(syntax: Tagged, key: str, value: Any) -> str:
    kind = syntax.types.get(type_of(value).replace("integer", "number"))
    return fill(syntax.parameter, key=key, type=kind, value=value if isinstance(value, str) else dumps(value))


def _members(syntax: Literals, members: dict[str, Any]) -> str:
    pairs = (key + syntax.assign + write_literal(syntax, value) for key, value in members.items())
    return syntax.brackets[0] + syntax.separator.join(pairs) + syntax.brackets[1]
