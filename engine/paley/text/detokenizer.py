"""Tokens to text, one at a time, in constant time each. However the tokens arrive, the joined text is the same."""

import codecs
import copy
from bisect import bisect_right
from collections.abc import Iterable
from typing import Self

from paley.params import SamplingParams
from paley.text.tokenizer import Tokenizer


class Decoder:
    """Holds back an unfinished character, and writes U+FFFD for bytes that can never make one."""

    def __init__(self, tokenizer: Tokenizer, silent: frozenset[int] = frozenset()) -> None:
        self._token_bytes = tokenizer.token_bytes
        self.silent = silent
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return "" if token in self.silent else self._utf8.decode(self._token_bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class TextStream:
    """The text of one choice: `push` each token until `stop` is set or the tokens end, then `flush`.

    A token that ends the choice has no text. A caller that takes part of the text out before stop strings
    apply, as chat does with reasoning, calls `decode` and `match` itself.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        end_tokens: Iterable[int] | None = None,
        keep: Iterable[int] = (),
    ) -> None:
        """`keep` lists special tokens that have text whatever `skip_special_tokens` says."""
        silent = tokenizer.special_tokens.difference(keep) if params.skip_special_tokens else frozenset()
        if not params.include_stop_str_in_output:
            silent = silent.union(params.stop_token_ids)
            if not params.ignore_eos:
                silent = silent.union(tokenizer.end_tokens if end_tokens is None else end_tokens)
        self._tokenizer = tokenizer
        self._params = params
        self._silent = silent
        self._stops = tuple(sorted(params.stop))
        self._longest = max(map(len, params.stop), default=0)
        # A token without text is still matched, by its spelling, if a stop string spells it.
        spelled = "\0".join(params.stop)
        added = tokenizer.added_tokens.items() if spelled else ()
        self._spellings = {id: text for text, id in added if id in silent and text in spelled}
        self._start()

    def _start(self) -> None:
        self.decoder = Decoder(self._tokenizer, self._silent)
        self.stop: str | None = None  # the stop string that matched
        self._count = 0
        self._held = ""  # the longest ending of the text that could grow into a stop string
        self._spelling = ""  # of the token just decoded, if it is one of `_spellings`
        self._hidden: list[tuple[int, int]] = []  # where `_held` has such spellings

    def fresh(self) -> Self:
        """A stream for another choice, which shares what was worked out from the params."""
        other = copy.copy(self)
        other._start()
        return other

    def push(self, token: int) -> str:
        return self.match(self.decode(token))

    def flush(self) -> str:
        return self.match(self.decoder.flush(), final=True)

    def decode(self, token: int) -> str:
        self._count += 1
        self._spelling = self._spellings.get(token, "")
        return self.decoder.push(token)

    def match(self, text: str, final: bool = False) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return text
        if self.stop is not None:
            return ""
        known = len(self._held)
        text = self._held + self._spelling + text
        if self._spelling:
            self._hidden.append((known, known + len(self._spelling)))
            self._spelling = ""
        # A stop string counts once the token that completes it is past `min_tokens`, as an end token does.
        if self._count > self._params.min_tokens and (found := self._earliest_stop(text, known)):
            start, self.stop = found
            return self._release(text, start) + (self.stop if self._params.include_stop_str_in_output else "")
        return self._release(text, len(text) if final else self._unfinished_stop(text))

    def _earliest_stop(self, text: str, known: int) -> tuple[int, str] | None:
        """Of those that end after the first `known` characters."""
        ends = [end for end in range(known + 1, len(text) + 1) if text.endswith(self._stops, 0, end)]
        return min(
            ((end - len(stop), stop) for end in ends for stop in self._stops if text.endswith(stop, 0, end)),
            default=None,
        )

    def _unfinished_stop(self, text: str) -> int:
        """A start that fails is released and never tried again, so the whole answer takes linear time."""
        for start in range(max(0, len(text) - self._longest), len(text)):
            ending = text[start:]
            # The strings that `ending` starts follow it in sorted order.
            place = bisect_right(self._stops, ending)
            if place < len(self._stops) and self._stops[place].startswith(ending):
                return start
        return len(text)

    def _release(self, text: str, length: int) -> str:
        shown, self._held = text[:length], text[length:]
        for start, end in reversed(self._hidden):
            shown = shown[:start] + shown[end:]
        self._hidden = [(max(0, start - length), end - length) for start, end in self._hidden if end > length]
        return shown
