"""Tokens to text, one at a time, in constant time each. However the tokens arrive, the joined text is the same."""

import codecs
from collections.abc import Iterable, Sequence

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


def unfinished_marker(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending of `text` starts that could grow into one of `markers`, or `len(text)`."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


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
        self.decoder = Decoder(tokenizer, silent)
        self.stop: str | None = None  # the stop string that matched
        self._params = params
        self._count = 0
        self._held = ""

    def push(self, token: int) -> str:
        return self.match(self.decode(token))

    def flush(self) -> str:
        return self.match(self.decoder.flush(), final=True)

    def decode(self, token: int) -> str:
        self._count += 1
        return self.decoder.push(token)

    def match(self, text: str, final: bool = False) -> str:
        """The text that is now known to come before any stop string."""
        stops = self._params.stop
        if not stops:
            return text
        if self.stop is not None:
            return ""
        text = self._held + text
        # A stop string counts once the token that completes it is past `min_tokens`, as an end token does.
        if self._count > self._params.min_tokens:
            starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), len(stop), stop) for stop in stops)
            if found := [match for match in starts if match[0] >= 0]:
                start, length, self.stop = min(found)
                return text[: start + length if self._params.include_stop_str_in_output else start]
        safe = len(text) if final else unfinished_marker(text, stops)
        self._held = text[safe:]
        return text[:safe]
