"""How families of models write a tool call, and the grammar that holds a model to it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from paley_server.pipeline.structure import check_length, checked, schema_rule
from paley_server.protocol.openai import Function

CALL_ID = "[CALL_ID]"  # may follow a name that stands before its arguments
OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "minProperties"}
quote = partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments, unless `name_end` says that the name stands before them."""

    opener: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # an answer that starts with such an object is a call, even with no opener
    listed: bool = False  # one opener, then a JSON list of calls
    name_end: str = ""
    padding: str = ""  # inside the tags, and between calls

    @property
    def tags(self) -> list[str]:
        return [tag for tag in (self.opener, self.closer, self.name_end, self.name_end and CALL_ID) if tag]


HERMES = ToolFormat("<tool_call>", "</tool_call>", padding="\n")
LLAMA3 = ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", listed=True)
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", name_end="[ARGS]")
PLAIN = ToolFormat(bare=True)  # what a model with no format of its own is made to write

# By the names of vLLM's --tool-call-parser.
TOOL_FORMATS: dict[str, ToolFormat | None] = {
    "hermes": HERMES,
    "llama3_json": LLAMA3,
    "llama4_json": LLAMA3,
    "mistral": MISTRAL,
    "none": None,
}


def choose_tool_format(template: str, named: ToolFormat | None = None) -> ToolFormat | None:
    """The format that was named, or else the one that the template teaches."""
    chosen = named or _detect(template)
    return MISTRAL_NAMED if chosen is MISTRAL and MISTRAL_NAMED.name_end in template else chosen


def _detect(template: str) -> ToolFormat | None:
    if HERMES.opener in template:
        # Some families put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA3 if LLAMA3.opener in template or '"parameters": ' in template else None


def calls_rule(functions: Sequence[Function], format: ToolFormat, single: bool, tags: Mapping[str, int]) -> str:
    """Lark rules, the first of them `calls`, for calls to `functions` as `format` writes them."""
    schemas = [schema_rule(_arguments_schema(function), "tools") for function in functions]
    check_length(sum(map(len, schemas)), "tools")

    def tag(text: str) -> str:
        return f"<[{tags[text]}]>" if text in tags else quote(text)

    pad = quote(format.padding)
    if format.bare:
        calls = "call"
    elif format.listed:
        calls = f'{tag(format.opener)} " "? "[" call {"" if single else """(", " call)*"""} "]"'
    else:
        one = f"{tag(format.opener)} {pad} call {pad} {tag(format.closer)}"
        calls = one if single else f"{one} ({pad} {one})*"
    rules = [f"calls: {calls}", "call: " + " | ".join(f"call_{number}" for number in range(len(functions)))]
    for number, (function, schema) in enumerate(zip(functions, schemas, strict=True)):
        if format.name_end:
            call = f"{quote(function.name)} {tag(format.name_end)} arguments_{number}"
        else:
            # Lexeme by lexeme as in JSON, so that a JSON answer which starts alike stays possible beside it.
            head = ["{", '"name"', ": ", quote(function.name), ", ", f'"{format.arguments_key}"', ": "]
            call = f'{" ".join(map(quote, head))} arguments_{number} "}}"'
        checked(schema, f"The parameters of the tool {function.name}", "tools")
        rules += [f"call_{number}: {call}", f"arguments_{number}: {schema}"]
    return "\n".join(rules)


def _arguments_schema(function: Function) -> dict[str, Any]:
    """Arguments are an object, and hold nothing undeclared unless the schema says that they may."""
    schema = {**(function.parameters or {"properties": {}}), "type": "object"}
    properties, required = schema.get("properties"), schema.get("required", [])
    declared = (
        isinstance(properties, dict) and isinstance(required, list) and all(str(key) in properties for key in required)
    )
    return schema | {"additionalProperties": False} if declared and OPENING_KEYWORDS.isdisjoint(schema) else schema
