"""The grammar of a turn that may or must hold tool calls."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from paley.sampling.trial import NO_FORCING, TooCostly, Trials, Unenforceable
from paley_server.pipeline.calls.formats import Literals, Tagged, ToolFormat
from paley_server.pipeline.grammars.arguments import ArgumentRules
from paley_server.pipeline.grammars.rules import ANY_TEXT, Markers, Rules, check_length, quote, refusing
from paley_server.pipeline.grammars.schemas import Schema, compact
from paley_server.protocol.openai import Function

ANY_ARGUMENTS = {"type": "object"}
OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "minProperties"}


class CallRules:
    def __init__(self, rules: Rules, format: ToolFormat, functions: Sequence[Function], forced: bool, single: bool):
        """Unless a call is `forced`, only the arguments of strict tools are held to their schemas."""
        self._rules = rules
        self._format = format
        self._single = single
        wanted = {
            function.name: _arguments_schema(function) if forced or function.strict else ANY_ARGUMENTS
            for function in reversed(functions)  # of two with one name, the first counts
        }
        check_length(sum(len(compact(schema)) for schema in wanted.values()), "tools")
        self._arguments = self._argument_rules(wanted)

    def calls(self) -> str:
        """A turn that is only calls."""
        spellings = self._rules.one_of(self._spelling(form) for form in self._format.spellings)
        return f"{self._rules.padding()} {spellings}"

    def triggers(self) -> list[str]:
        return [self._trigger(form) for form in self._format.spellings if not form.bare]

    def text(self, *excluded: str) -> str:
        """A terminal for text that the parser cannot take for a call."""
        starts = {(form.before or "{")[0] for form in self._format.spellings if form.bare}
        bare = [rf"~(/\s*/ {quote(start)} {ANY_TEXT})" for start in sorted(starts)]
        return self._rules.text_without([*self.triggers(), *excluded], [ANY_TEXT, *bare])

    def after_text(self, text: str) -> list[str]:
        """Calls in each spelling, after the terminal `text` if the spelling has a tag."""
        return [self._spelling(form, None if form.bare else text) for form in self._format.spellings]

    def _spelling(self, form: ToolFormat, text: str | None = None) -> str:
        rules = self._rules
        call = form.call if text else form.header + form.call
        first = form.before + call
        lead = ""
        if text:
            lead = rules.text_then(text, self._trigger(form))
            first = first.removeprefix(self._trigger(form))
        if self._single or form.between is None:
            more = ""
        else:
            more = f"({rules.frame(form.between)} {self._any_call(form, call)})*"
        return f"{lead} {self._any_call(form, first)} {more} {rules.frame(form.after)}"

    def _any_call(self, form: ToolFormat, frame: str) -> str:
        """What all the tools share is written once, so that the parser follows only their names side by side."""
        frame = frame.replace("$object", form.object.replace("$name", "$value"))  # there, the name is a JSON string
        start = min(frame.index(slot) for slot in ("$name", "$value") if slot in frame)
        end = frame.index("$arguments") + len("$arguments")
        options = (
            self._rules.frame(frame[start:end], name=quote(name), value=quote(quote(name)), arguments=rule)
            for name, rule in self._arguments.items()
        )
        return f"{self._rules.frame(frame[:start])} {self._rules.one_of(options)} {self._rules.frame(frame[end:])}"

    def _trigger(self, form: ToolFormat) -> str:
        return trigger(form, self._rules.markers)

    def _argument_rules(self, wanted: dict[str, dict[str, Any]]) -> dict[str, str]:
        schemas = {}
        for name, parameters in wanted.items():
            with _refusing(name):
                schemas[name] = Schema(parameters)
        _try_schemas(self._rules.trials, schemas)
        rules, made = self._rules, {}
        for name, schema in schemas.items():
            rules.longest_forced = max(rules.longest_forced, schema.longest_forced)
            with _refusing(name):
                match syntax := self._format.arguments:
                    case Tagged():
                        made[name] = ArgumentRules(rules, schema).tagged(syntax)
                    case Literals():
                        made[name] = ArgumentRules(rules, schema).literals(syntax)
                    case _:
                        made[name] = rules.rule(schema.rule(schema.root))
        return made


def trigger(form: ToolFormat, markers: Markers) -> str:
    """The start of a call, after which a model cannot go back to text: the first word, up to its first token."""
    word = re.split(r"(?<=\S)\s|\$", form.before + form.call)[0]
    pieces = markers.split(word)
    tokens = [position for position, piece in enumerate(pieces) if isinstance(piece, int)]
    return markers.join(pieces[: tokens[0] + 1]) if tokens else word


def _arguments_schema(function: Function) -> dict[str, Any]:
    """Arguments are an object, and hold nothing undeclared unless the schema says that they may."""
    schema = {**(function.parameters or {"properties": {}}), "type": "object"}
    properties = schema.get("properties")
    required = schema.get("required", [])
    declared = (
        isinstance(properties, dict) and isinstance(required, list) and all(str(key) in properties for key in required)
    )
    return schema | {"additionalProperties": False} if declared and OPENING_KEYWORDS.isdisjoint(schema) else schema


def _try_schemas(trials: Trials, schemas: dict[str, Schema]) -> None:
    """All at once, and then by halves to find the tool at fault."""
    names = list(schemas)
    options = dict.fromkeys(schema.rule(schema.root) for schema in schemas.values())
    try:
        trials.run(f"start: {' | '.join(options)}{NO_FORCING}")
    except Unenforceable as error:
        if len(names) > 1 and not isinstance(error, TooCostly):
            for half in names[: len(names) // 2], names[len(names) // 2 :]:
                _try_schemas(trials, {name: schemas[name] for name in half})
        with _refusing(names[0]) if len(names) == 1 else refusing("The parameters of the tools", "tools"):
            raise


def _refusing(name: str) -> AbstractContextManager[None]:
    return refusing(f"The parameters of the tool {name}", "tools")
