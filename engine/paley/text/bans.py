"""What a generation config and `bad_words` forbid, as the token ids that the engine needs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paley.errors import InvalidRequest, LoadError
from paley.params import SamplingParams, TokenRules
from paley.text.tokenizer import BAN_KEYS, Tokenizer

MOST_BAD_WORD_TOKENS = 65536  # the engine indexes them between two steps


class Bans:
    def __init__(self, tokenizer: Tokenizer, generation_config: Mapping[str, Any], vocab_size: int) -> None:
        """The config's keys mean what they do in transformers. Ids that the model lacks can never be generated."""
        self._tokenizer = tokenizer

        def listed(key: str) -> list[Any]:
            return list(generation_config.get(key) or ())

        def exists(ids: list[int]) -> bool:
            if not ids or not all(isinstance(id, int) for id in ids):
                raise TypeError(f"{ids!r:.80} is not a list of token ids")
            return all(0 <= id < vocab_size for id in ids)

        ends = [[id] for id in tokenizer.end_tokens]
        try:
            biases = [(ids, float(bias)) for ids, bias in listed("sequence_bias")]
            biases += [(ids, float("-inf")) for ids in listed("bad_words_ids") if ids not in ends]
            self._rules = TokenRules(
                suppressed=tuple(id for id in listed("suppress_tokens") if exists([id])),
                suppressed_first=tuple(id for id in listed("begin_suppress_tokens") if exists([id])),
                sequence_bias=tuple((tuple(ids), bias) for ids, bias in biases if exists(ids)),
            )
        except (TypeError, ValueError) as error:
            raise LoadError(f"in the generation config, one of {', '.join(BAN_KEYS)} is wrong: {error}") from error

    def apply(self, params: SamplingParams) -> SamplingParams:
        words = dict.fromkeys(tuple(ids) for word in params.bad_words for ids in self._spellings(word) if ids)
        if (count := sum(map(len, words))) > MOST_BAD_WORD_TOKENS:
            message = f"bad_words has {count} tokens in all its spellings; the limit is {MOST_BAD_WORD_TOKENS}"
            raise InvalidRequest(message, "bad_words")
        rules = self._rules._replace(bad_words=tuple(words))
        return replace(params, bad_words=(), rules=rules) if any(rules) else params

    def _spellings(self, word: str) -> list[list[int]]:
        """A word has other tokens after a space."""
        word = word.lstrip() or word
        alone = self._tokenizer.encode(word, add_special_tokens=False)
        return [alone, encode_inside(self._tokenizer, word), encode_inside(self._tokenizer, " " + word)]


def encode_inside(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a piece of a longer text, without the space that SentencePiece puts in front of a whole one."""
    newline, ids = (tokenizer.encode(start, add_special_tokens=False) for start in ("\n", "\n" + text))
    return ids[len(newline) :] if ids[: len(newline)] == newline else tokenizer.encode(text, add_special_tokens=False)
