"""The fields that constrain an answer, as each server spells them, and the one form that they all become."""

from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, ConfigDict, Field

from paley.errors import InvalidRequest
from paley_server.protocol.bodies import parse_json
from paley_server.protocol.fields import Body, Items, Object

Kind = Literal["json", "regex", "choice", "grammar", "structural_tag"]
ANY_OBJECT = {"type": "object"}


class AnswerFormat(NamedTuple):
    param: str  # the field that asked for it
    kind: Kind
    value: Any  # a dict for "json" and "structural_tag", a list for "choice", else text; a grammar is Lark or GBNF


class JsonSchema(Body):
    name: str | None = None
    schema_: Object | None = Field(None, alias="schema")


class ResponseFormat(Body):
    model_config = ConfigDict(extra="allow")  # a structural tag's own fields

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    schema_: Object | None = Field(None, validation_alias=AliasChoices("schema", "value"))

    def constraint(self) -> tuple[Kind, Any]:
        if self.type == "text":
            return "json", None
        if self.type == "structural_tag":
            return "structural_tag", {"type": self.type, **(self.model_extra or {})}
        nested = self.json_schema.schema_ if self.json_schema else None
        schema = self.schema_ if nested is None else nested
        if schema is None and self.type == "json_schema":
            raise InvalidRequest("a response_format of type json_schema needs a schema", "response_format")
        return "json", (schema or ANY_OBJECT) if self.type == "json_object" else schema


class StructuredOutputs(Body):
    refused = ("whitespace_pattern", "disable_additional_properties")

    json_: Object | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: Object | str | None = None


class Constrained(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    structural_tag: Object | str | None = None
    json_schema: Object | str | None = Field(None, description="llama.cpp's and SGLang's `guided_json`.")
    grammar: str | None = Field(None, description="llama.cpp's `guided_grammar`.")
    ebnf: str | None = Field(None, description="SGLang's `guided_grammar`.")
    regex: str | None = Field(None, description="SGLang's `guided_regex`.")
    format: Literal["json", ""] | Object | None = Field(None, description="Ollama's: any JSON object, or a schema.")

    def constraint(self) -> AnswerFormat | None:
        """Raises `InvalidRequest` if there are two."""
        structured = self.structured_outputs or StructuredOutputs.model_validate({})
        spellings = [
            AnswerFormat("structured_outputs", "json", structured.json_),
            AnswerFormat("structured_outputs", "json", ANY_OBJECT if structured.json_object else None),
            AnswerFormat("structured_outputs", "regex", structured.regex),
            AnswerFormat("structured_outputs", "choice", structured.choice),
            AnswerFormat("structured_outputs", "grammar", structured.grammar),
            AnswerFormat("structured_outputs", "structural_tag", structured.structural_tag),
            AnswerFormat("guided_json", "json", self.guided_json),
            AnswerFormat("guided_regex", "regex", self.guided_regex),
            AnswerFormat("guided_choice", "choice", self.guided_choice),
            # Clients of these servers send an empty text for a field that is not set.
            AnswerFormat("guided_grammar", "grammar", self.guided_grammar or None),
            AnswerFormat("grammar", "grammar", self.grammar or None),
            AnswerFormat("ebnf", "grammar", self.ebnf or None),
            AnswerFormat("regex", "regex", self.regex or None),
            AnswerFormat("structural_tag", "structural_tag", self.structural_tag or None),
            AnswerFormat("json_schema", "json", None if self.json_schema == "" else self.json_schema),
            AnswerFormat("format", "json", ANY_OBJECT if self.format == "json" else self.format or None),
        ]
        if self.response_format:
            spellings.insert(0, AnswerFormat("response_format", *self.response_format.constraint()))
        asked = [spelling for spelling in spellings if spelling.value is not None]
        if len(asked) > 1:
            first, last = asked[0].param, asked[-1].param
            raise InvalidRequest(f"{first} and {last} each constrain the answer; give one constraint", last)
        return _parsed(asked[0]) if asked else None


def _parsed(asked: AnswerFormat) -> AnswerFormat:
    if asked.kind not in ("json", "structural_tag") or not isinstance(asked.value, str):
        return asked
    value = parse_json(asked.value, asked.param, asked.param)
    if not isinstance(value, dict):
        raise InvalidRequest(f"{asked.param} must be a JSON object", asked.param)
    return asked._replace(value=value)
