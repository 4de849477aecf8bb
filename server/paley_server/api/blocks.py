"""What /v1/responses and /v1/messages share: each is a chat inside, and answers in a series of blocks."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from paley_server.api.encoding import Json
from paley_server.api.reply import Writer
from paley_server.pipeline.generation import Job
from paley_server.pipeline.parts import Part
from paley_server.pipeline.reader import Piece
from paley_server.protocol.bodies import validate
from paley_server.protocol.openai import ChatRequest


def as_chat(**fields: Any) -> ChatRequest:
    return validate(ChatRequest, fields)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def named_tool(name: str | None) -> Json:
    return {"type": "function", "function": {"name": name}}


def function_call(id: str | None, name: str, arguments: str | Json) -> Json:
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def content_parts(content: Any, text_only: str | None) -> str | list[Json]:
    """`text_only` is why the model reads no images, if it does not."""

    def as_part(part: Any) -> Json:
        if not text_only and (url := getattr(part, "image_url", None)) is not None:
            return {"type": "image_url", "image_url": url}
        return {"type": "text", "text": part.text}

    return content if isinstance(content, str) else [as_part(part) for part in content or ()]


def arguments_object(text: str, cut: bool = False) -> Json:
    """A call's arguments, for an API that wants an object. With `cut`, as much of it as was written."""
    with suppress(ValueError):
        value = from_json(text, allow_inf_nan=False, allow_partial="trailing-strings" if cut else False)
        if isinstance(value, dict):
            return value
    return {}


class BlockWriter(Writer):
    """A block is a run of reasoning, of text, or of one call's arguments. The whole answer takes the stream's path."""

    def __init__(self, job: Job, with_reasoning: bool = True) -> None:
        super().__init__(job)
        self.last = Piece(0, True)
        self._with_reasoning = with_reasoning
        self._open: Part | None = None
        self._texts: list[str] = []

    @abstractmethod
    def open_block(self, part: Part) -> str: ...

    @abstractmethod
    def extend_block(self, part: Part) -> str: ...

    @abstractmethod
    def close_block(self, part: Part, cut: bool) -> str:
        """`part` holds all of the block's text."""

    @abstractmethod
    def result(self) -> Json: ...

    def events(self, piece: Piece) -> str:
        self.last = piece
        events = []
        parts = [part for part in piece.parts if self._with_reasoning or part.kind != "reasoning"]
        # An answer has at least one block, if only an empty text.
        empty = piece.finish_reason and not parts and not self._open
        for part in [Part("text", "")] if empty else parts:
            if not self._open or (part.kind, part.call) != (self._open.kind, self._open.call):
                events += [self._close(cut=False), self.open_block(part)]
                self._open = part
            if part.text:
                self._texts.append(part.text)
                events.append(self.extend_block(part))
        if piece.finish_reason:
            events.append(self._close(cut=piece.finish_reason == "length"))
        return "".join(events)

    def choice(self, answer: Piece) -> Json:
        self.events(answer)
        return self.result()

    def _close(self, cut: bool) -> str:
        text, self._texts = "".join(self._texts), []
        return self.close_block(self._open._replace(text=text), cut) if self._open else ""
