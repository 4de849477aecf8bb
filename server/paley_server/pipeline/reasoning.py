"""How families of models mark their reasoning, and telling it from the answer as the text arrives."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import regex

from paley_server.pipeline.scanner import END, SPACE, Reading, Scanner, ahead, any_text, discard, taken

State = Literal["undecided", "reasoning", "answer"]  # where a prompt leaves the model
NOT_NEWLINE = ahead(r"[^\n]")


@dataclass(frozen=True)
class Channels:
    """A turn is a series of messages, each with a header that says what it holds."""

    header_ends: tuple[str, ...]
    message_ends: tuple[str, ...]
    thought: str  # a pattern that the header of reasoning holds
    call: str = "(?!)"  # a pattern that the header of a call holds, if the parser needs that header
    as_call: str = ""  # what the parser gets for it, with the pattern's groups
    inner: tuple[str, ...] = ()  # other tags of a header


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    answer_start: str = ""
    answer_end: str = ""
    dropped: tuple[str, ...] = ()  # other tags that mean nothing to the reader
    channels: Channels | None = None

    @property
    def tags(self) -> list[str]:
        channels = self.channels
        others = (*channels.header_ends, *channels.message_ends, *channels.inner) if channels else ()
        return [
            tag for tag in (self.start, self.end, self.answer_start, self.answer_end, *self.dropped, *others) if tag
        ]

    def state_after(self, prompt: str, continued: str = "") -> State:
        """`continued` is the text of a last message that the model is to go on with."""
        tail = prompt[-1000:].rstrip()
        if tail.endswith(self.start) or continued.rfind(self.start) > continued.rfind(self.end):
            return "reasoning"
        if continued.strip():
            return "answer"
        if self.answer_start:  # then the end tag may be the one that closes every message, the user's too
            closed = tail.endswith((self.answer_start, self.start + self.end))
        else:
            closed = tail.endswith(self.end)
        return "answer" if closed else "undecided"


def _tags(name: str) -> ReasoningFormat:
    return ReasoningFormat(f"<{name}>", f"</{name}>")


THINK = _tags("think")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
    "<|end|><|start|>assistant",
    channels=Channels(
        header_ends=("<|message|>",),
        message_ends=("<|end|>", "<|call|>", "<|return|>"),
        thought=r"<\|channel\|>\s*analysis",
        call=r"\bto=(?:functions\.)?([^\s<]+)",
        as_call=r"to=functions.\1<|channel|>commentary json<|message|>",
        inner=("<|constrain|>",),
    ),
)
MUSE = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|><|start|>assistant",
    " to=user<|message|>",
    "<|eom|><|start|>assistant",
    channels=Channels(("<|message|>",), ("<|eom|>", "<|eot|>"), thought=r"to=self<"),
)
INKLING = ReasoningFormat(
    "<|content_thinking|>",
    "<|end_message|><|message_model|>",
    "<|content_text|>",
    "<|end_message|><|message_model|>",
    channels=Channels(
        header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
        message_ends=("<|end_message|>",),
        thought="content_thinking",
        call=r"<\|content_invoke_tool_json\|>",
        as_call=r"\g<0>",
    ),
)
KIMI_K3 = ReasoningFormat(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    "<|open|>response<|sep|>",
    "<|close|>response<|sep|>",
    dropped=("<|close|>message<|sep|>",),
)
SOLAR = ReasoningFormat(
    "<|think|>", "<|end|><|begin|>assistant", "<|content|>", "<|end|><|begin|>assistant", dropped=("<|flush|>",)
)
COHERE = ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>")

# By the names of vLLM's --reasoning-parser, where it has one.
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "qwen3", "glm45", "glm47", "kimi_k2"), THINK),
    **dict.fromkeys(("minimax_m2", "minimax_m2_append_think", "mimo", "nemotron_v3", "olmo3", "holo2"), THINK),
    **dict.fromkeys(("step3", "step3p5", "poolside_v1"), THINK),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "openai_gptoss": HARMONY,
    "seed_oss": _tags("seed:think"),
    "minimax_m3": _tags("mm:think"),
    "hy_v3": _tags("think:opensource"),
    "k2_horizon": _tags("ifm|think"),
    "kimi_k3": KIMI_K3,
    "muse": MUSE,
    "inkling": INKLING,
    "solar_open": SOLAR,
    "cohere_command3": COHERE,
    "cohere_command4": replace(COHERE, answer_start="<|START_TEXT|>", answer_end="<|END_TEXT|>"),
    "apertus": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "apriel": ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "", "[END FINAL RESPONSE]"),
}


class ReasoningSplitter:
    """The tags, and the newlines that follow each, belong to neither side.

    Without channels, reasoning comes first or not at all. `call` is the pattern of a call's head, which ends the
    reasoning too, since models sometimes skip the end tag. It is None if no calls are read.
    """

    def __init__(self, format: ReasoningFormat, state: State, call: str | None = None) -> None:
        self.inside = state == "reasoning"
        self._format = format
        self._call = call
        self._scanner = Scanner()
        self._reading = self._messages(format.channels, state) if format.channels else self._turn(state)
        self._reasoning: list[str] = []
        self._answer: list[str] = []

    def split(self, text: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds."""
        self._scanner.add(text, final)
        next(self._reading, None)
        added = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return added

    def _turn(self, state: State) -> Reading[None]:
        format, scanner = self._format, self._scanner
        if state == "undecided":
            self.inside = bool((yield from scanner.match(SPACE + regex.escape(format.start))))
        if self.inside:
            yield from scanner.until(NOT_NEWLINE, discard)
            call = f"|(?P<call>{self._call})" if self._call else ""
            if found := (yield from scanner.until(regex.escape(format.end) + call, self._reasoning.append)):
                self.inside = False
                if call and found["call"]:
                    self._answer.append(taken(found))
                else:
                    yield from scanner.until(NOT_NEWLINE, discard)
        dropped = any_text([format.answer_start, format.answer_end, *format.dropped])
        while (yield from scanner.until(dropped, self._answer.append)):
            pass

    def _messages(self, channels: Channels, state: State) -> Reading[None]:
        scanner, message_end = self._scanner, any_text(channels.message_ends)
        header = rf"[^\n{END}]{{0,400}}?{any_text(channels.header_ends)}"
        while True:
            if state == "undecided":
                yield from scanner.until(NOT_NEWLINE, discard)  # a grammar lets these pad what follows the reasoning
                if found := (yield from scanner.match(header)):
                    self._open(channels, found[0])
                elif (yield from scanner.match(rf"(?:(?:<\|| to=)[^\n{END}]{{0,400}})?{END}")):
                    return  # the output ended inside a header
            emit = self._reasoning.append if self.inside else self._answer.append
            if not (ended := (yield from scanner.until(message_end, emit))):
                return
            self.inside = False
            state = "undecided"
            yield from scanner.match(regex.escape(self._format.end.removeprefix(ended[0])))  # the next one's start

    def _open(self, channels: Channels, header: str) -> None:
        call = re.search(channels.call, header)
        self.inside = not call and bool(re.search(channels.thought, header))
        if call and self._call:
            self._answer.append(call.expand(channels.as_call))
