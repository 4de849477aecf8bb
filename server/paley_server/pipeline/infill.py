"""Prompts for filling in the middle: PRE prefix SUF suffix MID, put together from ids."""

from collections.abc import Iterable
from typing import NamedTuple

from paley.errors import InvalidRequest
from paley.text.bans import encode_inside
from paley.text.tokenizer import Tokenizer
from paley_server.protocol.infill import ExtraFile

MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
OTHER_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<repo_name>")


class InfillPrompt(NamedTuple):
    tokens: list[int]
    truncated: bool


class Infiller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens
        families = ([added[text] for text in texts] for texts in MARKERS if added.keys() >= set(texts))
        self._markers = next(families, [])
        self._separator = [added[text] for text in FILE_SEPARATORS if text in added][:1]
        self.end_tokens = frozenset(added[text] for text in (*FILE_SEPARATORS, *OTHER_ENDS) if text in added)
        control = tokenizer.special_tokens.union(self._markers, self.end_tokens)
        self._control = {id: text for text, id in added.items() if id in control}

    def check(self, subject: str, param: str | None = None) -> None:
        if not self._markers:
            message = f"{subject} needs a model that fills in the middle: this one has no token like <|fim_prefix|>."
            raise InvalidRequest(message, param)

    def encode(self, code: str) -> list[int]:
        """Code that spells a control token is still only code."""
        ids = encode_inside(self._tokenizer, code)
        spelled = {
            id: [token for half in (text[:1], text[1:]) for token in encode_inside(self._tokenizer, half)]
            for id in self._control.keys() & ids
            if (text := self._control[id])
        }
        return [token for id in ids for token in spelled.get(id, (id,))] if spelled else ids

    def prompt(
        self, prefix: list[int], suffix: list[int], room: int, special: bool, files: Iterable[ExtraFile] = ()
    ) -> InfillPrompt:
        """At most `room` tokens. The farthest goes first: whole files, then the prefix's start and the suffix's end."""
        start = self._tokenizer.encode("") if special else []
        start = [token for token in start[:1] if token == self._tokenizer.reference.bos_token_id]
        room = max(0, room - len(start) - len(self._markers))
        # Where both are long, the prefix gets three quarters.
        kept_suffix = suffix[: max(room // 4, room - len(prefix))]
        kept_prefix = prefix[max(0, len(prefix) + len(kept_suffix) - room) :]
        truncated = len(kept_prefix) + len(kept_suffix) < len(prefix) + len(suffix)
        room -= len(kept_prefix) + len(kept_suffix) + len(self._separator)

        context: list[int] = []
        for file in reversed(list(files)):
            name = f"{file.filename or ''}\n" if self._separator else ""
            tokens = self._separator + self.encode(name + file.text.removesuffix("\n") + "\n")
            if len(context) + len(tokens) > room:
                truncated = True
                break
            context = tokens + context
        if context:
            context += self._separator
        before, between, after = self._markers
        return InfillPrompt([*start, *context, before, *kept_prefix, between, *kept_suffix, after], truncated)
