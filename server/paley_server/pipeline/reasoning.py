"""Telling a model's reasoning from its answer, as the text arrives."""

from typing import NamedTuple

from paley.text.detokenizer import unfinished_marker


class ThinkTags(NamedTuple):
    start: str
    end: str


THINK = ThinkTags("<think>", "</think>")
# By the names of vLLM's --reasoning-parser.
REASONING_FORMATS: dict[str, ThinkTags | None] = {
    "deepseek_r1": THINK,
    "qwen3": THINK,
    "glm45": THINK,
    "mistral": ThinkTags("[THINK]", "[/THINK]"),
    "none": None,
}


def detect_reasoning(template: str) -> ThinkTags | None:
    known = filter(None, REASONING_FORMATS.values())
    return next((tags for tags in known if tags.start in template or tags.end in template), None)


class ReasoningSplitter:
    """Reasoning comes first or not at all. The tags, and the newlines that follow each, belong to neither side."""

    def __init__(self, tags: ThinkTags, opened: bool) -> None:
        self.inside = opened
        self._tags = tags
        self._undecided = not opened
        self._after_tag = opened
        self._held = ""

    def split(self, text: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds."""
        text, self._held = self._held + text, ""
        start, end = self._tags
        if self._undecided:
            head = text.lstrip()
            if head.startswith(start):
                text, self.inside, self._after_tag = head[len(start) :], True, True
            elif start.startswith(head) and not final:
                self._held = text
                return "", ""
            self._undecided = False
        text = self._trim(text)
        if not self.inside:
            return "", text
        reasoning, closed, answer = text.partition(end)
        if closed:
            self.inside, self._after_tag = False, True
            return reasoning, self._trim(answer)
        safe = len(text) if final else unfinished_marker(text, (end,))
        self._held = text[safe:]
        return text[:safe], ""

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
