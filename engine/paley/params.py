"""How one completion is sampled and when it ends."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from paley.errors import InvalidRequest

GREEDY_BELOW = 1e-5
MOST_STOP_TOKENS = 256  # they are walked at each step, while other requests wait


def whole(number: Any, name: str) -> int:
    """Python's own int for any integer, NumPy's too."""
    try:
        return operator.index(number)
    except TypeError:
        raise InvalidRequest(f"{name} takes integers, not {number!r}", name) from None


def _strings(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


class TokenRules(NamedTuple):
    """The generation config's rules and `bad_words`, in token ids. `paley.text.bans` makes them."""

    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()  # as the answer's first token
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()  # for a last token; the others may be in the prompt
    bad_words: tuple[tuple[int, ...], ...] = ()  # within the answer


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The fields mean what they do in `/v1/completions`. A value out of range raises `InvalidRequest`."""

    n: int = 1
    max_tokens: int | None = 16  # None is the rest of the context; 0 only scores the prompt
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Collection[int] | None = None
    bad_words: Sequence[str] = ()
    seed: int | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    rules: TokenRules = field(default=TokenRules(), repr=False)

    def __post_init__(self) -> None:
        integers = ("n", "max_tokens", "min_tokens", "top_k", "seed", "logprobs", "prompt_logprobs")
        allowed = self.allowed_token_ids
        vars(self).update(
            {name: whole(value, name) for name in integers if (value := getattr(self, name)) is not None},
            stop=_strings(self.stop),
            bad_words=_strings(self.bad_words),
            allowed_token_ids=None if allowed is None else frozenset(whole(id, "allowed_token_ids") for id in allowed),
            stop_token_ids=tuple(whole(id, "stop_token_ids") for id in self.stop_token_ids or ()),
            logit_bias={whole(id, "logit_bias"): bias for id, bias in (self.logit_bias or {}).items()},
        )
        cap = math.inf if self.max_tokens is None else self.max_tokens
        # Each test is written so that NaN fails it.
        for name, holds, rule in (
            ("n", self.n >= 1, "at least 1"),
            ("max_tokens", cap >= 0, "0 or more"),
            ("min_tokens", 0 <= self.min_tokens <= cap, "from 0 to max_tokens"),
            ("temperature", 0 <= self.temperature <= 2, "from 0 to 2"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("top_k", self.top_k >= -1, "-1, 0 or more"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "a finite number above 0"),
            ("logit_bias", all(-100 <= bias <= 100 for bias in self.logit_bias.values()), "values from -100 to 100"),
            ("seed", self.seed is None or -(2**63) <= self.seed < 2**63, "a signed 64-bit integer"),
            ("logprobs", (self.logprobs or 0) >= 0, "0 or more"),
            ("prompt_logprobs", (self.prompt_logprobs or 0) >= 0, "0 or more"),
            ("stop", all(stop and isinstance(stop, str) for stop in self.stop), "strings that are not empty"),
            ("bad_words", all(word and isinstance(word, str) for word in self.bad_words), "strings that are not empty"),
            ("allowed_token_ids", allowed is None or bool(self.allowed_token_ids), "at least one id"),
            ("stop_token_ids", len(self.stop_token_ids) <= MOST_STOP_TOKENS, f"at most {MOST_STOP_TOKENS} ids"),
        ):
            if not holds:
                raise InvalidRequest(f"{name} must be {rule}", name)

    def check_vocabulary(self, size: int) -> None:
        """Raise `InvalidRequest` unless an engine with so many tokens can apply these."""
        if self.bad_words:
            raise InvalidRequest("bad_words must be tokenized first, by paley.text.bans", "bad_words")
        for name, lowest, highest in self._id_ranges:
            if lowest < 0 or highest >= size:
                raise InvalidRequest(f"{name} has a token id outside the vocabulary of {size}", name)

    @cached_property
    def has_sequences(self) -> bool:
        """Whether a token's bias depends on the tokens before it."""
        return any(len(ids) > 1 for ids in (*self.rules.bad_words, *dict(self.rules.sequence_bias)))

    @cached_property
    def _id_ranges(self) -> list[tuple[str, int, int]]:
        """Found once, because every choice of every prompt is checked."""
        fields: dict[str, Collection[int] | None] = {
            "logit_bias": self.logit_bias,
            "stop_token_ids": self.stop_token_ids,
            "allowed_token_ids": self.allowed_token_ids,
            "bad_words": [ids[-1] for ids in self.rules.bad_words],
        }
        return [(name, min(ids), max(ids)) for name, ids in fields.items() if ids]
