"""Telling a model's reasoning from its answer, as the text arrives."""

from paley.sampling.grammar import Thinking
from paley.text.detokenizer import unfinished_marker

ThinkTags = tuple[str, str]  # the start and the end
THINK = ("<think>", "</think>")
# By the names of vLLM's --reasoning-parser.
REASONING_FORMATS: dict[str, ThinkTags | None] = {
    "deepseek_r1": THINK,
    "qwen3": THINK,
    "glm45": THINK,
    "mistral": ("[THINK]", "[/THINK]"),
    "none": None,
}


def detect_reasoning(template: str) -> ThinkTags | None:
    known = filter(None, REASONING_FORMATS.values())
    return next((tags for tags in known if any(tag in template for tag in tags)), None)


class ReasoningSplitter:
    """Reasoning comes first or not at all. The tags, and the newlines that follow each, belong to neither side."""

    def __init__(self, thinking: Thinking) -> None:
        self.inside = self._after_tag = thinking.opened
        self._tags = thinking.start, thinking.end
        self._undecided = not thinking.opened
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
