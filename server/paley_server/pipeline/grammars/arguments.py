"""Rules for arguments that are not written as JSON, made from the tool's schema."""

import math
from collections.abc import Callable
from typing import Any

from paley.sampling.trial import Unenforceable
from paley_server.pipeline.calls.arguments import value_frame
from paley_server.pipeline.calls.formats import JSON_TYPES, Literals, Tagged
from paley_server.pipeline.calls.values import type_of
from paley_server.pipeline.calls.writer import write_literal
from paley_server.pipeline.grammars.rules import ANY_TEXT, Rules, choice_rule, quote, regex_rule
from paley_server.pipeline.grammars.schemas import Schema
from paley_server.pipeline.grammars.strings import whole_match, whole_matches

MOST_STEPS = 50_000  # of spelling out one schema's unions
ANY_KEY = r"/[\w.-]{1,64}/"
PYTHON_STRING = r"""/'([^'\\\n]|\\[\\'"nrt])*'|'[^'\\]*'/"""
PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
STRING_KEYWORDS = {"enum", "pattern", "patterns", "format", "minLength", "maxLength"}
Variant = dict[str, Any]  # a schema of one type, with no union or reference at its top
Member = Callable[[str, Any], str]  # from an expression for a key, and its value's schema, to a rule


class ArgumentRules:
    """The schema has passed as a schema of JSON, so it is well formed, and its `oneOf`s are as good as `anyOf`s."""

    def __init__(self, rules: Rules, schema: Schema) -> None:
        if not schema.self_contained:
            raise Unenforceable("in this model's format of calls, a $ref must be a JSON pointer")
        self._rules = rules
        self._schema = schema
        self._values: dict[int, str] = {}
        self._steps = 0

    def tagged(self, syntax: Tagged) -> str:
        frame = value_frame(syntax)
        rules = self._rules
        closer = frame.padding + frame.closer

        def member(key: str, schema: Any) -> str:
            options = []
            for variant in self._variants(schema):
                if variant["type"] == "string":
                    # The parser also ends a value at a closer that has no padding, if a tag follows.
                    value = self._raw_string(variant, closer, *(frame.closer + gap + "<" for gap in ("", "\n", " ")))
                else:
                    words = "" if "enum" in variant else PYTHON_WORDS.get(variant["type"], "")
                    value = f"{rules.one_of(filter(None, [self._json(variant), words]))} {rules.literal(closer)}"
                kind = quote(syntax.types.get(variant["type"].replace("integer", "number"), ""))
                options.append(f"{rules.frame(frame.head, key=key, type=kind)} {rules.literal(frame.padding)} {value}")
            return rules.rule(f"{rules.one_of(options)} {rules.frame(frame.tail)}")

        return rules.one_of(self._members(variant, member, "") for variant in self._variants(self._schema.root))

    def literals(self, syntax: Literals) -> str:
        return self._rules.one_of(self._object(syntax, variant) for variant in self._variants(self._schema.root))

    def _object(self, syntax: Literals, variant: Variant) -> str:
        def member(key: str, schema: Any) -> str:
            return self._rules.rule(f"{key} {quote(syntax.assign)} {self._value(syntax, schema)}")

        if syntax.quote:  # Gemma's template sorts the keys
            properties = sorted(variant.get("properties", {}).items(), key=lambda pair: pair[0].lower())
            variant = variant | {"properties": dict(properties)}
        members = self._members(variant, member, quote(syntax.separator))
        return f"{quote(syntax.brackets[0])} {members} {quote(syntax.brackets[1])}"

    def _value(self, syntax: Literals, schema: Any) -> str:
        if id(schema) not in self._values:
            name = self._values[id(schema)] = self._rules.reserve()
            options = [self._literal(syntax, variant) for variant in self._variants(schema)]
            self._rules.define(name, self._rules.one_of(options))
        return self._values[id(schema)]

    def _literal(self, syntax: Literals, variant: Variant) -> str:
        rules, kind = self._rules, variant["type"]
        if not syntax.quote:  # the parser of Python's calls reads JSON too, which can say what Python's quotes cannot
            if "enum" in variant and kind == "string":
                native = choice_rule(map(repr, variant["enum"])) if _only_enum(variant) else ""
            else:
                plain = STRING_KEYWORDS.isdisjoint(variant)
                native = (PYTHON_WORDS | {"string": PYTHON_STRING}).get(kind, "") if plain else ""
            return rules.one_of(filter(None, [self._json(variant), native]))
        if kind == "string":
            return f"{rules.literal(syntax.quote)} {self._raw_string(variant, syntax.quote)}"
        if kind not in ("object", "array"):
            return self._json(variant)
        if "enum" in variant:
            return rules.one_of(rules.literal(write_literal(syntax, value)) for value in variant["enum"])
        return self._object(syntax, variant) if kind == "object" else self._array(syntax, variant)

    def _array(self, syntax: Literals, variant: Variant) -> str:
        leading, rest = variant.get("prefixItems", []), variant.get("items", True)
        if isinstance(rest, list):  # a tuple, as older drafts spell it
            leading, rest = rest, variant.get("additionalItems", True)
        least = int(variant.get("minItems", 0))
        most = min(variant.get("maxItems", math.inf), math.inf if self._variants(rest) else len(leading))
        if most == 0:
            return '"[" "]"'
        leading = (leading or [rest])[: None if most == math.inf else int(most)]
        comma, body = quote(syntax.separator), ""
        if most > len(leading):
            counts = f"{max(least - len(leading), 0)},{'' if most == math.inf else int(most) - len(leading)}"
            body = f"({comma} {self._value(syntax, rest)}){{{counts}}}"
        for position, schema in reversed(list(enumerate(leading))):
            item = self._rules.rule(f"{comma if position else ''} {self._value(syntax, schema)} {body}")
            body = item if position < least else item + "?"
        return f'"[" {body} "]"'

    def _members(self, variant: Variant, member: Member, separator: str) -> str:
        """The declared properties in their order, and then any others."""
        if variant.keys() & {"minProperties", "maxProperties", "enum"}:
            raise Unenforceable("in this model's format of calls, an object takes no enum or count of properties")
        others, patterns = variant.get("additionalProperties", True), variant.get("patternProperties", {})
        required = dict.fromkeys(variant.get("required", ()), others)
        declared = variant.get("properties", {})
        declared = declared | {key: schema for key, schema in required.items() if key not in declared}
        if patterns and declared:
            raise Unenforceable("in this model's format of calls, patternProperties cannot stand beside properties")
        members = [
            (member(quote(key), schema), key in required)
            for key, schema in declared.items()
            if key in required or self._variants(schema)
        ]
        keys = [(regex_rule(whole_match(pattern), "dw"), schema) for pattern, schema in patterns.items()]
        keys = keys or [(f"~{choice_rule(declared)}" if declared else ANY_TEXT, others)]
        extras = [member(self._rules.terminal(f"{ANY_KEY} & {key}"), its) for key, its in keys if self._variants(its)]
        if extras:
            extra = self._rules.one_of(extras)
            members.append((self._rules.rule(f"{extra} ({separator} {extra})*"), False))
        return self._joined(members, separator)

    def _joined(self, members: list[tuple[str, bool]], separator: str) -> str:
        """Members with separators between those that are present. Each says whether it must be."""
        if not separator:
            return " ".join(rule if needed else rule + "?" for rule, needed in members)
        some = ""  # one or more of the members so far
        may_be_empty = True
        for rule, needed in members:
            longer = f"{some} ({separator} {rule}){'' if needed else '?'}" if some else ""
            some = self._rules.one_of(filter(None, [longer, rule if may_be_empty else ""]))
            may_be_empty &= not needed
        return some + "?" if some and may_be_empty else some

    def _raw_string(self, variant: Variant, closer: str, *excluded: str) -> str:
        patterns = [*whole_matches(variant), *map(whole_match, variant.get("patterns", ()))]
        parts = [regex_rule(pattern, "dw") for pattern in patterns]
        parts += [choice_rule(variant["enum"])] if "enum" in variant else []
        return self._rules.text_then(self._rules.text_without([closer, *excluded], parts or [ANY_TEXT]), closer)

    def _json(self, variant: Variant) -> str:
        patterns = [{"pattern": pattern} for pattern in variant.get("patterns", ())]
        plain = {keyword: value for keyword, value in variant.items() if keyword != "patterns"}
        return self._rules.rule(self._schema.rule(plain | ({"allOf": patterns} if patterns else {})))

    def _variants(self, schema: Any) -> list[Variant]:
        """What a schema allows, type by type."""
        variants = []
        for flat in self._flatten(schema):
            named = flat.get("type", JSON_TYPES)
            for kind in [named] if isinstance(named, str) else named:
                variant = flat | {"type": kind}
                if "enum" in flat:
                    variant["enum"] = [value for value in flat["enum"] if _is_a(value, kind)]
                if variant.get("enum", True):
                    variants.append(variant)
        return variants

    def _flatten(self, schema: Any) -> list[dict[str, Any]]:
        if not isinstance(schema, dict):
            return [{}] if schema else []
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf", "const")}
        factors = [[branch] for branch in schema.get("allOf", ())]
        factors += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        factors += [[self._schema.resolve(schema["$ref"])]] if "$ref" in schema else []
        factors += [[{"enum": [schema["const"]]}]] if "const" in schema else []
        flats = [own]
        for branches in factors:
            others = [flat for branch in branches for flat in self._flatten(branch)]
            self._steps += len(flats) * len(others) + 1
            if self._steps > MOST_STEPS:
                raise Unenforceable("its unions have too many combinations")
            flats = [_both(flat, other) for flat in flats for other in others]
        return flats


def _both(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = first | second
    for keyword in first.keys() & second.keys():
        ours, theirs = first[keyword], second[keyword]
        if keyword in ("required", "patterns"):
            both[keyword] = [*ours, *theirs]
        elif keyword == "type":
            ours, theirs = ([kind] if isinstance(kind, str) else kind for kind in (ours, theirs))
            narrower = ["integer"] if {"integer", "number"} <= {*ours, *theirs} else []
            numeric = all({"integer", "number"} & set(kinds) for kinds in (ours, theirs))
            both[keyword] = [kind for kind in ours if kind in theirs] + (narrower if numeric else [])
        elif keyword == "enum":
            both[keyword] = [value for value in ours if value in theirs]
        elif keyword != "pattern" and ours != theirs:
            raise Unenforceable(f"in this model's format of calls, two schemas that both give {keyword} cannot combine")
    if "pattern" in first and "pattern" in second:
        both["patterns"] = [*both.get("patterns", ()), first["pattern"]]
    for one, other in (first, second), (second, first):
        # Such a keyword applies to all that its own schema does not declare, which merging would lose.
        for catch_all, declares in ("additionalProperties", "properties"), ("items", "prefixItems"):
            if one.get(catch_all, True) not in (True, {}) and declares in other and declares not in one:
                raise Unenforceable(f"in this model's format of calls, {catch_all} must stand beside {declares}")
    return both


def _is_a(value: Any, kind: str) -> bool:
    return type_of(value) == kind or (kind, type_of(value)) == ("number", "integer")


def _only_enum(variant: Variant) -> bool:
    """Whether the values are all that a string's schema asks for, and `repr` writes them without rare escapes."""
    return STRING_KEYWORDS & variant.keys() == {"enum"} and all(map(str.isprintable, variant["enum"]))
