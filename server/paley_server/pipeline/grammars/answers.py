"""The grammar of an answer that a request constrains: by a schema, a regex, choices, a grammar or structural tags."""

import math
from collections.abc import Iterator
from typing import Any

from paley.errors import InvalidRequest
from paley.sampling.trial import NO_FORCING, Unenforceable
from paley_server.pipeline.grammars.rules import Rules, check_length, choice_rule, refusing, regex_rule
from paley_server.pipeline.grammars.schemas import Schema, compact
from paley_server.protocol.constraints import AnswerFormat


def answer_rule(rules: Rules, asked: AnswerFormat) -> str:
    param, kind, value = asked
    check_length(len(value if isinstance(value, str) else compact(value)), param)
    if kind == "choice" and not value:
        raise InvalidRequest(f"{param} needs at least one choice", param)
    with refusing(param, param):
        if kind == "structural_tag":
            rules.longest_forced = math.inf
            return StructuralTags(rules).rule(_current_form(value))
        return _content_rule(rules, kind, value)


def answer_tags(asked: AnswerFormat | None) -> Iterator[str]:
    """The texts that a structural tag spells out. The special tokens among them belong in the answer."""
    pending = [asked.value] if asked and asked.kind == "structural_tag" else []
    while pending:
        if isinstance(node := pending.pop(), str):
            yield node
        elif isinstance(node, dict | list):
            pending += node.values() if isinstance(node, dict) else node


def _content_rule(rules: Rules, kind: str, value: Any) -> str:
    forced = math.inf
    if kind == "json":
        schema = Schema(value)
        forced = schema.longest_forced
        body = schema.rule(schema.root)
    elif kind == "choice":
        forced = max(map(len, value))
        body = choice_rule(value)
    elif kind == "regex":
        body = regex_rule(value)
    else:
        # Tried by itself first, so that it is known to be whole, and cannot reach outside these braces.
        lark = rules.trials.run(value.removeprefix("\ufeff"), foreign=True)
        body = f"%lark {{\n{lark.removesuffix(NO_FORCING)}\n}}"
    rules.longest_forced = max(rules.longest_forced, forced)
    return rules.rule(body)


def _current_form(fields: dict[str, Any]) -> Any:
    """The older form has only triggered tags, each around JSON."""
    if "structures" not in fields:
        return fields.get("format")
    tags = [
        structure | {"content": {"type": "json_schema", "json_schema": structure.get("schema") or {}}}
        for structure in _list(fields, "structures", dict)
    ]
    return {"type": "triggered_tags", "tags": tags, "triggers": fields.get("triggers")}


class StructuralTags:
    """The formats of xgrammar's structural tags, which vLLM and SGLang take."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def rule(self, node: Any, end: str = "") -> str:
        """`end` is the text that closes the tag around `node`. It is part of the rule, since it ends free text."""
        rules = self._rules
        kind = _field(node, "type", str)
        if kind == "any_text":
            text = rules.text_without([*_list(node, "excludes", str, optional=True), *filter(None, [end])])
            return rules.text_then(text, end) if end else text
        if kind == "sequence":
            return self._sequence(_list(node, "elements", dict), end)
        if kind == "or":
            return rules.one_of(self.rule(element, end) for element in _list(node, "elements", dict))
        if kind == "triggered_tags":
            return self._triggered(node, end)
        return f"{self._closed(kind, node)} {rules.literal(end)}"

    def _closed(self, kind: str, node: dict[str, Any]) -> str:
        """A format that ends by itself."""
        rules = self._rules
        match kind:
            case "const_string":
                return rules.literal(_field(node, "value", str))
            case "json_schema" if node.get("style", "json") == "json":
                schema = node.get("json_schema")
                return _content_rule(rules, "json", {} if schema is True else _field(node, "json_schema", dict))
            case "regex":
                return _content_rule(rules, "regex", _field(node, "pattern", str))
            case "grammar":
                return _content_rule(rules, "grammar", _field(node, "grammar", str))
            case "tag":
                return self._tag(node)
            case "tags_with_separator":
                tag = rules.one_of(map(self._tag, _list(node, "tags", dict)))
                separator = rules.literal(_field(node, "separator", str))
                some = rules.rule(tag if node.get("stop_after_first") else f"{tag} ({separator} {tag})*")
                return some if node.get("at_least_one") else some + "?"
        raise Unenforceable(f"the format {node.get('style', kind)!s:.80} is not supported")

    def _sequence(self, elements: list[dict[str, Any]], end: str) -> str:
        pieces = []
        while elements:
            element, *elements = elements
            closer = "" if elements else end
            if elements and element.get("type") in ("any_text", "triggered_tags"):
                if elements[0].get("type") != "const_string":
                    raise Unenforceable("in a sequence, free text must come last or before a const_string")
                closer = _field(elements.pop(0), "value", str) + ("" if elements else end)
            pieces.append(self.rule(element, closer))
        return self._rules.rule(" ".join(pieces) if pieces else self._rules.literal(end))

    def _tag(self, tag: dict[str, Any], written: str = "") -> str:
        """`written` is the part of `begin` that a trigger has taken."""
        ends = _list(tag, "end", str) if isinstance(tag.get("end"), list) else [_field(tag, "end", str)]
        content = self._rules.one_of(self.rule(tag.get("content"), end) for end in ends)
        return f"{self._rules.literal(_field(tag, 'begin', str).removeprefix(written))} {content}"

    def _triggered(self, node: dict[str, Any], end: str) -> str:
        """Free text, in which a trigger must go on as one of the tags that start with it."""
        rules = self._rules
        tags, triggers = _list(node, "tags", dict), _list(node, "triggers", str)
        if not all(triggers) or not all(_field(tag, "begin", str).startswith(tuple(triggers)) for tag in tags):
            raise Unenforceable("each tag must begin with a trigger, and no trigger may be empty")
        text = rules.text_without([*triggers, *_list(node, "excludes", str, optional=True), *filter(None, [end])])
        leads: dict[str, list[str]] = {}
        for tag in tags:
            lead = self._lead(tag["begin"], triggers)
            leads.setdefault(lead, []).append(self._tag(tag, lead))
        led = rules.one_of(f"{rules.text_then(text, lead)} {rules.one_of(rests)}" for lead, rests in leads.items())
        last, closed = rules.text_then(text, end) if end else text, rules.literal(end)
        first = rules.one_of(map(self._tag, tags)) if node.get("at_least_one") else ""
        if node.get("stop_after_first"):
            return f"{first} {closed}" if first else rules.one_of([f"{led} {closed}", last])
        return f"{first} {led}* {last}"

    def _lead(self, begin: str, triggers: list[str]) -> str:
        """A tag's trigger, with the rest of the token that it ends in."""
        trigger = min((trigger for trigger in triggers if begin.startswith(trigger)), key=len)
        lead = ""
        for piece in self._rules.markers.split(begin):
            if len(lead) < len(trigger):
                lead += (
                    self._rules.markers.join([piece]) if isinstance(piece, int) else piece[: len(trigger) - len(lead)]
                )
        return lead


def _field(node: Any, name: str, kind: type) -> Any:
    if not isinstance(node, dict) or not isinstance(node.get(name), kind):
        raise Unenforceable(f"a format lacks its `{name}`, or has one of the wrong type")
    return node[name]


def _list(node: Any, name: str, kind: type, optional: bool = False) -> list[Any]:
    items = [] if optional and node.get(name) is None else _field(node, name, list)
    if not all(isinstance(item, kind) for item in items):
        raise Unenforceable(f"`{name}` holds a value of the wrong type")
    return list(items)
