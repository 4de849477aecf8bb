"""Adapting a conversation to what its template can render, so that nothing which a client sent is lost.

A message is adapted by what comes before it, never by what follows, so the prefix cache serves the next request too.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from paley.errors import InvalidRequest
from paley_server.pipeline.calls.formats import BUILT_IN, ToolFormat
from paley_server.pipeline.calls.parser import ID_LENGTH
from paley_server.pipeline.calls.values import dumps, loads
from paley_server.pipeline.calls.writer import fill, write_calls
from paley_server.pipeline.prompts.abilities import Abilities, Json, as_call, as_parts, as_reasoning
from paley_server.protocol.openai import ImageKey, Message, ToolCall

INSTRUCTING = ("system", "developer")
MALFORMED = "malformed_arguments"  # the key for arguments that are no JSON object. The call's result explains the fault
# A model that was not trained on results in tags copies the tags, or repeats its call. Plain words get an answer.
RESULT = "Result of your call: "
AFTER_RESULTS = "Now answer in plain text, unless you need something else."


@dataclass
class Turn:
    role: str
    texts: list[str]  # a line apart, so that an empty one is a blank line
    name: str | None = None
    reasoning: str | None = None
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def append(self, texts: list[str]) -> None:
        if any(texts):
            self.texts = self.texts if any(self.texts[:2]) else list(filter(None, self.texts))
            self.texts += ["", *texts] if self.texts else texts


class History:
    """`format` is that of the model's calls. Under the built-in one, the template's own are not used."""

    def __init__(self, abilities: Abilities, format: ToolFormat) -> None:
        self._can = abilities
        self._format = format

    def fit(self, messages: Iterable[Message], instructions: str = "") -> list[Json]:
        """The messages for the template. `instructions` follow the client's own."""
        turns = self._join_neighbours(map(self._turn, messages))
        turns = self._place_instructions(list(self._place_calls(turns)), instructions)
        return [self._message(turn) for turn in self._join_neighbours(turns)]

    def _turn(self, message: Message) -> Turn:
        if message.content is None and message.role != "assistant":
            raise InvalidRequest(f"a message with the role {message.role} needs content", "messages")
        role = "system" if message.role == "developer" and not self._can.developer else message.role
        reasoning = message.reasoning or message.reasoning_content
        calls = [_call(call) for call in message.tool_calls or ()]
        return Turn(role, message.texts(), message.name, reasoning, calls, message.tool_call_id)

    def _join_neighbours(self, turns: Iterable[Turn]) -> list[Turn]:
        can = self._can
        allowed = {
            ("user", "user"): can.repeated_user,
            ("tool", "user"): can.user_after_result or not can.arguments,
            ("assistant", "assistant"): can.repeated_assistant,
        }
        joined: list[Turn] = []
        for turn in turns:
            if not joined or allowed.get((joined[-1].role, turn.role), True):
                joined.append(turn)
                continue
            last = joined[-1]
            last.append(turn.texts)
            last.calls += turn.calls
            last.reasoning = _paragraphs(last.reasoning, turn.reasoning)
        return joined

    def _place_calls(self, turns: list[Turn]) -> Iterator[Turn]:
        ids: set[str] = set()
        number = 0  # of calls so far
        position = 0
        while position < len(turns):
            turn = turns[position]
            following = (turns[later] for later in range(position + 1, len(turns)))
            results = list(takewhile(lambda result: result.role == "tool", following))
            position += 1 + len(results)
            if turn.role == "tool":
                yield from self._loose_results([turn, *results])
                continue
            answers, others = _match(turn.calls, results)
            for index, (call, answer) in enumerate(zip(turn.calls, answers, strict=True), number):
                call["id"] = self._call_id(call, index, ids)
                ids.add(call["id"])
                if answer:
                    answer.call_id = call["id"]
            yield from self._exchange(turn, answers, number) if turn.calls else [turn]
            number += len(answers)
            yield from self._loose_results(others)

    def _exchange(self, turn: Turn, answers: list[Turn | None], first_index: int) -> Iterator[Turn]:
        """A turn with calls, and the result of each."""
        can = self._can
        if self._format is BUILT_IN or not can.arguments or (any(turn.texts) and not can.text_beside_calls):
            written = write_calls(self._format, turn.calls, first_index)
            yield replace(turn, texts=[*filter(None, turn.texts), written], calls=[])
            yield from self._loose_results(list(filter(None, answers)))
            return
        if turn.reasoning and not can.reasoning_beside_text:
            turn = replace(turn, texts=[""], reasoning=_paragraphs(turn.reasoning, "\n".join(turn.texts)))
        if can.several_calls:
            yield from (turn, *filter(None, answers))
            return
        for call, answer in zip(turn.calls, answers, strict=True):
            yield from filter(None, (replace(turn, calls=[call]), answer))
            turn = Turn(turn.role, [""], turn.name)

    def _loose_results(self, results: list[Turn]) -> list[Turn]:
        """Results that follow no call which the template prints."""
        if not results or (self._can.result_without_call and self._format is not BUILT_IN):
            return results
        if self._format is BUILT_IN:
            told = (RESULT + "\n".join(result.texts) for result in results)
            return [Turn("user", ["\n\n".join([*told, AFTER_RESULTS])])]
        texts = (["<tool_response>", *result.texts, "</tool_response>"] for result in results)
        return [Turn("user", ["\n".join(line for lines in texts for line in lines)])]

    def _call_id(self, call: Json, index: int, taken: set[str]) -> str:
        """Some clients number each turn's calls afresh, and some templates skip a result whose id they have seen."""
        if self._format.id:
            return fill(self._format.id, name=call["function"]["name"], index=index)
        id: str = call["id"]
        if id and id not in taken and (self._can.any_call_id or (len(id) == ID_LENGTH and id.isalnum())):
            return id
        return hashlib.sha256(f"{index} {id}".encode()).hexdigest()[:ID_LENGTH]

    def _place_instructions(self, turns: list[Turn], instructions: str) -> list[Turn]:
        can = self._can
        placed = list(takewhile(lambda turn: turn.role in INSTRUCTING, turns))
        rest = turns[len(placed) :]
        if not can.later_system:
            for turn in placed[1:]:
                placed[0].append(turn.texts)
            del placed[1:]
        if instructions:
            placed = placed or [Turn("system", [])]
            placed[-1].append([instructions])
        if placed and not can.system:
            placed[0].role = "user"
            if rest and rest[0].role == "user":
                placed[0].append(rest.pop(0).texts)
        elif rest and rest[0].role == "assistant" and not can.assistant_first:
            placed.append(Turn("user", [""]))
        for turn in rest:
            if turn.role not in INSTRUCTING or can.later_system:
                placed.append(turn)
            elif placed[-1].role in ("user", "tool"):  # a new turn of the user's would make templates drop reasoning
                placed[-1].append(turn.texts)
            else:
                placed.append(replace(turn, role="user"))
        return placed

    def _message(self, turn: Turn) -> Json:
        message = self._can.shape.say(turn.role, "\n".join(turn.texts))
        if self._can.shape.parts and any(turn.texts):
            message["content"] = as_parts([text or "\n\n" for text in turn.texts])
        if turn.role == "user" and any(isinstance(text, ImageKey) for text in turn.texts):
            message["content"] = [
                {"type": "image"} if isinstance(text, ImageKey) else {"type": "text", "text": text or "\n\n"}
                for text in turn.texts
            ]
        if turn.reasoning and self._can.reasoning_as_part:
            message["content"] = [{"type": "thinking", "thinking": turn.reasoning}, *as_parts(["\n".join(turn.texts)])]
        elif turn.reasoning:
            message |= as_reasoning(turn.reasoning)
        if self._can.arguments == "string":
            for call in turn.calls:
                call["function"]["arguments"] = dumps(call["function"]["arguments"])
        fields = {"name": turn.name, "tool_calls": turn.calls or None, "tool_call_id": turn.call_id}
        return message | {name: value for name, value in fields.items() if value is not None}


def read_arguments(arguments: str | Json | None) -> Json:
    if not arguments or isinstance(arguments, dict):
        return arguments or {}
    try:
        parsed = loads(arguments)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {MALFORMED: arguments}


def _call(call: ToolCall) -> Json:
    return as_call(call.id or "", call.function.name, read_arguments(call.function.arguments))


def _match(calls: list[Json], results: list[Turn]) -> tuple[list[Turn | None], list[Turn]]:
    """The result of each call, and the results left over. Most templates print no ids, so the order must tell."""
    by_id: dict[str | None, list[Turn]] = {}
    for result in reversed(results):
        by_id.setdefault(result.call_id, []).append(result)
    answers = [by_id[call["id"]].pop() if by_id.get(call["id"]) else None for call in calls]
    taken = set(map(id, answers))
    others = (result for result in results if id(result) not in taken)
    return [answer or next(others, None) for answer in answers], list(others)


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
