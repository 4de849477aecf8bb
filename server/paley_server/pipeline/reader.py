"""The one incremental path that a choice's output takes, streamed or not."""

from dataclasses import dataclass, field

from paley.messages import Logprob, Output
from paley.text.detokenizer import TextStream
from paley_server.pipeline.calls.parser import CallParser
from paley_server.pipeline.parts import Part, join
from paley_server.pipeline.reasoning import ReasoningSplitter
from paley_server.protocol.replies import FinishReason


@dataclass(slots=True)
class Piece:
    """What some tokens added to one choice. A whole answer is the pieces of its choice, added up."""

    index: int
    first: bool
    parts: list[Part] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token, in characters of generated text
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    stop: str | None = None  # the stop string that ended the choice

    def add(self, later: "Piece") -> None:
        self.parts += later.parts
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.logprobs += later.logprobs
        self.finish_reason, self.stop = later.finish_reason, later.stop


class Reader:
    """Reads one choice: tokens to text, then reasoning apart, then stop strings, then tool calls."""

    def __init__(
        self, text: TextStream, reasoning: ReasoningSplitter | None = None, calls: CallParser | None = None
    ) -> None:
        self.text, self.reasoning, self._calls = text, reasoning, calls
        self.reasoning_tokens = 0
        self._characters = 0
        self._first = True

    def read(self, output: Output) -> Piece:
        """Sets the piece's finish reason as soon as the choice is over, which the engine may not know yet."""
        piece = Piece(output.id, self._first, prompt_logprobs=output.prompt_logprobs)
        self._first = False
        over = False
        for token in output.tokens:
            text = self.text.decode(token)
            piece.tokens.append(token)
            piece.offsets.append(self._characters)
            self._characters += len(text)
            was_inside = self.reasoning and self.reasoning.inside
            piece.parts += self._parts(text)
            self.reasoning_tokens += bool(self.reasoning and (was_inside or self.reasoning.inside))
            if over := self.text.stop is not None or bool(self._calls and self._calls.done):
                break
        if output.logprobs:
            piece.logprobs = output.logprobs[: len(piece.tokens)]
        if over or output.finish_reason:
            at_limit = output.finish_reason == "length" and len(piece.tokens) == len(output.tokens)
            self._finish(piece, at_limit)
        if len(piece.parts) > 1:
            piece.parts = join(piece.parts)
        return piece

    def _parts(self, text: str, final: bool = False) -> list[Part]:
        parts = []
        if self.reasoning:
            reasoning, text = self.reasoning.split(text, final)
            if reasoning:
                parts.append(Part("reasoning", reasoning))
        if text := self.text.match(text, final):
            parts += self._calls.feed(text) if self._calls else [Part("text", text)]
        return parts

    def _finish(self, piece: Piece, at_limit: bool) -> None:
        piece.parts += self._parts(self.text.decoder.flush(), final=True)
        piece.stop = self.text.stop
        cut = at_limit and piece.stop is None
        piece.finish_reason = "length" if cut else "stop"
        if calls := self._calls:
            piece.parts += calls.flush(cut)
            if calls.calls and not calls.unfinished and not cut:
                piece.finish_reason = "tool_calls"
