"""Response formats, as grammars that the engine enforces. A bad one is refused here."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from paley.errors import InvalidRequest
from paley.sampling.grammar import find_fault
from paley_server.protocol.bodies import parse_json
from paley_server.protocol.common import GenerationRequest, StructuredOutputs
from paley_server.protocol.limits import MAX_SCHEMA_LENGTH

# One fixed spacing: the model cannot lose itself in whitespace, and spends no tokens on it.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"type": "object"}
FREE_TEXT = r"/(?s:.*)/"


def answer_rule(request: GenerationRequest) -> str | None:
    """The Lark expression that the answer must match, if the request gives one."""
    structured = request.structured_outputs or StructuredOutputs.model_validate({})
    asked = [
        (param, rule, value)
        for param, rule, value in (
            ("response_format", schema_rule, _schema_of(request)),
            ("structured_outputs", schema_rule, structured.json_),
            ("structured_outputs", schema_rule, ANY_OBJECT if structured.json_object else None),
            ("structured_outputs", _regex_rule, structured.regex),
            ("structured_outputs", _choice_rule, structured.choice),
            ("guided_json", schema_rule, request.guided_json),
            ("guided_regex", _regex_rule, request.guided_regex),
            ("guided_choice", _choice_rule, request.guided_choice),
        )
        if value is not None
    ]
    if not asked:
        return None
    param, rule, value = asked[-1]
    if len(asked) > 1:
        raise InvalidRequest(f"{asked[0][0]} and {param} each constrain the answer; give one constraint", param)
    text = rule(value, param)
    check_length(len(text), param)
    return checked(text, param, param)


def lark(answer: str | None, calls: str | None = None, text_first: bool = False) -> str:
    """A whole grammar: the answer or the calls, or with `text_first` free text and then perhaps calls."""
    options = " | ".join(name for name, rule in (("answer", answer), ("calls", calls)) if rule)
    start = f"{FREE_TEXT} calls?" if text_first else f"({options})"
    return "\n".join(filter(None, [f"start: {start}", answer and f"answer: {answer}", calls]))


def _schema_of(request: GenerationRequest) -> Mapping[str, Any] | None:
    format = request.response_format
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return ANY_OBJECT
    if format.json_schema is None or format.json_schema.schema_ is None:
        raise InvalidRequest("a response_format of type json_schema needs a schema", "response_format")
    return format.json_schema.schema_


def schema_rule(schema: Any, param: str) -> str:
    if isinstance(schema, str):
        schema = parse_json(schema, "The schema", param)
    if not isinstance(schema, dict):
        raise InvalidRequest("a schema must be a JSON object", param)
    # This also replaces any options in the schema, which could tell the compiler to skip what it cannot enforce.
    return "%json " + json.dumps(schema | {"x-guidance": SPACING}, ensure_ascii=False, separators=(",", ":"))


def _regex_rule(regex: Any, param: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InvalidRequest("the regex ends with a backslash that escapes nothing", param)
    return f"/{regex_to_lark(regex)}/" if regex else '""'


def _choice_rule(choices: Any, param: str) -> str:
    if not choices:
        raise InvalidRequest(f"{param} needs at least one choice", param)
    # One regex, not a rule for each choice: the parser follows only some thousands of rules at once.
    escaped = (re.sub(r"(?![A-Za-z0-9])[\x00-\x7f]", lambda sign: f"\\x{ord(sign[0]):02x}", text) for text in choices)
    return f"/({'|'.join(escaped)})/"


def check_length(length: int, param: str) -> None:
    if length > MAX_SCHEMA_LENGTH:
        raise InvalidRequest(f"{param} has {length} characters to enforce; the limit is {MAX_SCHEMA_LENGTH}", param)


def checked(rule: str, subject: str, param: str) -> str:
    if fault := find_fault(f"start: {rule}"):
        # The rest of llguidance's message quotes our grammar, which the caller has never seen.
        cause = " ".join(fault.split("\n   1 | ")[0].split("): ", 1)[-1].split())
        raise InvalidRequest(f"{subject} cannot be enforced: {cause:.500}", param)
    return rule
