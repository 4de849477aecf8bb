"""What a chat template can render. Many drop text without an error, so each ability is learnt from a probe."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]
Render = Callable[[list[Json]], str]  # gives "" if the template raises

# Texts that no template has of its own.
FIRST, SECOND, THIRD, FOURTH, FIFTH, SIXTH = (f"probe{word}" for word in ("one", "two", "three", "four", "five", "six"))
TOOL_NAMES = ("probe_alpha", "probe_beta")
DESCRIPTION = "Answers a probe of the template"
TYPES = {"code": "string", "digits": "string", "count": "integer", "flag": "boolean", "more": "object"}
PARAMETERS: Json = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in TYPES.items()},
    "required": ["code"],
}
PARAMETERS["properties"]["more"]["additionalProperties"] = {"type": "string"}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": PARAMETERS}}
    for name in TOOL_NAMES
]


@dataclass(frozen=True)
class Shape:
    """What a template demands of every message."""

    parts: bool = False  # content is a list of parts, not a string
    reasoning: bool = False  # the assistant's has that field, if only an empty one

    def say(self, role: str, text: str, **fields: Any) -> Json:
        demanded = as_reasoning("") if self.reasoning and role == "assistant" else {}
        return {"role": role, "content": as_parts([text]) if self.parts else text, **demanded, **fields}


@dataclass(frozen=True)
class Abilities:
    shape: Shape
    system: bool  # a first message of that role
    later_system: bool  # further ones, each where it stands
    developer: bool
    assistant_first: bool
    repeated_user: bool
    repeated_assistant: bool
    reasoning_as_part: bool  # and not as a field
    arguments: Literal["object", "string"] | None  # how calls are printed, with their results, if they are
    any_call_id: bool
    several_calls: bool
    text_beside_calls: bool
    reasoning_beside_text: bool  # in a turn with calls
    user_after_result: bool
    result_without_call: bool


def as_parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def as_reasoning(text: str) -> Json:
    return dict.fromkeys(("reasoning", "reasoning_content", "thinking"), text)


def as_call(id: str, name: str, arguments: Json | str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def probe_abilities(render: Render) -> Abilities:
    shape = _probe_shape(render)
    say = shape.say

    def shows(*messages: Json, texts: tuple[str, ...]) -> bool:
        prompt = render(list(messages))
        return all(text in prompt for text in texts)

    def in_order(*roles: str) -> bool:
        texts = (FIRST, SECOND, THIRD, FOURTH, FIFTH, SIXTH)[: len(roles)]
        fields = {"tool": {"tool_call_id": "probe0000"}}
        prompt = render([say(role, text, **fields.get(role, {})) for role, text in zip(roles, texts, strict=True)])
        places = [prompt.find(text) for text in texts]
        return min(places) >= 0 and places == sorted(places)

    def exchange(
        count: int = 1, quoted: bool = False, id: str = "probe000", text: str = "", **fields: Any
    ) -> list[Json]:
        """A question, then calls whose arguments are the second and third texts, then results that are the next two."""
        calls, results = [], []
        for number, (argument, result) in enumerate([(SECOND, FOURTH), (THIRD, FIFTH)][:count]):
            arguments = json.dumps({"code": argument}) if quoted else {"code": argument}
            calls.append(as_call(f"{id}{number}", TOOL_NAMES[number], arguments))
            results.append(say("tool", result, tool_call_id=f"{id}{number}"))
        return [say("user", FIRST), say("assistant", text, tool_calls=calls, **fields), *results]

    def thinks(**fields: Any) -> bool:
        turn = say("assistant", SECOND) | fields
        return any(shows(say("user", FIRST), turn, *more, texts=(THIRD,)) for more in ([], [say("user", FOURTH)]))

    called = (SECOND, FOURTH)
    quoted = not shows(*exchange(), texts=called)
    prints_calls = not quoted or shows(*exchange(quoted=True), texts=called)
    # One template shows the system's text only in a last message that is the user's.
    latest = exchange(quoted=quoted) if prints_calls else [say("user", FIRST)]
    system = shows(say("system", SIXTH), *latest, texts=(SIXTH,))
    thinking_part = [{"type": "thinking", "thinking": THIRD}, *as_parts([SECOND])]
    # A template that prints any role does not show that its model knows this one.
    knows_developer = system and not in_order("stranger", "user")
    return Abilities(
        shape=shape,
        system=system,
        later_system=system and in_order("system", "system", "user", "assistant", "system", "user"),
        developer=knows_developer and in_order("developer", "developer", "user", "assistant", "developer", "user"),
        assistant_first=in_order("assistant", "user"),
        repeated_user=in_order("user", "user"),
        repeated_assistant=in_order("user", "assistant", "assistant", "user"),
        reasoning_as_part=not thinks(**as_reasoning(THIRD)) and _reads_part(render, say("user", FIRST), thinking_part),
        arguments=("string" if quoted else "object") if prints_calls else None,
        any_call_id=shows(*exchange(quoted=quoted, id="call_of_another_server_"), texts=called),
        several_calls=shows(*exchange(2, quoted), texts=(SECOND, THIRD, FOURTH, FIFTH)),
        text_beside_calls=shows(*exchange(quoted=quoted, text=SIXTH), texts=(*called, SIXTH)),
        reasoning_beside_text=shows(*exchange(quoted=quoted, text=SIXTH, **as_reasoning(THIRD)), texts=(SIXTH,)),
        user_after_result=shows(*exchange(quoted=quoted), say("user", SIXTH), texts=(*called, SIXTH)),
        result_without_call=in_order("user", "assistant", "tool", "assistant", "user"),
    )


def _probe_shape(render: Render) -> Shape:
    def fits(shape: Shape, *roles: str) -> bool:
        return FIRST in render([shape.say(role, FIRST) for role in roles])

    parts = not fits(Shape(), "user") and fits(Shape(parts=True), "user")
    chat = ("user", "assistant", "user")
    return Shape(parts, not fits(Shape(parts), *chat) and fits(Shape(parts, reasoning=True), *chat))


def _reads_part(render: Render, question: Json, content: list[Json]) -> bool:
    """Whether a part of reasoning is rendered. A template that takes the list for a string prints it as Python does."""
    prompt = render([question, {"role": "assistant", "content": content}])
    return THIRD in prompt and SECOND in prompt and not any(f"{sign}{THIRD}{sign}" in prompt for sign in "'\"")
